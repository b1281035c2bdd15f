package mirror

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/fetch"
	"github.com/kmirror/kmirror/mirror/internal/source"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
	"github.com/kmirror/kmirror/protocol/props"
)

// copyRules are the topic settings that copying depends on.
type copyRules struct {
	compacted       bool
	deleteRetention time.Duration
	listed          func(partition int32) bool // Under the broker's throttle.
}

func rulesOf(settings props.Values, broker int32) *copyRules {
	return &copyRules{slices.Contains(settings.List("cleanup.policy"), "compact"), settings.Millis("delete.retention.ms"), listedPartitions(settings, broker)}
}

// A copier is a part's dealings with its fetcher. It is guarded by part.mu.
//
// Whenever the source may have changed unseen, the fetch starts at our last batch rather than after it, and
// nothing is appended until that batch has come back the same. The check thus costs no request of its own.
type copier struct {
	link   *link
	leader source.Partition
	outage uint64 // The link's count of outages when the last batch was last confirmed.

	last        lastBatch
	unconfirmed bool
	// compared is the source leader against which a survey has just confirmed the log.
	compared *source.Partition
	doubts   int   // In a row.
	flowing  bool  // The last answer was good.
	lag      int64 // As the link counts it.
	progress progress
}

// lastBatch tells the last batch of the log from any other.
type lastBatch struct {
	present              bool
	crc                  uint32
	base, end, timestamp int64
}

func lastOf(batches []byte) (last lastBatch) {
	for b := range batch.All(batches) {
		last = lastBatch{true, b.CRC(), b.BaseOffset(), b.EndOffset(), b.MaxTimestamp()}
	}
	return last
}

func (c *copier) countLag(lag int64) {
	c.link.countLag(c.lag, lag)
	c.lag = lag
}

// misplaced reports whether the part has come under the broker's throttle, or left it, since it got its link.
func (p *part) misplaced() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.link != nil && p.link.listed != p.rules.listed(p.index)
}

// attach readies the part for a link, and returns where to fetch from. It needs placing.
func (p *part) attach(l *link, leader source.Partition) fetch.Position {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.link, p.leader, p.outage = l, leader, l.outages.Load()
	p.unconfirmed = p.last.present && (p.compared == nil || *p.compared != leader)
	p.compared, p.progress.sourceEpoch = nil, max(p.progress.sourceEpoch, leader.Epoch)
	p.setTrouble(nil)
	return p.position()
}

// position needs mu.
func (p *part) position() fetch.Position {
	start, offset := p.lead.Bounds()
	if p.unconfirmed = p.unconfirmed && start < offset; p.unconfirmed {
		offset = max(start, p.last.base)
	}
	return fetch.Position{Offset: offset, CurrentLeaderEpoch: p.leader.Epoch}
}

// errDoubt means that an answer does not fit our log.
var errDoubt = errors.New("the answer does not follow from our log")

// handle is the part's fetch.Handler.
func (p *part) handle(r fetch.Result) fetch.Next {
	p.mu.Lock()
	wasFlowing, stale := p.flowing, p.progress.stale
	fresh, next, err := p.admit(r)
	p.mu.Unlock()
	if next == nil && err == nil {
		err = p.write(fresh, r.LogStartOffset)
	}
	p.mu.Lock()
	if next == nil {
		next = p.conclude(r, fresh, err)
	}
	news := p.flowing != wasFlowing || p.doubt || p.progress.stale != stale
	p.mu.Unlock()
	if r.Err != nil {
		p.feed.suspect(p.topic)
	}
	if news {
		p.engine.kick(p)
	}
	return *next
}

