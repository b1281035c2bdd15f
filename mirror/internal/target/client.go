// Package target writes to the cluster that a mirror pushes to, and reads back what is there.
//
// Invariants:
//
//   - Records and markers go only over connections that have been checked to lead to the pinned cluster.
//   - No append or marker is sent twice. After an error other than ErrNotSent it may have been written, or may yet be.
package target

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/mirror/internal/gather"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// minLanes is the least number of connections for appends to each broker, since Kafka serves one request of each at a time.
const minLanes = 4

// A Client is safe for concurrent use. It connects when it is first used.
type Client struct {
	remote  *remote.Client
	timeout time.Duration
	lanes   int
	writes  *gather.Group[lane, write, outcome]
	// settings asks one broker for the settings of topics.
	settings *gather.Group[int32, string, remote.TopicSettings]

	mu    sync.Mutex
	conns map[lane]idleConn
	// rolling counts the calls of Rolling in progress, by topic.
	rolling map[string]int
	// seen has, by topic id, when StillHas last began a look-up that found it.
	seen map[protocol.UUID]time.Time
}

// New returns a client, which closes source when it is closed. Connections is the least that appends use to each broker.
func New(source *remote.Client, requestTimeout time.Duration, connections int) *Client {
	c := &Client{
		remote:  source,
		timeout: requestTimeout,
		lanes:   max(minLanes, connections),
		conns:   map[lane]idleConn{},
		rolling: map[string]int{},
		seen:    map[protocol.UUID]time.Time{},
	}
	c.writes = gather.New(c.sendAll)
	c.settings = gather.New(c.askSettings)
	return c
}

// Close ends every call in progress.
func (c *Client) Close() {
	c.writes.Close()
	c.settings.Close()
	c.remote.Close()
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, idle := range c.conns {
		_ = idle.conn.Close()
	}
}

// A targetError lies with the target, or with the way there.
type targetError struct{ error }

func (e targetError) Unwrap() error { return e.error }

// Error calls the cluster by its part in a push. Package remote knows it as a source.
func (e targetError) Error() string {
	return strings.NewReplacer("the source", "the target", "source broker", "target broker").Replace(e.error.Error())
}

// Blame marks an error as the target's. It leaves nil as it is.
func Blame(err error) error {
	if err == nil {
		return nil
	}
	return targetError{err}
}

// Diagnose returns the kind of cause for a retriable error, and the operator's next step.
func Diagnose(err error) (kind, advice string) {
	switch {
	case !errors.As(err, new(targetError)):
		return mirrormsg.CauseLocalError, "retrying; check this cluster's brokers"
	case errors.Is(err, remote.ErrOtherCluster):
		return mirrormsg.CauseTargetError, "check bootstrap.servers"
	case errors.Is(err, ErrGone):
		return mirrormsg.CauseTargetError, "if it lasts, --remove the topic and --add it again"
	case remote.IsAuthentication(err):
		return mirrormsg.CauseTargetError, "retrying; --alter the mirror's credentials or its truststore"
	case errors.Is(err, kerr.TopicAuthorizationFailed), errors.Is(err, kerr.ClusterAuthorizationFailed):
		return mirrormsg.CauseTargetError, "give the mirror its grants on the target"
	case errors.As(err, new(*kerr.Error)):
		return mirrormsg.CauseTargetError, "retrying; if it lasts, check the partition on the target"
	}
	return mirrormsg.CauseTargetUnreachable, "retrying; check the target and the network"
}

// ErrGone means that one answer of the target did not show the topic that is pushed to.
var ErrGone = errors.New("the target does not list the topic, or has recreated it")

// Topic looks a topic up afresh. A topic that is missing is no error.
func (c *Client) Topic(ctx context.Context, name string) (remote.Topic, error) {
	t, err := c.remote.Topic(ctx, name)
	if err == nil && !t.Missing() {
		err = t.Err
	}
	return t, Blame(err)
}

// TopicWithID is Topic for one that must be there, and have the given id.
func (c *Client) TopicWithID(ctx context.Context, name string, id protocol.UUID) (remote.Topic, error) {
	t, err := c.Topic(ctx, name)
	if err == nil && !t.Is(id) {
		err = Blame(ErrGone)
	}
	return t, err
}

// StillHas fails unless the target has listed a topic with the given id within maxAge, or does so now. A topic's partitions thus share
// one look-up.
func (c *Client) StillHas(ctx context.Context, name string, id protocol.UUID, maxAge time.Duration) error {
	began := time.Now()
	c.mu.Lock()
	age := began.Sub(c.seen[id])
	c.mu.Unlock()
	if age < maxAge || id == (protocol.UUID{}) {
		return nil
	}
	if _, err := c.TopicWithID(ctx, name, id); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.seen[id] = began
	return nil
}

// HasRecreated reports whether another topic has taken the name of the one with the given id, and no broker knows that one any more.
// It is false if that cannot be told.
func (c *Client) HasRecreated(ctx context.Context, name string, id protocol.UUID) bool {
	listing, err := c.remote.List(ctx, []string{name})
	if t := listing.Topics[name]; err != nil || t.Err != nil || t.Is(id) || len(listing.Brokers) == 0 {
		return false
	}
	known, err := c.remote.AnyBrokerKnows(ctx, listing.Brokers, map[string]protocol.UUID{name: id})
	return err == nil && !known[name]
}

// RoundTrip times one request on an open connection. It is 0 if the target does not answer.
func (c *Client) RoundTrip(ctx context.Context) time.Duration {
	var took time.Duration
	for range 2 {
		began := time.Now()
		if _, err := c.remote.List(ctx, []string{}); err != nil {
			return 0
		}
		took = time.Since(began)
	}
	return took
}

// Leader finds the leader of a partition of the topic that has the given id.
func (c *Client) Leader(ctx context.Context, topic string, id protocol.UUID, index int32) (remote.Partition, error) {
	t, err := c.TopicWithID(ctx, topic, id)
	if err != nil {
		return remote.Partition{}, err
	}
	leader, err := t.Partition(index)
	return leader, Blame(err)
}

// Offsets asks a partition's leader for its bounds.
func (c *Client) Offsets(ctx context.Context, p remote.Partition) (remote.Offsets, error) {
	offsets, err := c.remote.Offsets(ctx, p)
	return offsets, Blame(err)
}

// NewProducerID has the target issue the id of an idempotent producer.
func (c *Client) NewProducerID(ctx context.Context) (int64, error) {
	resp, err := ask[*kmsg.InitProducerIDResponse](ctx, c, c.remote.Kafka(), kmsg.NewPtrInitProducerIDRequest())
	if err == nil {
		err = kerr.ErrorForCode(resp.ErrorCode)
	}
	if err != nil {
		return 0, failed("get a producer id", err)
	}
	return resp.ProducerID, nil
}

// failed says what could not be done on the target. It leaves nil as it is.
func failed(what string, err error) error {
	if err == nil {
		return nil
	}
	return Blame(fmt.Errorf("%s on the target: %w", what, err))
}

func ask[R kmsg.Response](ctx context.Context, c *Client, whom kmsg.Requestor, req kmsg.Request) (none R, err error) {
	ctx, cancel := context.WithTimeout(ctx, c.timeout)
	defer cancel()
	resp, err := whom.Request(ctx, req)
	if err != nil {
		return none, err
	}
	return resp.(R), nil
}

// timeoutMillis is how long the target may take over a request, which leaves time for its answer to arrive.
func (c *Client) timeoutMillis() int32 { return int32(c.timeout.Milliseconds() * 2 / 3) }
