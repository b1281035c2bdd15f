package coord_test

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/broker/coord"
	"github.com/kmirror/kmirror/protocol/props"
)

const topic = "__table"

// A table is the simplest shard: the last value of each key.
type table map[string]string

func (t table) Replay(r coord.Record, _ coord.Origin) error {
	switch {
	case string(r.Value) == "poison":
		return errors.New("the record does not parse")
	case r.Value == nil:
		delete(t, string(r.Key))
	default:
		t[string(r.Key)] = string(r.Value)
	}
	return nil
}

// A member is one start of one broker, with its runtime.
type member struct {
	host    *broker.Host
	runtime *coord.Runtime[table]
}

// A cluster runs a coordinator of three tables, as an extension of each broker.
type cluster struct {
	*brokertest.Cluster
	replicas int
	members  sync.Map // By broker id.
}

func (*cluster) Settings() (_, _ []props.Def) { return nil, nil }

func (c *cluster) Attach(host *broker.Host) error {
	opts := coord.Options{Topic: topic, Partitions: 3, ReplicationFactor: c.replicas, Sync: true}
	runtime := coord.New(host, opts, func(int32) table { return table{} })
	host.Go(runtime.Run)
	c.members.Store(host.ID(), member{host, runtime})
	return nil
}

func start(t *testing.T, brokers int) *cluster {
	t.Parallel()
	c := &cluster{replicas: brokers}
	c.Cluster = brokertest.Start(t, brokertest.Options{Brokers: brokers,
		Extensions: func() []broker.Extension { return []broker.Extension{c} }})
	for _, id := range c.IDs() {
		if _, err := c.member(id).runtime.Topic(t.Context()); err != nil {
			t.Fatal(err)
		}
	}
	return c
}

func (c *cluster) member(id int32) member {
	m, _ := c.members.Load(id)
	return m.(member)
}

func (m member) leader(shard int32) int32 {
	return m.host.Image().Topics[topic].Partitions[shard].Leader
}

func (m member) put(ctx context.Context, shard int32, key string, value []byte) error {
	return m.runtime.Write(ctx, shard, func(table) ([]coord.Record, error) {
		return []coord.Record{{Key: []byte(key), Value: value}}, nil
	})
}

func (m member) holds(ctx context.Context, shard int32, want table) error {
	return m.runtime.Read(ctx, shard, func(got table) error {
		if diff := cmp.Diff(want, got); diff != "" {
			return errors.New(diff)
		}
		return nil
	})
}

func ok(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func TestAcknowledgedWritesAndTombstonesSurviveAPowerCut(t *testing.T) {
	c := start(t, 1)
	ctx := t.Context()
	m := c.member(1)
	ok(t, m.put(ctx, 0, "a", []byte("1")), m.put(ctx, 0, "b", []byte("2")), m.put(ctx, 0, "a", nil))
	ok(t, c.CutPower(1, 0), c.Restart(1))
	brokertest.Eventually(t, func() error { return c.member(1).holds(ctx, 0, table{"b": "2"}) })
}

func TestRecordsAreWrittenEvenWithARefusal(t *testing.T) {
	m := start(t, 1).member(1)
	err := m.runtime.Write(t.Context(), 0, func(table) ([]coord.Record, error) {
		return []coord.Record{{Key: []byte("a"), Value: []byte("1")}}, kerr.PolicyViolation
	})
	if !errors.Is(err, kerr.PolicyViolation) || coord.IsRetriable(err) {
		t.Errorf("got %v", err)
	}
	ok(t, m.holds(t.Context(), 0, table{"a": "1"}))
}

func TestShardThatCannotReplayServesNothingAndSparesTheOthers(t *testing.T) {
	m := start(t, 1).member(1)
	for _, err := range []error{m.put(t.Context(), 0, "a", []byte("poison")), m.holds(t.Context(), 0, table{})} {
		if !coord.IsRetriable(err) {
			t.Errorf("got %v, want a coordinator's error", err)
		}
	}
	ok(t, m.put(t.Context(), 1, "a", []byte("1")))
}

func TestOnlyTheLeaderServesAShardAndItsSuccessorHasEveryWrite(t *testing.T) {
	c := start(t, 3)
	leader := c.member(1).leader(0)
	other := c.member(leader%3 + 1)
	ok(t, c.member(leader).put(t.Context(), 0, "a", []byte("1")))
	if err := other.put(t.Context(), 0, "a", []byte("2")); !errors.Is(err, kerr.NotCoordinator) {
		t.Errorf("a follower answers %v", err)
	}
	ok(t, c.Stop(leader))
	brokertest.Eventually(t, func() error {
		if other.leader(0) < 0 {
			return errors.New("there is no leader")
		}
		return c.member(other.leader(0)).holds(t.Context(), 0, table{"a": "1"})
	})
}

func TestRouteFollowsAShardThatMovesAndAsksNoOtherTwice(t *testing.T) {
	c := start(t, 3)
	doomed := c.member(1).leader(0)
	asker := c.member(doomed%3 + 1)
	stop := sync.OnceValue(func() error { return c.Stop(doomed) })
	var mu sync.Mutex
	var served []int32
	answers := coord.Route(t.Context(), asker.host, coord.Request[error]{
		Topic:  topic,
		Shards: coord.AllShards(asker.host, topic),
		Send: func(_ context.Context, leader int32, shards []int32) []error {
			if leader == doomed || leader < 0 {
				return slices.Repeat([]error{errors.Join(kerr.NotCoordinator, stop())}, len(shards))
			}
			mu.Lock()
			defer mu.Unlock()
			served = append(served, shards...)
			return make([]error, len(shards))
		},
		Again: coord.IsRetriable,
	})
	ok(t, stop(), answers[0], answers[1], answers[2])
	slices.Sort(served)
	if !slices.Equal(served, []int32{0, 1, 2}) {
		t.Errorf("served the shards %v", served)
	}
}

func TestRouteReturnsTheLastAnswerWhenItsTimeIsUp(t *testing.T) {
	m := start(t, 1).member(1)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	attempts := 0
	answers := coord.Route(ctx, m.host, coord.Request[int]{
		Topic:  topic,
		Shards: []int32{2},
		Send: func(context.Context, int32, []int32) []int {
			attempts++
			if attempts == 2 {
				cancel()
			}
			return []int{attempts}
		},
		Again: func(int) bool { return true },
	})
	if diff := cmp.Diff(map[int32]int{2: 2}, answers); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func TestKeysGoToThePartitionsThatKafkaChooses(t *testing.T) {
	// Java's hashes: 0, 99162322, the least int32, and 1772899 for a character that is two UTF-16 units.
	for key, want := range map[string]int32{"": 0, "hello": 22, "polygenelubricants": 0, "😀": 49} {
		if got := coord.PartitionFor(key, 50); got != want {
			t.Errorf("%q goes to %d, want %d", key, got, want)
		}
	}
}
