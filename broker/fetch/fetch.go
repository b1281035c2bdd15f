// Package fetch copies partitions from one broker, for followers and for mirrors.
// It exists for the broker and its extensions, and may change.
//
// Invariants:
//
//   - A handler sees only answers to the position that it last returned, one at a time, and gets at least one after Add.
//     Without Config.Spare, all the handlers and hooks of a Fetcher run one at a time.
//   - Once Remove or Close has returned, the partition's handler is not running and never runs again.
//   - Within a fetch session, a round costs in proportion to the partitions that changed.
//   - A partition in trouble leaves the session while it waits, so that it never delays another.
//
// plan.go, request.go and response.go decide what the fetch session asks for, ranges.go and tail.go what spare connections
// do, and sizing.go how many of those there are. None does I/O: fetcher.go, connection.go and pool.go drive the connections.
package fetch

import (
	"cmp"
	"context"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/kmirror/kmirror/protocol"
)

// Config says where and how a Fetcher fetches. Only Dial is required.
type Config struct {
	Dial func(context.Context) (*protocol.Conn, error)
	// Replica makes the Fetcher a follower. Its fetch offsets acknowledge data, so it asks again only
	// once the handlers have returned. Without it the Fetcher is a READ_UNCOMMITTED consumer, and the
	// next fetch runs beside the handlers.
	Replica *Replica
	Limits  Limits
	// Answered is called after the handlers of each response. While it blocks, at most one more response is read.
	Answered func(Round)
	// Down is called each time the connection fails or cannot be made. It may call Add and Remove.
	Down func(error)
	// Pace holds back each request, which would like to ask for maxBytes, until it may go or ctx ends.
	Pace func(ctx context.Context, maxBytes int32) Grant
	// Spare lets a consumer that one connection holds back fetch offset ranges over more of them.
	Spare *Spare
}

// A Grant lets one request go.
type Grant struct {
	MaxBytes int32         // The most that the request may ask for.
	Waited   time.Duration // How long Pace held it back.
	// Spend is told the size of the response, or 0 if there was none.
	Spend func(bytes int)
}

// binds reports whether Pace, and not the network, limited a request. took is its duration from the grant on.
func (g Grant) binds(took time.Duration) bool { return 2*g.Waited > took }

func (c *Config) pace(ctx context.Context, maxBytes int32) Grant {
	if c.Pace == nil {
		return Grant{MaxBytes: maxBytes, Spend: func(int) {}}
	}
	return c.Pace(ctx, maxBytes)
}

// Spare is what Fetchers may use beyond their own connection. Several may share either part.
type Spare struct {
	Connections *semaphore.Weighted
	// Memory is in bytes, for ranges that arrive before their turn.
	Memory *semaphore.Weighted
}

// Replica is who a follower is.
type Replica struct {
	ID          int32
	ClusterID   string
	BrokerEpoch func() int64
}

// Limits bound a Fetcher's requests and waits. A zero field takes the default in its comment.
type Limits struct {
	MinBytes            int32         // 1
	MaxBytes            int32         // 10 MiB, for a response
	PartitionMaxBytes   int32         // 1 MiB
	MaxWait             time.Duration // 500 ms
	Timeout             time.Duration // 30 s, for silence beyond MaxWait, and for Dial
	Backoff             time.Duration // 1 s, the most that a partition waits after trouble
	ReconnectBackoff    time.Duration // 50 ms, doubling
	ReconnectBackoffMax time.Duration // 1 s
}

func (l Limits) withDefaults() Limits {
	return Limits{
		MinBytes:            cmp.Or(l.MinBytes, 1),
		MaxBytes:            cmp.Or(l.MaxBytes, 10<<20),
		PartitionMaxBytes:   cmp.Or(l.PartitionMaxBytes, 1<<20),
		MaxWait:             cmp.Or(l.MaxWait, 500*time.Millisecond),
		Timeout:             cmp.Or(l.Timeout, 30*time.Second),
		Backoff:             cmp.Or(l.Backoff, time.Second),
		ReconnectBackoff:    cmp.Or(l.ReconnectBackoff, 50*time.Millisecond),
		ReconnectBackoffMax: max(l.ReconnectBackoff, cmp.Or(l.ReconnectBackoffMax, time.Second)),
	}
}

// A Partition is what a Fetcher fetches. It is known by Topic and Index. While any TopicID is zero, all are asked for by name.
type Partition struct {
	Topic   string
	TopicID [16]byte
	Index   int32
}

// A Position is where a partition's next fetch begins. An epoch of -1 is not checked.
type Position struct {
	Offset             int64
	CurrentLeaderEpoch int32
	LastFetchedEpoch   int32 // Sent by replicas only.
	LogStartOffset     int64 // Likewise.
}

// A Result is one answer for one partition.
type Result struct {
	// Position is what was asked for, with Offset moved past Batches.
	Position Position
	// Batches holds whole batches of format v2, whose CRCs nobody has checked. The first may begin before
	// the offset asked for. The handler may change the bytes, and must not keep them.
	Batches                       []byte
	HighWatermark, LogStartOffset int64
	// Diverging is where the leader's log parts from a replica's, if it does.
	Diverging *Divergence
	// PreferredReplica is the broker from which a consumer is to fetch instead, or -1.
	PreferredReplica int32
	// AsOf is a local time no later than the moment that the answer describes.
	AsOf time.Time
	// Throttled answers may be empty whatever the log holds.
	Throttled bool
	// Ranged answers came over spare connections, or are the last before those take over. Until one that is not, no
	// Round speaks for the partition.
	Ranged bool
	// Err is the broker's *kerr.Error, or wraps batch.ErrOldFormat or batch.ErrCorrupt.
	Err error
}

// A Divergence is the leader's end offset of the newest epoch that it may share with a replica.
type Divergence struct {
	Epoch     int32
	EndOffset int64
}

// Next is what a handler wants done with its partition.
type Next struct {
	Position Position
	// Backoff makes the partition wait, longer each time in a row. An Err with no change of Position implies it.
	Backoff bool
	// Drop removes the partition. A handler must not call Add or Remove for its own partition.
	Drop bool
}

// A Handler takes a partition's answers. Next{Position: r.Position} carries on.
type Handler func(r Result) Next

// A Round sums up one response. Unless it was throttled or ranged, a partition that it leaves out had no news as of AsOf.
type Round struct {
	AsOf time.Time
	// Bytes is the size of the response, and Throttle how long the broker asks us to wait.
	Bytes    int
	Throttle time.Duration
	Ranged   bool

	saturated bool          // The response had to wait for the network: see saturationTime.
	firstByte time.Duration // How long after the request the response began.
}
