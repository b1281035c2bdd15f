package storage

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"golang.org/x/sync/errgroup"

	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/storage/vfs"
)

func TestReadBounds(t *testing.T) {
	l := openLog(t, vfs.NewMem(), Config{})
	put(t, l, plain("a", "b"), plain("c"))
	must(t, l.AdvanceStart(1))
	for _, offset := range []int64{0, 4} {
		_, err := l.Read(offset, noLimit, 100, true)
		errorIs(t, err, kerr.OffsetOutOfRange)
		errorHolds(t, err, "orders-3", "from 1 to 3")
	}
	data, end := readBytes(t, l, 1, noLimit, 0, true)
	equal(t, "the first batch despite maxBytes", []int64{int64(len(data)), end}, []int64{int64(len(plain("a", "b"))), 2})
	data, end = readBytes(t, l, 3, noLimit, 100, true)
	equal(t, "at the end", []int64{int64(len(data)), end}, []int64{0, 3})
	Slice{}.Release()
}

func TestASliceGivesItsBytesOrAnError(t *testing.T) {
	for name, tc := range map[string]struct {
		change   func(*Log) error
		readable bool
	}{
		"deletion":   {func(l *Log) error { return l.AdvanceStart(2) }, true},
		"removal":    {func(l *Log) error { return l.dir.Remove(testID) }, true},
		"compaction": {func(l *Log) error { return l.Compact(t.Context(), t0, 1<<20) }, true},
		"truncation": {func(l *Log) error { return errors.Join(l.TruncateTo(1), l.AppendAt(at(1, plain("a=9")), 0, t0)) }, false},
		"a reset": {func(l *Log) error {
			return errors.Join(l.Reset(0), l.AppendAt(concat(plain("a=8"), at(1, plain("a=9"))), 0, t0))
		}, false},
	} {
		t.Run(name, func(t *testing.T) {
			l := openLog(t, vfs.NewMem(), compacted())
			put(t, l, plain("a=1"), plain("a=2"))
			must(t, l.Upkeep(t0.Add(time.Hour)))
			want := concat(readAll(t, l)...)
			s, err := l.Read(0, noLimit, 1<<20, false)
			must(t, err)
			fillCache(t, l.dir)
			must(t, tc.change(l))
			fillCache(t, l.dir)
			var got bytes.Buffer
			if _, err = s.WriteTo(&got); (err == nil) != tc.readable || tc.readable && !bytes.Equal(got.Bytes(), want) {
				t.Errorf("read %d bytes of %d: %v", got.Len(), len(want), err)
			}
			s.Release()
			equal(t, "pinned files", len(l.dir.files.pinned), 0)
		})
	}
}

// fillCache pushes every other file out of the cache.
func fillCache(t tb, d *Dir) {
	for i := range d.files.limit {
		l, err := d.Open(LogID{Topic: "filler", Partition: int32(i)}, Config{})
		must(t, err)
		put(t, l, plain("a"))
	}
}

func TestSlicesPinNoDescriptors(t *testing.T) {
	d := openDir(t, vfs.NewMem())
	var held []Slice
	for i := range int32(50) {
		l, err := d.Open(LogID{Topic: "t", Partition: i}, Config{})
		must(t, err)
		put(t, l, plain("a"))
		s, err := l.Read(0, 1, 100, true)
		must(t, err)
		held = append(held, s)
	}
	for _, s := range held {
		_, err := s.AppendTo(nil)
		must(t, err)
	}
	for _, id := range d.List() {
		must(t, d.Remove(id))
		if d.files.open > d.files.limit {
			t.Fatalf("%d files are open; the limit is %d", d.files.open, d.files.limit)
		}
	}
	must(t, d.Close())
	equal(t, "open files", d.files.open, 0)
}

func tcpPair(t testing.TB) (client, server net.Conn) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer listener.Close()
	client, err = net.Dial("tcp", listener.Addr().String())
	must(t, err)
	server, err = listener.Accept()
	must(t, err)
	t.Cleanup(func() { _ = errors.Join(client.Close(), server.Close()) })
	return client, server
}

func openOnDisk(t testing.TB, cfg Config) *Log {
	d, err := OpenDir(vfs.OS(), t.TempDir(), DirOptions{})
	must(t, err)
	t.Cleanup(func() { must(t, errors.Join(d.Remove(testID), d.Close())) })
	l, err := d.Open(testID, cfg)
	must(t, err)
	return l
}

