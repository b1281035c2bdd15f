package mirrortest

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/mirror/admin"
)

// quietPeriod is how long FailBack wants the other cluster to have stood still.
const quietPeriod = 200 * time.Millisecond

// A Source is a Kafka cluster with plaintext listeners, such as a *kfake.Cluster or another *Cluster.
type Source interface {
	// ListenAddrs returns the advertised host:port of every broker.
	ListenAddrs() []string
}

// Mirror creates a mirror of source, unless it exists, and adds topics to it, on up to three brokers each.
// They are read-only here until FailOver. For a mirror with settings of its own, use Admin.
func (c *Cluster) Mirror(t testing.TB, name string, source Source, topics ...string) {
	t.Helper()
	c.rig.Mirror(t, name, source.ListenAddrs(), topics...)
}

// Await returns the partitions of topics, or of all mirrored topics if none is named, once ok holds for each.
func (c *Cluster) Await(t testing.TB, ok func(admin.Partition) bool, topics ...string) []admin.Partition {
	t.Helper()
	return c.rig.Await(t, ok, topics...)
}

// AwaitCaughtUp returns once all that the source held at the call is here, for topics or for all mirrored topics:
// records, topic settings, group offsets and ACLs; and a failover would keep all of it.
// That takes two rounds of sync, which are mirror.metadata.refresh.interval.ms apart: 100 ms, unless Options.Settings say otherwise.
func (c *Cluster) AwaitCaughtUp(t testing.TB, topics ...string) {
	t.Helper()
	partitions := c.rig.AwaitCaughtUp(t, topics...)
	c.rig.AwaitCovered(t, partitions)
	// A sync that ends after the records have arrived may have begun before. The next one cannot have.
	for range 2 {
		since := time.Now().UnixMilli()
		brokertest.Eventually(t, func() error {
			d, err := c.Admin().Describe(t.Context(), "", topics...)
			return errors.Join(err, syncedSince(since, d.Syncs, partitions))
		})
	}
}

// syncedSince checks that every kind of sync has succeeded since a time, in the mirrors of partitions.
func syncedSince(millis int64, syncs []admin.Sync, partitions []admin.Partition) error {
	for _, p := range partitions {
		if !slices.ContainsFunc(syncs, func(s admin.Sync) bool { return s.Mirror == p.Mirror }) {
			return fmt.Errorf("mirror %q has not begun to sync", p.Mirror)
		}
		for _, s := range syncs {
			if s.Mirror == p.Mirror && s.LastSuccessMillis <= millis {
				return fmt.Errorf("waiting for mirror %q to sync %s %v", s.Mirror, s.Kind, s.Causes)
			}
		}
	}
	return nil
}

// FailOver removes topics from a mirror, without contacting the source, and returns once they take writes.
// The result has each partition's receipt.
func (c *Cluster) FailOver(t testing.TB, name string, topics ...string) admin.Result {
	t.Helper()
	return c.rig.FailOver(t, name, topics...)
}

// FailBack brings topics home from the cluster that they failed over to, whose producers must have stopped.
// It mirrors them under the given name, cuts the records that only this cluster has, copies the rest with
// the group offsets, and returns once the topics take writes here. The result has the cuts.
//
// To make the other cluster stand by again, call its Mirror.
func (c *Cluster) FailBack(t testing.TB, name string, from Source, topics ...string) admin.Result {
	t.Helper()
	c.Mirror(t, name, from)
	result, err := c.Admin().Add(t.Context(), name, topics, admin.AddOptions{ReplicationFactor: c.rig.Replicas(), Truncate: true})
	if err == nil {
		_, err = c.Admin().Promote(t.Context(), name, topics, admin.PromoteOptions{QuietPeriod: quietPeriod})
	}
	if err != nil {
		t.Fatalf("fail back %v: %v", topics, err)
	}
	return result
}

// PushBack brings topics home to a cluster that cannot pull, such as the kfake that they failed over from. Their consumers here must
// have stopped. It pushes every record to its own offset there under a mirror of the given name, recreates a topic there that holds
// records which this cluster lacks, writes the group offsets, and deletes the mirror. The topics are then read-only here.
// The result has the conflicts.
//
// To make this cluster stand by again, call Mirror.
func (c *Cluster) PushBack(t testing.TB, name string, home Source, topics ...string) admin.Result {
	t.Helper()
	settings := map[string]string{
		"bootstrap.servers":  strings.Join(home.ListenAddrs(), ","),
		"mirror.direction":   "push",
		"mirror.push.filler": "markers", // The cleaner of a kfake need not run.
	}
	var result admin.Result
	_, err := c.Admin().Create(t.Context(), name, settings, admin.CreateOptions{})
	if err == nil {
		result, err = c.Admin().Add(t.Context(), name, topics, admin.AddOptions{Recreate: true})
	}
	if err == nil {
		_, err = c.Admin().Promote(t.Context(), name, topics, admin.PromoteOptions{QuietPeriod: quietPeriod})
	}
	if err == nil {
		_, err = c.Admin().Delete(t.Context(), name)
	}
	if err != nil {
		t.Fatalf("push back %v: %v", topics, err)
	}
	return result
}
