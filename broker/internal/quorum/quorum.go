// Package quorum replicates the metadata log with hashicorp/raft, which no other package imports.
//
// Invariants:
//
//   - Applying an entry only builds the next image. Nothing else is touched during replay.
//   - An entry names the image on which it was decided, and is void on any other, so a controller that was
//     deposed and elected again between deciding and writing does no harm.
//   - The voters are fixed when the cluster is formed. Every other broker is a non-voter.
//   - Raft reads only what has passed its checksums. A node that has lost its copy has no say until it has caught up.
package quorum

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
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
	// soloTimeout is Raft's least timeout. A quorum of one has nobody to wait for.
	soloTimeout = 5 * time.Millisecond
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
	// Voters maps each voter to its controller listener. A cluster of one has itself alone, at any address.
	Voters map[int32]string
	Store  *Store
	// Joined says that the node has been in a cluster before, so that an empty Store has been lost and is not new.
	Joined bool
	// MakeRoom, if set, is called when the disk is too full for a write, which is then tried again. It is called again,
	// with a higher attempt, for as long as the write fails and it reports that it has freed something.
	MakeRoom func(attempt int) bool
	// ElectionTimeout bounds the time for which a silent leader is tolerated.
	ElectionTimeout time.Duration
	Dial            DialFunc
	Logger          *slog.Logger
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
	calls     sync.RWMutex // Read-held while a call waits for Raft.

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

// Open starts taking part. On a voter's first start it forms the cluster, with the other voters.
func Open(opts Options) (*Quorum, error) {
	q := &Quorum{
		opts: opts, state: newState(func() int { return opts.Store.held.Load().snapshotDue() }),
		shortage: newShortage(opts.Logger), confirmations: newConfirmations(),
		done: make(chan struct{}),
	}
	if err := q.prepareStore(); err != nil {
		return nil, err
	}
	q.term.Store(Term{Leader: -1})
	config := raft.DefaultConfig()
	config.LocalID = serverID(opts.NodeID)
	config.Logger = newLogger(opts.Logger)
	config.CommitTimeout = 10 * time.Millisecond
	config.ShutdownOnRemove = false
	config.SnapshotThreshold = snapshotEntries
	config.SnapshotInterval = 10 * time.Second
	config.TrailingLogs = trailingEntries
	timeout := q.timeout()
	if q.alone() {
		timeout = soloTimeout
	}
	config.HeartbeatTimeout = timeout
	config.ElectionTimeout = timeout
	config.LeaderLeaseTimeout = timeout

	q.transport = newTransport(q, config.Logger)
	if err := q.start(config); err != nil {
		return nil, errors.Join(err, q.transport.Close())
	}
	observations := make(chan raft.Observation, 1)
	q.raft.RegisterObserver(raft.NewObserver(observations, false, func(o *raft.Observation) bool {
		_, ok := o.Data.(raft.LeaderObservation)
		return ok
	}))
	q.wg.Go(func() { q.watch(observations) })
	if q.alone() {
		q.wg.Go(q.slowDown)
	}
	if q.Recovering() {
		q.wg.Go(q.recover)
	}
	if err := cmp.Or(q.Err(), q.checkVoters()); err != nil {
		return nil, errors.Join(err, q.Close())
	}
	return q, nil
}

// alone reports whether this node is the only voter.
func (q *Quorum) alone() bool {
	_, votes := q.opts.Voters[q.opts.NodeID]
	return votes && len(q.opts.Voters) == 1
}

func (q *Quorum) majority() int { return len(q.opts.Voters)/2 + 1 }

// timeout is half the election timeout, since Raft waits for up to twice what it is given.
func (q *Quorum) timeout() time.Duration { return max(q.opts.ElectionTimeout/2, soloTimeout) }

