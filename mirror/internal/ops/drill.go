package ops

// This file tells a drill which offsets a failover would leave. Package drill does the rest, in another process.

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// advertisedAddresses returns, in order, those to which a drill must not send test applications.
func (s *Server) advertisedAddresses() (addresses []string) {
	for _, b := range s.host.Image().Brokers {
		addresses = slices.AppendSeq(addresses, maps.Values(b.Endpoints))
	}
	slices.Sort(addresses)
	return slices.Compact(addresses)
}

// A place is where a group has an offset.
type place struct {
	group, topic string
	partition    int32
	share        bool
}

// offsetsAfterFailover returns, by topic, the groups' offsets here with those of the plans' kept transactions on top. They are not
// fitted to the logs. Topics must be in order.
func (s *Server) offsetsAfterFailover(
	ctx context.Context, mirror string, topics []string, plans map[string]*lifecycle.Plan,
) (map[string][]mirrormsg.GroupOffset, error) {
	offsets := map[place]mirrormsg.GroupOffset{}
	moved := map[place]bool{}
	for _, share := range []bool{false, true} {
		if err := s.readOffsets(ctx, mirror, topics, share, offsets, moved); err != nil {
			return nil, fmt.Errorf("read the groups' offsets: %w", err)
		}
	}
	for topic, plan := range plans {
		if plan == nil {
			continue
		}
		for i, part := range plan.Topic.Partitions {
			for _, o := range part.Offsets {
				if at := (place{group: o.Group, topic: topic, partition: int32(i)}); !moved[at] {
					offsets[at] = mirrormsg.GroupOffset{Group: o.Group, Partition: at.partition, Offset: o.Offset, Metadata: o.Metadata}
				}
			}
		}
	}
	byTopic := map[string][]mirrormsg.GroupOffset{}
	for at, o := range offsets {
		byTopic[at.topic] = append(byTopic[at.topic], o)
	}
	return byTopic, nil
}

// readOffsets adds those of one kind of group to offsets, and to moved the places in which a client has committed here.
func (s *Server) readOffsets(
	ctx context.Context, mirror string, topics []string, share bool, offsets map[place]mirrormsg.GroupOffset, moved map[place]bool,
) error {
	const byClients = ""
	groups := map[string]bool{}
	for _, owner := range []string{intent.Owner(mirror), byClients} {
		owned, err := s.host.OwnedOffsets(ctx, owner, topics, share)
		if err != nil {
			return err
		}
		for _, o := range owned {
			groups[o.Group] = true
			for _, partition := range o.Partitions {
				moved[place{o.Group, o.Topic, partition, share}] = owner == byClients
			}
		}
	}
	if len(groups) == 0 {
		return nil
	}
	commits, err := s.cluster.Commits(ctx, share, slices.Sorted(maps.Keys(groups)))
	for _, c := range commits {
		if _, selected := slices.BinarySearch(topics, c.Topic); selected {
			offset := mirrormsg.GroupOffset{Group: c.Group, Share: share, Partition: c.Partition, Offset: c.Offset, Metadata: c.Metadata}
			offsets[place{c.Group, c.Topic, c.Partition, share}] = offset
		}
	}
	return err
}
