package fetch

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol/batch"
)

const (
	oldestVersion = 4  // The first with format v2.
	lastByName    = 12 // Later versions take topic ids.
	firstBackoff  = 20 * time.Millisecond
	mostRotated   = 128
	// hurryFor is how long polls stay short after an Add, so that the Adds that follow need no new connection.
	hurryFor = time.Second
)

// An entry is a partition from one Add until its removal.
type entry struct {
	Partition
	handler  Handler
	handling sync.Mutex // Held while handler runs.

	pos       Position
	turn      uint64    // Entries with a lower turn come first in a full request.
	due       time.Time // Set while it backs off.
	failures  int
	moves     int // How often the handler has chosen a position of its own, or backed off.
	removed   bool
	dirty     bool // In plan.dirty.
	inSession bool
	// outdated voids the answer in flight. The entry then leaves the session for a round, because the
	// broker takes that answer as delivered and would not repeat its news.
	outdated bool

	sourceEnd int64  // The high watermark, as last seen.
	servedIn  uint64 // The last of the session's rounds to bring it batches.
	density   density
	stitch    *stitch // Set while spare connections fetch it, and the session does not.
}

// active reports whether the session is to fetch e.
func (e *entry) active() bool { return !e.removed && e.due.IsZero() && e.stitch == nil }

// A key names a partition by topic name or by topic id.
type key struct {
	topic string
	id    [16]byte
	index int32
}

// A delivery is a result on its way to a handler.
type delivery struct {
	*entry
	result Result
	after  int // The entry's moves when the result was made. One more voids it.
}

// A plan holds the wanted partitions and what the broker's fetch session believes, and makes the
// requests that bring the two together. Requests and responses must alternate, or restart be called.
type plan struct {
	limits  Limits
	replica bool

	entries    map[key]*entry // By name.
	active     int
	withoutID  int
	turns      uint64
	lastRound  uint64 // The turn at which the last response came.
	dirty      []*entry
	waiting    []*entry
	nextDue    time.Time // The earliest in waiting.
	hurryUntil time.Time
	behind     bool // The last response left data to fetch.
	paced      bool // The last request had to wait for its Grant.

	version      int16
	session      map[key]*entry // As the wire names them.
	sessionID    int32
	sessionEpoch int32 // 0: the next request is a full one.

	ranges
}

func newPlan(limits Limits, replica bool) *plan {
	return &plan{limits: limits, replica: replica, entries: map[key]*entry{}, session: map[key]*entry{}}
}

// patience is roughly what a full request costs, and so the longest that a change should wait for a poll to end.
func (p *plan) patience() time.Duration {
	return 10*time.Millisecond + time.Duration(len(p.entries))*10*time.Microsecond
}

func (p *plan) versionLimit() int16 {
	if p.withoutID > 0 {
		return lastByName
	}
	return new(kmsg.FetchRequest).MaxVersion()
}

func (p *plan) find(part Partition) *entry {
	return p.entries[key{topic: part.Topic, index: part.Index}]
}

// add returns the entry that it replaced, if any.
func (p *plan) add(part Partition, pos Position, h Handler, now time.Time) *entry {
	old := p.find(part)
	p.remove(old)
	p.turns++
	e := &entry{Partition: part, handler: h, pos: pos, turn: p.turns}
	p.entries[key{topic: part.Topic, index: part.Index}] = e
	p.active++
	if part.TopicID == [16]byte{} {
		p.withoutID++
	}
	p.touch(e)
	p.hurryUntil = now.Add(hurryFor)
	return old
}

func (p *plan) remove(e *entry) {
	if e == nil || e.removed {
		return
	}
	if p.handBack(e); e.active() {
		p.active--
	}
	if e.TopicID == [16]byte{} {
		p.withoutID--
	}
	e.removed = true
	delete(p.entries, key{topic: e.Topic, index: e.Index})
	p.touch(e)
}

func (p *plan) touch(e *entry) {
	if !e.dirty {
		e.dirty = true
		p.dirty = append(p.dirty, e)
	}
}

// restart gives up the session, after a request whose answer is lost.
func (p *plan) restart() {
	p.sessionEpoch = 0
	for _, e := range p.dirty { // A full request needs no list of changes, and removed entries must not pile up.
		e.dirty = false
	}
	p.dirty = nil
}

