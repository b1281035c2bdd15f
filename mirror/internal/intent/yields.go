package intent

// This file holds the primary's part of a swap. One entry covers all its topics, so they are closed, handed over or opened together.

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/stored"
	"github.com/kmirror/kmirror/mirror/internal/text"
	"github.com/kmirror/kmirror/protocol"
)

// yieldSpace has a Yield by the mirror through which we are to follow the standby.
const yieldSpace = "mirror.yield"

// A Yield closes topics to writes, so that a standby can take them over. It ends when it has no topic left.
type Yield struct {
	ID        int64             `json:"id"`        // That of the standby's Swap.
	ClusterID string            `json:"clusterId"` // The standby's.
	Topics    map[string]uint64 `json:"topics"`    // The LocalID of each.
	// HandedOver is the decision of the swap. Until it is set, the standby takes no writes, so anyone may open the topics again, and
	// from ReopenMillis on a broker does. Once it is set, only a failover opens them.
	HandedOver   bool           `json:"handedOver,omitempty"`
	SinceMillis  int64          `json:"sinceMillis"`
	ReopenMillis int64          `json:"reopenMillis"`
	Unknown      stored.Unknown `json:"-"`
}

// Names lists the topics, in order.
func (y *Yield) Names() []string { return slices.Sorted(maps.Keys(y.Topics)) }

// Describe says where the swap stands, and what can be done.
func (y *Yield) Describe() string {
	format := "%s take(s) no writes here, while the cluster %s copies the rest; if the swap does not go on, " +
		"writes resume by themselves, or at once with --reverse-undo"
	if y.HandedOver {
		format = "%s has been handed over to the cluster %s, and is not yet mirrored from there; run the swap there again to finish it, " +
			"or if that cluster is lost, --remove the topics here"
	}
	return fmt.Sprintf(format, text.Some(y.Names()), y.ClusterID)
}

// YieldOf returns the yield that closes a topic, or nil.
func (v *View) YieldOf(topic string) *Yield {
	local := v.Image.Topics[topic]
	for _, y := range v.Yields {
		if localID, listed := y.Topics[topic]; listed && local != nil && local.LocalID == localID {
			return y
		}
	}
	return nil
}

// CheckYield refuses a topic that the swap with some id may not close.
func (v *View) CheckYield(topic string, id int64) error {
	local := v.Image.Topics[topic]
	push := v.Pushes[topic]
	other := v.YieldOf(topic)
	switch {
	case local == nil:
		return metadata.UnknownTopic(topic)
	case local.ReadOnly != nil:
		return protocol.Errorf(kerr.PolicyViolation, "it is itself a copy there, of %s, so that cluster is not its primary", local.ReadOnly.Owner)
	case push != nil && push.Entry.Closed:
		return protocol.Errorf(kerr.PolicyViolation, "mirror %q there is moving it, or has moved it, to another cluster", push.Entry.Mirror)
	case other != nil && other.ID != id:
		return protocol.Errorf(kerr.PolicyViolation, "it is part of another swap there, with the cluster %s", other.ClusterID)
	}
	return nil
}

// AmendYield changes a mirror's yield, and with it the closure of its topics. Amend gets a copy, which has no topics if there is none.
func (s *Store) AmendYield(ctx context.Context, mirror string, amend func(*View, *Yield) (changed bool, err error)) error {
	return s.changeOne(ctx, mirror, func(v *View, _ string) (*metadata.Change, error) {
		var old Yield
		if v.Yields[mirror] != nil {
			old = *v.Yields[mirror]
		}
		next := old
		next.Topics = map[string]uint64{}
		maps.Copy(next.Topics, old.Topics)
		if changed, err := amend(v, &next); !changed || err != nil {
			return nil, err
		}
		var encoded []byte
		if len(next.Topics) > 0 {
			encoded = stored.Encode(next)
		}
		change := v.replace(yieldSpace, mirror, encoded)
		change.Require = append(change.Require, v.entry(mirrorSpace, mirror))
		for topic := range next.Topics {
			v.restrict(change, topic, v.pushRestriction(topic), &next)
			change.Require = append(change.Require, v.entry(topicSpace, topic))
		}
		for topic := range old.Topics {
			_, stays := next.Topics[topic]
			closer := v.YieldOf(topic) // It may be another, of a later topic of this name.
			if !stays && (closer == nil || closer.ID == old.ID) {
				v.restrict(change, topic, v.pushRestriction(topic), nil)
			}
		}
		return change, nil
	})
}

func (v *View) pushRestriction(topic string) broker.Restriction {
	if p := v.Pushes[topic]; p != nil {
		return p.Entry.restriction()
	}
	return broker.Restriction{}
}

// restrict adds to a change a topic's restriction, which is that of its push and of its yield together. Y may be nil.
func (v *View) restrict(change *metadata.Change, topic string, r broker.Restriction, y *Yield) {
	if y != nil {
		r.LocalID = y.Topics[topic]
		r.Closed = fmt.Sprintf("while a swap moves it to the cluster %s", y.ClusterID)
	}
	change.Require = append(change.Require, v.entry(broker.RestrictionSpace, topic))
	change.Put = append(change.Put, broker.RestrictionEntry(topic, r))
}