func TestConcurrentSendfilesKeepTheirOwnPositions(t *testing.T) {
	l := openOnDisk(t, Config{})
	for i := range 4 {
		put(t, l, plain("k="+strings.Repeat(fmt.Sprint(i), 1<<20)))
	}
	var g errgroup.Group
	for offset := range int64(4) {
		want, _ := readBytes(t, l, offset, noLimit, 1<<30, false)
		s, err := l.Read(offset, noLimit, 1<<30, false)
		must(t, err)
		defer s.Release()
		client, server := tcpPair(t)
		g.Go(func() error {
			_, err := s.WriteTo(server)
			return errors.Join(err, server.Close())
		})
		g.Go(func() error {
			if got, err := io.ReadAll(client); err != nil || !bytes.Equal(got, want) {
				return errors.Join(err, fmt.Errorf("from offset %d: %d bytes are not the %d wanted", offset, len(got), len(want)))
			}
			return nil
		})
	}
	must(t, g.Wait())

	s, err := l.Read(0, noLimit, 1<<30, false)
	must(t, err)
	defer s.Release()
	must(t, l.Reset(0))
	_, server := tcpPair(t)
	_, err = s.WriteTo(server)
	errorIs(t, err, errGone)
}

func TestASlowDiskBlocksNoReader(t *testing.T) {
	for _, slow := range []vfs.Op{vfs.OpWrite, vfs.OpSync} {
		fs := vfs.NewFaulty(vfs.NewMem())
		l := openLog(t, fs, Config{SegmentBytes: 1})
		put(t, l, plain("a=1"))
		stuck := make(chan struct{})
		resume := make(chan struct{})
		done := make(chan error)
		block := sync.OnceFunc(func() {
			close(stuck)
			<-resume
		})
		fs.Inject(func(op vfs.Op, _ string) error {
			if op == slow {
				block()
			}
			return nil
		})
		go func() { done <- errors.Join(l.AppendAt(at(1, plain("b=1")), 0, t0), l.Sync()) }()
		<-stuck
		want := "0:a=1"
		if slow == vfs.OpSync {
			put(t, l, plain("c=1")) // Nor does an fsync block a writer, even one that rolls.
			want = "0:a=1 1:b=1 2:c=1"
		}
		equal(t, "log", contents(t, l), want)
		close(resume)
		must(t, <-done)
	}
}

func TestEverythingAtOnce(t *testing.T) {
	cfg := compacted()
	cfg.SegmentBytes = 20_000
	l := openLog(t, vfs.NewMem(), cfg)
	done := make(chan struct{})
	var g errgroup.Group
	repeat := func(do func(o Offsets) error) {
		g.Go(func() error {
			for {
				select {
				case <-done:
					return nil
				case <-time.After(50 * time.Microsecond):
				}
				if err := do(l.Offsets()); err != nil && !errors.Is(err, kerr.OffsetOutOfRange) && !errors.Is(err, ErrClosed) {
					return err
				}
			}
		})
	}
	repeat(func(Offsets) error { return l.Compact(t.Context(), t0, 1<<20) })
	repeat(func(Offsets) error { return errors.Join(l.Upkeep(t0), l.dir.Sync(), l.dir.Checkpoint()) })
	repeat(func(o Offsets) error {
		_, _, err := l.MaxTimestamp(o.End)
		return err
	})
	for range 2 {
		repeat(func(o Offsets) error { return readSound(l, (o.Start+o.End)/2) })
	}
	for i := range 3000 {
		put(t, l, inTxn(int64(i), 0, fmt.Sprintf("%d=%0500d", i%20, i)), marker(int64(i), i%3 > 0))
		o := l.Offsets()
		if i%400 == 399 {
			must(t, errors.Join(l.TruncateTo(o.End-10), l.AdvanceStart(o.End-300)))
		}
	}
	must(t, l.dir.Close())
	close(done)
	must(t, g.Wait())
	equal(t, "open files", l.dir.files.open, 0)
	equal(t, "offsets after a restart", openLog(t, l.dir.fs, cfg).Offsets(), l.Offsets())
}

// readSound demands whole, sound batches that begin with the one asked for.
func readSound(l *Log, offset int64) error {
	s, err := l.Read(offset, noLimit, 5000, true)
	if err != nil {
		return err
	}
	defer s.Release()
	data, err := s.AppendTo(nil)
	if errors.Is(err, errGone) || errors.Is(err, errTruncated) {
		return nil
	}
	for len(data) > 0 && err == nil {
		var b batch.Batch
		if b, data, err = batch.Next(data); err == nil {
			err = errors.Join(b.Check(), checkOffsets(b, offset, true))
		}
	}
	return err
}

func TestUnusedIndexesLeaveMemoryAndComeBack(t *testing.T) {
	l := openLog(t, vfs.NewMem(), Config{SegmentAge: time.Minute})
	for range 100 {
		put(t, l, plain("k="+strings.Repeat("v", 1000)))
	}
	for _, after := range []time.Duration{time.Hour, 2 * time.Hour} {
		must(t, l.Upkeep(t0.Add(after)))
	}
	equal(t, "index", l.segments[0].index, nil)
	_, end := readBytes(t, l, 50, noLimit, 1, true)
	equal(t, "end", end, 51)
	equal(t, "index entries", len(l.segments[0].index), 12)
}
