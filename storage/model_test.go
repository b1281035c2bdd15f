package storage

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/storage/vfs"
)

// A model is a log that is never compacted, as a plain list. Producers with odd
// ids always abort and the others always commit, so a record's fate is known
// even when truncation has taken its marker.
type model struct {
	batches    []batch.Batch // Including those below start, until the log forgets them.
	epochs     []epochStart
	start, end int64
	synced     int64
	cleanedTo  int64 // An upper bound.
}

func aborts(b batch.Batch) bool { return b.Transactional() && b.ProducerID()%2 == 1 }

func (m model) appended(b batch.Batch) model {
	if n := len(m.epochs); n == 0 || m.epochs[n-1].epoch < b.LeaderEpoch() {
		m.epochs = append(slices.Clip(m.epochs), epochStart{b.LeaderEpoch(), m.end})
	}
	m.batches = append(slices.Clip(m.batches), b)
	m.end = b.EndOffset()
	return m
}

func (m model) truncated(offset int64) model {
	if offset >= m.end {
		return m
	}
	m.start = min(m.start, offset)
	m.batches = slices.DeleteFunc(slices.Clone(m.batches), func(b batch.Batch) bool { return b.EndOffset() > offset })
	m.end = m.start
	if len(m.batches) > 0 {
		m.end = max(m.start, m.batches[len(m.batches)-1].EndOffset())
	}
	if m.end == m.start {
		m.batches = nil
	}
	m.epochs = slices.DeleteFunc(slices.Clone(m.epochs), func(e epochStart) bool { return e.start >= m.end })
	m.synced = min(m.synced, m.end)
	m.cleanedTo = min(m.cleanedTo, m.end)
	return m
}

func (m model) advanced(offset int64) model {
	if offset <= m.start {
		return m
	}
	if offset > m.end {
		m.batches = nil
		m.end = offset
	}
	m.start = offset
	for len(m.epochs) > 1 && m.epochs[1].start <= offset {
		m.epochs = m.epochs[1:]
	}
	return m
}

// read is a copy for Mend.
func (m model) read(offset int64) ([]byte, error) {
	return concat(slices.DeleteFunc(slices.Clone(m.batches), func(b batch.Batch) bool { return b.EndOffset() <= offset })...), nil
}

// A driver applies random operations to a log and its model.
type driver struct {
	pick  func(n int) int
	log   *Log
	model model
	now   time.Time
	epoch int32

	generation int64 // The log's, before the last step.
}

func modelConfig(segmentBytes int64) Config {
	return Config{SegmentBytes: segmentBytes, SegmentAge: time.Hour, Compact: true, DeleteRetention: time.Minute}
}

func (d *driver) between(low, high int64) int64 { return low + int64(d.pick(int(high-low+1))) }

func (d *driver) newBatch() batch.Batch {
	p := batch.NoProducer()
	if id := int64(d.pick(7)); id < 4 {
		p = batch.Producer{ID: id, Transactional: id > 0}
		if state, ok := d.log.Producer(id); ok {
			p.Sequence = state.LastSequence + 1
			if state.TxnFirstOffset >= 0 && d.pick(3) > 0 {
				return marker(id, id%2 == 0)
			}
		}
	}
	records := make([]batch.Record, 1+d.pick(3))
	for i := range records {
		records[i] = batch.Record{Timestamp: startMs + int64(d.pick(50)), Key: []byte{'a' + byte(d.pick(6))}}
		if d.pick(5) > 0 {
			records[i].Value = bytes.Repeat([]byte{byte(d.pick(256))}, []int{1, 9, 40, 200, 9000}[d.pick(5)])
		}
	}
	return batch.Build(p, records)
}

