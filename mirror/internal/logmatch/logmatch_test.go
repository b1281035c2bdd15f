package logmatch

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sort"
	"testing"

	"pgregory.net/rapid"

	"github.com/kmirror/kmirror/protocol/batch"
)

// memLog is a log in memory that counts the bytes read from it.
type memLog struct {
	start, end int64
	batches    []batch.Batch
	bytesRead  int
}

func (l *memLog) add(values ...string) *memLog {
	var records []batch.Record
	for _, v := range values {
		records = append(records, batch.Record{Key: []byte("k"), Value: []byte(v)})
	}
	b := batch.Build(batch.NoProducer(), records)
	b.SetBaseOffset(l.end)
	l.batches, l.end = append(l.batches, b), b.EndOffset()
	return l
}

// logOf has one batch for each letter.
func logOf(letters string) *memLog {
	l := new(memLog)
	for _, r := range letters {
		l.add(string(r))
	}
	return l
}

func (l *memLog) fork() *memLog {
	return &memLog{start: l.start, end: l.end, batches: slices.Clone(l.batches)}
}

func (l *memLog) log() Log {
	return Log{l.start, l.end, func(_ context.Context, offset int64, maxBytes int) (buf []byte, _ error) {
		if offset < l.start || offset > l.end {
			return nil, fmt.Errorf("offset %d is outside %d to %d", offset, l.start, l.end)
		}
		for _, b := range l.batches[sort.Search(len(l.batches), func(i int) bool { return l.batches[i].EndOffset() > offset }):] {
			if len(buf) > 0 && len(buf)+len(b) > maxBytes {
				break
			}
			buf = append(buf, b...)
		}
		l.bytesRead += len(buf)
		return buf, nil
	}}
}

func TestFind(t *testing.T) {
	for name, tc := range map[string]struct {
		local, source *memLog
		bound         int64
		want          Match
	}{
		"a clean failover cuts at the bound":         {logOf("ABC"), logOf("ABD"), 2, Match{2, None}},
		"without a bound the fork is found":          {logOf("ABC"), logOf("ABD"), NoBound, Match{2, 2}},
		"an unclean election leaves nothing":         {logOf("C"), logOf("ABD"), 2, Match{None, 0}},
		"a bound that is too high is corrected":      {logOf("AXYZ"), logOf("ABCD"), 4, Match{1, 1}},
		"agreeing again after a fork does not count": {logOf("AXCD"), logOf("ABCD"), NoBound, Match{1, 1}},
		"a cut falls on a batch boundary":            {logOf("A").add("B", "C"), logOf("A").add("B", "D"), NoBound, Match{1, 2}},
		"a cut never splits the source's batch":      {logOf("AB"), logOf("A").add("B", "C"), NoBound, Match{1, None}},
		"a bound inside a batch is rounded down":     {logOf("A").add("B", "C"), logOf("A").add("B", "C"), 2, Match{1, None}},
		"logs that do not overlap do not agree":      {logOf("AB"), (&memLog{start: 2, end: 2}).add("C"), NoBound, Match{None, None}},
	} {
		if got, err := Find(t.Context(), tc.local.log(), tc.source.log(), tc.bound); err != nil || got != tc.want {
			t.Errorf("%s: got %+v, %v; want %+v", name, got, err, tc.want)
		}
	}
}

func TestDamageIsAnErrorAndNoFork(t *testing.T) {
	source := logOf("AB")
	source.batches[1][batch.HeaderSize+5] ^= 1
	if _, err := Find(t.Context(), logOf("AB").log(), source.log(), NoBound); !errors.Is(err, batch.ErrCorrupt) {
		t.Errorf("got %v, want ErrCorrupt", err)
	}
}

func TestADeepForkIsFoundWithFewReads(t *testing.T) {
	grow := func(l *memLog, tag string) *memLog {
		for i := range 1000 {
			l.add(fmt.Sprintf("%s%10000d", tag, i))
		}
		return l
	}
	shared := grow(new(memLog), "s")
	local, source := grow(shared.fork(), "l"), grow(shared.fork(), "r")
	m, err := Find(t.Context(), local.log(), source.log(), NoBound)
	if err != nil || m.End != 1000 || source.bytesRead > 3<<20 {
		t.Errorf("got %+v, %v after reading %d bytes of the source's 20 MB", m, err, source.bytesRead)
	}
}

// thin trims and compacts l at random, and returns the offsets that it still holds.
func thin(t *rapid.T, l *memLog) map[int64]bool {
	l.start = rapid.Int64Range(0, l.end).Draw(t, "start") * int64(rapid.IntRange(0, 1).Draw(t, "trimmed"))
	keepOneIn, held := rapid.IntRange(1, 6).Draw(t, "keep one in"), map[int64]bool{}
	var kept []batch.Batch
	for _, b := range l.batches {
		b, err := b.Filter(func(r batch.Record) bool {
			held[r.Offset] = rapid.IntRange(1, keepOneIn).Draw(t, "keep") == 1
			return held[r.Offset]
		}, -1)
		if err != nil {
			t.Fatal(err)
		} else if b.Count() > 0 && b.EndOffset() > l.start {
			kept = append(kept, b)
		}
	}
	l.batches = kept
	return held
}

func TestFindReturnsTheLastCommonBatchHoweverTheLogsWereThinned(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		grow := func(l *memLog, tag string) *memLog {
			for range rapid.IntRange(0, 12).Draw(t, "batches") {
				value := tag + string(make([]byte, rapid.SampledFrom([]int{0, 0, 150 << 10}).Draw(t, "size")))
				l.add(slices.Repeat([]string{value}, rapid.IntRange(1, 3).Draw(t, "records"))...)
			}
			return l
		}
		shared := grow(new(memLog), "shared")
		local, source := grow(shared.fork(), "local"), grow(shared.fork(), "source")
		ours, theirs := thin(t, local), thin(t, source)
		bound := rapid.OneOf(rapid.Just[int64](NoBound), rapid.Int64Range(0, local.end)).Draw(t, "bound")
		want := int64(None)
		for _, b := range shared.batches {
			for o := b.BaseOffset(); o < b.EndOffset(); o++ {
				if ours[o] && theirs[o] && b.EndOffset() <= bound && b.EndOffset() > max(local.start, source.start) {
					want = b.EndOffset()
				}
			}
		}
		m, err := Find(context.Background(), local.log(), source.log(), bound)
		if err != nil || m.End != want || m.Differs != None && m.Differs < shared.end {
			t.Fatalf("got %+v, %v; want the end %d, and no difference below %d", m, err, want, shared.end)
		}
	})
}
