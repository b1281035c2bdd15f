package mirror

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

const (
	// unknown stands for an offset, a count or a time span that is not known.
	unknown = -1
	// localTimeout bounds one wait for other brokers of ours, after which the partition gives up its worker for a while.
	localTimeout = 5 * time.Second
)

// A part is one fenced partition for one leader epoch and one run. One worker at a time takes it through
// its life cycle; while it is MIRRORING, its feed keeps it with a fetcher.
type part struct {
	engine   *engine
	feed     *feed
	lead     *broker.Lead
	topic    string
	index    int32
	key      mirrormsg.StateKey
	run      int64
	sourceID protocol.UUID

	turn turn
	// placing is held while the part joins or leaves a fetcher. Its handler never takes it.
	placing sync.Mutex
	// shortSince is when the source's log was first seen to end below ours. Only the worker uses it.
	shortSince time.Time

	mu sync.Mutex
	facts
	rules    *copyRules
	loaded   bool
	unsaved  bool // A write of the record failed, and may or may not have happened.
	retired  bool
	released bool
	fetching bool  // The feed is to keep the part with a fetcher.
	trouble  cause // What the last step or fetch failed with.
	copier
	// mirroringSinceMillis is set if the partition was already MIRRORING when this part took it up.
	mirroringSinceMillis int64
}

// setWant takes in the topic's entry and settings, and reports whether there is a new request.
func (p *part) setWant(want topicEntry, rules *copyRules) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	asked := want.Request != p.want.Request
	if p.want, p.rules = want, rules; asked {
		p.look, p.fatal = look{}, cause{} // The operator may know of a repair that we have not yet seen.
	}
	return asked
}

// lane returns where p must queue for what is due, or nil if nothing is.
func (p *part) lane() *lane {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.laneLocked()
}

func (p *part) laneLocked() *lane {
	if p.retired || p.released || p.lead.Err() != nil {
		return nil
	}
	s, due := next(p.facts)
	switch {
	case !p.loaded:
	case due && (slices.Contains(s.do, align) || slices.Contains(s.do, examine)):
		return &p.feed.lane
	case !due && p.fetching == p.fetches() && !p.needsSave():
		return nil
	}
	return &p.engine.local
}

// advance does the one thing that is due, if it belongs in the lane. Every decision belongs in next.
func (p *part) advance(ctx context.Context, in *lane) (err error) {
	p.mu.Lock()
	f, loaded, fetching, moved := p.facts, p.loaded, p.fetching, p.laneLocked() != in
	p.mu.Unlock()
	switch s, due := next(f); {
	case moved:
		return nil
	case !loaded:
		err = p.load(ctx, f.want)
	case due:
		err = p.take(ctx, s, f)
	case fetching != f.fetches():
		p.feed.setFetching(p, f.fetches())
		return nil
	default:
		return p.save(ctx, f.have) // Copying goes on without it, so its failure is no cause.
	}
	if ctx.Err() == nil && p.lead.Err() == nil {
		if err != nil {
			p.engine.log.Debug("a step failed, and is retried", "topic", p.topic, "partition", p.index, "error", err)
		}
		p.mu.Lock()
		p.setTrouble(err)
		p.mu.Unlock()
	}
	return err
}

