package push

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/pushplan"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/retry"
	"github.com/kmirror/kmirror/mirror/internal/state"
	"github.com/kmirror/kmirror/mirror/internal/target"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
	"github.com/kmirror/kmirror/protocol/props"
)

// stateTimeout bounds one read or write of a partition's record.
const stateTimeout = 15 * time.Second

// An assignment is what one view asks of a topic's pushers. It is immutable.
type assignment struct {
	push *intent.Push
	link *link
	// values and settings are the topic's, as in force here.
	values   props.Values
	settings *intent.TopicSettings
}

// A pusher pushes one partition for one leader epoch.
type pusher struct {
	engine   *Engine
	lead     *broker.Lead
	topic    string
	index    int32
	key      state.Key
	addEpoch int64
	cancel   context.CancelFunc
	done     chan struct{} // Closed once nothing more will be sent.
	wake     chan struct{} // Holds a token if the log or the assignment may have changed.
	assigned atomic.Pointer[assignment]
	// skipAsked is set from when a promotion finds that the target's cleaner cannot reach the filler, until skipForCleaner.
	skipAsked atomic.Bool

	// Only run uses these.
	want *assignment // As of this turn.
	// record is as last stored, and counts only once loaded is set.
	record lifecycle.Record
	loaded bool
	// session is nil until the target's log has been confirmed, and again after any error.
	session *session
	// mustSettle is set while a request, ours or a predecessor's, may still be on its way to the target.
	mustSettle bool
	// spent is the highest producer epoch that has been sent under record.Push.ProducerID.
	spent int16
	// producerRefused is set if the target has forgotten the producer, so that it takes no more of its sequence.
	producerRefused bool
	// producerSaved is when the producer id was stored. A lease from before then may have missed a successor that did not see it.
	producerSaved time.Time
	// inherited is set from when a record of another leader epoch is loaded until the target's log has first been confirmed.
	inherited bool
	saved     time.Time
	// lag is this partition's share of its mirror's meter.
	lag int64

	mu    sync.Mutex
	shown shown
	// clean is, by broker of the target, the offset below which its replica has been seen to hold no filler.
	clean map[int32]int64
}

// A session is what is known of the target's log while nothing goes wrong.
type session struct {
	leader remote.Partition
	at     pushplan.Position
	// lastRecord is the offset of the last record that was sent and is not filler, or NotKnown.
	lastRecord int64
	// checked is when the target last showed that its log ends at the position.
	checked time.Time
	// rested is set if the pusher has waited since then.
	rested bool
	// fit is set once the target's settings have been seen to be those of a push.
	fit bool
	// cannotRoll is set if the filler does not end in the tombstone that lets the cleaner remove it.
	cannotRoll bool
}

// A difference is an error that no retry mends: the target's log is no prefix of ours.
type difference struct{ error }

func differs(format string, args ...any) error { return difference{fmt.Errorf(format, args...)} }

func newPusher(e *Engine, want *assignment, lead *broker.Lead, cancel context.CancelFunc) *pusher {
	p := &pusher{
		engine:   e,
		lead:     lead,
		topic:    want.push.Name,
		index:    lead.ID().Index,
		key:      want.push.StateKey(),
		addEpoch: want.push.Entry.AddEpoch,
		cancel:   cancel,
		done:     make(chan struct{}),
		wake:     make(chan struct{}, 1),
		clean:    map[int32]int64{},
	}
	p.shown.record = newRecord(lifecycle.Record{}, want.push)
	p.shown.position = lifecycle.NotKnown
	p.assigned.Store(want)
	return p
}

// newRecord returns the record from which a pusher starts, given the stored one. That of an earlier push lends only its progress.
func newRecord(last lifecycle.Record, push *intent.Push) lifecycle.Record {
	if last.AddEpoch == push.Entry.AddEpoch {
		return last
	}
	return lifecycle.Record{
		AddEpoch:       push.Entry.AddEpoch,
		State:          mirrormsg.Preparing,
		SinceMillis:    push.Entry.SinceMillis,
		CaughtUpMillis: push.Entry.SinceMillis,
		Push:           last.Push,
	}
}

// serves reports whether p is the pusher that push needs.
func (p *pusher) serves(push *intent.Push) bool {
	return p.addEpoch == push.Entry.AddEpoch && p.key == push.StateKey() && p.lead.Err() == nil
}

func (p *pusher) assign(want *assignment) {
	p.assigned.Store(want)
	p.Changed()
}

