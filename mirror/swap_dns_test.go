package mirror_test

import (
	"context"
	"fmt"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror/admin"
)

// appsAddress is the only one that the applications know. Both clusters advertise it on their listener APPS.
const appsAddress = "kafka.example:9092"

// A movingName stands in for DNS.
type movingName struct {
	mu     sync.Mutex
	target string
	conns  []net.Conn
}

func (n *movingName) dial(ctx context.Context, network, address string) (net.Conn, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if address != appsAddress {
		return nil, fmt.Errorf("%s is not in DNS", address)
	}
	conn, err := new(net.Dialer).DialContext(ctx, network, n.target)
	if err == nil {
		n.conns = append(n.conns, conn)
	}
	return conn, err
}

// moveTo also ends the connections to the old address.
func (n *movingName) moveTo(target string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.target = target
	for _, conn := range n.conns {
		_ = conn.Close()
	}
	n.conns = nil
}

// A rebootstrapLog counts the times that a broker has told a client that it is misrouted.
type rebootstrapLog struct{ count atomic.Int32 }

func (*rebootstrapLog) Level() kgo.LogLevel { return kgo.LogLevelWarn }

func (l *rebootstrapLog) Log(_ kgo.LogLevel, message string, _ ...any) {
	if strings.Contains(message, "REBOOTSTRAP_REQUIRED") {
		l.count.Add(1)
	}
}

// This is "Swap" in docs/runbooks.md, there and back, with applications that are never restarted.
func TestClientsComeOverByOneName(t *testing.T) {
	t.Parallel()
	listeners := map[*side]string{}
	start := func() *side {
		socket := must(net.Listen("tcp", "127.0.0.1:0"))(t)
		s := startSide(t, 1, func(_ int32, cfg *broker.Config) {
			cfg.Listeners["APPS"] = socket
			cfg.Settings["listeners"] += ",APPS://" + socket.Addr().String()
			cfg.Settings["advertised.listeners"] = "PLAINTEXT://" + cfg.Listeners["PLAINTEXT"].Addr().String() + ",APPS://" + appsAddress
			cfg.Settings["listener.security.protocol.map"] = "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,APPS:PLAINTEXT"
		})
		listeners[s] = socket.Addr().String()
		return s
	}
	primary := start()
	standby := start()
	pairUp(t, primary, standby, 1)

	name := &movingName{target: listeners[primary]}
	apps := &endpoint{t: t, addrs: []string{appsAddress}}
	var told rebootstrapLog
	producer := apps.client(kgo.Dialer(name.dial), kgo.WithLogger(&told))
	consumer := apps.client(kgo.Dialer(name.dial), kgo.ConsumerGroup("app"), kgo.InstanceID("one"), kgo.ConsumeTopics("t"),
		kgo.DisableAutoCommit())
	write := func(value string) error { return producer.ProduceSync(t.Context(), recordOf(value)).FirstErr() }
	awaitValue := func(want string) {
		eventually(t, "the consumer to commit "+want, func() bool {
			offset := primary.offsetInT("app")
			return offset == primary.read("t", 0).end
		})
	}
	var consuming sync.WaitGroup
	var seen sync.Map
	ctx, stop := context.WithCancel(t.Context())
	defer consuming.Wait()
	defer stop()
	consuming.Go(func() {
		for ctx.Err() == nil {
			polling, cancel := context.WithTimeout(ctx, 20*time.Millisecond)
			consumer.PollFetches(polling).EachRecord(func(r *kgo.Record) { seen.Store(string(r.Value), true) })
			cancel()
			_ = consumer.CommitUncommittedOffsets(ctx) // The first on a new cluster fails, and makes it join there.
		}
	})

	ok(t, write("before"))
	awaitValue("before")
	for _, value := range []string{"away", "home"} {
		result := must(standby.swap(admin.ReverseOptions{}))(t)
		refused(t, fmt.Errorf("%q", result.Warnings), "still consume on the old primary")
		refused(t, write("refused"), "POLICY_VIOLATION")
		primary, standby = standby, primary
		toldBefore := told.count.Load()
		name.moveTo(listeners[primary])
		must(standby.adm.LeaveGroup(t.Context(), kadm.LeaveGroup("app").InstanceIDs("one")))(t) // In place of its session's timeout.
		ok(t, write(value))
		awaitValue(value)
		if _, read := seen.Load(value); !read || told.count.Load() == toldBefore {
			t.Fatalf("the consumer has read %q: %v; the producer was told to bootstrap again %d times", value, read, told.count.Load())
		}
	}
	primary.holds("first", "before", "away", "home")
}
