// Package quorum replicates the metadata log with hashicorp/raft, which no other package imports.
//
// Invariants:
//
//   - Applying an entry only builds the next image. Nothing else is touched during replay.
//   - An entry names the image on which it was decided, and is void on any other, so a controller that was
//     deposed and elected again between deciding and writing does no harm.
//   - The log says who votes. The settings only name the first voters, and where to look. Every other broker is a non-voter.
//   - A node with no log forms a cluster only if it can find no sign of one.
//   - Raft reads only what has passed its checksums. A node that has lost its copy has no say until it has caught up.
package quorum

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"
	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/internal/watch"
	"github.com/kmirror/kmirror/protocol"
)

const (
	// minTimeout is Raft's least timeout.
	minTimeout = 5 * time.Millisecond
	// enqueueTimeout bounds the wait to hand Raft an entry.
	enqueueTimeout = 30 * time.Second
	// A snapshot is taken after this many entries, or after so many bytes of them as contents.snapshotDue picks from
	// this range. So a restart replays little, and the log takes little room.
	snapshotEntries  = 4096
	minSnapshotBytes = 512 << 10
	maxSnapshotBytes = 16 << 20
	// trailingEntries are kept behind a snapshot. They must outnumber the 64 that Raft sends at once, so that a
	// follower can still match a request that is sent again.
	trailingEntries = 80
)

// Options say how a node takes part.
type Options struct {
	NodeID int32
	// Voters maps the first voters to their controller listeners. A cluster of one has itself alone, at an empty
	// address if it has no such listener. It is empty if Bootstrap stands in for it.
	Voters map[int32]string
	// Bootstrap lists other nodes' controller listeners, at which to look for the cluster. InBootstrap is this
	// node's own entry in that setting, or "".
	Bootstrap   []string
	InBootstrap string
	// MeantToJoin, unless empty, is a setting that keeps the node from forming a cluster.
	MeantToJoin string
	// Callable is set if former peers could reach the node even without a controller listener.
	Callable bool
	Store    *Store
	// ClusterID is the cluster that the node has been in before, if any. An empty Store has then been lost, and is not new.
	ClusterID string
	// MakeRoom, if set, is called when the disk is too full for a write, which is then tried again. It is called again,
	// with a higher attempt, for as long as the write fails and it reports that it has freed something.
	MakeRoom func(attempt int) bool
	// ElectionTimeout bounds the time for which a silent leader is tolerated.
	ElectionTimeout time.Duration
	// Patience is how long a majority of the first voters waits for the rest, which may know of a cluster, before it forms one.
	Patience time.Duration
	// Dial opens a Raft stream. Ask asks the node at a controller listener for its Standing.
	Dial   func(context.Context, Target) (net.Conn, error)
	Ask    func(ctx context.Context, address string) (Standing, error)
	Logger *slog.Logger
}

// A Term is a stretch of time with one known leader, or with none.
type Term struct {
	Leader int32 // -1 for none.
	// LastContact is when this node last heard from another leader, or zero if it never has.
	LastContact time.Time
	Ended       <-chan struct{}
}

// A Quorum is this node's part in the metadata log.
type Quorum struct {
	opts      Options
	raft      *raft.Raft
	state     *state
	transport *transport
	shortage  *shortage
	recovery  recovery
	done      chan struct{} // Closed by Close.
	wg        sync.WaitGroup
	calls     sync.WaitGroup // Those that wait for Raft.
	closing   sync.Mutex     // Held to close done, and to add to calls.

	// started is raft, for the goroutines that Raft starts before it has been returned.
	started    atomic.Pointer[raft.Raft]
	peers      peers
	registered registrations
	// moved is set if controller.quorum.voters gives this node another address than the log does.
	moved bool
	// called is set once a node that knows its cluster has called this one while it had no log.
	called          atomic.Bool
	vetted, decided chan struct{}
	lastSurveyError watch.Value[error]

	progress      progress
	confirmations *confirmations
	// barrierTerm is Raft's term at the last Barrier. In a later one, the image may lack what another leader committed.
	barrierTerm atomic.Uint64

	term watch.Value[Term] // Without its Ended.
}

