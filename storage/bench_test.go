package storage

import (
	"bytes"
	"flag"
	"fmt"
	"io"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/storage/vfs"
)

func batchOf(size int) batch.Batch { return plain("k=" + strings.Repeat("v", size)) }

// trim keeps a benchmark from filling the disk.
func trim(b *testing.B, l *Log) {
	if l.Size() > 256<<20 {
		b.StopTimer()
		must(b, l.AdvanceStart(l.Offsets().End))
		b.StartTimer()
	}
}

func BenchmarkAppendAt(b *testing.B) {
	for _, size := range []int{100, 1 << 10, 64 << 10} {
		b.Run(fmt.Sprint("4MiB of batches of ", size), func(b *testing.B) {
			l := openOnDisk(b, Config{})
			one := batchOf(size)
			buf := bytes.Repeat(one, 4<<20/len(one))
			b.SetBytes(int64(len(buf)))
			b.ReportAllocs()
			for b.Loop() {
				appendAgain(b, l, buf)
				trim(b, l)
			}
		})
	}
}

func BenchmarkAppend(b *testing.B) {
	l := openOnDisk(b, Config{})
	one := batchOf(1 << 10)
	b.SetBytes(int64(len(one)))
	b.ReportAllocs()
	for b.Loop() {
		put(b, l, one)
		trim(b, l)
	}
}

func BenchmarkRead(b *testing.B) {
	const batches = 64 << 10
	l := openOnDisk(b, Config{})
	appendAgain(b, l, bytes.Repeat(batchOf(1<<10), batches))
	client, server := tcpPair(b)
	go func() { _, _ = io.Copy(io.Discard, client) }() // It ends when the pair is closed.
	for name, w := range map[string]io.Writer{"lookup": nil, "copy": io.Discard, "sendfile": server} {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			for offset := int64(0); b.Loop(); offset = (offset + 997) % (batches - 1024) {
				s, err := l.Read(offset, noLimit, 1<<20, true)
				if err == nil && w != nil {
					b.SetBytes(int64(s.Len()))
					_, err = s.WriteTo(w)
				}
				must(b, err)
				s.Release()
			}
		})
	}
}

var benchLogs = flag.Int("logs", 10_000, "how many logs BenchmarkManyLogs makes")

func BenchmarkManyLogs(b *testing.B) {
	for b.Loop() {
		path := b.TempDir()
		one := batchOf(1 << 10)
		var d *Dir
		phase := func(unit string, do func() error) {
			began := time.Now()
			must(b, do())
			b.ReportMetric(time.Since(began).Seconds(), unit)
		}
		openAll := func(each func(*Log)) (err error) {
			d, err = OpenDir(vfs.OS(), path, DirOptions{})
			for i := 0; i < *benchLogs && err == nil; i++ {
				var l *Log
				if l, err = d.Open(LogID{Topic: "t", Partition: int32(i)}, Config{}); err == nil {
					each(l)
				}
			}
			return err
		}
		phase("s/create", func() error { return openAll(func(l *Log) { put(b, l, one) }) })
		phase("s/close", d.Close)
		phase("s/reopen", func() error { return openAll(func(*Log) {}) })
		phase("s/checkpoint", d.Checkpoint)
		var mem runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&mem)
		b.ReportMetric(float64(mem.HeapAlloc)/float64(*benchLogs), "heap-B/log")
		must(b, d.Close())
	}
}

// BenchmarkCompactKeys compacts a log that has each key twice until nothing is dirty, with the default room for the table of keys.
func BenchmarkCompactKeys(b *testing.B) {
	const recordsEach, mapBytes = 1000, 128 << 20
	for _, keys := range []int{1_000_000, 10_000_000} {
		b.Run(fmt.Sprint(keys), func(b *testing.B) {
			for b.Loop() {
				b.StopTimer()
				l := openOnDisk(b, Config{Compact: true, SegmentBytes: 16 << 20, SegmentAge: time.Hour})
				records := make([]batch.Record, recordsEach)
				for first := 0; first < 2*keys; first += recordsEach {
					for i := range records {
						records[i] = batch.Record{Key: strconv.AppendInt(nil, int64((first+i)%keys), 10), Value: []byte("value")}
					}
					_, err := l.Append(batch.Build(batch.NoProducer(), records), 0, time.Now())
					must(b, err)
				}
				l.SetHighWatermark(l.Offsets().End)
				now := time.Now().Add(time.Hour)
				must(b, l.Upkeep(now))
				b.StartTimer()
				passes := 0
				for ; l.NeedsCompaction(now); passes++ {
					must(b, l.Compact(b.Context(), now, mapBytes))
				}
				b.ReportMetric(float64(passes), "passes")
			}
		})
	}
}
