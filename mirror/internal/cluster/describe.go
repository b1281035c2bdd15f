package cluster

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/kmirror/kmirror/mirror/internal/gather"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/state"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// DescribeTimeout bounds the wait for each of the two things that a description needs: leaders, then coordinators.
const DescribeTimeout = 3 * time.Second

// DescribeOptions say what a Description holds besides the partitions' status.
type DescribeOptions struct {
	Receipts bool
	History  bool
	Plans    map[string]*lifecycle.Plan // As in StatusQuery.
	Outlines bool                       // Likewise.
	// Mirrors are those whose sync broker is asked too.
	Mirrors []string
	// Brokers are asked too, for their part of the history.
	Brokers []int32
}

// A Description is what the brokers said.
type Description struct {
	// Partitions has the status of every partition of the topics that were asked about, by topic and index.
	Partitions map[string][]mirrormsg.DescribedPartition
	// FromSyncBroker has what each mirror's sync broker said of it, if that broker was asked and answered.
	FromSyncBroker map[string]mirrormsg.DescribedMirror

	samples map[string]map[int64]mirrormsg.Sample // By mirror and time, summed over the brokers.
}

// Describe gives the status of each partition of topics, which are from v. It asks their leaders, and what a leader cannot say
// comes from __mirror_state. It does not fail: a partition of which nothing is known has a cause that says why.
func (c *Client) Describe(ctx context.Context, v *intent.View, topics []*intent.Topic, opts DescribeOptions) Description {
	d := Description{
		Partitions:     map[string][]mirrormsg.DescribedPartition{},
		FromSyncBroker: map[string]mirrormsg.DescribedMirror{},
		samples:        map[string]map[int64]mirrormsg.Sample{},
	}
	brokers := leadersOf(topics)
	for _, t := range topics {
		d.Partitions[t.Name] = make([]mirrormsg.DescribedPartition, len(t.Partitions))
		for _, p := range t.Partitions {
			if p.Leader < 0 && len(p.Offline) > 0 {
				brokers[p.Offline[0]] = true // It knows what is wrong with its disk.
			}
		}
	}
	for _, id := range opts.Brokers {
		brokers[id] = true
	}
	for _, name := range opts.Mirrors {
		brokers[v.SyncBroker(name)] = true
	}

	askingLeaders, cancel := context.WithTimeout(ctx, DescribeTimeout)
	defer cancel()
	query := StatusQuery{Topics: intent.Names(topics), Receipts: opts.Receipts, History: opts.History, Plans: opts.Plans}
	query.Outlines = opts.Outlines
	ask := func(broker int32) ([]mirrormsg.DescribedMirror, error) {
		return c.askStatus(askingLeaders, broker, query)
	}
	silent := map[int32]error{}
	askAll(brokers, ask, func(broker int32, answer []mirrormsg.DescribedMirror, err error) {
		if err != nil {
			silent[broker] = err
			return
		}
		for _, m := range answer {
			d.merge(v, broker, m)
		}
	})

	for _, name := range opts.Mirrors {
		if broker := v.SyncBroker(name); len(v.Following(name)) > 0 && (broker < 0 || silent[broker] != nil) {
			d.FromSyncBroker[name] = describeUnsynced(broker)
		}
	}

	askingCoordinators, cancel := context.WithTimeout(ctx, DescribeTimeout)
	defer cancel()
	incomplete := slices.DeleteFunc(slices.Clone(topics), func(t *intent.Topic) bool {
		return len(lackingIn(d.Partitions[t.Name], opts.Receipts)) == 0
	})
	gather.Each(incomplete, func(t *intent.Topic) { c.complete(askingCoordinators, t, d.Partitions[t.Name], silent, opts.Receipts) })
	return d
}

// describeUnsynced is for a mirror whose sync broker does not answer, or that has none.
func describeUnsynced(broker int32) mirrormsg.DescribedMirror {
	why := fmt.Sprintf("the mirror's sync broker, %d, does not answer", broker)
	if broker < 0 {
		why = "the mirror's partition of " + state.Topic + " has no leader"
	}
	const effect = ", so nothing is synced, and a failover needs --consistency none; start the brokers that are down"
	cause := mirrormsg.Cause{Kind: mirrormsg.CausePlanHeld, Message: why + effect}
	return mirrormsg.DescribedMirror{Syncs: []mirrormsg.Sync{{Kind: "groups", Causes: []mirrormsg.Cause{cause}}}}
}

