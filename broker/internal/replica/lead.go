package replica

import (
	"context"
	"errors"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/internal/replication"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/protocol/budget"
	"github.com/kmirror/kmirror/storage"
)

// A Lead is a broker's leadership of a partition for one leader epoch. Once the epoch has ended, its writes
// and waits fail with NOT_LEADER_OR_FOLLOWER. It is safe for concurrent use.
type Lead struct {
	p      *Partition
	epoch  int32
	ctx    context.Context
	cancel context.CancelCauseFunc

	core *replication.Leader // Guarded by p.mu.
	// cut is set once the log has been cut in this epoch. Followers find the cut by the epoch of the next
	// batch, so there must be none until a new epoch has begun. Guarded by p.writing.
	cut bool
}

// ID names the partition.
func (l *Lead) ID() metadata.PartitionID { return l.p.id }

// Epoch is the leader epoch.
func (l *Lead) Epoch() int32 { return l.epoch }

// Context ends with the epoch.
func (l *Lead) Context() context.Context { return l.ctx }

// Log returns the log, for reading only.
func (l *Lead) Log() *storage.Log { return l.p.log }

// Offsets gives the log's start, last stable offset, high watermark and end.
func (l *Lead) Offsets() storage.Offsets { return l.p.log.Offsets() }

// Bounds gives the log's start and end.
func (l *Lead) Bounds() (start, end int64) {
	o := l.Offsets()
	return o.Start, o.End
}

// ReadOnly reports whether the partition is read-only.
func (l *Lead) ReadOnly() bool {
	l.p.mu.Lock()
	defer l.p.mu.Unlock()
	return l.p.readOnly != nil
}

// Settled reports whether the high watermark has reached whatever an earlier leader may have given out.
func (l *Lead) Settled() bool {
	l.p.mu.Lock()
	defer l.p.mu.Unlock()
	return l.core.Settled(l.Offsets().HighWatermark)
}

// Err is NOT_LEADER_OR_FOLLOWER once the epoch has ended. What was read before it returns nil was the leader's.
func (l *Lead) Err() error {
	if l.ctx.Err() != nil {
		return l.p.notLeader()
	}
	return nil
}

// ReadBatches returns about maxBytes of whole batches, from the one that holds offset or the next after it,
// up to the log's end. It returns at least one if there is any.
func (l *Lead) ReadBatches(offset int64, maxBytes int) ([]byte, error) {
	batches, err := l.p.readBatches(offset, l.Offsets().End, maxBytes)
	return batches, errors.Join(l.Err(), err)
}

// write runs f, which changes the log, while the epoch lasts and readOnly stays as it is.
func (l *Lead) write(f func(p *Partition, now time.Time) error) error {
	p := l.p
	p.writing.Lock()
	defer p.writing.Unlock()
	if l.ctx.Err() != nil || l.cut {
		return p.notLeader()
	}
	now := time.Now()
	p.mu.Lock()
	l.core.Appending(l.Offsets().End, now)
	p.mu.Unlock()
	err := p.checked(f(p, now))
	p.mu.Lock()
	p.advance()
	p.mu.Unlock()
	return err
}

// refusal is a read-only partition's answer to a client's write. It needs writing or mu.
func (p *Partition) refusal() error {
	switch {
	case p.readOnly == nil:
		return nil
	case p.readOnly.Ending:
		return protocol.Errorf(kerr.NotLeaderForPartition, "%s is about to become writable; try again", p.id)
	}
	return p.readOnly.Refusal(p.id.Topic)
}

// shortOfReplicas describes an ISR that is too small for acks=all. It needs writing or mu.
func (p *Partition) shortOfReplicas(code *kerr.Error) error {
	// As in Kafka, a topic with fewer replicas than min.insync.replicas needs only all that it has.
	if need := min(p.config.minISR, len(p.meta.Replicas)); len(p.meta.ISR) < need {
		return protocol.Errorf(code, "%s has %d in-sync replica(s), and min.insync.replicas asks for %d", p.id, len(p.meta.ISR), need)
	}
	return nil
}

// Admit checks a client's records against the topic's settings and readOnly, and returns the batch for Produce.
func (l *Lead) Admit(records []byte, memory *budget.Budget) (batch.Batch, error) {
	l.p.mu.Lock()
	rules := l.p.config.rules
	err := l.p.refusal()
	l.p.mu.Unlock()
	if err == nil {
		err = l.p.closure()
	}
	if err != nil {
		return nil, err
	}
	rules.Memory = memory
	return batch.Admit(records, rules, time.Now())
}

// Produce appends a client's batch. If all is set, it needs enough in-sync replicas.
func (l *Lead) Produce(b batch.Batch, all bool) (done storage.Appended, err error) {
	err = l.write(func(p *Partition, now time.Time) error {
		if err := p.refusal(); err != nil {
			return err
		}
		if err := p.closure(); err != nil && !p.endsTransaction(b) {
			return err
		}
		if err := p.shortOfReplicas(kerr.NotEnoughReplicas); err != nil && all {
			return err
		}
		done, err = p.log.Append(b, l.epoch, now)
		if err == nil && all && p.set.durable && len(p.meta.ISR) == 1 {
			p.set.ackSyncs.add(p) // So that it shares the sync for whichever write is waited for first.
		}
		return p.checkedAppend(err)
	})
	return done, err
}

