package api

import (
	"context"
	"math"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/internal/replica"
	"github.com/kmirror/kmirror/protocol"
)

const (
	// sessionIdleLimit is how long a fetch session outlives its last request.
	sessionIdleLimit = 2 * time.Minute
	// maxSessionBytes bounds what consumers together can make us remember, since it takes no grant to add to a session.
	maxSessionBytes = 512 << 20
	// entryBytes is about what an entry takes, besides its topic's name.
	entryBytes = 256
)

// A session is the partitions that one client fetches. A fetch without one has a session that lasts one request.
//
// Partitions tell their entries of changes, and only the entries that have changed are read, so a fetch costs
// nothing for the partitions that are idle.
type session struct {
	id        int32 // 0 if it is not in the cache.
	principal string
	follower  bool
	byID      bool // Topics are named by id. Every request of the session must agree.

	// Guarded by sessions.mu. Whoever has set busy owns entries.
	nextEpoch     int32
	busy, evicted bool
	lastUsed      time.Time
	charged       int // Its share of sessions.bytes.

	entries map[entryKey]*entry
	bytes   int // The estimated memory of entries.

	wake    chan struct{} // Signalled when an entry is added to changed.
	mu      sync.Mutex
	changed []*entry // Each has queued set.
}

// An entryKey names a topic by name or by id, as its session does.
type entryKey struct {
	topic string
	id    protocol.UUID
	index int32
}

// An entry is one partition in a session.
type entry struct {
	session *session
	key     entryKey
	queued  bool // Guarded by session.mu.

	request   kmsg.FetchRequestTopicPartition // What the client last asked for.
	watched   *replica.Partition              // The partition that calls Changed, or nil.
	forgotten bool                            // It has been removed from the session, but may still be in session.changed.
	inRound   bool                            // It is among the entries that the current request reads on each pass.
	// What the client was last told.
	highWatermark, lastStable, start int64
}

// Changed implements replica.Watcher.
func (e *entry) Changed() {
	s := e.session
	s.mu.Lock()
	defer s.mu.Unlock()
	if !e.queued {
		e.queued = true
		s.changed = append(s.changed, e)
		select {
		case s.wake <- struct{}{}:
		default:
		}
	}
}

// watch makes e hear of changes to p, which may be nil, and to no other partition.
func (e *entry) watch(p *replica.Partition) {
	if e.watched == p {
		return
	}
	if e.watched != nil {
		e.watched.Unwatch(e)
	}
	e.watched = p
	if p != nil {
		p.Watch(e)
	}
}

// takeChanged appends to round the entries that have changed and are not in it yet.
func (s *session) takeChanged(round []*entry) []*entry {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, e := range s.changed {
		e.queued = false
		if !e.inRound && !e.forgotten {
			e.inRound = true
			round = append(round, e)
		}
	}
	clear(s.changed)
	s.changed = s.changed[:0]
	select {
	case <-s.wake:
	default:
	}
	return round
}

// update takes in a request's changes to the set of partitions.
func (s *session) update(req *kmsg.FetchRequest) {
	for _, t := range req.Topics {
		for _, p := range t.Partitions {
			key := entryKey{t.Topic, t.TopicID, p.Partition}
			e := s.entries[key]
			if e == nil {
				e = &entry{session: s, key: key, highWatermark: -1}
				s.entries[key] = e
				s.bytes = s.bytes + entryBytes + len(key.topic)
			}
			e.request = p
			e.Changed()
		}
	}
	for _, t := range req.ForgottenTopics {
		for _, index := range t.Partitions {
			if e := s.entries[entryKey{t.Topic, t.TopicID, index}]; e != nil {
				e.forgotten = true
				s.bytes = s.bytes - entryBytes - len(e.key.topic)
				e.watch(nil)
				delete(s.entries, e.key)
			}
		}
	}
}

func (s *session) close() {
	for _, e := range s.entries {
		e.watch(nil)
	}
}

// sessions is the cache of incremental fetch sessions (KIP-227).
type sessions struct {
	slots int // The most sessions that are cached.
	mu    sync.Mutex
	byID  map[int32]*session
	bytes int // Of consumers' sessions, as of their last requests.
}

func newSessions(slots int) *sessions { return &sessions{slots: slots, byID: map[int32]*session{}} }

// acquire returns the session for a request, which the caller owns until release. Epoch -1 asks for no session
// and 0 for a new one; both end the session that the request names.
func (c *sessions) acquire(who *protocol.Caller, req *kmsg.FetchRequest, follower bool) (*session, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	s := c.byID[req.SessionID]
	if s != nil && (s.principal != who.Principal || s.follower != follower) {
		s = nil
	}
	if req.SessionEpoch == 0 || req.SessionEpoch == -1 {
		c.evict(s)
		s = &session{
			principal: who.Principal, follower: follower, byID: req.Version >= 13, nextEpoch: 1, busy: true, lastUsed: time.Now(),
			entries: map[entryKey]*entry{}, wake: make(chan struct{}, 1),
		}
		if req.SessionEpoch == 0 && c.makeRoom(follower) {
			for s.id == 0 || c.byID[s.id] != nil {
				s.id = rand.Int32()
			}
			c.byID[s.id] = s
		}
		return s, nil
	}
	switch {
	case s == nil:
		return nil, kerr.FetchSessionIDNotFound
	case s.busy || s.nextEpoch != req.SessionEpoch:
		return nil, kerr.InvalidFetchSessionEpoch
	case s.byID != (req.Version >= 13):
		return nil, kerr.FetchSessionTopicIDError
	}
	s.busy = true
	s.nextEpoch = s.nextEpoch%math.MaxInt32 + 1
	return s, nil
}

// makeRoom reports whether a new session fits. A follower's takes the place of the least recently used consumer's.
func (c *sessions) makeRoom(follower bool) bool {
	if len(c.byID) >= c.slots && follower {
		var oldest *session
		for _, s := range c.byID {
			if !s.follower && (oldest == nil || s.lastUsed.Before(oldest.lastUsed)) {
				oldest = s
			}
		}
		c.evict(oldest)
	}
	return len(c.byID) < c.slots
}

func (c *sessions) evict(s *session) {
	if s != nil {
		delete(c.byID, s.id)
		c.bytes -= s.charged
		s.charged = 0
		s.evicted = true
		if !s.busy {
			s.close()
		}
	}
}

// keep reports whether a session that has just been updated stays in the cache. One that does not fit
// ends with its request, and its client goes on with full fetches.
func (c *sessions) keep(s *session) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if s.id != 0 && !s.evicted && !s.follower {
		c.bytes = c.bytes + s.bytes - s.charged
		s.charged = s.bytes
		if c.bytes > maxSessionBytes {
			c.evict(s)
		}
	}
	return s.id != 0 && !s.evicted
}

func (c *sessions) release(s *session) {
	c.mu.Lock()
	s.busy = false
	s.lastUsed = time.Now()
	ended := s.id == 0 || s.evicted
	c.mu.Unlock()
	if ended {
		s.close()
	}
}

// expire drops the sessions of clients that have gone, until ctx ends.
func (c *sessions) expire(ctx context.Context) {
	ticker := time.NewTicker(sessionIdleLimit / 4)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
		case <-ctx.Done():
			return
		}
		c.mu.Lock()
		for _, s := range c.byID {
			if !s.busy && time.Since(s.lastUsed) > sessionIdleLimit {
				c.evict(s)
			}
		}
		c.mu.Unlock()
	}
}
