package share

import (
	"math"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/protocol"
)

// The session epochs with a meaning of their own.
const (
	openEpoch  = 0
	closeEpoch = -1
)

type sessionKey struct{ group, member string }

// A topicIDPartition is a partition as share requests name it.
type topicIDPartition struct {
	topic protocol.UUID
	index int32
}

// A session is the partitions that one member fetches from this broker.
type session struct {
	sessionKey
	// Guarded by the service's mu.
	epoch    int32     // That of the next request.
	used     time.Time // When its last request ended.
	requests int       // In progress.

	// mu guards the fields below. It is held while records are locked for the member, so none is locked after closed is closed.
	mu     sync.Mutex
	closed chan struct{}
	// partitions gives the share-partition that the session last checked against the coordinator, or nil. An admin
	// can alter offsets only while a group is empty, so checking whenever a member arrives catches it.
	partitions map[topicIDPartition]*partition
	turn       int // Rotates the partition that is read first.
}

// enter finds, opens or closes the session of a request, and moves its epoch on. The caller must leave it.
func (s *service) enter(key sessionKey, epoch int32) (*session, error) {
	s.mu.Lock()
	old := s.sessions[key]
	current := old
	var err error
	switch {
	case epoch == openEpoch && old == nil && len(s.sessions) >= s.maxSessions:
		err = protocol.Errorf(kerr.ShareSessionLimitReached,
			"this broker has the %d sessions that group.share.max.share.sessions allows", s.maxSessions)
	case epoch == openEpoch:
		current = &session{sessionKey: key, closed: make(chan struct{}), partitions: map[topicIDPartition]*partition{}}
		s.sessions[key] = current
	case old == nil:
		err = protocol.Errorf(kerr.ShareSessionNotFound, "member %.300q has no session on this broker", key.member)
	case epoch == closeEpoch:
		delete(s.sessions, key)
	case epoch != old.epoch:
		err = protocol.Errorf(kerr.InvalidShareSessionEpoch, "the session is at epoch %d, not %d", old.epoch, epoch)
	}
	if err == nil {
		current.epoch = current.epoch%math.MaxInt32 + 1
		current.requests++
	}
	s.mu.Unlock()
	if err != nil {
		return nil, err
	}
	if old != nil && old != current {
		s.close(old) // The member has lost track of it, and of the records that it got through it.
	}
	return current, nil
}

func (s *service) leave(current *session) {
	s.mu.Lock()
	defer s.mu.Unlock()
	current.requests--
	current.used = time.Now()
}

// close ends a session that has been taken out of the table, and gives back the records that its member holds.
func (s *service) close(ended *session) {
	ended.mu.Lock()
	close(ended.closed)
	ended.mu.Unlock()
	r := configOf(s.groups.Settings(ended.group))
	for _, p := range s.list(func(p *partition) bool { return p.group == ended.group }) {
		_ = p.update(func(records *inFlight) error { // One that is not loaded holds nothing.
			records.release(r, func(f recordState) bool { return f.holder == ended.member })
			return nil
		})
	}
}

func (se *session) isClosed() bool {
	select {
	case <-se.closed:
		return true
	default:
		return false
	}
}
