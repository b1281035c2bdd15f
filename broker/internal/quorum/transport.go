package quorum

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
)

const (
	ioTimeout   = 5 * time.Second
	redialPause = 100 * time.Millisecond
	// maxRedial is how long one AppendEntries waits for its peer to come back.
	maxRedial = 10 * time.Minute
)

var errUnreachable = errors.New("unreachable")

// transport is Raft's own, over streams that the broker's listeners hand over. A node's address is looked
// up by its id at each dial, so it may change between runs.
type transport struct {
	*raft.NetworkTransport
	streams *streams
}

func newTransport(q *Quorum, logger hclog.Logger) *transport {
	s := &streams{quorum: q, incoming: make(chan net.Conn), open: map[*stream]bool{}}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	// Without pipelining, every AppendEntries goes through the method below.
	config := &raft.NetworkTransportConfig{Stream: s, Logger: logger, MaxPool: 3, MaxRPCsInFlight: 1, Timeout: ioTimeout}
	return &transport{raft.NewNetworkTransportWithConfig(config), s}
}

// AppendEntries waits for a peer that is down, or cannot take the entries yet, instead of failing. After many failures
// Raft would back off for ten seconds, and the peer would wait that long for its metadata.
func (t *transport) AppendEntries(
	id raft.ServerID, to raft.ServerAddress, req *raft.AppendEntriesRequest, resp *raft.AppendEntriesResponse,
) error {
	q := t.streams.quorum
	ended := q.Term().Ended
	t.holdIfIdle(nodeID(id), req, ended)
	for start := time.Now(); ; {
		round := q.confirmations.currentRound()
		*resp = raft.AppendEntriesResponse{}
		err := t.NetworkTransport.AppendEntries(id, to, req, resp)
		if err == nil && resp.Success {
			q.confirmations.note(nodeID(id), confirmation{round: round, term: req.Term})
			q.progress.accepted(nodeID(id), req, q.opts.Store.held.Load().lastIndex())
		}
		if !worthRepeating(req, resp, err) || time.Since(start) > maxRedial {
			return err
		}
		select {
		case <-time.After(redialPause):
		case <-ended:
			return err
		case <-t.streams.ctx.Done():
			return err
		}
	}
}

// holdIfIdle delays a request that tells its node nothing new, until there is a new entry. Raft sends one in every
// CommitTimeout, which is short so that nodes soon learn of a commit. Heartbeats go their own way, and are not held.
func (t *transport) holdIfIdle(id int32, req *raft.AppendEntriesRequest, ended <-chan struct{}) {
	q := t.streams.quorum
	_, written := q.opts.Store.written.Watch()
	last := q.opts.Store.held.Load().lastIndex()
	if last == 0 || req.PrevLogEntry != last || q.progress.of(id, req.Term).commit != last {
		return
	}
	select {
	case <-written:
	case <-time.After(q.timeout() / 2):
	case <-ended:
	case <-t.streams.ctx.Done():
	}
}

func worthRepeating(req *raft.AppendEntriesRequest, resp *raft.AppendEntriesResponse, err error) bool {
	if err != nil {
		return errors.Is(err, errUnreachable) || err.Error() == errRecovering.Error() // A peer's error arrives as text.
	}
	// A peer that refuses entries which follow its last one, with no mismatch, could not store them.
	return !resp.Success && !resp.NoRetryBackoff && resp.Term == req.Term && len(req.Entries) > 0 && resp.LastLog == req.PrevLogEntry
}

// RequestVote keeps a recovering node from being elected.
func (t *transport) RequestVote(
	id raft.ServerID, to raft.ServerAddress, req *raft.RequestVoteRequest, resp *raft.RequestVoteResponse,
) error {
	if t.streams.quorum.Recovering() {
		return errRecovering
	}
	return t.NetworkTransport.RequestVote(id, to, req, resp)
}

// RequestPreVote keeps a recovering node from starting an election.
func (t *transport) RequestPreVote(
	id raft.ServerID, to raft.ServerAddress, req *raft.RequestPreVoteRequest, resp *raft.RequestPreVoteResponse,
) error {
	if t.streams.quorum.Recovering() {
		return errRecovering
	}
	return t.NetworkTransport.RequestPreVote(id, to, req, resp)
}

