// Package share hands out the records of share groups (KIP-932) on the leaders of their partitions:
// ShareFetch and ShareAcknowledge. The group coordinator keeps the members and the durable state.
//
// Invariants:
//
//   - A record is locked by at most one member of a group at a time.
//   - An acknowledgement is answered with success only once the coordinator has committed it. Locks
//     are not saved: under a new leader, what was locked is delivered again.
//   - A record is passed over only if it was accepted, rejected, deleted from the log, aborted (when
//     reading committed), or delivered as often as the group allows. The last is logged.
package share

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
	"golang.org/x/sync/errgroup"

	"github.com/kmirror/kmirror/broker/internal/group"
	"github.com/kmirror/kmirror/broker/internal/node"
	"github.com/kmirror/kmirror/broker/internal/replica"
	"github.com/kmirror/kmirror/broker/internal/settings"
	"github.com/kmirror/kmirror/protocol"
)

const (
	// tick is how often locks are checked, beyond each fetch.
	tick = 250 * time.Millisecond
	// idleLimit is how long a session or a partition is kept without a request, beyond the longest lock.
	idleLimit = time.Minute
	// storeWait bounds one request's wait for the coordinator, well below a client's request timeout.
	storeWait = 10 * time.Second
	// maxStores bounds the calls to coordinators that one request has in progress.
	maxStores = 16
)

// A service serves the share groups that read from this broker.
type service struct {
	node   *node.Node
	groups *group.Coordinator
	logger *slog.Logger

	maxSessions int
	maxBytes    int           // The most that one fetch returns, unless its first batch is larger.
	maxIdle     time.Duration // How long a session or a partition is kept without a request.

	// mu guards the two maps. It is taken before a partition's mu.
	mu         sync.Mutex
	sessions   map[sessionKey]*session
	partitions map[partitionKey]*partition
}

type partitionKey struct {
	group string
	lead  *replica.Lead
}

// Attach makes a node serve share groups, whose state is kept by groups.
func Attach(n *node.Node, groups *group.Coordinator) {
	v := n.Config()
	s := &service{
		node:        n,
		groups:      groups,
		logger:      n.Logger(),
		maxSessions: v.Groups.MaxShareSessions,
		maxBytes:    v.Network.FetchMaxBytes,
		maxIdle:     idleLimit + max(v.Groups.MaxLockDuration, v.Groups.LockDuration),
		sessions:    map[sessionKey]*session{},
		partitions:  map[partitionKey]*partition{},
	}
	n.Features["share.version"] = 1
	n.Handle(protocol.Serve(1, 2, s.shareFetch), protocol.Serve(1, 2, s.shareAcknowledge))
	n.Go(s.run)
}

func configOf(v settings.GroupConfig) groupConfig {
	return groupConfig{
		lock:          v.LockDuration,
		maxDeliveries: int16(v.DeliveryLimit),
		maxInFlight:   v.MaxLocks,
		readCommitted: v.ShareIsolationLevel == "read_committed",
		mayRenew:      v.ShareRenew,
	}
}

// partition returns a group's state in a partition that this broker leads and the caller may read. It may not be loaded yet.
func (s *service) partition(who *protocol.Caller, groupID string, at topicIDPartition) (*partition, error) {
	t, err := s.node.Access().TopicWithID(s.node.Image(), who, kmsg.ACLOperationRead, at.topic)
	if err != nil {
		return nil, err
	}
	r, err := s.node.Replicas().Partition(t.Name, at.index)
	if err != nil {
		return nil, err
	}
	lead, err := r.Lead(replica.AnyEpoch)
	if err != nil {
		return nil, err
	}
	if lead.ID().LocalID != t.LocalID {
		return nil, protocol.Errorf(kerr.NotLeaderForPartition, "topic %q is being created again", t.Name)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	key := partitionKey{groupID, lead}
	p := s.partitions[key]
	if p == nil {
		p = &partition{service: s, group: groupID, replica: r, lead: lead, waiters: map[chan<- struct{}]struct{}{}}
		s.partitions[key] = p
		r.Watch(p)
	}
	p.used = time.Now()
	return p, nil
}

func (s *service) list(wanted func(*partition) bool) (found []*partition) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, p := range s.partitions {
		if wanted(p) {
			found = append(found, p)
		}
	}
	return found
}

// concurrently calls f, which talks to a coordinator, for 0 to n-1, and allows all the calls storeWait.
func concurrently(ctx context.Context, n int, f func(ctx context.Context, i int)) {
	ctx, cancel := context.WithTimeout(ctx, storeWait)
	defer cancel()
	var calls errgroup.Group
	calls.SetLimit(maxStores)
	for i := range n {
		calls.Go(func() error {
			f(ctx, i)
			return nil
		})
	}
	_ = calls.Wait() // None fails.
}

// run expires locks, sessions and partitions, and saves what that changes, until ctx ends.
func (s *service) run(ctx context.Context) {
	var wg sync.WaitGroup
	defer wg.Wait()
	wg.Go(func() { every(ctx, s.expire) })
	// Apart from expiry, which must not wait for a coordinator that is away.
	every(ctx, func(time.Time) {
		unsaved := s.list(func(*partition) bool { return true })
		unsaved = slices.DeleteFunc(unsaved, (*partition).clean)
		concurrently(ctx, len(unsaved), func(ctx context.Context, i int) { _ = unsaved[i].save(ctx) }) // The next tick tries again.
	})
}

func every(ctx context.Context, f func(now time.Time)) {
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	for {
		select {
		case now := <-ticker.C:
			f(now)
		case <-ctx.Done():
			return
		}
	}
}

func (s *service) expire(now time.Time) {
	var abandoned []*session
	s.mu.Lock()
	for key, se := range s.sessions {
		if se.requests == 0 && now.Sub(se.used) > s.maxIdle {
			delete(s.sessions, key)
			abandoned = append(abandoned, se)
		}
	}
	for key, p := range s.partitions {
		if p.lead.Err() != nil || now.Sub(p.used) > s.maxIdle && p.clean() {
			delete(s.partitions, key)
			p.replica.Unwatch(p)
			p.Changed()
		}
	}
	s.mu.Unlock()
	for _, se := range abandoned {
		s.close(se)
	}
	byGroup := map[string]groupConfig{}
	for _, p := range s.list(func(*partition) bool { return true }) {
		if _, ok := byGroup[p.group]; !ok {
			byGroup[p.group] = configOf(s.groups.Settings(p.group))
		}
		_ = p.update(func(records *inFlight) error { // One that is not loaded holds nothing.
			records.expire(byGroup[p.group], now)
			return nil
		})
	}
}