// ready ends the backoffs that are over, and reports whether there is anything to ask for.
func (p *plan) ready(now time.Time) bool {
	if len(p.waiting) > 0 && !now.Before(p.nextDue) {
		p.nextDue = now.Add(p.limits.Backoff)
		p.waiting = slices.DeleteFunc(p.waiting, func(e *entry) bool {
			switch {
			case e.removed:
			case e.due.After(now):
				if e.due.Before(p.nextDue) {
					p.nextDue = e.due
				}
				return false
			default:
				e.due = time.Time{}
				p.active++
				p.touch(e)
			}
			return true
		})
	}
	if p.active == 0 {
		p.restart()
	}
	return p.active > 0
}

func (p *plan) wireKey(topic string, id [16]byte, index int32) key {
	return keyAt(p.version, topic, id, index)
}

func keyAt(version int16, topic string, id [16]byte, index int32) key {
	if version > lastByName {
		return key{id: id, index: index}
	}
	return key{topic: topic, index: index}
}

// request makes the next request, at a version no greater than versionLimit.
func (p *plan) request(version int16, maxBytes int32, now time.Time) *kmsg.FetchRequest {
	// Not every broker rotates a session. When the pace leaves room for few partitions, we see to it with a full
	// request, as often as costs no more than mostRotated partitions a round.
	if version != p.version || p.behind && p.paced && p.active > 1 && p.active <= mostRotated*int(p.sessionEpoch) {
		p.version = version
		p.restart()
	}
	req := kmsg.NewPtrFetchRequest()
	req.Version, req.ReplicaID = version, -1
	req.MinBytes, req.MaxBytes = min(p.limits.MinBytes, maxBytes), maxBytes
	req.SessionID, req.SessionEpoch = p.sessionID, p.sessionEpoch
	if p.sessionEpoch == 0 {
		p.askForAll(req)
	} else {
		p.askForChanges(req)
	}
	wait := p.limits.MaxWait
	if p.behind || p.stitched > 0 || now.Before(p.hurryUntil) {
		wait = min(wait, p.patience())
	}
	if len(p.waiting) > 0 {
		wait = min(wait, max(p.nextDue.Sub(now), p.patience()))
	}
	if len(p.dirty) > 0 {
		wait = 0
	}
	req.MaxWaitMillis = int32(wait.Milliseconds())
	return req
}

// askForAll puts last the partitions that were served last. Within a session, the broker does that itself.
func (p *plan) askForAll(req *kmsg.FetchRequest) {
	p.restart()
	clear(p.session)
	for _, e := range p.entries {
		e.inSession, e.outdated = false, false
	}
	for _, e := range p.inTurn((*entry).active) {
		p.ask(req, e)
	}
}

func (p *plan) inTurn(wanted func(*entry) bool) (entries []*entry) {
	for _, e := range p.entries {
		if wanted(e) {
			entries = append(entries, e)
		}
	}
	slices.SortFunc(entries, func(a, b *entry) int { return cmp.Compare(a.turn, b.turn) })
	return entries
}

func (p *plan) askForChanges(req *kmsg.FetchRequest) {
	var forgotten map[key]bool
	for _, e := range p.dirty {
		if e.inSession && (e.outdated || !e.active()) {
			k := p.wireKey(e.Topic, e.TopicID, e.Index)
			if forgotten == nil {
				forgotten = map[key]bool{}
			}
			forgotten[k], e.inSession = true, false
			delete(p.session, k)
			if n := len(req.ForgottenTopics); n == 0 || req.ForgottenTopics[n-1].Topic != e.Topic || req.ForgottenTopics[n-1].TopicID != e.TopicID {
				req.ForgottenTopics = append(req.ForgottenTopics, kmsg.FetchRequestForgottenTopic{Topic: e.Topic, TopicID: e.TopicID})
			}
			t := &req.ForgottenTopics[len(req.ForgottenTopics)-1]
			t.Partitions = append(t.Partitions, e.Index)
		}
		e.outdated = false
	}
	p.dirty = slices.DeleteFunc(p.dirty, func(e *entry) bool {
		if e.active() {
			if forgotten[p.wireKey(e.Topic, e.TopicID, e.Index)] {
				return false // A broker forgets after it adds, so this takes a second request.
			}
			p.ask(req, e)
		}
		e.dirty = false
		return true
	})
}

