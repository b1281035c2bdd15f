package fetch

import (
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"
)

const (
	oldestVersion = 4  // The first with format v2.
	lastByName    = 12 // Later versions take topic ids.
	firstBackoff  = 20 * time.Millisecond
	// maxRotated is how many partitions a round, on average, may be sent again only to rotate the session's order.
	maxRotated = 128
	// shortPollsFor is how long polls stay short after an Add, so that the Adds that follow need no new connection.
	shortPollsFor = time.Second
)

// An entry is a partition from one Add until its removal.
type entry struct {
	Partition
	handler  Handler
	handling sync.Mutex // Held while handler runs.

	// The fields below are guarded by Fetcher.mu.

	pos       Position  // Where the next fetch begins. It moves past a response's batches before the handler sees them.
	turn      uint64    // Entries with a lower turn come first in a full request.
	due       time.Time // When its backoff ends, or zero if it is not backing off.
	failures  int       // Backoffs in a row.
	moves     int       // How often the handler has chosen a position of its own, or backed off.
	removed   bool      // Never cleared: another Add makes another entry.
	dirty     bool      // In plan.dirty.
	inSession bool      // In plan.session.
	// outdated means that the answer in flight is to be ignored. The entry then leaves the session for a round, because
	// the broker takes that answer as delivered and would not repeat it.
	outdated bool

	sourceEnd int64  // The high watermark, as last seen.
	servedIn  uint64 // plan.lastRound as of the last session response that brought it batches.
	density   density
	reorder   *reorderBuffer // Set while spare connections fetch it, and the session does not.
}

// active reports whether the session is to fetch e.
func (e *entry) active() bool { return !e.removed && e.due.IsZero() && e.reorder == nil }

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
	after  int // The entry's moves when the result was made. The result is dropped if they have changed.
}

// A plan holds the wanted partitions and what the broker's fetch session believes, and makes the
// requests that bring the two together. Requests and responses must alternate, or restart be called.
type plan struct {
	limits  Limits
	replica bool

	entries         map[key]*entry // By name.
	active          int            // How many entries are active.
	withoutID       int            // How many have no topic id.
	turns           uint64         // The last turn given out, to an entry or to a response.
	lastRound       uint64         // The turn at which the last response came.
	dirty           []*entry       // Changed since the broker was last told of them.
	waiting         []*entry       // Backing off. Removed entries stay until ready next goes through the list.
	nextDue         time.Time      // No later than the earliest due in waiting.
	shortPollsUntil time.Time      // See shortPollsFor.
	behind          bool           // The last response left data to fetch.
	paced           bool           // The last request had to wait for its Grant.

	version      int16          // Of the session's requests. Another version needs another session.
	session      map[key]*entry // What the broker's session holds, keyed as the wire names it.
	sessionID    int32
	sessionEpoch int32 // 0: the next request is a full one.

	ranges
}

func newPlan(limits Limits, replica bool) *plan {
	return &plan{limits: limits, replica: replica, entries: map[key]*entry{}, session: map[key]*entry{}}
}

// shortWait is roughly what a full request costs, and so the longest that a change should wait for a poll to end.
func (p *plan) shortWait() time.Duration {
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
	p.markDirty(e)
	p.shortPollsUntil = now.Add(shortPollsFor)
	return old
}

func (p *plan) remove(e *entry) {
	if e == nil || e.removed {
		return
	}
	p.returnToSession(e)
	if e.active() {
		p.active--
	}
	if e.TopicID == [16]byte{} {
		p.withoutID--
	}
	e.removed = true
	delete(p.entries, key{topic: e.Topic, index: e.Index})
	p.markDirty(e)
}

func (p *plan) markDirty(e *entry) {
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
				p.markDirty(e)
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
