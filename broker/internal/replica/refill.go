package replica

// A follower whose leader has replaced its log fetches the new one beside the old, so that it holds a whole log at every moment.
//
// Its fetches state the end of the new log, and the leader takes it into the ISR once that is the high watermark. So it sends no fetch
// from there before the new log is in place.

import (
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/fetch"
	"github.com/kmirror/kmirror/broker/internal/replication"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/storage"
)

// A refill is a follower's new log. Only the follower's handler uses it while the follower fetches.
type refill struct {
	staged *storage.Replacement // Nil unless one is under way.
	// expectedBytes must fit on the disk before the next begins.
	expectedBytes int64
}

func (r *refill) abandon() {
	if r.staged != nil {
		r.staged.Discard()
		r.staged = nil
	}
}

// mustRefill reports whether a response shows that none of our log can stay, although the leader has records to take its place.
// A replica that the controller takes to hold the leader's records must leave first, which truncate sees to.
func (f *follower) mustRefill(r fetch.Result) bool {
	if r.Err != nil || r.Diverging == nil || r.HighWatermark <= r.LogStartOffset {
		return false
	}
	log := f.p.log
	o := log.Offsets()
	ours := replication.FollowerLog{Epochs: log, Start: o.Start, End: o.End}
	offset, _ := replication.Truncation(ours, replication.Divergence{Epoch: r.Diverging.Epoch, End: r.Diverging.EndOffset})
	nothingStays := o.Start < o.End && offset <= max(o.Start, r.LogStartOffset)
	f.p.mu.Lock()
	defer f.p.mu.Unlock()
	return nothingStays && log.LastEpoch() < f.riskEpoch && !slices.Contains(f.p.meta.Candidates(), f.p.set.opts.NodeID)
}

// handleRefill is handle for a follower that fills a new log. No failure of that one takes the old one offline.
func (f *follower) handleRefill(r fetch.Result) fetch.Next {
	outOfRange := errors.Is(r.Err, kerr.OffsetOutOfRange)
	if r.Err != nil && !outOfRange {
		return fetch.Next{Position: f.position(), Backoff: true}
	}
	var whole bool
	var err error
	switch {
	case f.refill.staged == nil:
		err = f.beginRefill(r.LogStartOffset)
	case r.Diverging != nil, r.HighWatermark <= r.LogStartOffset && !outOfRange: // The leader's log has been cut or emptied.
		f.refill.abandon()
	default:
		whole, err = f.fill(r)
	}
	if err != nil {
		f.refillFailed(err)
	} else if whole {
		f.p.set.refills.Go(f.finishRefill)
		return fetch.Next{Drop: true}
	}
	return fetch.Next{Position: f.position(), Backoff: err != nil || outOfRange}
}

func (f *follower) beginRefill(leaderStart int64) error {
	staged, err := f.p.log.NewReplacement(f.refill.expectedBytes)
	if err != nil {
		return err
	}
	f.refill.staged = staged
	return staged.Log().AdvanceStart(leaderStart)
}

// fill takes in a response, and reports whether the new log then reaches the leader's high watermark.
func (f *follower) fill(r fetch.Result) (whole bool, err error) {
	staged := f.refill.staged
	if r.LogStartOffset > staged.Log().Offsets().Start {
		if err := staged.Log().AdvanceStart(r.LogStartOffset); err != nil {
			return false, err
		}
	}
	committed := 0 // In bytes. Sealing takes all of the new log for committed.
	for b := range batch.All(r.Batches) {
		if b.BaseOffset() < r.HighWatermark {
			committed += len(b)
		}
	}
	if committed == 0 {
		return false, nil
	}
	if err := staged.AppendAt(r.Batches[:committed], storage.KeepEpoch, time.Now()); err != nil {
		return false, err
	}
	return staged.Log().Offsets().End >= r.HighWatermark, nil
}

func (f *follower) refillFailed(err error) {
	if staged := f.refill.staged; staged != nil && errors.Is(err, storage.ErrNoRoom) {
		f.refill.expectedBytes = staged.Log().Size() + staged.Log().Size()/4
	}
	f.refill.abandon()
	if f.lastError == "" {
		f.lastError = err.Error()
		f.p.logger().Warn("cannot fetch the leader's new log yet, and keeping the old one", "error", err)
	}
}

// finishRefill puts the new log in place, unless the follower has ended meanwhile. Either way the replica then follows again.
func (f *follower) finishRefill() {
	s := f.p.set
	s.applying.Lock()
	staged := f.refill.staged
	f.refill.staged = nil
	s.applying.Unlock()
	if staged == nil {
		return
	}
	defer staged.Discard()
	err := staged.Seal() // It is slow, so nothing is held.
	s.applying.Lock()
	defer s.applying.Unlock()
	if f.p.following != f {
		return
	}
	f.p.unfollow()
	if err == nil {
		err = staged.Install()
	}
	if err != nil {
		f.refillFailed(err)
		f.p.refollow()
		return
	}
	s.swapReplaced(f.p)
}

// swapReplaced puts a new Partition in the place of one whose log has been replaced. It needs applying.
func (s *Set) swapReplaced(p *Partition) {
	old := s.state.Load()
	t := *old.topics[p.id.Topic]
	t.partitions = slices.Clone(t.partitions)
	opened := s.reopenReplaced(p, t.config)
	t.partitions[p.id.Index] = opened
	opened.update(old.image, t.meta, t.config)
	next := &state{image: old.image, topics: maps.Clone(old.topics)}
	next.topics[p.id.Topic] = &t
	s.state.Store(next)
}
