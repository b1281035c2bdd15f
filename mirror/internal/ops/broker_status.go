package ops

import (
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
	mirrors := map[string]mirrormsg.DescribedMirror{}
	for name, health := range s.syncer.Health() {
		mirrors[name] = mirrormsg.DescribedMirror{Mirror: name, Syncs: health.Syncs, MovedOffsets: health.MovedOffsets}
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