// AppendOwn appends a batch that the broker made, and returns its base offset.
func (l *Lead) AppendOwn(b batch.Batch) (int64, error) {
	done, err := l.Produce(b, true)
	return done.BaseOffset, err
}

// await returns once done, which runs with the partition locked, reports true or fails.
func (l *Lead) await(ctx context.Context, done func(p *Partition) (bool, error)) error {
	for p := l.p; ; {
		p.mu.Lock()
		finished := false
		err := l.Err()
		if err == nil {
			finished, err = done(p)
		}
		if finished || err != nil {
			p.mu.Unlock()
			return err
		}
		changed := p.changed.Changed()
		p.mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
			return protocol.Errorf(kerr.RequestTimedOut, "the replicas of %s did not catch up in time: %w", p.id, ctx.Err())
		}
	}
}

// AwaitReplicated returns once the log up to end may be acknowledged: the high watermark has reached end, and the
// records are on a second replica or on disk. It fails if too few replicas are in sync for that.
func (l *Lead) AwaitReplicated(ctx context.Context, end int64) error {
	return l.await(ctx, func(p *Partition) (bool, error) {
		committed := l.Offsets().HighWatermark >= end
		if !committed || !p.config.holdsHighWatermark {
			if err := p.shortOfReplicas(kerr.NotEnoughReplicasAfterAppend); err != nil {
				return false, err
			}
		}
		if !committed {
			return false, nil
		}
		return l.durable(end)
	})
}

// DeleteRecords moves the log's start up to offset for a client, where -1 stands for the high watermark.
// It returns the new start.
func (l *Lead) DeleteRecords(offset int64) (start int64, err error) {
	err = l.write(func(p *Partition, _ time.Time) error {
		o := l.Offsets()
		if offset == -1 {
			offset = o.HighWatermark
		}
		start = max(offset, o.Start)
		switch {
		case p.readOnly != nil:
			return p.refusal()
		case p.closure() != nil:
			return p.closure()
		case !p.config.log.Delete:
			return protocol.Errorf(kerr.PolicyViolation, "records of %s cannot be deleted, since its cleanup.policy lacks delete", p.id)
		case offset < 0 || offset > o.HighWatermark:
			return protocol.Errorf(kerr.OffsetOutOfRange, "offset %d of %s is not from 0 to the high watermark, %d", offset, p.id, o.HighWatermark)
		}
		return p.log.AdvanceStart(start)
	})
	return start, err
}

// AwaitStart returns once every in-sync replica's log starts at start or later.
func (l *Lead) AwaitStart(ctx context.Context, start int64) error {
	return l.await(ctx, func(*Partition) (bool, error) { return l.core.LowWatermark(start) >= start, nil })
}

// Fetched takes in a follower's fetch, and reports whether the follower's log diverges from ours.
func (l *Lead) Fetched(req replication.Fetch) (replication.Divergence, bool) {
	p := l.p
	now := time.Now()
	p.mu.Lock()
	defer p.mu.Unlock()
	before := l.Offsets()
	replicated := l.core.Replicated(before.End)
	low := l.core.LowWatermark(before.Start)
	d, diverges := l.core.Fetched(req, p.log, before.End, now)
	if p.lead == l {
		// Telling watchers of a fetch that changed nothing would wake the very session that made it.
		if l.core.Replicated(before.End) != replicated || l.core.LowWatermark(before.Start) != low {
			p.advance()
		}
		if len(p.meta.ISR) < len(p.meta.Replicas) {
			l.review(p.set.state.Load().image, now)
		}
	}
	return d, diverges
}

// review asks the controller for the change of ISR that is due, if any. It needs mu.
func (l *Lead) review(image *metadata.Image, now time.Time) {
	s := l.p.set
	o := l.Offsets()
	proposal, due := l.core.Propose(replication.View{
		Log: l.p.log, End: o.End, HighWatermark: o.HighWatermark, Brokers: image.Brokers, MaxLag: s.maxLag, Now: now,
	})
	if !due {
		return
	}
	if dropped := metadata.Without(l.p.meta.ISR, proposal.ISR...); len(dropped) > 0 {
		s.opts.Logger.Warn("replicas have fallen out of sync", "topic", l.p.id.Topic, "partition", l.p.id.Index, "brokers", dropped)
	}
	s.outbox.send(metadata.Change{AlterPartition: &metadata.AlterPartition{
		Leadership: l.leadership(), Epoch: proposal.Epoch, ISR: proposal.ISR, Joining: proposal.Joining, Eligibility: proposal.Eligibility,
	}}, nil)
}

func (l *Lead) leadership() metadata.Leadership {
	return metadata.Leadership{PartitionID: l.p.id, LeaderEpoch: l.epoch}
}