// step does one operation. The model is as it should be after it, even if it failed.
func (d *driver) step() error {
	l := d.log
	m := d.model
	d.generation = l.generation
	d.now = d.now.Add(time.Duration(d.pick(40)) * time.Second)
	switch op := d.pick(32); {
	case op < 16:
		return d.append(op < 10)
	case op < 19:
		l.SetHighWatermark(m.end)
		d.model.cleanedTo = m.end
		defer func() { d.model.cleanedTo = max(m.cleanedTo, l.CleanedTo()) }()
		return l.Compact(context.Background(), d.now, []int{1 << 20, 3 * bytesPerKey}[d.pick(2)])
	case op < 21:
		if err := l.Sync(); err != nil {
			return err
		}
		d.model.synced = m.end
		return nil
	case op < 23:
		l.SetHighWatermark(d.between(m.start, m.end))
		return l.dir.Checkpoint()
	case op < 26:
		d.now = d.now.Add(time.Duration(d.pick(2)) * time.Hour)
		return l.Upkeep(d.now)
	case op < 28:
		offset := d.between(m.start, min(m.start+8, m.end+2))
		d.model = m.advanced(offset)
		return l.AdvanceStart(offset)
	case op < 31:
		offset := d.between(max(0, m.end-8), m.end)
		if offset > m.start && offset < m.cleanedTo+3 {
			return nil // The cut, rounded down to a batch, could not undo the cleaner's work.
		}
		d.model = m.truncated(offset)
		if offset >= m.start && offset%2 == 0 {
			_, err := l.Cut(offset, d.now)
			return err
		}
		return l.TruncateTo(offset)
	case d.pick(4) == 0:
		offset := d.between(0, m.end+5)
		d.model = model{start: offset, end: offset}
		return l.Reset(offset)
	}
	return nil
}

func (d *driver) append(produced bool) error {
	d.epoch += int32(d.pick(5) / 4)
	b := d.newBatch()
	m := d.model
	b.SetLeaderEpoch(d.epoch)
	if produced {
		d.model = m.appended(at(m.end, b))
		_, err := d.log.Append(bytes.Clone(b), d.epoch, d.now)
		return err
	}
	low := m.end
	if m.start == m.end {
		low = max(0, m.end-int64(b.Count())+1)
	}
	d.model = m.appended(at(d.between(low, m.end+3), b))
	return d.log.AppendAt(b, KeepEpoch, d.now)
}

// check compares everything that a log can be asked with the model.
func (m model) check(t tb, l *Log, pick func(int) int) {
	t.Helper()
	o := l.Offsets()
	if o.Start != m.start || o.End != m.end || o.Start > o.LastStable || o.LastStable > o.HighWatermark || o.HighWatermark > o.End {
		t.Fatalf("offsets = %+v, want %d to %d", o, m.start, m.end)
	}
	got := readAll(t, l)
	m.checkRecords(t, got)
	m.checkEpochs(t, l)
	m.checkProducers(t, l, got)
	from := m.start + int64(pick(int(m.end-m.start)+1))
	limit := from + int64(pick(int(m.end-from)+2))
	checkRead(t, l, got, from, limit, pick(3)*pick(6000))
	checkTimes(t, l, got, startMs+int64(pick(52)), limit)
	checkAborted(t, l, got, from, limit)
}

// checkRecords demands that the log invents nothing, and lacks only what compaction may take.
func (m model) checkRecords(t tb, got []batch.Batch) {
	t.Helper()
	have := map[int64]batch.Record{}
	for _, b := range got {
		i := slices.IndexFunc(m.batches, func(w batch.Batch) bool { return w.EndOffset() == b.EndOffset() })
		if i < 0 || b.BaseOffset() >= m.cleanedTo && !bytes.Equal(b, m.batches[i]) {
			t.Fatalf("the batch at %d is not the one appended", b.BaseOffset())
		}
		for _, r := range recordsOf(t, b) {
			have[r.Offset] = r
		}
	}
	replaced := map[string]bool{}
	deleted := map[string]bool{}
	for _, b := range slices.Backward(m.batches) {
		for _, want := range slices.Backward(recordsOf(t, b)) {
			r, ok := have[want.Offset]
			key := string(want.Key)
			counts := !b.Control() && !aborts(b)
			switch {
			case want.Offset < m.start:
			case ok && (r.Timestamp != want.Timestamp || string(r.Key) != key || !bytes.Equal(r.Value, want.Value)):
				t.Fatalf("record %d = %+v, want %+v", want.Offset, r, want)
			case ok && counts && deleted[key]:
				t.Fatalf("record %d has outlived its tombstone", want.Offset)
			case !ok && (want.Offset >= m.cleanedTo || counts && want.Value != nil && !replaced[key]):
				t.Fatalf("record %d is missing; cleaned to %d", want.Offset, m.cleanedTo)
			}
			replaced[key] = replaced[key] || counts
			deleted[key] = deleted[key] || counts && !ok && want.Value == nil && want.Offset >= m.start
		}
	}
}

