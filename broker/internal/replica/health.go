package replica

// This file takes a replica offline when its log cannot be written or is damaged, and brings it back.

import (
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/storage"
)

const (
	// restoreInterval spaces the attempts to bring offline replicas back.
	restoreInterval = time.Second
	// refollowInterval spaces the fetches of a follower that has no room. They tell it what its leader has deleted.
	refollowInterval = 5 * time.Second
)

// offlineReplicas lists the partitions whose failure is set. Its lock is taken last.
type offlineReplicas struct {
	mu         sync.Mutex
	partitions map[*Partition]bool
	full       map[*storage.Dir]bool // The directories whose lack of room has been logged.
}

// add reports whether the failure is news. One full disk fails any number of replicas.
func (o *offlineReplicas) add(p *Partition, cause error) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.partitions == nil {
		o.partitions = map[*Partition]bool{}
		o.full = map[*storage.Dir]bool{}
	}
	o.partitions[p] = true
	if !errors.Is(cause, storage.ErrNoRoom) {
		return true
	}
	known := o.full[p.dir]
	o.full[p.dir] = true
	return !known
}

// remove reports whether the end of the failure is news.
func (o *offlineReplicas) remove(p *Partition, cause error) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	delete(o.partitions, p)
	if !errors.Is(cause, storage.ErrNoRoom) {
		return true
	}
	known := o.full[p.dir]
	delete(o.full, p.dir)
	return known
}

func (o *offlineReplicas) list() []*Partition {
	o.mu.Lock()
	defer o.mu.Unlock()
	return slices.Collect(maps.Keys(o.partitions))
}

// Failure says why the replica is offline, or is nil.
func (p *Partition) Failure() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.failure
}

// checked passes on the outcome of some work on the log, and takes the replica offline if the log has failed.
func (p *Partition) checked(err error) error {
	if err != nil {
		p.checkLog()
	}
	return err
}

// checkedAppend is checked for an append. A replica that has no room for it makes way for one that has.
func (p *Partition) checkedAppend(err error) error {
	if errors.Is(err, storage.ErrNoRoom) {
		p.fail(err)
	}
	return p.checked(err)
}

// checkLog takes the replica offline if its log has failed.
func (p *Partition) checkLog() {
	if err := p.logFault(); err != nil {
		p.fail(err)
	}
}

// logFault is what is wrong with the open log now, if anything.
func (p *Partition) logFault() error {
	if err := p.log.Err(); err != nil {
		return err
	}
	if damage := p.log.Damage(); len(damage) > 0 {
		return damage[0].Cause
	}
	return nil
}

func (p *Partition) fail(cause error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.failure != nil {
		return
	}
	p.failure = cause
	if p.set.offline.add(p, cause) {
		p.logger().Error("a replica is offline until its log works again", "error", cause)
	}
	p.reportHealth()
}

// reportHealth tells the controller whether the replica is offline. It needs mu.
func (p *Partition) reportHealth() {
	if p.failure != nil {
		p.set.outbox.send(p.leaveISR(true), nil)
		return
	}
	restore := &metadata.RestoreReplica{PartitionID: p.id, Broker: p.set.opts.NodeID, BrokerEpoch: p.set.opts.BrokerEpoch}
	p.set.outbox.send(metadata.Change{RestoreReplica: restore}, nil)
}

func (p *Partition) leaveISR(failed bool) metadata.Change {
	return metadata.Change{LeaveISR: &metadata.LeaveISR{
		PartitionID: p.id, Broker: p.set.opts.NodeID, BrokerEpoch: p.set.opts.BrokerEpoch,
		Failed: failed, Unreadable: failed && p.log == nil,
	}}
}

// restore brings back the offline replicas whose trouble has passed.
func (s *Set) restore() {
	offline := s.offline.list()
	if len(offline) == 0 {
		return
	}
	room := map[*storage.Dir]error{}
	for _, dir := range s.opts.Dirs {
		room[dir] = dir.Room()
	}
	var unopened []*Partition
	for _, p := range offline {
		if p.log == nil {
			if !errors.Is(p.Failure(), storage.ErrDamaged) || p.setAside() {
				unopened = append(unopened, p)
			}
			continue
		}
		if p.log.Revive() != nil {
			continue
		}
		p.mu.Lock()
		lacksRoom := room[p.dir] != nil && !p.config.log.Essential && errors.Is(p.failure, storage.ErrNoRoom)
		p.mu.Unlock()
		if !lacksRoom && p.logFault() == nil {
			p.clearFailure()
		}
		s.resumeFollowing(p, lacksRoom)
	}
	s.reopen(unopened)
}

func (p *Partition) clearFailure() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.set.offline.remove(p, p.failure) {
		p.logger().Info("a replica is back online", "after", p.failure)
	}
	p.failure = nil
	p.departure.Store(nil)
	p.reportHealth()
}

// resumeFollowing makes a follower fetch again if a failure has stopped it.
func (s *Set) resumeFollowing(p *Partition, lacksRoom bool) {
	s.applying.Lock()
	defer s.applying.Unlock()
	f := p.following
	if f == nil || !f.dropped.Load() || lacksRoom && time.Since(f.began) < refollowInterval {
		return
	}
	p.unfollow()
	p.refollow()
}

// reopen tries again to open some logs, and puts a new Partition in the place of each that does.
func (s *Set) reopen(unopened []*Partition) {
	if len(unopened) == 0 {
		return
	}
	s.applying.Lock()
	defer s.applying.Unlock()
	old := s.state.Load()
	next := &state{image: old.image, topics: maps.Clone(old.topics)}
	for _, p := range unopened {
		if !s.holds(p) {
			continue
		}
		t := next.topics[p.id.Topic]
		log, err := p.dir.Open(logID(p.id), t.config.log)
		if err != nil {
			p.mu.Lock()
			p.failure = p.cannotOpen(err)
			p.mu.Unlock()
			continue
		}
		if t == old.topics[p.id.Topic] {
			t = &topic{meta: t.meta, config: t.config, partitions: slices.Clone(t.partitions)}
			next.topics[p.id.Topic] = t
		}
		opened := &Partition{set: s, id: p.id, dir: p.dir, log: log, meta: &s.noMeta}
		opened.checkLog()
		opened.update(next.image, t.meta, t.config)
		t.partitions[p.id.Index] = opened
		s.offline.remove(p, nil)
		defer p.stop() // Its watchers then look for the new one.
		p.logger().Info("a log that could not be opened is open")
	}
	s.state.Store(next)
}

func (p *Partition) cannotOpen(err error) error {
	return protocol.Errorf(kerr.KafkaStorageError, "the log of %s cannot be opened: %w", p.id, err)
}

// holds reports whether p is still our replica of its partition.
func (s *Set) holds(p *Partition) bool {
	current, _ := s.Partition(p.id.Topic, p.id.Index)
	return current == p
}