func serverID(id int32) raft.ServerID { return raft.ServerID(strconv.Itoa(int(id))) }

func nodeID(id raft.ServerID) int32 {
	n, err := strconv.ParseInt(string(id), 10, 32)
	if err != nil {
		return -1
	}
	return int32(n)
}

// Open starts taking part. A node with no log goes on to form a cluster or to join one.
func Open(opts Options) (*Quorum, error) {
	q := &Quorum{
		opts: opts, state: newState(func() int { return opts.Store.held.Load().snapshotDue() }),
		shortage: newShortage(opts.Logger), confirmations: newConfirmations(),
		peers: peers{failures: map[int32]int{}}, progress: progress{byNode: map[int32]Progress{}},
		done: make(chan struct{}), vetted: make(chan struct{}), decided: make(chan struct{}),
	}
	if err := q.prepareStore(); err != nil {
		return nil, err
	}
	q.term.Store(Term{Leader: -1})
	q.registered.readLog(opts.Store.held.Load())
	logged := q.logged()[opts.NodeID].Address
	q.moved = logged != "" && opts.Voters[opts.NodeID] != "" && logged != opts.Voters[opts.NodeID]
	config := q.raftConfig()
	q.transport = newTransport(q, config.Logger)
	alone := q.Alone()
	if alone { // It needs nobody's vote, so it must hear of any objection first.
		q.vet()
	}
	err := q.Err()
	if err == nil {
		err = q.startRaft(config)
	}
	if err != nil {
		return nil, errors.Join(err, q.transport.Close())
	}
	if !alone {
		q.wg.Go(q.vet)
	}
	if err := cmp.Or(q.takePart(), q.Err()); err != nil {
		return nil, errors.Join(err, q.Close())
	}
	return q, nil
}

func (q *Quorum) raftConfig() *raft.Config {
	config := raft.DefaultConfig()
	config.LocalID = serverID(q.opts.NodeID)
	config.Logger = newLogger(q.opts.Logger)
	config.CommitTimeout = 10 * time.Millisecond
	config.ShutdownOnRemove = false
	config.SnapshotThreshold = snapshotEntries
	config.SnapshotInterval = 10 * time.Second
	config.TrailingLogs = trailingEntries
	config.HeartbeatTimeout = q.timeout() + time.Nanosecond // For standNow to take away.
	config.ElectionTimeout = config.HeartbeatTimeout
	config.LeaderLeaseTimeout = q.timeout()
	return config
}

func (q *Quorum) startRaft(config *raft.Config) (err error) {
	guarded := guard{q.opts.Store, q.state, q.shortage, q.mayVoteFor}
	q.raft, err = raft.NewRaft(config, q.state, guarded, guarded, guarded, q.transport)
	if err != nil {
		return fmt.Errorf("open the metadata log: %w", err)
	}
	q.started.Store(q.raft)
	observations := make(chan raft.Observation, 1)
	q.raft.RegisterObserver(raft.NewObserver(observations, false, func(o *raft.Observation) bool {
		_, ok := o.Data.(raft.LeaderObservation)
		return ok
	}))
	q.wg.Go(func() { q.watch(observations) })
	return nil
}

// takePart begins whatever the state of the log calls for.
func (q *Quorum) takePart() error {
	switch {
	case !q.Recovering():
		close(q.decided)
		q.standNow()
	case q.opts.Store.held.Load().values[recoveringKey] != nil:
		close(q.decided)
		q.wg.Go(q.recover)
	case q.opts.WouldFoundAlone() && q.opts.Voters[q.opts.NodeID] == "" && !q.opts.Callable:
		// No node can call it, and it knows of none to ask.
		return q.found(map[int32]Voter{q.opts.NodeID: {}})
	default:
		q.wg.Go(q.foundOrJoin)
	}
	return nil
}

// timeout is half the election timeout, since Raft waits for up to twice what it is given.
func (q *Quorum) timeout() time.Duration { return max(q.opts.ElectionTimeout/2, minTimeout) }