func (m model) checkEpochs(t tb, l *Log) {
	t.Helper()
	last := int32(-1)
	for i, e := range m.epochs {
		end := m.end
		if i+1 < len(m.epochs) {
			end = m.epochs[i+1].start
		}
		if found, got := l.EpochEnd(e.epoch); found != e.epoch || got != end || l.EpochAt(end-1) != e.epoch {
			t.Fatalf("epoch %d ends at (%d, %d), want %d; the epochs are %v, want %v", e.epoch, found, got, end, l.epochs, m.epochs)
		}
		last = e.epoch
	}
	equal(t, "last epoch", l.LastEpoch(), last)
}

// checkProducers demands the state that the batches in the log imply.
func (m model) checkProducers(t tb, l *Log, got []batch.Batch) {
	t.Helper()
	open := map[int64]int64{}
	last := map[int64]batch.Batch{}
	for _, b := range got {
		id := b.ProducerID()
		_, isOpen := open[id]
		if b.Control() {
			delete(open, id)
			continue
		}
		last[id] = b
		if b.Transactional() && !isOpen {
			open[id] = b.BaseOffset()
		}
	}
	delete(last, -1)
	for id, b := range last {
		p, _ := l.Producer(id)
		first, isOpen := open[id]
		// Compaction may have taken a later batch, which truncation has since made the last.
		exact := b.EndOffset() > m.cleanedTo
		if exact && p.LastSequence != b.LastSequence() || exact && !isOpen && p.TxnFirstOffset >= 0 ||
			isOpen && (p.TxnFirstOffset < 0 || p.TxnFirstOffset > first || l.Offsets().LastStable > max(first, m.start)) {
			t.Fatalf("producer %d = %+v, want sequence %d and open transactions %v; %+v", id, p, b.LastSequence(), open, l.Offsets())
		}
	}
}

func checkRead(t tb, l *Log, all []batch.Batch, from, limit int64, maxBytes int) {
	t.Helper()
	var want []byte
	for _, b := range all {
		if b.EndOffset() > from && b.EndOffset() <= limit {
			want = append(want, b...)
		}
	}
	got, end := readBytes(t, l, from, limit, maxBytes, false)
	first, _, err := batch.Next(want)
	fits := err == nil && len(first) <= maxBytes
	if !bytes.HasPrefix(want, got) || len(got) > maxBytes || fits != (len(got) > 0) {
		t.Fatalf("Read(%d, %d, %d) gave %d bytes of %d", from, limit, maxBytes, len(got), len(want))
	}
	next, _, err := batch.Next(want[len(got):])
	endsSegment := slices.ContainsFunc(l.segments, func(s *segment) bool { return s.tip.end == end })
	if len(got) < len(want) && (err != nil || len(got)+len(next) <= maxBytes && !endsSegment) {
		t.Fatalf("Read(%d, %d, %d) stopped early, at %d", from, limit, maxBytes, end)
	}
}

func checkTimes(t tb, l *Log, all []batch.Batch, ms, limit int64) {
	t.Helper()
	var since, newest Found
	for _, b := range all {
		for _, r := range recordsOf(t, b) {
			if r.Offset < l.Offsets().Start || r.Offset >= limit {
				continue
			}
			if r.Timestamp >= ms && since.Timestamp == 0 {
				since = Found{r.Offset, r.Timestamp, b.LeaderEpoch()}
			}
			if r.Timestamp > newest.Timestamp {
				newest = Found{r.Offset, r.Timestamp, b.LeaderEpoch()}
			}
		}
	}
	if got, ok, err := l.OffsetForTime(ms, limit); got != since || ok != (since != Found{}) || err != nil {
		t.Fatalf("OffsetForTime(%d, %d) = %+v, %v, %v; want %+v", ms, limit, got, ok, err, since)
	}
	if got, ok, err := l.MaxTimestamp(limit); got != newest || ok != (newest != Found{}) || err != nil {
		t.Fatalf("MaxTimestamp(%d) = %+v, %v, %v; want %+v", limit, got, ok, err, newest)
	}
}

