package pull

// This file handles a partition's fetch responses. It runs for every one, on the fetcher's goroutine.

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/fetch"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/protocol/batch"
)

// A fetchState is a partition's dealings with its fetcher. It is guarded by partition.mu.
type fetchState struct {
	// fetcher is nil while the partition is with none. Leader is the source's leader for which it was chosen. Both change only
	// under partition.placing as well, so either lock is enough to read them.
	fetcher *brokerFetcher
	leader  remote.Partition
	// outagesSeen is the fetcher's count of outages at the last response. If that has grown, the source may have changed unseen.
	outagesSeen uint64

	// last is the log's last batch.
	last lifecycle.LastBatch
	// mustRefetchLast is set when the source may have diverged unseen: after a leader change, an outage or an error. While it is set,
	// the fetch starts at the last batch and not after it, and nothing is appended until that batch has come back the same.
	// The check thus costs no request of its own.
	mustRefetchLast bool
	// stalled is set from when the source gives nothing of a lag until that has been looked into.
	stalled bool
	// flowing says that the last response was good. It implies a fetcher.
	flowing bool
	// misfits counts the responses in a row that did not fit the log.
	misfits int32
	// comparedWith is the source's leader against which the log has just been compared, until the partition next joins a fetcher.
	comparedWith *remote.Partition
	// doubtedGap is the last gap that the topic's policy does not explain. It is believed if the source shows it twice.
	doubtedGap sparse[lifecycle.Span]
	// preferred is the source broker from which the leader has told us to fetch, or nil. An error ends it.
	preferred *int32
	// lag is this partition's share of its fetcher's lag, and 0 without a fetcher.
	lag int64
}

// onFetch is the partition's fetch.Handler.
func (p *partition) onFetch(r fetch.Result) fetch.Next {
	p.mu.Lock()
	wasFlowing := p.fetch.flowing
	wasStale := p.progress.stale.get().IsSet()
	hadGap := p.progress.gap.get().Gap
	doubts := p.doubt.raised
	next, fresh, accepted := p.checkLocked(r)
	if accepted {
		p.mu.Unlock()
		err := p.write(fresh, r.LogStartOffset)
		p.mu.Lock()
		if err != nil {
			if spanOf(p.lead).End != p.marks.end { // Only the start could not be moved.
				p.resetMarksLocked()
			}
			next = p.retryLocked(err)
		} else {
			p.noteAppendedLocked(r, fresh)
		}
	}
	p.rest.Store(nil)
	stepMayBeDue := p.fetch.flowing != wasFlowing || p.maybeDiverged || p.progress.stale.get().IsSet() != wasStale ||
		p.progress.gap.get().Gap != hadGap || p.doubt.raised != doubts
	p.mu.Unlock()
	if r.Err != nil || r.PreferredReplica >= 0 {
		p.watcher.refreshMetadata(p.added.topic)
	}
	if stepMayBeDue {
		p.engine.scheduler.wake(p)
	}
	return next
}

// checkLocked returns what the fetcher is to do next and, if the response is accepted, the batches of it that are new.
func (p *partition) checkLocked(r fetch.Result) (next fetch.Next, fresh []byte, accepted bool) {
	if p.noticeOutageLocked() {
		return fetch.Next{Position: p.positionLocked()}, nil, false
	}
	tail := lifecycle.Tail{Log: spanOf(p.lead), Last: p.fetch.last, MustRefetchLast: p.fetch.mustRefetchLast}
	response := lifecycle.Response{
		Err:           r.Err,
		Diverging:     r.Diverging != nil,
		Throttled:     r.Throttled,
		LogStart:      r.LogStartOffset,
		HighWatermark: r.HighWatermark,
		Batches:       r.Batches,
	}
	if err := response.Impossible(tail.Log.End); err != nil {
		r.Err = err
		response.Err = err
	}
	if r.Err != nil {
		p.fetch.preferred = nil
	} else if p.isRedirectedLocked(r) {
		return fetch.Next{Position: r.Position, Backoff: true}, nil, false
	}
	verdict, fresh := lifecycle.CheckFetch(tail, response)
	switch verdict {
	case lifecycle.FetchMayHaveDiverged:
		p.stopFlowingLocked()
		if errors.Is(r.Err, batch.ErrOldFormat) {
			p.fatal.set(lifecycle.OldFormat(r.Err, time.Now()))
		}
		p.maybeDiverged = true
		p.fetch.misfits++
		return fetch.Next{Drop: true}, nil, false
	case lifecycle.FetchFailed:
		return p.retryLocked(remote.Blame(fmt.Errorf("fetch from source broker %d: %w", p.fetch.leader.Leader, r.Err))), nil, false
	case lifecycle.FetchThrottled:
		p.freezeCaughtUpLocked()
		return fetch.Next{Position: r.Position, Backoff: true}, nil, false
	case lifecycle.FetchAgain:
		return fetch.Next{Position: r.Position}, nil, false
	}
	if err := p.checkGapLocked(fresh, tail.Log.End); err != nil {
		return p.retryLocked(remote.Blame(err)), nil, false
	}
	if p.noticeStaleLocked(fresh) {
		p.freezeCaughtUpLocked()
		return fetch.Next{Position: p.positionLocked(), Backoff: true}, nil, false // Not r.Position, which lies past the batches.
	}
	p.confirmLocked(r.Batches)
	p.fetch.mustRefetchLast = false
	return fetch.Next{Position: r.Position}, fresh, true
}