// Changed implements broker.LogWatcher.
func (p *pusher) Changed() {
	select {
	case p.wake <- struct{}{}:
	default:
	}
}

func (p *pusher) run(ctx context.Context) {
	defer p.lead.Watch(p)()
	defer p.setLag(0)
	for failures := 0; ctx.Err() == nil && p.lead.Err() == nil; {
		err := p.turn(ctx)
		if err != nil {
			p.session = nil
		}
		if errors.As(err, new(difference)) && p.lead.Err() == nil {
			err = p.fail(ctx, err)
		}
		if errors.Is(err, errStartAgain) || errors.Is(err, target.ErrLeaseEnded) || ctx.Err() != nil {
			err = nil
		}
		p.show(err)
		if err == nil {
			failures = 0
			continue
		}
		failures++
		sleep.For(ctx, retry.Backoff(failures))
	}
}

// turn does the next thing that is due, or waits a while for one.
func (p *pusher) turn(ctx context.Context) error {
	want := p.assigned.Load()
	if p.want != nil && (want.push.Entry.Request != p.want.push.Entry.Request || want.link.client != p.want.link.client) {
		p.session = nil
	}
	p.want = want
	if !p.loaded {
		return p.load(ctx)
	}
	p.moveHold()
	entry := want.push.Entry
	answered := p.record.Request == entry.Request
	switch {
	case !answered && entry.Goal == lifecycle.Pause:
		return p.pause(ctx)
	case answered && (p.record.State == mirrormsg.Paused || p.record.State == mirrormsg.Failed):
		retry.Wait(ctx, p.engine.watchInterval(), p.wake)
		return nil
	case p.session == nil:
		return p.connect(ctx)
	}
	return p.advance(ctx)
}

// load reads the stored record. If there is one, someone may still be sending, and may store a newer one until that has ended.
func (p *pusher) load(ctx context.Context) error {
	reading, cancel := context.WithTimeout(ctx, stateTimeout)
	defer cancel()
	last, err := p.engine.states.ReadOne(reading, p.key, p.index)
	if err != nil {
		return err
	}
	p.record = newRecord(last, p.want.push)
	if last.AddEpoch != 0 && !p.mustSettle {
		p.show(nil)
		p.mustSettle = sleep.For(ctx, leaseTime)
		return nil
	}
	p.loaded = true
	p.inherited = p.record.Aligned
	return nil
}

// save stores a record, which is p's from then on. After an error it may or may not be stored.
func (p *pusher) save(ctx context.Context, r lifecycle.Record) error {
	ctx, cancel := context.WithTimeout(ctx, stateTimeout)
	defer cancel()
	p.record.Revision++
	r.Revision = p.record.Revision
	r.Partition = p.index
	r.LeaderEpoch = p.lead.Epoch()
	if r.State != p.record.State {
		r.SinceMillis = time.Now().UnixMilli()
	}
	if err := p.engine.states.Write(ctx, p.key, r); err != nil {
		return err
	}
	p.record = r
	p.saved = time.Now()
	return nil
}

// pause leaves a partition that has failed as it is.
func (p *pusher) pause(ctx context.Context) error {
	r := p.record
	r.Request = p.want.push.Entry.Request
	if r.State != mirrormsg.Failed {
		r.State = mirrormsg.Paused
	}
	return p.save(ctx, r)
}

func (p *pusher) fail(ctx context.Context, why error) error {
	const format = "%v; nothing more is pushed; stop whatever else writes there, and --add --recreate saves what is there and fills it afresh"
	r := p.record
	r.Request = p.want.push.Entry.Request
	r.State = mirrormsg.Failed
	r.Causes = []lifecycle.Cause{lifecycle.NewCause(mirrormsg.CauseTargetDiffers, time.Now(), format, why)}
	for { // Until it is stored, since a comparison might not find again what an answer has shown.
		err := p.save(ctx, r)
		if err == nil { // A deposed leader, which takes its successor's records for foreign ones, stores nothing.
			p.engine.host.Logger().Error("the target's log is not ours",
				"mirror", p.want.link.mirror.Name, "topic", p.topic, "partition", p.index, "error", why)
		}
		if err == nil || p.lead.Err() != nil || !sleep.For(ctx, time.Second) {
			return err
		}
		p.show(err)
	}
}

func (p *pusher) setLag(lag int64) {
	if p.want != nil {
		p.want.link.meter.Lag.Add(lag - p.lag)
		p.lag = lag
	}
}