// checkAborted reads as a read_committed consumer does.
func checkAborted(t tb, l *Log, all []batch.Batch, from, limit int64) {
	t.Helper()
	limit = min(limit, l.Offsets().LastStable)
	txns, err := l.Aborted(from, limit)
	must(t, err)
	for _, a := range txns {
		if !slices.ContainsFunc(all, func(b batch.Batch) bool { return b.LastOffset() == a.LastOffset && b.Control() && b.Count() == 1 }) {
			t.Fatalf("%+v has no marker", a)
		}
	}
	for _, b := range all {
		skipped := slices.ContainsFunc(txns, func(a AbortedTxn) bool {
			return a.ProducerID == b.ProducerID() && a.FirstOffset <= b.LastOffset() && b.LastOffset() < a.LastOffset
		})
		if b.EndOffset() > from && b.EndOffset() <= limit && !b.Control() && skipped != aborts(b) {
			t.Fatalf("the batch at %d is skipped: %v; Aborted(%d, %d) = %v", b.BaseOffset(), skipped, from, limit, txns)
		}
	}
}

// afterCrash returns the one of the candidates, less an unsynced tail, that l has become.
func afterCrash(l *Log, candidates ...model) (model, error) {
	o := l.Offsets()
	for _, m := range candidates {
		if o.Start == m.start && o.End >= m.synced && o.End <= m.end {
			// Pages lost in the middle of what was committed, but not synced, are damage.
			for _, d := range l.Damage() {
				if d.StartOffset < m.synced {
					return model{}, fmt.Errorf("synced to %d, and yet: %w", m.synced, d.Cause)
				}
				err := l.Mend(d, m.read)
				if errors.Is(err, ErrMismatch) && l.holesIn(d.StartOffset, d.EndOffset)[0].guessed {
					err = l.TruncateTo(d.StartOffset) // Too little is known of it to take a copy with gaps.
				}
				if err != nil {
					return model{}, err
				}
			}
			o = l.Offsets()
			if m = m.truncated(o.End); m.end == o.End && epochs(m.epochs).last() == l.LastEpoch() {
				return m, nil
			}
		}
	}
	last := candidates[len(candidates)-1]
	return model{}, fmt.Errorf("recovered %+v with epochs %v, want %d to between %d and %d with %v",
		o, l.epochs, last.start, last.synced, last.end, last.epochs)
}

func TestLogAgreesWithAModel(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		fs := vfs.NewMem()
		cfg := modelConfig(rapid.SampledFrom([]int64{200, 2000, 60_000}).Draw(t, "segment bytes"))
		// The operations come from a seed, because rapid's own choices favour small numbers.
		d := &driver{pick: picker(rapid.Uint64().Draw(t, "seed")), log: openLog(t, fs, cfg), now: t0}
		for range rapid.IntRange(0, 80).Draw(t, "steps less 40") + 40 {
			must(t, d.step())
			switch d.pick(30) {
			case 0:
				highWatermark := d.log.Offsets().HighWatermark
				d.log = restart(t, d.log)
				d.model.synced = d.model.end
				equal(t, "high watermark after a restart", d.log.Offsets().HighWatermark, highWatermark)
			case 1:
				fs = fs.Clone()
				d.log = openLog(t, fs, cfg)
			case 2:
				fs = fs.Clone()
				removeSummaries(t, fs, d.pick)
				d.log = openLog(t, fs, cfg)
			case 3:
				fs = fs.CrashClone(uint64(d.pick(1000)))
				d.log = openLog(t, fs, cfg)
				var err error
				d.model, err = afterCrash(d.log, d.model)
				must(t, err)
			case 4, 5, 6, 7:
			default:
				continue
			}
			d.model.check(t, d.log, d.pick)
		}
		d.model.check(t, d.log, d.pick)
		must(t, d.log.dir.Close())
		equal(t, "files left open", d.log.dir.files.open, 0)
	})
}

// removeSummaries deletes or tears some of the test log's summaries.
func removeSummaries(t tb, fs vfs.FS, pick func(int) int) {
	t.Helper()
	dir := dataDir + "/" + testID.String() + "/"
	ls, _ := listLog(fs, dir) // There may be no directory yet.
	for _, base := range ls.summaries {
		path := dir + segmentName(base, summarySuffix)
		data, err := vfs.ReadFile(fs, path)
		must(t, err)
		must(t, vfs.WriteFile(fs, path, data[:pick(len(data)+1)]))
	}
}
