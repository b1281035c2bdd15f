package push

import (
	"slices"
	"time"

	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/target"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// shown is what a pusher lets others see of it.
type shown struct {
	record lifecycle.Record
	// position is where the target's log was last known to end, or NotKnown. Connected says that it still is.
	position  int64
	connected bool
	// caughtUp is the last moment of which the target is known to have every stable record.
	caughtUp  time.Time
	retriable lifecycle.Cause
}

// show publishes the outcome of a turn.
func (p *pusher) show(err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.record.AddEpoch != 0 {
		p.shown.record = p.record
	}
	p.shown.connected = p.session != nil
	if p.session != nil {
		p.shown.position = p.session.at.Offset
	} else if p.record.Aligned {
		p.shown.position = max(p.shown.position, p.record.Push.Confirmed)
	}
	switch {
	case err != nil:
		kind, advice := target.Diagnose(err)
		p.shown.retriable = p.shown.retriable.Renew(kind, err, advice, time.Now())
	case p.session == nil || !p.session.checked.IsZero(): // A new session has yet to show that it gets further than the last.
		p.shown.retriable = lifecycle.Cause{}
	}
}

func (p *pusher) snapshot() shown {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.shown
}

func (p *pusher) noteCaughtUp(asOf time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.shown.caughtUp = asOf
}

func (p *pusher) caughtUp() time.Time { return p.snapshot().caughtUp }

// Describe reports on the partitions of a push that this broker leads. Ours is the source's offset, and the target's the destination's.
func (e *Engine) Describe(push *intent.Push, now time.Time) []mirrormsg.DescribedPartition {
	var described []mirrormsg.DescribedPartition
	for i, meta := range push.Partitions {
		if meta.Leader != e.host.ID() {
			continue
		}
		p := e.pusherOf(push.Name, int32(i))
		d := DescribeRecord(push, int32(i), lifecycle.Record{}, now)
		if p != nil && push.Stopped() {
			d.State = mirrormsg.Stopping
		} else if p != nil && p.addEpoch == push.Entry.AddEpoch {
			d = p.describe(now)
		}
		d.Leader = meta.Leader
		described = append(described, d)
	}
	return described
}

// DescribeRecord returns what a partition's stored record alone can tell. The record may be zero.
func DescribeRecord(push *intent.Push, index int32, stored lifecycle.Record, now time.Time) mirrormsg.DescribedPartition {
	r := newRecord(stored, push)
	r.Partition = index
	if r.State == mirrormsg.Paused && push.Entry.Goal == lifecycle.Follow { // It is resumed, and stores that once it has compared the logs.
		r.State = mirrormsg.Preparing
	}
	d := r.Describe(now)
	if push.Stopped() {
		d.State = mirrormsg.Stopped
		d.Causes = nil
		if ends := push.Entry.Handover.Ends; push.Entry.Promoted && int(index) < len(ends) {
			d.DestinationOffset = ends[index]
		}
	}
	for i, cause := range d.Causes {
		switch cause.Kind {
		case mirrormsg.CausePaused:
			d.Causes[i].Message = "it is paused, so retention and compaction here wait for it; --resume goes on"
		case mirrormsg.CauseLost:
			d.Causes[i].Message = "records were deleted here before they were pushed; the push goes on, and --resume acknowledges it"
		}
	}
	d.Causes = slices.Compact(d.Causes)
	return d
}

func (p *pusher) describe(now time.Time) mirrormsg.DescribedPartition {
	s := p.snapshot()
	want := p.assigned.Load()
	offsets := p.lead.Offsets()
	d := DescribeRecord(want.push, p.index, s.record, now)
	d.SourceOffset = offsets.HighWatermark
	d.DestinationOffset = s.position
	caughtUp := time.UnixMilli(max(s.record.CaughtUpMillis, s.caughtUp.UnixMilli()))
	if s.connected && s.position >= offsets.LastStable {
		caughtUp = now
	}
	d.RPOMillis = max(0, now.Sub(caughtUp).Milliseconds())
	if s.retriable.IsSet() {
		d.Causes = append(d.Causes, s.retriable.Wire())
	}
	if limit := want.link.mirror.Settings.Push.MaxHold; now.Sub(caughtUp) > limit {
		const format = "the push has not caught up for %v, so retention and compaction here no longer wait for it; a higher %s has them wait"
		d.Causes = append(d.Causes, lifecycle.NewCause(mirrormsg.CauseUnheld, caughtUp.Add(limit), format, limit, intent.HoldSetting).Wire())
	}
	return d
}
