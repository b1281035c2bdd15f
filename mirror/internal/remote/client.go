// Package remote reads from a mirror's source cluster. But for a swap it never writes there, and it creates no topic by asking.
// Package target, which does write, builds on it.
//
// Invariants:
//
//   - Metadata and connections are given out only if they come from the pinned cluster.
//   - A mirror RPC goes only to a broker that has advertised it.
//   - Every call ends within its context and the configured timeouts, and none retries for long.
package remote

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"
	"golang.org/x/sync/errgroup"

	"github.com/kmirror/kmirror/mirror/internal/gather"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
	"github.com/kmirror/kmirror/protocol/security"
)

// ErrOtherCluster means that an address no longer leads to the pinned cluster.
var ErrOtherCluster = errors.New("the source's address leads to another cluster")

// maxSearches bounds the calls of Find that read at once, each of which holds a few MiB.
const maxSearches = 16

// Config says how to reach a source. Two equal values make equal clients.
type Config struct {
	Bootstrap                      string // Addresses separated by commas, and nothing else.
	ClusterID                      string
	ClientID                       string
	RequestTimeout, ConnectTimeout time.Duration
	Security                       Security
	// SendBufferBytes and ReceiveBufferBytes size the sockets of a client from Sources. -1 leaves that to the kernel.
	SendBufferBytes, ReceiveBufferBytes int
	// Refusal, if not empty, is why this broker may not connect. Every attempt fails with it.
	Refusal string
}

// Security is a mirror's TLS and SASL settings, in a form that can be compared and that does not print.
type Security string

// SecurityOf picks them from all its settings.
func SecurityOf(settings map[string]string) Security {
	text, _ := json.Marshal(security.Of(settings)) // Strings always have a JSON form.
	return Security(text)
}

// Format implements fmt.Formatter.
func (Security) Format(f fmt.State, _ rune) { fmt.Fprint(f, "[hidden]") }

// secured returns a client that can only connect. Settings that do not work fail its connections and
// nothing else, since a failover must not depend on them.
func secured(cfg Config, dialer protocol.Dialer) *Client {
	c := &Client{cfg: cfg, dialer: dialer}
	var settings map[string]string
	err := json.Unmarshal([]byte(cmp.Or(cfg.Security, "{}")), &settings)
	if cfg.Refusal != "" {
		err = errors.New(cfg.Refusal)
	} else if err == nil {
		c.security, err = security.NewClient(settings, dialer)
	}
	if err != nil {
		c.refuse(err)
	}
	return c
}

// A Client is safe for concurrent use. It connects when it is first used.
type Client struct {
	cfg          Config
	dialer       protocol.Dialer
	security     *security.Client
	refusal      error // If set, no connection is tried.
	kafka        *kgo.Client
	brokers      knownBrokers
	readers      readers
	searches     chan struct{}
	topics       *gather.Group[struct{}, string, Topic]
	offsets      *gather.Group[int32, Partition, Offsets]
	lastMirrored *gather.Group[string, string, mirrormsg.LastMirroredTopic]
}

// New returns a client that connects through dialer. If cfg allows no client, every call on the one returned fails with the reason,
// so that a bad setting shows as a cause and keeps no partition from failing over.
func New(cfg Config, dialer protocol.Dialer) *Client {
	c := secured(cfg, dialer)
	var err error
	c.kafka, err = c.newKafkaClient()
	if err != nil {
		c.refuse(fmt.Errorf("the mirror's settings allow no client: %w", err))
		c.kafka, _ = kgo.NewClient(kgo.Dialer(c.dial), kgo.RequestRetries(0), kgo.DisableClientMetrics()) // These are always valid.
	}
	c.readers.turns = make(chan struct{}, maxReads)
	c.searches = make(chan struct{}, maxSearches)
	c.topics = gather.New(c.lookUpTopics)
	c.offsets = gather.New(c.listOffsets)
	c.lastMirrored = gather.New(c.askLastMirrored)
	return c
}

// maxVersions is made once, since that takes a millisecond. Clients only read it.
var maxVersions = sync.OnceValue(func() *kversion.Versions {
	versions := kversion.Stable()
	versions.SetMaxKeyVersion(kmsg.OffsetFetch.Int16(), 9)
	versions.SetMaxKeyVersion(kmsg.ApiVersions.Int16(), 3) // A broker that lacks the version asked in costs a round trip more.
	return versions
})

func (c *Client) newKafkaClient() (*kgo.Client, error) {
	seeds := strings.Split(c.cfg.Bootstrap, ",")
	return kgo.NewClient(
		kgo.SeedBrokers(seeds...),
		kgo.ClientID(c.cfg.ClientID),
		kgo.Dialer(c.dial),
		kgo.SASL(c.security.Mechanisms()...),
		kgo.MaxVersions(maxVersions()),
		kgo.DisableClientMetrics(),
		kgo.BrokerMaxReadBytes(1<<30),
		kgo.RequestTimeoutOverhead(min(max(c.cfg.RequestTimeout, time.Second), 15*time.Minute)),
		kgo.RequestRetries(len(seeds)), // Enough to pass over dead addresses.
		kgo.RetryBackoffFn(func(int) time.Duration { return 10 * time.Millisecond }),
	)
}

