package controller

import (
	"fmt"
	"maps"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

func (d *decision) active(id int32) bool {
	b := d.image.Brokers[id]
	return b != nil && b.State == metadata.Active
}

// putBroker records b, and makes the rest of the decision see it.
func (d *decision) putBroker(b metadata.Broker) {
	d.emit(metadata.Record{Broker: &b})
	view := *d.image
	view.Brokers = map[int32]*metadata.Broker{}
	maps.Copy(view.Brokers, d.image.Brokers)
	view.Brokers[b.ID] = &b
	d.image = &view
}

// eachReplica lets edit change every partition that has a replica on a broker, and settles each.
func (d *decision) eachReplica(broker int32, edit func(*metadata.Topic, int32, *metadata.Partition)) {
	for _, name := range d.image.TopicNames() {
		t := d.image.Topics[name]
		for i, p := range t.Partitions {
			if slices.Contains(p.Replicas, broker) {
				edit(t, int32(i), &p)
				d.settle(t, int32(i), p)
			}
		}
	}
}

// keptDirs reports whether a broker comes back with all the data directories that it had.
func keptDirs(old, next *metadata.Broker) bool { return hasDirs(next, old.Dirs) }

func hasDirs(b *metadata.Broker, dirs []string) bool {
	return !slices.ContainsFunc(dirs, func(dir string) bool { return !slices.Contains(b.Dirs, dir) })
}

func (d *decision) register(r *metadata.Register) {
	old := d.image.Brokers[r.ID]
	if old != nil && old.Incarnation == r.Incarnation {
		return
	}
	b := r.Broker
	b.Epoch = int64(d.image.Index) + 1
	b.State = metadata.Starting
	d.putBroker(b)
	kept := old != nil && keptDirs(old, &b)
	clean := kept && r.CleanEpoch == old.Epoch
	lost := map[metadata.PartitionID]bool{}
	for _, id := range r.Lost {
		lost[id] = true
	}
	d.eachReplica(b.ID, func(t *metadata.Topic, index int32, p *metadata.Partition) {
		p.Offline = metadata.Without(p.Offline, b.ID)
		gone := lost[metadata.PartitionID{Topic: t.Name, LocalID: t.LocalID, Index: index}]
		switch {
		case len(p.LostDirs) > 0 && hasDirs(&b, p.LostDirs):
			d.regainReplica(t, index, p, b.ID, gone)
		case !kept || gone:
			wasCandidate := slices.Contains(p.Candidates(), b.ID)
			d.loseReplica(t, index, p, b.ID, kept)
			if old != nil && !kept && wasCandidate && len(p.Candidates()) == 0 && d.keepsEligible() {
				p.LostDirs = old.Dirs
			}
		case !clean:
			d.leave(p, b.ID)
			d.distrust(p, b.ID)
			if slices.Contains(p.ISR, b.ID) {
				d.risk(t, index, "broker %d, its only in-sync replica, did not stop cleanly; a power cut takes what was not synced", b.ID)
			}
		}
	})
}

// loseReplica acts on a replica whose log is gone. With keptDirs, its broker remembers that the log existed.
func (d *decision) loseReplica(t *metadata.Topic, index int32, p *metadata.Partition, id int32, keptDirs bool) {
	if !slices.Contains(p.Candidates(), id) {
		return
	}
	if len(p.Replicas) == 1 && p.ReadOnly {
		d.risk(t, index, "broker %d, its only replica, has lost its data; it starts empty, and is copied again", id)
		return
	}
	if len(p.Replicas) == 1 && keptDirs {
		// It goes on leading without a log, so that clients are told the cause.
		d.risk(t, index, "broker %d, its only replica, has lost its data; it stays offline until that is put back or given up", id)
		return
	}
	// Even as the last member: leading from an empty disk would reuse offsets, and make the other replicas cut their copies.
	p.ISR = metadata.Without(p.ISR, id)
	disqualify(p, id)
	if len(p.Candidates()) == 0 {
		d.risk(t, index, "broker %d, its only in-sync replica, has lost its data; it stays offline until an unclean election", id)
	}
}

// regainReplica acts on a replica whose broker has p.LostDirs again. With gone, its log is no longer in them.
func (d *decision) regainReplica(t *metadata.Topic, index int32, p *metadata.Partition, id int32, gone bool) {
	p.LostDirs = nil
	p.Epoch++ // So that settle records it.
	if gone {
		return
	}
	p.ISR = []int32{id}
	d.distrust(p, id)
	d.risk(t, index, "broker %d has the data directories back that it had lost; if they are an older copy, later records are missing", id)
}

func (d *decision) risk(t *metadata.Topic, index int32, format string, args ...any) {
	d.Risks = append(d.Risks, fmt.Sprintf("%s-%d: ", t.Name, index)+fmt.Sprintf(format, args...))
}

func (d *decision) broker(id int32, epoch int64) (*metadata.Broker, error) {
	b := d.image.Brokers[id]
	if b == nil {
		return nil, protocol.Errorf(kerr.BrokerIDNotRegistered, "broker %d is not registered", id)
	}
	if b.Epoch != epoch {
		return nil, protocol.Errorf(kerr.StaleBrokerEpoch, "another process has registered as node %d", id)
	}
	return b, nil
}

func (d *decision) setBrokerState(c *metadata.SetBrokerState) error {
	old, err := d.broker(c.Broker, c.Epoch)
	if err != nil || old.State == c.State || c.State == metadata.Stopping && old.State != metadata.Active {
		return err
	}
	b := *old
	b.State = c.State
	b.Stopped = old.State == metadata.Stopping && c.State == metadata.Fenced
	d.putBroker(b)
	d.eachReplica(b.ID, func(_ *metadata.Topic, _ int32, p *metadata.Partition) {
		// A stopping broker leaves only if another member can lead; otherwise it serves to the last.
		if c.State == metadata.Fenced || c.State == metadata.Stopping && d.successor(*p) != metadata.NoLeader {
			d.leave(p, b.ID)
		}
	})
	return nil
}

// unregister forgets a broker that has stopped for good, so that new topics are no longer placed on it.
func (d *decision) unregister(id int32) error {
	b := d.image.Brokers[id]
	if b == nil {
		return protocol.Errorf(kerr.BrokerIDNotRegistered, "broker %d is not registered", id)
	}
	if b.State != metadata.Fenced {
		return protocol.Errorf(kerr.InvalidRequest, "broker %d is still running; stop it first", id)
	}
	for _, t := range d.image.Topics {
		for i, p := range t.Partitions {
			if slices.Contains(p.Replicas, id) {
				return protocol.Errorf(kerr.InvalidRequest, "broker %d is still a replica of %s-%d; reassign its partitions first", id, t.Name, i)
			}
		}
	}
	d.emit(metadata.Record{RemoveBroker: &id})
	return nil
}