func (p *plan) ask(req *kmsg.FetchRequest, e *entry) {
	if !e.inSession {
		e.inSession = true
		p.session[p.wireKey(e.Topic, e.TopicID, e.Index)] = e
	}
	rp := appendPartition(req, e, e.pos.Offset, p.limits.PartitionMaxBytes)
	if p.replica {
		rp.LastFetchedEpoch, rp.LogStartOffset = e.pos.LastFetchedEpoch, e.pos.LogStartOffset
	}
}

func appendPartition(req *kmsg.FetchRequest, e *entry, offset int64, maxBytes int32) *kmsg.FetchRequestTopicPartition {
	if n := len(req.Topics); n == 0 || req.Topics[n-1].Topic != e.Topic || req.Topics[n-1].TopicID != e.TopicID {
		req.Topics = append(req.Topics, kmsg.FetchRequestTopic{Topic: e.Topic, TopicID: e.TopicID})
	}
	rp := kmsg.NewFetchRequestTopicPartition()
	rp.Partition, rp.PartitionMaxBytes, rp.FetchOffset, rp.CurrentLeaderEpoch = e.Index, maxBytes, offset, e.pos.CurrentLeaderEpoch
	t := &req.Topics[len(req.Topics)-1]
	t.Partitions = append(t.Partitions, rp)
	return &t.Partitions[len(t.Partitions)-1]
}

// errSessionLost means that the broker dropped the session, and the next request makes another.
var errSessionLost = errors.New("fetch session lost")

// response appends to out what resp holds for the handlers, and moves each position past its batches.
// Every earlier delivery must have been settled.
func (p *plan) response(resp *kmsg.FetchResponse, asOf time.Time, out []delivery) ([]delivery, error) {
	if err := kerr.ErrorForCode(resp.ErrorCode); err != nil {
		incremental := p.sessionEpoch != 0
		p.restart()
		if incremental {
			return out, errSessionLost // Whatever else is wrong will be wrong with the full request too.
		}
		return out, fmt.Errorf("fetch refused: %w", err)
	}
	p.sessionID, p.sessionEpoch = resp.SessionID, p.sessionEpoch%math.MaxInt32+1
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
			if r.Throttled = resp.ThrottleMillis > 0; r.Err == nil {
				e.sourceEnd = r.HighWatermark
			}
			if len(r.Batches) > 0 {
				if r.Position.Offset < r.HighWatermark {
					e.density.observe(r.Batches)
				}
				p.turns++
				e.pos, e.turn, e.servedIn = r.Position, p.turns, p.lastRound
				p.touch(e)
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
		AsOf: asOf, Err: kerr.ErrorForCode(rp.ErrorCode),
	}
	if d := rp.DivergingEpoch; d.EndOffset >= 0 {
		r.Diverging = &Divergence{d.Epoch, d.EndOffset}
	}
	if r.Err != nil || r.Diverging != nil || len(rp.RecordBatches) == 0 {
		return r
	}
	var last batch.Batch
	b, rest, err := batch.Next(rp.RecordBatches)
	for ; err == nil; b, rest, err = batch.Next(rest) {
		if last = b; len(rest) == 0 {
			break
		}
	}
	switch {
	case last == nil && !errors.Is(err, batch.ErrPartial): // After whole batches, the next fetch meets the error again.
		r.Err = fmt.Errorf("at offset %d: %w", asked.Offset, err)
	case last == nil:
	case last.EndOffset() <= asked.Offset:
		r.Err = fmt.Errorf("%w: the answer for offset %d ends at offset %d", batch.ErrCorrupt, asked.Offset, last.LastOffset())
	default:
		r.Batches, r.Position.Offset = rp.RecordBatches[:len(rp.RecordBatches)-len(rest)], last.EndOffset()
	}
	return r
}

// settle takes a handler's answer. With overlapped set, a request may already have gone out with the
// position that response foresaw. It reports whether that request is now wrong.
func (p *plan) settle(d delivery, next Next, overlapped bool, now time.Time) bool {
	e := d.entry
	if next.Drop || e.removed {
		p.remove(e)
		return false
	}
	moved := next.Position != d.result.Position
	backoff := next.Backoff || d.result.Err != nil && !moved
	if moved || backoff || e.pos.Offset >= e.sourceEnd && !p.tails.wanted {
		p.handBack(e)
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
	e.pos, e.outdated, e.moves = next.Position, e.outdated || overlapped || backoff || d.result.Ranged, e.moves+1
	p.touch(e)
	return overlapped
}
