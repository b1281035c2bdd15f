package quorum

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/kmirror/kmirror/broker/metadata"
)

var errNoSpace = &fs.PathError{Op: "write", Path: dbName, Err: syscall.ENOSPC}

// A failingDisk fails every write while it has an error.
type failingDisk struct {
	medium
	failure atomic.Pointer[fs.PathError]
}

func (d *failingDisk) failWith(err *fs.PathError) { d.failure.Store(err) }

func (d *failingDisk) write(held, next *contents) error {
	if err := d.failure.Load(); err != nil {
		return err
	}
	return d.medium.write(held, next)
}

func put(q *Quorum, key string, value []byte) error {
	_, err := q.Commit(q.Image(), []metadata.Record{{Entry: &metadata.Entry{Space: "s", Key: key, Value: value}}})
	return err
}

func failingStore() (*Store, *failingDisk) {
	store := NewMemoryStore()
	disk := &failingDisk{medium: store.medium}
	store.medium = disk
	return store, disk
}

func TestLoneVoterOutlivesAShortage(t *testing.T) {
	for _, errno := range []syscall.Errno{syscall.ENOSPC, syscall.EDQUOT, syscall.EMFILE} {
		store, disk := failingStore()
		q := openAlone(t, store)
		disk.failWith(&fs.PathError{Op: "write", Path: dbName, Err: errno})
		if put(q, "refused", []byte{1}) == nil || !errors.Is(context.Cause(q.Writable()), errno) || q.Err() != nil {
			t.Fatalf("%v: the cause is %v, and the failure %v", errno, context.Cause(q.Writable()), q.Err())
		}
		must(t, q.Close())
		q, err := Open(alone(store)) // It also starts during one.
		must(t, err)
		<-q.Writable().Done()
		disk.failWith(nil)
		(&trio{t: t}).await("a commit", func() bool { return q.Barrier() == nil && put(q, "taken", []byte{1}) == nil })
		if entries := q.Image().Entries("s"); q.Writable().Err() != nil || len(entries) != 1 {
			t.Errorf("%v: afterwards the cause is %v, and the entries %v", errno, context.Cause(q.Writable()), entries)
		}
		must(t, q.Close())
	}
}

func TestAShortageThatComesAndGoesIsNotLoggedEachTime(t *testing.T) {
	var log strings.Builder
	s := newShortage(slog.New(slog.NewTextHandler(&log, nil)))
	for range 10 {
		s.begin(errNoSpace)
		s.end()
	}
	if lines := strings.Count(log.String(), "\n"); lines != 3 {
		t.Errorf("%d lines were logged:\n%s", lines, &log)
	}
}

func TestRoomIsMadeForAWrite(t *testing.T) {
	store, disk := failingStore()
	opts := alone(store)
	opts.MakeRoom = func(attempt int) bool {
		if attempt == 2 {
			disk.failWith(nil)
		}
		return true
	}
	q, err := Open(opts)
	must(t, err)
	(&trio{t: t}).await("leadership", func() bool { return q.Barrier() == nil })
	writable := q.Writable()
	disk.failWith(errNoSpace)
	must(t, errors.Join(put(q, "key", []byte{1}), context.Cause(writable), q.Close()))
}

func TestFailedDiskStopsTheLogWithItsCause(t *testing.T) {
	store, disk := failingStore()
	q := openAlone(t, store)
	_, newer := q.Watch()
	disk.failWith(&fs.PathError{Op: "write", Path: dbName, Err: syscall.EIO})
	if put(q, "key", []byte{1}) == nil || !errors.Is(q.Err(), syscall.EIO) {
		t.Fatalf("the log's error is %v", q.Err())
	}
	<-newer
	must(t, q.Close())
	if _, err := Open(alone(store)); !errors.Is(err, syscall.EIO) {
		t.Errorf("opening it again: %v", err)
	}
}

func TestQuorumGoesOnWhileOneVoterIsShort(t *testing.T) {
	c := startTrio(t)
	for key, fromLeader := range map[string]int32{"leader": 0, "follower": 1} {
		id := (c.leader() + fromLeader) % 3
		c.disks[id].failWith(errNoSpace)
		c.put(key, []byte(key))
		<-c.get(id).Writable().Done()
		c.disks[id].failWith(nil)
		c.awaitEverywhere(key)
		must(t, errors.Join(c.get(id).Err(), context.Cause(c.get(id).Writable())))
	}
}