// refuse makes every connection fail with err.
func (c *Client) refuse(err error) {
	c.security = nil
	c.refusal = refusal{err}
	c.dialer = func(context.Context, string, string) (net.Conn, error) { return nil, c.refusal }
}

// Close ends every call in progress.
func (c *Client) Close() {
	c.topics.Close()
	c.offsets.Close()
	c.lastMirrored.Close()
	c.readers.closeIdle(true)
	c.kafka.Close()
}

// CloseIdle closes the connections that reads have left open.
func (c *Client) CloseIdle() { c.readers.closeIdle(false) }

func (c *Client) dial(ctx context.Context, network, address string) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, c.cfg.ConnectTimeout)
	defer cancel()
	return c.security.Dialer(c.dialer)(ctx, network, address)
}

// connect opens a connection of our own, and asks what is behind it.
func (c *Client) connect(ctx context.Context, address string) (*protocol.Conn, Listing, error) {
	if c.refusal != nil {
		return nil, Listing{}, c.refusal
	}
	ctx, cancel := context.WithTimeout(ctx, c.cfg.ConnectTimeout)
	defer cancel()
	conn, err := protocol.Dial(ctx, address, c.security.Protect(protocol.ConnOptions{Dialer: c.dialer, ClientID: c.cfg.ClientID}))
	if err != nil {
		return nil, Listing{}, err
	}
	l, err := list(ctx, conn, []string{})
	if err != nil {
		_ = conn.Close()
		return nil, l, err
	}
	return conn, l, nil
}

// Dial connects to a broker of the pinned cluster.
func (c *Client) Dial(ctx context.Context, address string) (*protocol.Conn, error) {
	conn, l, err := c.connect(ctx, address)
	if err != nil {
		return nil, err
	}
	if err := c.pinned(l); err != nil {
		_ = conn.Close()
		return nil, err
	}
	return conn, nil
}

func (c *Client) pinned(l Listing) error {
	if l.ClusterID != c.cfg.ClusterID {
		return fmt.Errorf("%w: its id is %s, and the mirror was created for %s", ErrOtherCluster, l.ClusterID, c.cfg.ClusterID)
	}
	return nil
}

// LastMirrored asks how far the source had copied a topic of the cluster ourID. The answer is empty if the
// source does not mirror at all. Concurrent calls share requests.
func (c *Client) LastMirrored(ctx context.Context, ourID, topic string) (mirrormsg.LastMirroredTopic, error) {
	t, err := c.lastMirrored.Do(ctx, ourID, topic)
	if err == nil {
		err = t.Err()
	}
	if err != nil {
		return t, fmt.Errorf("ask the source for its last mirrored offsets: %w", err)
	}
	return t, nil
}

func (c *Client) askLastMirrored(ctx context.Context, ourID string, topics []string) ([]mirrormsg.LastMirroredTopic, error) {
	ctx, cancel := context.WithTimeout(ctx, c.cfg.RequestTimeout)
	defer cancel()
	answers := make([]mirrormsg.LastMirroredTopic, len(topics))
	var pinned errgroup.Group
	pinned.Go(func() error {
		_, err := c.List(ctx, []string{})
		return err
	})
	lacking := c.lacksAPI(ctx, mirrormsg.KeyLastMirroredOffsets) // These two take one round trip, and a connection of our own four.
	listErr := pinned.Wait()
	if lacking {
		return answers, listErr
	}
	conn, err := c.anyConn(ctx)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	if !canMirror(conn) {
		return answers, nil
	}
	req := &mirrormsg.LastMirroredOffsetsRequest{ClusterID: ourID, Topics: distinct(topics)}
	resp, err := request[*mirrormsg.LastMirroredOffsetsResponse](ctx, conn, req)
	if err != nil {
		return nil, err
	}
	byName := map[string]mirrormsg.LastMirroredTopic{}
	for _, t := range resp.Topics {
		byName[t.Topic] = t
	}
	for i, name := range topics {
		answers[i] = byName[name]
	}
	return answers, resp.Err()
}

func distinct(names []string) []string { return slices.Compact(slices.Sorted(slices.Values(names))) }

func canMirror(conn *protocol.Conn) bool {
	_, err := conn.Version(mirrormsg.KeyLastMirroredOffsets, 0)
	return err == nil
}

// maxRedials bounds how often a request is sent again because the source had closed a connection of kgo's, as when it restarted.
// Kgo may hold two to one broker: as a seed, and under its id.
const maxRedials = 2

func wasClosed(err error) bool {
	// A request that waited behind another on that connection gets an error of kgo's own, which has no exported name.
	_, ofNetwork := errors.AsType[net.Error](err)
	queuedBehind := kgo.IsRetryableBrokerErr(err) && !ofNetwork
	return queuedBehind || errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)
}

// request is for requests that can be repeated, as all of ours can.
func request[R kmsg.Response](ctx context.Context, to kmsg.Requestor, req kmsg.Request) (none R, err error) {
	resp, err := to.Request(ctx, req)
	_, oneConnection := to.(*protocol.Conn)
	for redials := 0; wasClosed(err) && !oneConnection && redials < maxRedials; redials++ {
		resp, err = to.Request(ctx, req)
	}
	if err != nil {
		return none, err
	}
	return resp.(R), nil
}