// Consumer gives Raft the requests that recovery admits. Raft calls it once.
func (t *transport) Consumer() <-chan raft.RPC {
	q := t.streams.quorum
	all := t.NetworkTransport.Consumer()
	admitted := make(chan raft.RPC)
	q.wg.Go(func() {
		for {
			var rpc raft.RPC
			select {
			case rpc = <-all:
			case <-t.streams.ctx.Done():
				return
			}
			if !q.recovery.admits(rpc) {
				continue
			}
			q.vouch(rpc)
			select {
			case admitted <- rpc:
			case <-t.streams.ctx.Done():
				return
			}
		}
	})
	return admitted
}

// vouch lets a candidate with a later log than ours stand, although ours does not make it a voter. Raft would refuse it, and so a
// node that missed the candidate's promotion could block every election. Raft uses the id for nothing else.
func (q *Quorum) vouch(rpc raft.RPC) {
	var header *raft.RPCHeader
	var theirs Standing
	switch req := rpc.Command.(type) {
	case *raft.RequestPreVoteRequest:
		header = &req.RPCHeader
		theirs = Standing{LastTerm: req.LastLogTerm, LastIndex: req.LastLogIndex}
	case *raft.RequestVoteRequest:
		header = &req.RPCHeader
		theirs = Standing{LastTerm: req.LastLogTerm, LastIndex: req.LastLogIndex}
	default:
		return
	}
	held := q.opts.Store.held.Load()
	voters := slices.Collect(maps.Keys(q.logged()))
	if len(voters) > 0 && theirs.ahead(Standing{LastTerm: held.lastTerm(), LastIndex: max(held.lastIndex(), held.snapshotIndex())}) {
		header.ID = []byte(serverID(voters[0]))
	}
}

// SetHeartbeatHandler does for heartbeats, which take a way of their own, what Consumer does.
func (t *transport) SetHeartbeatHandler(handle func(raft.RPC)) {
	t.NetworkTransport.SetHeartbeatHandler(func(rpc raft.RPC) {
		if t.streams.quorum.recovery.admits(rpc) {
			handle(rpc)
		}
	})
}

// Accept gives Raft a stream that a peer has opened, and returns when the stream has ended.
func (q *Quorum) Accept(conn net.Conn) {
	streams := q.transport.streams
	s := streams.track(conn)
	select {
	case streams.incoming <- s:
	case <-s.closed:
	}
	<-s.closed
}

// streams implements raft.StreamLayer. Closing it closes every stream, which Raft would leave open.
type streams struct {
	quorum   *Quorum
	ctx      context.Context
	cancel   context.CancelFunc
	incoming chan net.Conn

	mu   sync.Mutex
	open map[*stream]bool
}

type stream struct {
	net.Conn
	owner  *streams
	closed chan struct{}
}

func (s *stream) Close() error {
	s.owner.mu.Lock()
	if s.owner.open[s] {
		delete(s.owner.open, s)
		close(s.closed)
	}
	s.owner.mu.Unlock()
	return s.Conn.Close()
}

func (l *streams) track(conn net.Conn) *stream {
	s := &stream{conn, l, make(chan struct{})}
	l.mu.Lock()
	l.open[s] = true
	l.mu.Unlock()
	if l.ctx.Err() != nil {
		_ = s.Close()
	}
	return s
}

func (l *streams) Dial(to raft.ServerAddress, timeout time.Duration) (net.Conn, error) {
	q := l.quorum
	id, _ := parseRaftAddress(to)
	targets := q.targets(id)
	if len(targets) == 0 {
		return nil, fmt.Errorf("node %d is not registered", id)
	}
	ctx, cancel := context.WithTimeout(l.ctx, timeout)
	defer cancel()
	conn, err := q.opts.Dial(ctx, q.peers.pick(id, targets))
	if errors.Is(err, ErrLeftBehind) {
		q.state.fail(err)
	}
	if err != nil {
		q.peers.failed(id)
		return nil, fmt.Errorf("node %d is %w: %w", id, errUnreachable, err)
	}
	return l.track(conn), nil
}

func (l *streams) Accept() (net.Conn, error) {
	select {
	case conn := <-l.incoming:
		return conn, nil
	case <-l.ctx.Done():
		return nil, net.ErrClosed
	}
}

func (l *streams) Close() error {
	l.cancel()
	l.mu.Lock()
	defer l.mu.Unlock()
	for s := range l.open {
		close(s.closed)
		_ = s.Conn.Close()
	}
	clear(l.open)
	return nil
}

func (l *streams) Addr() net.Addr { return nodeAddr(serverID(l.quorum.opts.NodeID)) }

type nodeAddr string

func (nodeAddr) Network() string  { return "node" }
func (a nodeAddr) String() string { return string(a) }
