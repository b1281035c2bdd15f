package replica

// The methods here are for the owner of a read-only partition.

import (
	"context"
	"errors"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/storage"
)

// writeAsOwner is write for a partition that must be read-only.
func (l *Lead) writeAsOwner(f func(p *Partition, now time.Time) error) error {
	return l.write(func(p *Partition, now time.Time) error {
		if p.readOnly == nil {
			return protocol.Errorf(kerr.InvalidRequest, "%s is not read-only, so only producers write to it", p.id)
		}
		return f(p, now)
	})
}

// AppendAt appends whole batches to a read-only partition at their own offsets, which may leave gaps.
// It checks their CRCs, and stamps them in place with the leader epoch.
func (l *Lead) AppendAt(batches []byte) error {
	return l.writeAsOwner(func(p *Partition, now time.Time) error {
		return p.checkedAppend(p.log.AppendAt(batches, l.epoch, now))
	})
}

// AdvanceStart durably moves a read-only partition's start up. Beyond the end, it leaves an empty log there.
// Within the log, it stops at what a Restriction holds.
func (l *Lead) AdvanceStart(offset int64) error {
	return l.writeAsOwner(func(p *Partition, _ time.Time) error {
		if offset <= l.Offsets().End {
			return p.log.AdvanceStart(min(offset, p.heldFrom()))
		}
		return p.log.AdvanceStart(offset)
	})
}

// AbortOpenTxns ends each open transaction of a read-only partition with an ABORT marker that has the
// producer's last epochs. It returns their producer ids.
func (l *Lead) AbortOpenTxns() (aborted []int64, err error) {
	err = l.writeAsOwner(func(p *Partition, now time.Time) error {
		for _, producer := range p.log.TransactionalProducers() {
			if producer.TxnFirstOffset < 0 {
				continue
			}
			marker := batch.Marker{ProducerID: producer.ID, ProducerEpoch: producer.Epoch, CoordinatorEpoch: max(producer.CoordinatorEpoch, 0)}
			if _, err := p.log.Append(batch.BuildMarker(marker, now.UnixMilli()), l.epoch, now); err != nil {
				return err
			}
			aborted = append(aborted, producer.ID)
		}
		return nil
	})
	return aborted, err
}

// AwaitISR returns once every member of the ISR, whatever its size, has confirmed in this epoch that it holds the
// whole log and nothing else, and the high watermark has reached the log's end. Below min.insync.replicas, replicas
// that lack some of the log stop being eligible first.
func (l *Lead) AwaitISR(ctx context.Context) error {
	return l.await(ctx, func(*Partition) (bool, error) {
		l.commit()
		o := l.Offsets()
		return l.core.Replicated(o.End) >= o.End && o.HighWatermark >= o.End, nil
	})
}

// CommitSoon is AwaitISR without the wait.
func (l *Lead) CommitSoon() {
	l.SyncSoon()
	l.p.mu.Lock()
	defer l.p.mu.Unlock()
	if l.Err() == nil {
		l.commit()
	}
}

// commit needs mu.
func (l *Lead) commit() {
	l.core.Commit(l.Offsets().End)
	l.review(l.p.set.state.Load().image, time.Now())
}

// Cut saves a read-only partition's batches that do not end at or below offset under truncated/, and removes
// them. Below the start, it leaves an empty log at offset. It returns the directory of the saved files, or "" if
// there were no such batches. Followers find the cut by epoch, so Cut begins a new one, which ends this Lead.
//
// If there is no room to save the batches, nothing has changed and the Lead goes on. After any other error the cut
// may have happened. Either way nothing is lost, and the caller may look at the log and try again.
func (l *Lead) Cut(ctx context.Context, offset int64) (saved string, err error) {
	err = l.writeAsOwner(func(p *Partition, now time.Time) error {
		saved, err = p.log.Cut(offset, now)
		if saved == "" && errors.Is(err, storage.ErrNoRoom) {
			return err
		}
		l.cut = true
		// Through the outbox, so that the partition does not stay stuck if the caller gives up.
		p.set.outbox.send(metadata.Change{RaiseEpoch: &metadata.RaiseEpoch{Leadership: l.leadership()}}, nil)
		return err
	})
	if err != nil {
		return saved, err
	}
	select {
	case <-l.ctx.Done():
		return saved, nil
	case <-ctx.Done():
		return saved, ctx.Err()
	}
}

// EpochRaise returns the change that begins a leader epoch of at least atLeast, and so ends this Lead. It is not due if the epoch
// is that high already.
func (l *Lead) EpochRaise(atLeast int32) (_ metadata.Change, due bool) {
	change := metadata.Change{RaiseEpoch: &metadata.RaiseEpoch{Leadership: l.leadership(), AtLeast: atLeast}}
	return change, l.epoch < min(atLeast, metadata.MaxRaisedEpoch)
}

// WritableChange returns the change that makes the partition writable, if its topic's ReadOnly is ending.
func (l *Lead) WritableChange(grace metadata.RetentionGrace) metadata.Change {
	change := &metadata.MakeWritable{Leadership: l.leadership()}
	if grace.Millis > 0 {
		change.Grace = &grace
	}
	return metadata.Change{MakeWritable: change}
}

// retainedFrom is where retention puts the log's start now. It needs writing or mu.
func (p *Partition) retainedFrom(now time.Time) int64 {
	if grace := p.meta.Grace; grace != nil {
		start := p.log.RetainedFrom(now.Add(-time.Duration(grace.Millis) * time.Millisecond))
		if start < grace.EndOffset {
			return start
		}
	}
	return p.log.RetainedFrom(now)
}
