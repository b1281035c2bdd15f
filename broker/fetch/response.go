package fetch

import (
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol/batch"
)

// errSessionLost means that the broker dropped the session, and the next request makes another.
var errSessionLost = errors.New("fetch session lost")

// response appends to out what resp holds for the handlers, and moves each position past its batches.
// Every earlier delivery must have been through applyNext.
func (p *plan) response(resp *kmsg.FetchResponse, asOf time.Time, out []delivery) ([]delivery, error) {
	if err := kerr.ErrorForCode(resp.ErrorCode); err != nil {
		incremental := p.sessionEpoch != 0
		p.restart()
		if incremental {
			return out, errSessionLost // Whatever else is wrong will be wrong with the full request too.
		}
		return out, fmt.Errorf("fetch refused: %w", err)
	}
	p.sessionID = resp.SessionID
	p.sessionEpoch = p.sessionEpoch%math.MaxInt32 + 1
	if resp.SessionID == 0 {
		p.sessionEpoch = 0
	}
	p.behind = false
	p.turns++
	p.lastRound = p.turns
	for i := range resp.Topics {
		t := &resp.Topics[i]
		for j := range t.Partitions {
			e := p.session[p.wireKey(t.Topic, t.TopicID, t.Partitions[j].Partition)]
			if e == nil || !e.active() || e.outdated || e.turn > p.lastRound {
				continue
			}
			r := resultOf(&t.Partitions[j], e.pos, asOf)
			r.Throttled = resp.ThrottleMillis > 0
			if r.Err == nil {
				e.sourceEnd = r.HighWatermark
			}
			if len(r.Batches) > 0 {
				if r.Position.Offset < r.HighWatermark {
					e.density.observe(r.Batches)
				}
				p.turns++
				e.pos = r.Position
				e.turn = p.turns
				e.servedIn = p.lastRound
				p.markDirty(e)
			}
			p.behind = p.behind || r.Err == nil && e.pos.Offset < r.HighWatermark
			out = append(out, delivery{e, r, e.moves})
		}
	}
	return out, nil
}

func resultOf(rp *kmsg.FetchResponseTopicPartition, asked Position, asOf time.Time) Result {
	r := Result{
		Position: asked, HighWatermark: rp.HighWatermark, LogStartOffset: rp.LogStartOffset,
		PreferredReplica: rp.PreferredReadReplica, AsOf: asOf, Err: kerr.ErrorForCode(rp.ErrorCode),
	}
	if d := rp.DivergingEpoch; d.EndOffset >= 0 {
		r.Diverging = &Divergence{d.Epoch, d.EndOffset}
	}
	if r.Err != nil || r.Diverging != nil || len(rp.RecordBatches) == 0 {
		return r
	}
	var last batch.Batch
	rest := rp.RecordBatches
	for b := range batch.All(rp.RecordBatches) {
		last = b
		rest = rest[len(b):]
	}
	switch {
	case last == nil: // After whole batches, the next fetch meets any error again.
		if _, _, err := batch.Next(rest); !errors.Is(err, batch.ErrPartial) {
			r.Err = fmt.Errorf("at offset %d: %w", asked.Offset, err)
		}
	case last.EndOffset() <= asked.Offset:
		r.Err = fmt.Errorf("%w: the answer for offset %d ends at offset %d", batch.ErrCorrupt, asked.Offset, last.LastOffset())
	default:
		r.Batches = rp.RecordBatches[:len(rp.RecordBatches)-len(rest)]
		r.Position.Offset = last.EndOffset()
	}
	return r
}

// applyNext does what a handler asked for. With overlapped set, a request may already have gone out with the
// position that response predicted. It reports whether that request is now wrong.
func (p *plan) applyNext(d delivery, next Next, overlapped bool, now time.Time) bool {
	e := d.entry
	if next.Drop || e.removed {
		p.remove(e)
		return false
	}
	moved := next.Position != d.result.Position
	backoff := next.Backoff || d.result.Err != nil && !moved
	if moved || backoff || e.pos.Offset >= e.sourceEnd && !p.tails.wanted {
		p.returnToSession(e)
	}
	if backoff {
		e.due = now.Add(min(p.limits.Backoff, firstBackoff<<min(e.failures, 16)))
		e.failures++
		p.active--
		if len(p.waiting) == 0 || e.due.Before(p.nextDue) {
			p.nextDue = e.due
		}
		p.waiting = append(p.waiting, e)
	} else if d.result.Err == nil {
		e.failures = 0
	}
	if !moved && !backoff {
		return false
	}
	e.pos = next.Position
	e.outdated = e.outdated || overlapped || backoff || d.result.Ranged
	e.moves++
	p.markDirty(e)
	return overlapped
}