// admit returns the batches of r that are new, or else what to do instead of appending them. It needs mu.
func (p *part) admit(r fetch.Result) (fresh []byte, instead *fetch.Next, err error) {
	if outage := p.link.outages.Load(); outage != p.outage {
		p.outage = outage
		if p.standStill(); !p.unconfirmed {
			p.unconfirmed = p.last.present
			if again := p.position(); p.unconfirmed {
				return nil, &fetch.Next{Position: again}, nil
			}
		}
	}
	_, end := p.lead.Bounds()
	first, rest, _ := batch.Next(r.Batches)
	switch {
	case errors.Is(r.Err, kerr.OffsetOutOfRange), errors.Is(r.Err, batch.ErrOldFormat), r.Diverging != nil:
		return nil, nil, errors.Join(errDoubt, r.Err)
	case r.Err != nil:
		return nil, nil, sourceError{fmt.Errorf("fetch from source broker %d: %w", p.leader.Leader, r.Err)}
	case len(r.Batches) == 0 && r.Throttled:
		p.progress.caughtUp, p.progress.atEnd = p.caughtUp(), false
		return nil, &fetch.Next{Position: r.Position, Backoff: true}, nil
	case r.HighWatermark < end:
		return nil, nil, errDoubt
	case len(r.Batches) == 0 && p.unconfirmed: // The response had no room for it.
		return nil, &fetch.Next{Position: r.Position}, nil
	case !p.unconfirmed:
		return r.Batches, nil, nil
	case first.BaseOffset() != p.last.base || first.CRC() != p.last.crc:
		return nil, nil, errDoubt
	}
	p.unconfirmed = false
	return rest, nil, nil
}

// write appends batches, and moves the log's start after the source's.
func (p *part) write(batches []byte, sourceStart int64) error {
	if len(batches) > 0 {
		start, end := p.lead.Bounds()
		if base := batch.Batch(batches).BaseOffset(); base < end && start < end {
			return errDoubt
		}
		if err := p.lead.AppendAt(batches); errors.Is(err, batch.ErrCorrupt) {
			return sourceError{fmt.Errorf("the source sent damaged bytes: %w", err)}
		} else if err != nil {
			return err
		}
	}
	if start, end := p.lead.Bounds(); min(sourceStart, end) > start {
		return p.lead.AdvanceStart(min(sourceStart, end))
	}
	return nil
}

// conclude takes in how an answer fared. It needs mu.
func (p *part) conclude(r fetch.Result, appended []byte, err error) *fetch.Next {
	if err != nil {
		p.standStill()
		if errors.Is(err, batch.ErrOldFormat) {
			p.fatal = oldFormat(r.Err).because
		}
		if errors.Is(err, errDoubt) {
			p.doubt, p.doubts = true, p.doubts+1
			return &fetch.Next{Drop: true}
		}
		p.setTrouble(err)
		p.unconfirmed = p.last.present
		return &fetch.Next{Position: p.position(), Backoff: true, Drop: p.lead.Err() != nil}
	}
	p.progress.caughtUp = p.caughtUp()
	if len(appended) > 0 {
		p.checkStale(appended, r.AsOf)
		p.last = lastOf(appended)
	}
	_, end := p.lead.Bounds()
	p.progress.observe(end, r.HighWatermark, r.AsOf)
	p.progress.atEnd = p.progress.atEnd && !r.Ranged
	p.countLag(max(0, r.HighWatermark-end))
	p.flowing, p.doubts, p.trouble = true, 0, cause{}
	return &fetch.Next{Position: r.Position}
}

// checkStale notes when a compacted partition has been behind for so long that the source may have dropped
// a tombstone or a marker that we never saw. It needs mu.
func (p *part) checkStale(appended []byte, now time.Time) {
	if !p.rules.compacted || !p.last.present || p.progress.stale.Kind != "" {
		return
	}
	since, limit := p.progress.caughtUp, p.rules.deleteRetention
	if p.flowing {
		limit = max(limit, 2*time.Second+p.feed.connection.limits.MaxWait) // Between two rounds we are not behind.
	}
	if since.IsZero() { // A new leader cannot know. It goes by the age of what we hold, if the source's cleaner has been there.
		since = time.UnixMilli(max(p.last.timestamp, p.have.SinceMillis))
		if !hasHoles(appended, p.last.end) {
			return
		}
	}
	if behind := now.Sub(since); behind > limit {
		p.progress.stale = cause{Kind: mirrormsg.CauseStale, SinceMillis: now.UnixMilli(), Message: fmt.Sprintf(
			"the copy was behind for %v, longer than delete.retention.ms, and may have missed tombstones and transaction markers; "+
				"--resume --recopy starts it afresh", behind.Round(time.Second))}
	}
}

// hasHoles reports whether batches lack any offset from the given one on.
func hasHoles(batches []byte, offset int64) bool {
	for b := range batch.All(batches) {
		if offset += int64(b.Count()); offset != b.EndOffset() {
			return true
		}
	}
	return false
}