// merge takes in what one broker said of one mirror.
func (d Description) merge(v *intent.View, broker int32, m mirrormsg.DescribedMirror) {
	if v.SyncBroker(m.Mirror) == broker {
		d.FromSyncBroker[m.Mirror] = m
	}
	for _, sample := range m.History {
		if d.samples[m.Mirror] == nil {
			d.samples[m.Mirror] = map[int64]mirrormsg.Sample{}
		}
		others := d.samples[m.Mirror][sample.Millis]
		sample.Lag += others.Lag
		sample.Answered = sample.Answered || others.Answered
		sample.BytesPerSecond += others.BytesPerSecond
		d.samples[m.Mirror][sample.Millis] = sample
	}
	for _, t := range m.Topics {
		all := d.Partitions[t.Topic]
		for _, p := range t.Partitions {
			if int(p.Partition) < len(all) && v.Image.Topics[t.Topic].Partitions[p.Partition].Leader == p.Leader {
				all[p.Partition] = p
			}
		}
	}
}

// History returns a mirror's samples over all brokers, oldest first.
func (d Description) History(mirror string) []mirrormsg.Sample {
	return slices.SortedFunc(maps.Values(d.samples[mirror]), func(a, b mirrormsg.Sample) int { return cmp.Compare(a.Millis, b.Millis) })
}

// lackingIn returns the partitions that need their stored record.
func lackingIn(partitions []mirrormsg.DescribedPartition, receipts bool) (lacking []int32) {
	for i, p := range partitions {
		if p.State == mirrormsg.Unknown || receipts && len(p.Receipts) == 0 && p.State == mirrormsg.Stopped {
			lacking = append(lacking, int32(i))
		}
	}
	return lacking
}

// complete fills in, from __mirror_state, the partitions whose leader did not answer and the receipts of those that have stopped.
// Silent has the error of each broker that did not answer.
func (c *Client) complete(
	ctx context.Context, t *intent.Topic, partitions []mirrormsg.DescribedPartition, silent map[int32]error, receipts bool,
) {
	lacking := lackingIn(partitions, receipts)
	found, readErr := c.states.ReadPacked(ctx, t.StateKey(), lacking...)
	for _, i := range lacking {
		p := &partitions[i]
		var record lifecycle.Record
		if len(found) > 0 && found[0].Partition() == i { // Both lists are in order.
			record = found[0].Unpack()
			found = found[1:]
		}
		switch {
		case p.State != mirrormsg.Stopped:
			if readErr == nil {
				record = lifecycle.Resume(record, t.Entry.AddEpoch, 0)
			}
			*p = describeLeaderless(t, i, record, whyLeaderless(*p, t.Partitions[i].Leader, silent))
		case record.State == mirrormsg.Stopped:
			p.SinceMillis = record.StoppedMillis
			p.Receipts = []mirrormsg.Receipt{record.Receipt.Wire()}
			p.Causes = append(p.Causes, record.Receipt.Causes()...)
			for _, cause := range record.Faults() {
				p.Causes = append(p.Causes, cause.Wire())
			}
		case readErr != nil:
			p.Causes = []mirrormsg.Cause{{Kind: mirrormsg.CauseLocalError, Message: "its receipt cannot be read: " + readErr.Error()}}
		}
	}
}

func describeLeaderless(t *intent.Topic, index int32, record lifecycle.Record, why mirrormsg.Cause) mirrormsg.DescribedPartition {
	p := record.Describe(time.Now())
	p.Partition = index
	p.State = t.ShownState(index, p.State)
	p.Causes = slices.Insert(p.Causes, 0, why)
	return p
}

// whyLeaderless says why no leader has described a partition. Heard is what a broker whose log is offline said of it, or zero.
func whyLeaderless(heard mirrormsg.DescribedPartition, leader int32, silent map[int32]error) mirrormsg.Cause {
	cause := mirrormsg.Cause{Kind: mirrormsg.CauseNoLeader}
	switch {
	case len(heard.Causes) > 0:
		return heard.Causes[0]
	case silent[leader] != nil:
		cause.Message = fmt.Sprintf("its leader, broker %d, does not answer: %v", leader, silent[leader])
	case leader >= 0:
		cause.Message = fmt.Sprintf("its leader, broker %d, has not taken it up", leader)
	default:
		cause.Message = "the partition has no leader here; start a broker that holds it"
	}
	return cause
}