func (p *part) load(ctx context.Context, want topicEntry) error {
	ctx, cancel := context.WithTimeout(ctx, localTimeout)
	defer cancel()
	records, err := p.engine.store.read(ctx, p.key, p.index)
	if err != nil {
		return err
	}
	stored := append(records, record{})[0]
	var last []byte
	if start, end := p.lead.Bounds(); start < end {
		if last, err = p.lead.ReadBatches(end-1, 1); err != nil {
			return err
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.have, p.loaded = resume(stored, want, time.Now().UnixMilli()), true
	if p.last = lastOf(last); p.have.State == mirroring {
		p.mirroringSinceMillis = p.have.SinceMillis
	}
	p.progress.restore(p.have)
	return nil
}

// A detour is an action's finding that the partition belongs in another state.
type detour struct{ step }

func (d detour) Error() string { return d.because.Message }

func failure(kind, format string, args ...any) detour {
	return detour{step{then: failed, because: cause{Kind: kind, Message: fmt.Sprintf(format, args...), SinceMillis: time.Now().UnixMilli()}}}
}

// take does a step's actions, which may amend f.have, and records its state.
func (p *part) take(ctx context.Context, s step, f facts) error {
	for _, a := range s.do {
		err := p.perform(ctx, a, &f)
		if d, ok := errors.AsType[detour](err); ok {
			s = d.step
			break
		} else if err != nil {
			return fmt.Errorf("%s: %w", a, err)
		}
	}
	if s.then == mirrormsg.Unknown {
		return nil
	}
	if err := p.save(ctx, s.after(f.have, f.want, time.Now().UnixMilli())); err != nil {
		return err
	}
	if s.then == failed {
		p.engine.log.Error("partition has failed", "mirror", f.want.Mirror, "topic", p.topic, "partition", p.index, "cause", s.because.Message)
	}
	return nil
}

// save writes r, with what copying has learned, and makes it the part's record once it is durable.
func (p *part) save(ctx context.Context, r record) error {
	p.mu.Lock()
	r = p.withProgress(r)
	p.mu.Unlock()
	r.Partition, r.LeaderEpoch, r.Revision = p.index, p.lead.Epoch(), p.engine.revisions.Add(1)
	ctx, cancel := context.WithTimeout(ctx, localTimeout)
	defer cancel()
	err := p.engine.store.write(ctx, p.key, r)
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.unsaved = err != nil; err == nil {
		p.have = r
	}
	return err
}

// setTrouble notes a passing cause, or with nil its end. It needs mu.
func (p *part) setTrouble(err error) { p.trouble = renewed(p.trouble, err) }

// describe reports on the part as of now.
func (p *part) describe(now time.Time, receipts bool) mirrormsg.DescribedPartition {
	p.mu.Lock()
	defer p.mu.Unlock()
	d := describeRecord(p.have, now)
	d.Partition, d.Leader, d.DestinationOffset = p.index, p.engine.host.ID(), p.lead.Offsets().HighWatermark
	if d.State == stopped || p.want.Goal == stop {
		d.State = stopping // Until the fence has lifted, and the part is gone.
	} else if !p.loaded {
		d.State = preparing
	}
	d.RPOMillis = p.rpoMillis(now)
	trouble := p.trouble
	if p.link != nil && p.link.trouble(now).Kind != "" {
		trouble = p.link.trouble(now)
	}
	if trouble.Kind != "" && d.State != paused && d.State != failed {
		d.Causes = append(d.Causes, trouble)
	} else if p.flowing {
		if d.SourceOffset = p.progress.sourceEnd; p.lag > 0 && p.link.limit(now).Kind != "" {
			d.Causes = append(d.Causes, p.link.limit(now))
		}
	}
	if receipts {
		d.Receipts = []mirrormsg.Receipt{p.receipt(now)}
	}
	return d
}

// rpoMillis falls back on estimates if the part has never caught up, since a crash leaves no record of when its
// predecessor last did. It needs mu.
func (p *part) rpoMillis(now time.Time) int64 {
	switch caughtUp := p.caughtUp(); {
	case !caughtUp.IsZero():
		return max(0, now.Sub(caughtUp).Milliseconds())
	case p.have.Aligned && p.last.timestamp > 0 && p.last.timestamp <= now.UnixMilli():
		return now.UnixMilli() - p.last.timestamp // We hold all that came before our newest record, if its producer's clock was right.
	case p.mirroringSinceMillis > 0:
		return max(0, now.UnixMilli()-p.mirroringSinceMillis)
	}
	return unknown
}

// lostNoticeFor is how long a lost range counts as a cause. It stays listed for the whole run.
const lostNoticeFor = 24 * time.Hour

// describeRecord is what a partition's record alone can tell.
func describeRecord(r record, now time.Time) mirrormsg.DescribedPartition {
	d := mirrormsg.DescribedPartition{
		Partition: r.Partition, Leader: unknown, State: r.State, SinceMillis: r.SinceMillis, Request: r.Request,
		SourceOffset: unknown, DestinationOffset: unknown, RPOMillis: unknown,
		Causes: slices.Clone(r.Causes), LostRanges: r.LostRanges, Cuts: r.Cuts,
	}
	for _, lost := range r.LostRanges {
		if now.Sub(time.UnixMilli(lost.FoundMillis)) < lostNoticeFor {
			d.Causes = append(d.Causes, cause{Kind: mirrormsg.CauseLost, SinceMillis: lost.FoundMillis, Message: fmt.Sprintf(
				"the source deleted offsets %d to %d before they were copied; copying goes on, and a longer retention there would prevent it",
				lost.StartOffset, lost.EndOffset-1)})
		}
	}
	return d
}