// isRedirectedLocked takes in a response that names another broker in place of records.
func (p *partition) isRedirectedLocked(r fetch.Result) bool {
	if r.PreferredReplica < 0 || r.PreferredReplica == p.fetch.leader.Leader && p.fetch.preferred == nil || len(r.Batches) > 0 {
		return false
	}
	p.freezeCaughtUpLocked()
	p.fetch.preferred = new(r.PreferredReplica)
	return true
}

// checkGapLocked refuses a gap in a topic that is not compacted the first time that it is seen, since a batch's offset has no checksum.
// The second time it is the source's, and is reported. Later ones are taken for more of the same.
func (p *partition) checkGapLocked(batches []byte, end int64) error {
	if p.settings.Compacted || p.progress.gap.get().Gap {
		return nil
	}
	gap := lifecycle.UnexplainedGap(batches, end)
	switch {
	case gap.Empty():
	case gap == p.fetch.doubtedGap.get():
		p.progress.gap.set(lifecycle.LostRange{StartOffset: gap.Start, EndOffset: gap.End, FoundMillis: time.Now().UnixMilli(), Gap: true})
	default:
		p.fetch.doubtedGap.set(gap)
		const format = "%w: the source's answer lacks offsets %d to %d, although its topic is not compacted"
		return fmt.Errorf(format, batch.ErrCorrupt, gap.Start, gap.End-1)
	}
	return nil
}

// noticeOutageLocked reports whether the response must be dropped, because it is the first since the fetcher lost its source broker
// and does not begin with our last batch.
func (p *partition) noticeOutageLocked() bool {
	outages := p.fetch.fetcher.outages.Load()
	if outages == p.fetch.outagesSeen {
		return false
	}
	p.fetch.outagesSeen = outages
	p.stopFlowingLocked()
	if p.fetch.mustRefetchLast {
		return false
	}
	p.fetch.mustRefetchLast = p.fetch.last.Present && !spanOf(p.lead).Empty()
	return p.fetch.mustRefetchLast
}

// positionLocked returns where to fetch from.
func (p *partition) positionLocked() fetch.Position {
	log := spanOf(p.lead)
	if log.Empty() {
		p.fetch.mustRefetchLast = false
	}
	offset := log.End
	if p.fetch.mustRefetchLast {
		offset = max(log.Start, p.fetch.last.BaseOffset)
	}
	return fetch.Position{Offset: offset, CurrentLeaderEpoch: p.fetch.leader.Epoch}
}

// write appends batches, and moves the log's start after the source's. It does the second even if the first fails, since that
// frees space.
func (p *partition) write(batches []byte, sourceStart int64) (err error) {
	if len(batches) > 0 {
		err = p.lead.AppendAt(batches)
	}
	if errors.Is(err, batch.ErrCorrupt) && !errors.Is(err, broker.ErrDamaged) {
		return remote.Blame(fmt.Errorf("the source sent damaged bytes: %w", err))
	}
	return cmp.Or(err, p.followStart(min(sourceStart, spanOf(p.lead).End)))
}

// retryLocked notes that a fetch or its append has failed, and has the fetcher try again from our last batch.
func (p *partition) retryLocked(err error) fetch.Next {
	p.stopFlowingLocked()
	if errors.Is(err, batch.ErrOldFormat) {
		p.fatal.set(lifecycle.OldFormat(err, time.Now()))
	}
	p.retriable.set(causeAfter(p.retriable.get(), err))
	p.fetch.mustRefetchLast = p.fetch.last.Present
	return fetch.Next{Position: p.positionLocked(), Backoff: true, Drop: p.lead.Err() != nil}
}

// noteAppendedLocked takes in a good response, whose new batches are now in the log.
func (p *partition) noteAppendedLocked(r fetch.Result, appended []byte) {
	p.progress.caughtUp = p.caughtUpLocked()
	if len(appended) > 0 {
		p.fetch.last = lifecycle.LastBatchOf(appended)
		p.noteBatchesLocked(appended)
	}
	p.noticeHeadLocked(r.LogStartOffset)
	_, end := p.lead.Bounds()
	p.progress.observe(end, r.HighWatermark, r.AsOf)
	if r.Ranged { // The partition is outside the fetch session, whose rounds therefore say nothing of it.
		p.progress.atEnd = false
	}
	p.setLagLocked(max(0, r.HighWatermark-end))
	p.setFlowingLocked(true)
	p.fetch.misfits = 0
	p.retriable.set(lifecycle.Cause{})
}

func (p *partition) setFlowingLocked(flowing bool) {
	switch {
	case flowing && !p.fetch.flowing:
		p.fetch.fetcher.flowing.Add(1)
	case !flowing && p.fetch.flowing:
		p.fetch.fetcher.flowing.Add(-1)
	}
	p.fetch.flowing = flowing
}

func (p *partition) setLagLocked(lag int64) {
	p.fetch.fetcher.replaceLag(p.fetch.lag, lag)
	p.fetch.lag = lag
}

// onStall has the logs compared if the source says that it has more, and gives none of it.
func (p *partition) onStall() {
	p.mu.Lock()
	if p.fetch.lag > 0 {
		p.maybeDiverged = true
		p.fetch.stalled = true
	}
	p.mu.Unlock()
	p.engine.scheduler.wake(p)
}
