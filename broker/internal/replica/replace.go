package replica

// The owner of a read-only partition can fill a new log beside the leader's, and put it in that one's place.
//
// The new log is written in the next leader epoch, so every follower diverges from it at its start and fetches all of it. It is
// installed only as that epoch begins, and only if the leader is then alone in the ISR. The followers keep the old log until they
// have the new one (refill.go), and lead with it if the leader is lost meanwhile.

import (
	"context"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/storage"
)

// A Replacement is a new log for a partition, which no client or follower sees before Install. It is safe for concurrent use.
type Replacement struct {
	lead   *Lead
	staged *storage.Replacement
}

// NewReplacement starts an empty replacement, which the caller must discard. The error wraps storage.ErrNoRoom unless expectedBytes fit.
func (l *Lead) NewReplacement(expectedBytes int64) (*Replacement, error) {
	if l.p.set.state.Load().image.Format < metadata.FormatEligibleReplicas {
		return nil, protocol.Errorf(kerr.UnsupportedVersion, "a log can be replaced only once every node has been upgraded")
	}
	staged, err := l.p.log.NewReplacement(expectedBytes)
	if err != nil {
		return nil, err
	}
	return &Replacement{lead: l, staged: staged}, nil
}

// Epoch is the leader epoch of every batch in the new log. The old log holds only earlier ones.
func (r *Replacement) Epoch() int32 { return r.lead.epoch + 1 }

// Bounds gives the new log's start and end.
func (r *Replacement) Bounds() (start, end int64) {
	o := r.staged.Log().Offsets()
	return o.Start, o.End
}

// Size is the number of bytes in the new log.
func (r *Replacement) Size() int64 { return r.staged.Log().Size() }

// AppendAt is Lead.AppendAt for the new log.
func (r *Replacement) AppendAt(batches []byte) error {
	return r.staged.AppendAt(batches, r.Epoch(), time.Now())
}

// AdvanceStart is Lead.AdvanceStart for the new log.
func (r *Replacement) AdvanceStart(offset int64) error { return r.staged.Log().AdvanceStart(offset) }

// ReadBatches is Lead.ReadBatches for the new log.
func (r *Replacement) ReadBatches(offset int64, maxBytes int) ([]byte, error) {
	log := r.staged.Log()
	slice, err := log.Read(offset, log.Offsets().End, maxBytes, true)
	if err != nil {
		return nil, err
	}
	defer slice.Release()
	return slice.AppendTo(nil)
}

// Discard deletes the new log, unless it has been installed.
func (r *Replacement) Discard() { r.staged.Discard() }

// Install puts the new log, which must not be empty, in the old one's place, and saves the old one under truncated/. The followers
// leave the ISR until they have fetched it.
//
// Unless sealing the new log fails, the Lead ends. The next one has either log, whole, and the epoch of its first batch tells which.
// Nothing is installed after Install has returned, and the replacement is then of no more use.
func (r *Replacement) Install(ctx context.Context) error {
	if err := r.staged.Seal(); err != nil {
		return err
	}
	l := r.lead
	err := l.writeAsOwner(func(p *Partition, _ time.Time) error {
		l.cut = true
		p.replacement = r
		p.set.outbox.send(metadata.Change{RaiseEpoch: &metadata.RaiseEpoch{Leadership: l.leadership(), Alone: true}}, nil)
		return nil
	})
	if err != nil {
		return err
	}
	select {
	case <-l.ctx.Done():
	case <-ctx.Done():
	}
	l.p.writing.Lock()
	defer l.p.writing.Unlock()
	if l.p.replacement == r {
		l.p.replacement = nil
	}
	return ctx.Err()
}

// installReplacement reports whether p's log has been replaced, as meta allows. P must then make way for a new Partition.
func (p *Partition) installReplacement(meta metadata.Partition) bool {
	p.writing.Lock()
	defer p.writing.Unlock()
	r := p.replacement
	if r == nil || meta.LeaderEpoch < r.Epoch() {
		return false
	}
	p.replacement = nil
	self := p.set.opts.NodeID
	alone := slices.Equal(meta.ISR, []int32{self}) && len(meta.ELR)+len(meta.LastKnownELR) == 0
	if meta.LeaderEpoch != r.Epoch() || meta.Leader != self || !alone || !meta.ReadOnly {
		return false
	}
	err := r.staged.Install()
	if err != nil {
		p.logger().Error("cannot replace a log by its new copy", "error", err)
	}
	return err == nil
}

// reopenReplaced returns the Partition that takes the place of one whose log has been replaced. It needs applying.
func (s *Set) reopenReplaced(old *Partition, c *config) *Partition {
	old.stop()
	s.offline.remove(old, nil)
	return s.openIn(old.dir, old.id, c)
}
