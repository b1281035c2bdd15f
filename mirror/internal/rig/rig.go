// Package rig is a mirroring cluster inside a test's process, with every handle that kmirror's own tests need.
// Package mirrortest promises a part of it to others.
package rig

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/mirror"
	"github.com/kmirror/kmirror/mirror/admin"
)

// Options describe a cluster. The zero value is one broker with its data in memory.
type Options struct {
	// Brokers are numbered from 1, or from 0 with FromZero. The first three are the voters.
	Brokers  int
	FromZero bool
	// Dir holds the data on disk.
	Dir string
	// Settings are those of a server.properties. They override the cluster's own, which favour quick tests.
	Settings map[string]string
	// Logger defaults to the test's log.
	Logger *slog.Logger
	// Configure may change a broker's configuration before each start.
	Configure func(id int32, cfg *broker.Config)
	// Beside are attached after the mirror extension, at each start of each broker.
	Beside []broker.Extension
}

// A Cluster is a kmirror cluster.
type Cluster struct {
	*brokertest.Cluster
	// Admin manages the cluster's mirrors.
	Admin *admin.Client
	links *links
}

// Start starts a cluster and waits until every broker is ready.
func Start(t testing.TB, o Options) *Cluster {
	t.Helper()
	c := &Cluster{links: newLinks()}
	settings := map[string]string{"mirror.topic.num.partitions": "4", "replica.fetch.wait.max.ms": "50", "reconnect.backoff.max.ms": "100"}
	maps.Copy(settings, o.Settings)
	c.Cluster = brokertest.Start(t, brokertest.Options{
		Brokers: o.Brokers, FromZero: o.FromZero, Dir: o.Dir, Settings: settings, Logger: o.Logger,
		Extensions: func() []broker.Extension { return append([]broker.Extension{mirror.New()}, o.Beside...) },
		Configure: func(id int32, cfg *broker.Config) {
			cfg.Dialer = c.links.over(cfg.Dialer)
			if o.Configure != nil {
				o.Configure(id, cfg)
			}
		},
	})
	var err error
	if c.Admin, err = admin.New(admin.Config{Bootstrap: strings.Join(c.Addrs(), ",")}); err != nil {
		t.Fatal(err)
	}
	return c
}

// StartSource starts a kfake cluster, of one broker unless opts say otherwise.
func StartSource(t testing.TB, opts ...kfake.Opt) *kfake.Cluster {
	t.Helper()
	source, err := kfake.NewCluster(append([]kfake.Opt{kfake.NumBrokers(1)}, opts...)...)
	if err != nil {
		t.Fatalf("start a source: %v", err)
	}
	t.Cleanup(source.Close)
	return source
}

// Replicas is the replication factor of the topics that the rig makes.
func (c *Cluster) Replicas() int16 { return int16(min(3, len(c.IDs()))) }

// Mirror creates a mirror of the cluster at source, unless it exists, and adds topics to it, if any are given.
func (c *Cluster) Mirror(t testing.TB, name string, source []string, topics ...string) {
	t.Helper()
	_, err := c.Admin.Create(t.Context(), name, map[string]string{"bootstrap.servers": strings.Join(source, ",")}, admin.CreateOptions{})
	if err == nil && len(topics) > 0 {
		_, err = c.Admin.Add(t.Context(), name, topics, admin.AddOptions{ReplicationFactor: c.Replicas()})
	}
	if err != nil {
		t.Fatalf("mirror %v: %v", topics, err)
	}
}

// FailOver removes topics from a mirror, and returns once they take writes.
func (c *Cluster) FailOver(t testing.TB, name string, topics ...string) admin.Result {
	t.Helper()
	result, err := c.Admin.Remove(t.Context(), name, topics, admin.RemoveOptions{})
	if err != nil {
		t.Fatalf("fail over %v: %v", topics, err)
	}
	return result
}

// Await returns the partitions of topics, or of all mirrored topics, once ok holds for each. It fails the test after a minute.
func (c *Cluster) Await(t testing.TB, ok func(admin.Partition) bool, topics ...string) []admin.Partition {
	t.Helper()
	return c.await(t, topics, func(p admin.Partition, _ time.Time) bool { return ok(p) })
}

// AwaitCaughtUp returns once consumers here can read all that the source held when it was called, and a failover would keep that.
func (c *Cluster) AwaitCaughtUp(t testing.TB, topics ...string) []admin.Partition {
	t.Helper()
	return c.await(t, topics, holdsAllOf(time.Now()))
}

// holdsAllOf returns a test of whether a partition holds what its source did at a time. The test remembers the first source offset
// that it sees after that time, since a source that is being written to may never be seen without a lag.
func holdsAllOf(then time.Time) func(p admin.Partition, asked time.Time) bool {
	type key struct {
		topic     string
		partition int32
	}
	goals := map[key]int64{}
	return func(p admin.Partition, asked time.Time) bool {
		k := key{p.Topic, p.Partition}
		if p.State != admin.Mirroring || p.StartHeld || p.Lag() < 0 || p.RPO < 0 || !asked.Add(-p.RPO-time.Millisecond).After(then) {
			delete(goals, k)
			return false
		}
		if _, isSet := goals[k]; !isSet {
			goals[k] = p.SourceOffset
		}
		return p.Lag() == 0 || p.DestinationOffset >= goals[k]
	}
}

// AwaitCovered returns once each mirror's plan covers those of some partitions that it ever will.
func (c *Cluster) AwaitCovered(t testing.TB, partitions []admin.Partition) {
	t.Helper()
	brokertest.Eventually(t, func() error {
		d, err := c.Admin.Describe(t.Context(), "")
		for _, p := range partitions {
			i := slices.IndexFunc(d.Plans, func(plan admin.Plan) bool { return plan.Mirror == p.Mirror })
			if i < 0 || slices.Contains(d.Plans[i].Joining, p.Topic) {
				return errors.Join(err, fmt.Errorf("waiting for the plan to cover %s: %v", p.Topic, d.Troubles()))
			}
		}
		return err
	})
}

func (c *Cluster) await(t testing.TB, topics []string, ok func(p admin.Partition, asked time.Time) bool) (partitions []admin.Partition) {
	t.Helper()
	brokertest.Eventually(t, func() error {
		asked := time.Now()
		d, err := c.Admin.Describe(t.Context(), "", topics...)
		if partitions = d.Partitions; err == nil && len(partitions) == 0 {
			return errors.New("no topic is mirrored")
		}
		for _, p := range partitions {
			if !ok(p, asked) {
				return fmt.Errorf("waiting for %+v", p)
			}
		}
		return err
	})
	return partitions
}
