package quorum

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
)

// trio is three voters on disk, joined by pipes.
type trio struct {
	t       *testing.T
	dirs    [3]string
	mu      sync.Mutex
	running [3]*Quorum
	cluster string // For the next starts.
	disks   [3]*failingDisk
}

func (c *trio) get(id int32) *Quorum {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.running[id]
}

func (c *trio) dial(_ context.Context, to Target) (net.Conn, error) { return pipeTo(c.get(to.Node)) }

func (c *trio) ask(_ context.Context, address string) (Standing, error) {
	return standingOf(c.get(nodeID(raft.ServerID(address))))
}

var errDown = errors.New("down")

func pipeTo(q *Quorum) (net.Conn, error) {
	if q == nil {
		return nil, errDown
	}
	ours, theirs := net.Pipe()
	go q.Accept(theirs)
	return ours, nil
}

func standingOf(q *Quorum) (Standing, error) {
	if q == nil {
		return Standing{}, errDown
	}
	return q.Standing(), nil
}

func (c *trio) start(id int32) {
	if c.dirs[id] == "" {
		c.dirs[id] = c.t.TempDir()
	}
	logger := slog.New(slog.DiscardHandler)
	store, err := OpenStore(c.dirs[id], logger)
	if err != nil {
		c.t.Fatal(err)
	}
	c.disks[id] = &failingDisk{medium: store.medium}
	store.medium = c.disks[id]
	q, err := Open(Options{
		NodeID: id, Voters: map[int32]string{0: "0", 1: "1", 2: "2"}, Store: store, ClusterID: c.cluster,
		ElectionTimeout: 300 * time.Millisecond, Patience: 300 * time.Millisecond, Dial: c.dial, Ask: c.ask, Logger: logger,
	})
	if err != nil {
		c.t.Fatal(err)
	}
	c.mu.Lock()
	c.running[id] = q
	c.mu.Unlock()
	c.t.Cleanup(func() { c.stop(id) })
}

func (c *trio) stop(id int32) {
	c.mu.Lock()
	q := c.running[id]
	c.running[id] = nil
	c.mu.Unlock()
	if q != nil {
		if err := errors.Join(q.Close(), q.opts.Store.Close()); err != nil {
			c.t.Error(err)
		}
	}
}

func (c *trio) await(what string, done func() bool) {
	c.t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			c.t.Fatalf("still waiting for %s", what)
		}
	}
}

func (c *trio) put(key string, value []byte) {
	c.await("a commit", func() bool {
		for id := range int32(3) {
			if q := c.get(id); q != nil && q.Term().Leader == id && q.Barrier() == nil {
				_, err := q.Commit(q.Image(), []metadata.Record{{Entry: &metadata.Entry{Space: "s", Key: key, Value: value}}})
				return err == nil
			}
		}
		return false
	})
}

func TestLateVoterCatchesUpFromASnapshot(t *testing.T) {
	t.Parallel()
	c := &trio{t: t}
	c.start(0)
	c.start(1)
	const keys = 300 // More than the entries that are kept behind a snapshot.
	for i := range keys {
		c.put(fmt.Sprint(i), []byte{byte(i)})
	}
	for range 2 {
		c.put("large", make([]byte, 1<<20))
	}
	c.await("the start of the log to be dropped", func() bool {
		a, _ := c.get(0).opts.Store.FirstIndex()
		b, _ := c.get(1).opts.Store.FirstIndex()
		return min(a, b) > 2
	})
	c.stop(1)
	c.start(1)
	c.start(2)
	c.put("last", []byte("x"))
	for id := range int32(3) {
		c.await("every entry", func() bool { return len(c.get(id).Image().Entries("s")) == keys+2 })
		if got := c.get(id).Image().Entries("s")["7"]; !bytes.Equal(got, []byte{7}) {
			t.Errorf("node %d has %v", id, got)
		}
	}
}

func TestEntryDecidedOnAnotherImageIsVoid(t *testing.T) {
	s := newState(func() int { return maxSnapshotBytes })
	apply := func(index, base uint64, id string) error {
		data, _ := encodeEntry(&metadata.Image{Index: base}, []metadata.Record{{Cluster: &metadata.Cluster{ClusterID: id}}})
		err, _ := s.Apply(&raft.Log{Index: index, Data: data}).(error)
		return err
	}
	if first, stale := apply(3, 0, "first"), apply(4, 0, "stale"); first != nil || !errors.Is(stale, kerr.NotController) {
		t.Errorf("outcomes: %v and %v", first, stale)
	}
	if s.image.ClusterID != "first" || s.image.Index != 3 || s.err != nil {
		t.Errorf("image %+v, error %v", s.image, s.err)
	}
}

func TestWhatANewerVersionWroteIsRefused(t *testing.T) {
	for data, want := range map[string]string{
		`{"version":3,"base":0}`:                           "format version 3",
		`{"version":1,"base":0,"records":[{"future":{}}]}`: "no kind that this version knows",
	} {
		s := newState(func() int { return maxSnapshotBytes })
		s.Apply(&raft.Log{Index: 1, Data: []byte(data)})
		if _, err := s.Snapshot(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: %v", data, err)
		}
	}
	if err := newState(func() int { return maxSnapshotBytes }).Restore(io.NopCloser(strings.NewReader(`{"version":3,"base":9}`))); err == nil {
		t.Error("a newer snapshot was restored")
	}
}

func TestOneRecordStandsForSeveralPartitionsOnlyOnceEveryNodeReadsThat(t *testing.T) {
	records := []metadata.Record{
		{Partition: &metadata.PartitionRecord{Topic: "t", Index: 0}},
		{Partition: &metadata.PartitionRecord{Topic: "t", Index: 1}},
	}
	for format, want := range map[int]int{1: 2, 2: 1} {
		data, err := encodeEntry(&metadata.Image{Cluster: metadata.Cluster{Format: format}}, records)
		if got := strings.Count(string(data), `"t":"t"`); err != nil || got != want {
			t.Errorf("format %d: %d records, want %d: %s, %v", format, got, want, data, err)
		}
	}
}

func alone(store *Store) Options {
	return Options{NodeID: 1, Voters: map[int32]string{1: ""}, Store: store, Logger: slog.New(slog.DiscardHandler)}
}

func openAlone(t *testing.T, store *Store) *Quorum {
	q, err := Open(alone(store))
	if err != nil {
		t.Fatal(err)
	}
	(&trio{t: t}).await("leadership", func() bool { return q.Barrier() == nil })
	return q
}

func TestNoCallOutlastsClose(t *testing.T) {
	for range 20 {
		q := openAlone(t, NewMemoryStore())
		var returned atomic.Int32
		calls := []func() error{q.Barrier, func() error {
			_, err := q.Commit(q.Image(), nil)
			return err
		}}
		for _, call := range calls {
			go func() {
				for call() == nil {
					runtime.Gosched()
				}
				if call() != nil {
					returned.Add(1)
				}
			}()
		}
		if err := q.Close(); err != nil {
			t.Error(err)
		}
		(&trio{t: t}).await("the calls to fail", func() bool { return int(returned.Load()) == len(calls) })
	}
}
