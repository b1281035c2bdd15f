package ops

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/kmirror/kmirror/mirror/internal/cluster"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// BrokerStatus reports on the partitions of the named topics that this broker leads, and on the mirrors that it syncs, in no order.
// It asks nobody.
func (s *Server) BrokerStatus(q cluster.StatusQuery) []mirrormsg.DescribedMirror {
	v := s.intents.View()
	now := time.Now()
	mirrors := s.syncer.Describe(v)
	for name, m := range mirrors {
		m.Syncs = withSwap(v, name, m.Syncs)
		mirrors[name] = m
	}
	for _, name := range q.Topics {
		t := v.Topics[name]
		if t == nil {
			continue
		}
		m := mirrors[t.Entry.Mirror]
		m.Mirror = t.Entry.Mirror
		m.Topics = append(m.Topics, mirrormsg.DescribedTopic{Topic: name, Partitions: s.engine.Describe(t, now, q.Receipts)})
		mirrors[m.Mirror] = m
	}
	if q.History {
		for name, history := range s.meters.Histories() {
			m := mirrors[name]
			m.Mirror = name
			m.History = history
			mirrors[name] = m
		}
	}
	return slices.Collect(maps.Values(mirrors))
}

// serveStatus is BrokerStatus for another broker, which may ask what a failover by some plans would do.
func (s *Server) serveStatus(ctx context.Context, q cluster.StatusQuery) []mirrormsg.DescribedMirror {
	mirrors := s.BrokerStatus(q)
	for _, m := range mirrors {
		for _, t := range m.Topics {
			if plan := q.Plans[t.Topic]; plan != nil || q.Outlines {
				s.engine.PreviewPlan(ctx, t.Topic, plan, t.Partitions, q.Outlines)
			}
		}
	}
	return mirrors
}
