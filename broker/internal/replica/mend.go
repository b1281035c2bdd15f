package replica

// This file mends a damaged log from a sound copy. Nothing is cut or moved aside unless a sound replica leads, or
// an operator asks for it.

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/internal/replication"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/storage"
)

const (
	// copyBytes is about how much of another replica's log one read asks for.
	copyBytes = 1 << 20
	// mendRest is how many times as long as a failed attempt took the next one waits, since it may read a whole segment.
	mendRest = 10
)

// A CopyRequest asks a replica, whatever its role, for batches that another has lost.
type CopyRequest struct {
	Partition metadata.PartitionID
	Offset    int64
	// Through is the end of the lost batches. A log that has taken another course before it is no copy of them.
	Through metadata.EpochEnd
}

// A CopyReader sends a CopyRequest to a broker.
type CopyReader func(ctx context.Context, broker int32, req CopyRequest) ([]byte, error)

// ReadCopy answers a CopyRequest with whole batches, from the one that holds its offset or the next after it.
func (s *Set) ReadCopy(req CopyRequest) ([]byte, error) {
	p, err := s.opened(req.Partition)
	if err != nil {
		return nil, err
	}
	batches, err := p.readBatches(req.Offset, p.log.Offsets().End, copyBytes)
	if err == nil && !replication.Holds(p.log, req.Through) {
		return nil, protocol.Errorf(kerr.OffsetOutOfRange, "broker %d does not hold %s up to offset %d", s.opts.NodeID, p.id, req.Through.End)
	}
	return batches, err
}

// opened returns our replica of this very creation of a partition, if its log is open.
func (s *Set) opened(id metadata.PartitionID) (*Partition, error) {
	p, err := s.Partition(id.Topic, id.Index)
	switch {
	case err != nil:
		return nil, err
	case p.id != id:
		return nil, metadata.UnknownTopic(id.Topic)
	case p.log == nil:
		return nil, p.Failure()
	}
	return p, nil
}

func (p *Partition) readBatches(offset, limit int64, maxBytes int) ([]byte, error) {
	slice, err := p.log.Read(offset, limit, maxBytes, true)
	if err != nil {
		return nil, p.checked(err)
	}
	defer slice.Release()
	return slice.AppendTo(nil)
}

// Mend tries to mend each damaged log from the other replicas. Calls must not overlap.
func (s *Set) Mend(ctx context.Context, read CopyReader) {
	for _, p := range s.offline.list() {
		if p.log == nil || time.Now().Before(p.nextMend) {
			continue
		}
		began := time.Now()
		for _, d := range p.log.Damage() {
			if p.mendFromReplicas(ctx, d, read) {
				break
			}
		}
		if len(p.log.Damage()) > 0 {
			p.nextMend = time.Now().Add(mendRest * time.Since(began))
		}
	}
}

// mendFromReplicas reports whether it has discarded the whole log.
func (p *Partition) mendFromReplicas(ctx context.Context, d storage.Damage, read CopyReader) (discarded bool) {
	p.mu.Lock()
	meta := *p.meta
	p.mu.Unlock()
	through := metadata.EpochEnd{Epoch: p.log.EpochAt(d.EndOffset - 1), End: d.EndOffset}
	brokers := p.set.state.Load().image.Brokers
	leaderFailed := false
	for _, broker := range slices.Concat(meta.ISR, metadata.Without(meta.Replicas, meta.ISR...)) {
		if broker == p.set.opts.NodeID || !brokers[broker].Serving() {
			continue
		}
		err := p.mend(d, "broker", broker, func(offset int64) ([]byte, error) {
			return read(ctx, broker, CopyRequest{Partition: p.id, Offset: offset, Through: through})
		})
		if err == nil {
			return false
		}
		leaderFailed = leaderFailed || broker == meta.Leader && errors.Is(err, storage.ErrMismatch)
	}
	return leaderFailed && p.discard()
}

// mend replaces a damaged range. The log names the copy by kind and name.
func (p *Partition) mend(d storage.Damage, kind string, name any, read func(offset int64) ([]byte, error)) error {
	if err := p.log.Mend(d, read); err != nil {
		p.logger().Debug("cannot mend a log from a copy", kind, name, "error", err)
		return err
	}
	p.logger().Warn("mended a damaged log", kind, name, "from", d.StartOffset, "to", d.EndOffset-1, "damage", d.Cause)
	return nil
}

// hasSoundLeader reports whether another broker leads, and its log is not known to be at fault.
func (p *Partition) hasSoundLeader() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	leader := p.meta.Leader
	return leader != metadata.NoLeader && leader != p.set.opts.NodeID && !slices.Contains(p.meta.Offline, leader)
}

// discard saves a log that cannot be mended in place, and empties it to fetch it again. It reports whether it did.
func (p *Partition) discard() bool {
	s := p.set
	s.applying.Lock()
	defer s.applying.Unlock()
	if !s.holds(p) || !p.hasSoundLeader() || !p.mayDiscard() {
		return false
	}
	p.unfollow()
	defer p.refollow()
	saved, err := p.log.ResetSaving(0, time.Now())
	if err != nil {
		s.report(p, "saving a damaged log", err)
		return false
	}
	p.logger().Warn("fetching a damaged log afresh", "saved", saved)
	p.departure.Store(nil)
	return true
}

// setAside moves a damaged log that does not open under truncated/, if a sound replica leads or an operator has given
// the log up. It reports whether it did.
func (p *Partition) setAside() bool {
	cause := "it is damaged, and is fetched afresh from its leader: "
	if p.givenUp() {
		cause = "it is damaged, and an unclean election has given it up: "
	} else if !p.hasSoundLeader() || !p.mayDiscard() {
		return false
	}
	if err := p.dir.Disown(logID(p.id), cause+p.Failure().Error()); err != nil {
		p.logger().Error("cannot move a damaged log aside", "error", err)
		return false
	}
	return true
}

// givenUp reports whether we are the only replica, and an unclean election began this leader epoch. A restart begins
// another, so an earlier election never counts.
func (p *Partition) givenUp() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	m := *p.meta
	return len(m.Replicas) == 1 && m.Leader == p.set.opts.NodeID && m.RiskEpoch > 0 && m.RiskEpoch == m.LeaderEpoch
}

// DamagedLeads lists this broker's leaderships whose logs are damaged.
func (s *Set) DamagedLeads() []*Lead {
	var leads []*Lead
	for _, p := range s.offline.list() {
		if lead, err := p.Lead(AnyEpoch); err == nil && len(lead.Damage()) > 0 {
			leads = append(leads, lead)
		}
	}
	return leads
}

// Damage lists the ranges of the log that cannot be read.
func (l *Lead) Damage() []storage.Damage { return l.p.log.Damage() }

// Mend replaces a damaged range of the log with batches from a copy outside the cluster, which origin names. read returns
// whole batches, from the one that holds an offset or the next after it. After an error the log is as it was.
func (l *Lead) Mend(d storage.Damage, origin string, read func(offset int64) ([]byte, error)) error {
	return l.p.mend(d, "origin", origin, read)
}