// slowDown gives a lone voter the usual timeouts after its first election. With soloTimeout it would send non-voters a
// heartbeat every millisecond, and in a shortage stand for election as often.
func (q *Quorum) slowDown() {
	writable := q.Writable()
	for term := q.Term(); term.Leader < 0 && writable.Err() == nil; term = q.Term() {
		select {
		case <-term.Ended:
		case <-writable.Done():
		case <-q.done:
			return
		}
	}
	config := q.raft.ReloadableConfig()
	config.HeartbeatTimeout = q.timeout()
	config.ElectionTimeout = q.timeout()
	if err := q.raft.ReloadConfig(config); err != nil {
		q.opts.Logger.Warn("cannot lengthen the quorum's timeouts", "error", err)
	}
}

func (q *Quorum) start(config *raft.Config) error {
	guarded := guard{q.opts.Store, q.state, q.shortage}
	exists, err := raft.HasExistingState(guarded, guarded, guarded)
	if _, votes := q.opts.Voters[q.opts.NodeID]; err == nil && votes && !exists && !q.Recovering() {
		var first raft.Configuration
		for _, id := range slices.Sorted(maps.Keys(q.opts.Voters)) {
			first.Servers = append(first.Servers, raft.Server{ID: serverID(id), Address: raft.ServerAddress(serverID(id))})
		}
		err = raft.BootstrapCluster(config, guarded, guarded, guarded, q.transport, first)
	}
	if err == nil {
		q.raft, err = raft.NewRaft(config, q.state, guarded, guarded, guarded, q.transport)
	}
	if err != nil {
		return fmt.Errorf("open the metadata log: %w", err)
	}
	return nil
}

// checkVoters refuses a log that was formed by other voters. Acting on it could make a second cluster under the first one's id.
func (q *Quorum) checkVoters() error {
	var stored []int32
	for _, s := range q.raft.GetConfiguration().Configuration().Servers {
		if s.Suffrage == raft.Voter {
			stored = append(stored, nodeID(s.ID))
		}
	}
	slices.Sort(stored)
	if given := slices.Sorted(maps.Keys(q.opts.Voters)); len(stored) > 0 && !slices.Equal(stored, given) {
		return fmt.Errorf("the data directory belongs to a cluster whose voters are %v, but controller.quorum.voters names %v; "+
			"voters cannot change, so restore the setting or use an empty directory", stored, given)
	}
	return nil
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

// Voters lists the voters in order.
func (q *Quorum) Voters() []int32 { return slices.Sorted(maps.Keys(q.opts.Voters)) }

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
	q.calls.RLock()
	defer q.calls.RUnlock()
	select {
	case <-q.done:
		return notLeading(raft.ErrRaftShutdown)
	default:
		return notLeading(start().Error())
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

// Admit makes the non-voters be exactly the registered brokers that are not voters.
func (q *Quorum) Admit(brokers map[int32]*metadata.Broker) error {
	missing := maps.Clone(brokers)
	for _, s := range q.raft.GetConfiguration().Configuration().Servers {
		delete(missing, nodeID(s.ID))
		if s.Suffrage != raft.Voter && brokers[nodeID(s.ID)] == nil {
			if err := q.call(func() raft.Future { return q.raft.RemoveServer(s.ID, 0, enqueueTimeout) }); err != nil {
				return err
			}
		}
	}
	for id := range missing {
		server := serverID(id)
		if err := q.call(func() raft.Future { return q.raft.AddNonvoter(server, raft.ServerAddress(server), 0, enqueueTimeout) }); err != nil {
			return err
		}
	}
	return nil
}

// Resign hands leadership to a running voter, if this node has it, so that stopping costs no election timeout.
func (q *Quorum) Resign() {
	brokers := q.Image().Brokers
	for id := range q.opts.Voters {
		if q.raft.State() == raft.Leader && id != q.opts.NodeID && brokers[id].Serving() {
			// A failure leaves the next voter to try, and in the end an ordinary election.
			_ = q.raft.LeadershipTransferToServer(serverID(id), raft.ServerAddress(serverID(id))).Error()
		}
	}
}

// Close stops taking part. The store stays open.
func (q *Quorum) Close() error {
	close(q.done)
	err := q.transport.streams.Close() // Without its peers a leader steps down, which ends the calls under way.
	q.calls.Lock()
	future := q.raft.Shutdown()
	q.calls.Unlock()
	err = errors.Join(err, q.transport.Close(), future.Error())
	q.wg.Wait()
	return err
}
