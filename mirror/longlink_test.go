package mirror_test

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror/internal/rig"
)

// A narrowLink gives each connection a window of 100 KB per 25 ms, as a source's send buffer does on a long link.
type narrowLink struct {
	mu          sync.Mutex
	conns       map[*narrowConn]bool
	mostFetches int
	stallsNew   atomic.Bool // A new connection hangs.
	widened     atomic.Bool // Connections are only counted.
}

type narrowConn struct {
	net.Conn
	link    *narrowLink
	window  int
	fetches atomic.Bool
}

func (l *narrowLink) configure(_ int32, cfg *broker.Config) {
	dial := cfg.Dialer
	cfg.Dialer = func(ctx context.Context, network, address string) (net.Conn, error) {
		if l.stallsNew.Load() {
			<-ctx.Done()
		}
		conn, err := dial(ctx, network, address)
		if err != nil {
			return nil, err
		}
		return &narrowConn{Conn: conn, link: l}, nil
	}
}

// fetching counts the open connections that have sent a fetch, and the most that there have been.
func (l *narrowLink) fetching() (now, most int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.conns), l.mostFetches
}

func (c *narrowConn) Write(frame []byte) (int, error) {
	if len(frame) > 6 && frame[4] == 0 && frame[5] == byte(kmsg.Fetch) && !c.fetches.Swap(true) {
		c.link.mu.Lock()
		c.link.conns[c] = true
		c.link.mostFetches = max(c.link.mostFetches, len(c.link.conns))
		c.link.mu.Unlock()
	}
	return c.Conn.Write(frame)
}

func (c *narrowConn) Read(p []byte) (int, error) {
	if c.link.widened.Load() {
		return c.Conn.Read(p)
	}
	if c.window <= 0 {
		time.Sleep(25 * time.Millisecond)
		c.window = 100_000
	}
	n, err := c.Conn.Read(p[:min(len(p), c.window)])
	c.window -= n
	return n, err
}

func (c *narrowConn) Close() error {
	c.link.mu.Lock()
	delete(c.link.conns, c)
	c.link.mu.Unlock()
	return c.Conn.Close()
}

func startBehindNarrowLink(t *testing.T, pairs ...string) (*node, *narrowLink) {
	link := &narrowLink{conns: map[*narrowConn]bool{}}
	c := rig.Start(t, rig.Options{Configure: link.configure, Settings: settings(pairs...)})
	return &node{c, connect(t, c.Addrs())}, link
}

func TestLaggingMirrorOpensMoreConnectionsAndGivesThemBack(t *testing.T) {
	for name, partitions := range map[string]int32{"for ranges of one partition": 1, "for many partitions": 40} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			source := startFake(t, kfake.SeedTopics(partitions, "t"))
			dr, link := startBehindNarrowLink(t, "mirror.max.connections.per.broker=7")
			source.backlog("t", partitions, int(480/partitions), 50_000)
			dr.follow(source.endpoint)
			dr.sameAs(source.endpoint, "t", partitions)
			if _, most := link.fetching(); most < 3 || most > 7 {
				t.Errorf("used %d connections, want several and at most 7", most)
			}
			t.Logf("read %.2f bytes for each one copied", float64(dr.BytesFrom(source.addrs...))/24e6)
			eventually(t, "one connection", func() bool {
				now, _ := link.fetching()
				return now == 1
			})
			source.write("later")
			dr.AwaitCaughtUp(t)
		})
	}
}

func TestALongBacklogOnAFastLinkIsCopiedWholeOverSeveralConnections(t *testing.T) {
	t.Parallel()
	const partitions = 8
	source := startFake(t, kfake.NumBrokers(1), kfake.SeedTopics(partitions, "t"))
	dr, link := startBehindNarrowLink(t)
	link.widened.Store(true)
	source.backlog("t", partitions, 32, 500_000)
	dr.follow(source.endpoint)
	dr.sameAs(source.endpoint, "t", partitions)
	if _, most := link.fetching(); most < 2 {
		t.Errorf("used %d connection, want several", most)
	}
}

func TestRangesSurviveBrokenConnectionsAndMovingLeaders(t *testing.T) {
	t.Parallel()
	source := startFake(t, kfake.SeedTopics(2, "t"))
	dr, link := startBehindNarrowLink(t)
	source.backlog("t", 2, 300, 50_000)
	dr.Mirror(t, "dr", source.addrs, "t")
	breakConnections := func() {
		dr.CutLink(source.addrs...)
		dr.HealLinks()
	}
	for _, upset := range []func(){breakConnections, source.ShufflePartitionLeaders} {
		eventually(t, "spare connections, or the end", func() bool {
			now, _ := link.fetching()
			return now > 2 || must(dr.Admin.Describe(t.Context(), "dr"))(t).Topics()[0].Copied == 30_000
		})
		upset()
	}
	dr.AwaitCaughtUp(t)
	dr.sameAs(source.endpoint, "t", 2)
}

func TestHeavyLiveTrafficHoldsMoreConnectionsAndATrickleDoesNot(t *testing.T) {
	t.Parallel()
	source := startFake(t, kfake.SeedTopics(8, "t"))
	dr, link := startBehindNarrowLink(t)
	dr.follow(source.endpoint)
	rounds := 0
	eventually(t, "many rounds of traffic over spare connections", func() bool {
		source.backlog("t", 8, 1, 30_000)
		if now, _ := link.fetching(); now > 1 {
			rounds++
		}
		return rounds > 100
	})
	eventually(t, "one connection", func() bool {
		source.backlog("t", 1, 1, 1000)
		now, _ := link.fetching()
		return now == 1
	})
	dr.AwaitCaughtUp(t)
	dr.sameAs(source.endpoint, "t", 8)
}

func TestRPORisesWhileAPartitionWaitsForSpareConnections(t *testing.T) {
	t.Parallel()
	source := startFake(t, kfake.NumBrokers(1), kfake.SeedTopics(2, "t"))
	dr, link := startBehindNarrowLink(t)
	dr.follow(source.endpoint)
	link.stallsNew.Store(true)
	// The idle partition keeps the session's rounds coming, which must not vouch for the busy one.
	var written int64
	eventually(t, "an RPO of a second", func() bool {
		busy := must(dr.Admin.Describe(t.Context(), "dr"))(t).Partitions[0]
		if busy.DestinationOffset == written { // So each of the session's answers brings all that there is.
			source.backlog("t", 1, 1, 400_000)
			written += 400
		}
		return busy.RPO >= time.Second
	})
}
