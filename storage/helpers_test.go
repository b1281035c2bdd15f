package storage

import (
	"bytes"
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/storage/vfs"
)

const (
	dataDir = "/data"
	noLimit = math.MaxInt64
	startMs = 1_700_000_000_000
)

var (
	testID = LogID{Topic: "orders", Partition: 3, LocalID: 7}
	t0     = time.UnixMilli(startMs)
)

// tb is what testing.T and rapid.T share.
type tb interface {
	Helper()
	Fatalf(format string, args ...any)
}

func must(t tb, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

func equal[T any](t tb, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
		t.Fatalf("%s (-want +got):\n%s", what, diff)
	}
}

func errorHolds(t tb, err error, words ...string) {
	t.Helper()
	for _, word := range words {
		if err == nil || !strings.Contains(err.Error(), word) {
			t.Fatalf("error = %v, want one that holds %q", err, word)
		}
	}
}

func openDir(t tb, fs vfs.FS) *Dir {
	t.Helper()
	d, err := OpenDir(fs, dataDir, DirOptions{MaxOpenFiles: 4})
	must(t, err)
	return d
}

func openLog(t tb, fs vfs.FS, cfg Config) *Log {
	t.Helper()
	l, err := openDir(t, fs).Open(testID, cfg)
	must(t, err)
	return l
}

func restart(t tb, l *Log) *Log {
	t.Helper()
	must(t, l.dir.Close())
	return openLog(t, l.dir.fs, *l.cfg)
}

// build makes a batch from records written as "key=value", or "key" for a tombstone.
func build(p batch.Producer, records ...string) batch.Batch {
	var rs []batch.Record
	for _, text := range records {
		key, value, ok := strings.Cut(text, "=")
		r := batch.Record{Timestamp: startMs, Key: []byte(key)}
		if ok {
			r.Value = []byte(value)
		}
		rs = append(rs, r)
	}
	return batch.Build(p, rs)
}

func plain(records ...string) batch.Batch { return build(batch.NoProducer(), records...) }

func inTxn(id int64, sequence int32, records ...string) batch.Batch {
	return build(batch.Producer{ID: id, Sequence: sequence, Transactional: true}, records...)
}

func marker(id int64, commit bool) batch.Batch {
	return batch.BuildMarker(batch.Marker{ProducerID: id, Commit: commit}, startMs)
}

func at(offset int64, b batch.Batch) batch.Batch {
	b.SetBaseOffset(offset)
	return b
}

// put appends batches in epoch 0, and commits them.
func put(t tb, l *Log, batches ...batch.Batch) {
	t.Helper()
	for _, b := range batches {
		done, err := l.Append(b, 0, t0)
		must(t, err)
		l.SetHighWatermark(done.EndOffset)
	}
}

func readBytes(t tb, l *Log, offset, limit int64, maxBytes int, atLeastOne bool) ([]byte, int64) {
	t.Helper()
	s, err := l.Read(offset, limit, maxBytes, atLeastOne)
	must(t, err)
	defer s.Release()
	data, err := s.AppendTo(nil)
	must(t, err)
	return data, s.EndOffset()
}

func readAll(t tb, l *Log) (all []batch.Batch) {
	t.Helper()
	for o := l.Offsets(); o.Start < o.End; {
		var data []byte
		data, o.Start = readBytes(t, l, o.Start, noLimit, 1<<20, true)
		if len(data) == 0 {
			t.Fatalf("read nothing at offset %d of %+v", o.Start, l.Offsets())
		}
		for b := range batch.All(data) {
			must(t, b.Check())
			all = append(all, b)
		}
	}
	return all
}

func recordsOf(t tb, b batch.Batch) (all []batch.Record) {
	t.Helper()
	for r, err := range b.Records(batch.MaxDecompressed) {
		must(t, err)
		all = append(all, r)
	}
	return all
}

// contents renders a log as "0:a=1 1:a 2:commit", with "(3)" for an empty batch.
func contents(t tb, l *Log) string {
	t.Helper()
	var words []string
	for _, b := range readAll(t, l) {
		if m, ok := b.Marker(); ok {
			words = append(words, fmt.Sprintf("%d:%s", b.BaseOffset(), map[bool]string{true: "commit", false: "abort"}[m.Commit]))
			continue
		}
		if b.Count() == 0 {
			words = append(words, fmt.Sprintf("(%d)", b.LastOffset()))
		}
		for _, r := range recordsOf(t, b) {
			words = append(words, strings.TrimSuffix(fmt.Sprintf("%d:%s=%s", r.Offset, r.Key, r.Value), "="))
		}
	}
	return strings.Join(words, " ")
}

func concat(batches ...batch.Batch) []byte {
	var buf bytes.Buffer
	for _, b := range batches {
		buf.Write(b)
	}
	return buf.Bytes()
}

func memOf(l *Log) *vfs.Mem {
	fs := l.dir.fs
	for {
		wrapper, ok := fs.(interface{ Unwrap() vfs.FS })
		if !ok {
			return fs.(*vfs.Mem)
		}
		fs = wrapper.Unwrap()
	}
}
