// Package mirrortest runs kmirror clusters inside a Go test, so that an application can be tested across a failover:
//
//	source := mirrortest.StartSource(t, kfake.SeedTopics(3, "orders"))
//	dr := mirrortest.Start(t, mirrortest.Options{})
//	dr.Mirror(t, "dr", source, "orders")
//	// Run the application on source.ListenAddrs().
//	dr.AwaitCaughtUp(t, "orders")
//	source.Close()
//	dr.FailOver(t, "dr", "orders")
//	// Run it on dr.ListenAddrs().
//
// Everything listens on free ports of 127.0.0.1, logs through the test, and is closed when the test ends.
// A method that takes a testing.TB fails that test if it cannot do its job, and gives up a wait after a minute.
// Wherever topics are asked for, each is a name or a pattern, as in package admin.
//
// The API of this package is promised to keep working. It needs Linux or macOS.
package mirrortest

import (
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/mirror/internal/rig"
)

// Options describe a cluster. The zero value is one broker with its data in memory.
type Options struct {
	// Brokers is how many there are. As in kfake, their ids count from 0. The first three hold the metadata quorum.
	Brokers int
	// Topics are created at the start, each with the given number of partitions, on up to three brokers.
	Topics map[string]int32
	// Dir, if set, holds the data on disk, in node-0, node-1 and so on.
	Dir string
	// Settings are those of a server.properties. They override the cluster's own, which favour quick tests.
	Settings map[string]string
	// Logger replaces the test's log.
	Logger *slog.Logger
	// Configure may change a broker's configuration before each of its starts. Control functions work through
	// its Intercept, and faulty links through its Dialer: wrap those rather than replace them.
	Configure func(id int32, cfg *broker.Config)
}

// A Cluster is a kmirror cluster. It is safe for concurrent use.
type Cluster struct {
	rig      *rig.Cluster
	controls controls

	life   sync.Mutex // Held while brokers start or stop.
	closed bool
	failed error // Of the brokers, as found by Close.
}

// Start starts a cluster and returns once every broker serves.
func Start(t testing.TB, o Options) *Cluster {
	t.Helper()
	c := &Cluster{controls: controls{turn: make(chan struct{}, 1)}}
	settings := map[string]string{"mirror.metadata.refresh.interval.ms": "100", "password.encoder.secret": "mirrortest"}
	maps.Copy(settings, o.Settings)
	c.rig = rig.Start(t, rig.Options{
		Brokers: o.Brokers, FromZero: true, Dir: o.Dir, Settings: settings, Logger: o.Logger,
		Configure: func(id int32, cfg *broker.Config) {
			cfg.Intercept = c.controls.interceptor(id)
			if o.Configure != nil {
				o.Configure(id, cfg)
			}
		},
	})
	t.Cleanup(func() {
		c.Close()
		if err := errors.Join(c.failed, c.controls.wait()); err != nil {
			t.Errorf("close the cluster: %v", err)
		}
	})
	if len(o.Topics) > 0 {
		c.createTopics(t, o.Topics)
	}
	return c
}

func (c *Cluster) createTopics(t testing.TB, topics map[string]int32) {
	t.Helper()
	client := kadm.NewClient(NewClient(t, c))
	defer client.Close()
	for _, name := range slices.Sorted(maps.Keys(topics)) {
		if created, err := client.CreateTopic(t.Context(), topics[name], c.rig.Replicas(), nil, name); err != nil {
			t.Fatalf("create topic %q: %v %s", name, err, created.ErrMessage)
		}
	}
}

// StartSource starts a kfake cluster, of one broker unless opts say otherwise, which is closed when the test ends.
func StartSource(t testing.TB, opts ...kfake.Opt) *kfake.Cluster {
	t.Helper()
	return rig.StartSource(t, opts...)
}

// NewClient returns a client of either kind of cluster, which is quick to notice changes and is closed when the test ends.
func NewClient(t testing.TB, cluster Source, opts ...kgo.Opt) *kgo.Client {
	t.Helper()
	return brokertest.NewClient(t, cluster.ListenAddrs(), opts...)
}

// ListenAddrs returns each broker's host:port, indexed by its id. They stay the same across restarts.
func (c *Cluster) ListenAddrs() []string { return c.rig.Addrs() }

// Admin returns a client that manages the cluster's mirrors.
func (c *Cluster) Admin() *admin.Client { return c.rig.Admin }

// Kill stops brokers, or all of them if none is named, as if their processes had died. What they have written stays.
func (c *Cluster) Kill(t testing.TB, ids ...int32) {
	t.Helper()
	c.change(t, "kill", ids, each(c.rig.Kill))
}

// Stop is Kill in good order: each broker first hands its partitions to others.
func (c *Cluster) Stop(t testing.TB, ids ...int32) {
	t.Helper()
	c.change(t, "stop", ids, each(c.rig.Stop))
}

// Restart starts brokers, or all of them if none is named, and returns once they serve. One that is running is
// stopped first. Serving takes a majority of the quorum, so restart in one call all that are needed for it.
func (c *Cluster) Restart(t testing.TB, ids ...int32) {
	t.Helper()
	c.change(t, "restart", ids, func(ids ...int32) error {
		if err := each(c.rig.Stop)(ids...); err != nil {
			return err
		}
		return c.rig.Restart(ids...)
	})
}

func each(do func(id int32) error) func(...int32) error {
	return func(ids ...int32) (err error) {
		for _, id := range ids {
			err = errors.Join(err, do(id))
		}
		return err
	}
}

func (c *Cluster) change(t testing.TB, verb string, ids []int32, do func(...int32) error) {
	t.Helper()
	c.life.Lock()
	defer c.life.Unlock()
	all := c.rig.IDs()
	if len(ids) == 0 {
		ids = all
	}
	if c.closed {
		t.Fatalf("%s brokers %v: the cluster is closed", verb, ids)
	} else if slices.Min(ids) < 0 || int(slices.Max(ids)) >= len(all) {
		t.Fatalf("%s brokers %v: the cluster has brokers %v", verb, ids, all)
	} else if err := do(ids...); err != nil {
		t.Fatalf("%s brokers %v: %v", verb, ids, err)
	}
}

// Close kills every broker for good, and wakes the control functions that sleep. It may be called again.
// The ports refuse connections until the test ends.
func (c *Cluster) Close() {
	c.life.Lock()
	defer c.life.Unlock()
	c.closed = true
	c.failed = errors.Join(c.failed, each(c.rig.Kill)(c.rig.IDs()...))
}