// standNow spares a lone voter the wait for a leader that cannot exist. Raft ends that wait when its timeout is shortened.
func (q *Quorum) standNow() {
	if !q.Alone() {
		return
	}
	config := q.raft.ReloadableConfig()
	config.HeartbeatTimeout = q.timeout()
	if err := q.raft.ReloadConfig(config); err != nil {
		q.opts.Logger.Warn("cannot hasten the election", "error", err)
	}
}

// watch keeps the term current, and takes a snapshot when the log has grown.
func (q *Quorum) watch(observations <-chan raft.Observation) {
	for {
		_, leader := q.raft.LeaderWithID()
		q.term.Store(Term{Leader: nodeID(leader), LastContact: q.raft.LastContact()})
		for changed := false; !changed; {
			select {
			case <-observations:
				changed = true
			case <-q.state.grown:
				q.wg.Go(func() { _ = q.raft.Snapshot().Error() }) // After a failure, more entries bring another try.
			case <-q.done:
				return
			}
		}
	}
}

// Term returns who leads, as far as this node knows.
func (q *Quorum) Term() Term {
	term, ended := q.term.Watch()
	term.Ended = ended
	return term
}

// Image is the newest image here. On any node but the controller it may be behind.
func (q *Quorum) Image() *metadata.Image {
	image, _ := q.Watch()
	return image
}

// Watch returns Image, and a channel that is closed when there is a newer one.
func (q *Quorum) Watch() (*metadata.Image, <-chan struct{}) { return q.state.watch() }

// Err is set once the log holds an entry that this node cannot apply, or its disk has failed. The image has then stopped for good.
func (q *Quorum) Err() error { return q.state.failure() }

// Barrier returns once this node, as leader, has applied all that earlier leaders committed.
func (q *Quorum) Barrier() error {
	term := q.raft.CurrentTerm()
	err := q.call(func() raft.Future { return q.raft.Barrier(enqueueTimeout) })
	if err == nil && q.raft.CurrentTerm() != term {
		err = notLeading(raft.ErrLeadershipLost)
	}
	if err == nil {
		q.barrierTerm.Store(term)
	}
	return err
}

// Scrub reads the whole store from disk, and writes anew from memory whatever is damaged, which it logs.
// It fails if the store cannot be read, or cannot be mended.
func (q *Quorum) Scrub() error { return q.opts.Store.scrub() }

// call starts a request and waits for its outcome. Raft never answers some of those that its shutdown
// overtakes, so Close waits for the calls under way and later ones are refused.
func (q *Quorum) call(start func() raft.Future) error {
	if !q.beginCall() {
		return notLeading(raft.ErrRaftShutdown)
	}
	defer q.calls.Done()
	return notLeading(start().Error())
}

func (q *Quorum) beginCall() bool {
	q.closing.Lock()
	defer q.closing.Unlock()
	select {
	case <-q.done:
		return false
	default:
		q.calls.Add(1)
		return true
	}
}

// Commit appends records that were decided on base, and returns the index of the image that holds them.
// With no records it confirms that base is still the newest image anywhere.
func (q *Quorum) Commit(base *metadata.Image, records []metadata.Record) (uint64, error) {
	if len(records) == 0 {
		return base.Index, q.confirmLeadership()
	}
	data, err := encodeEntry(base, records)
	if err != nil {
		return 0, err
	}
	var future raft.ApplyFuture
	apply := func() raft.Future {
		future = q.raft.Apply(data, enqueueTimeout)
		return future
	}
	if err := q.call(apply); err != nil {
		return 0, err
	}
	err, _ = future.Response().(error)
	return future.Index(), err
}

// notLeading marks Raft's errors as ones to retry elsewhere. A leader that cannot store an entry steps down.
func notLeading(err error) error {
	if err == nil {
		return nil
	}
	return protocol.Errorf(kerr.NotController, "metadata log: %w", err)
}

// Close stops taking part. The store stays open.
func (q *Quorum) Close() error {
	q.closing.Lock()
	close(q.done)
	q.closing.Unlock()
	err := q.transport.streams.Close() // Without its peers a leader steps down, which ends the calls under way.
	q.calls.Wait()
	future := q.raft.Shutdown()
	err = errors.Join(err, q.transport.Close(), future.Error())
	q.wg.Wait()
	return err
}
