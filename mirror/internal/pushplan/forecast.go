package pushplan

import (
	"context"
	"time"

	"github.com/kmirror/kmirror/protocol/batch"
)

// Tombstones make a cutover wait for the target's cleaner. So they fill a backlog only if it has this many gaps, or offsets in gaps.
const (
	manyGaps       = 100
	manyGapOffsets = 50_000
)

// What a target of two cores takes, for an estimate.
const (
	bytesPerSecond      = 100e6
	headPerSecond       = 6e6
	tombstonesPerSecond = 1e6
	markersPerSecond    = 80e3
	gapTime             = 2 * time.Millisecond
	stepBytes           = 512 << 10
)

// A Forecast is what pushing a log from some offset on would take.
type Forecast struct {
	Bytes int64
	// Head, Tombstones and Markers count the offsets that get each kind of filler, and Gaps the runs of markers.
	Head, Tombstones, Markers, Gaps int64
	// FillerEnd is Rules.FillerEnd, and FillerMillis the largest timestamp below it.
	FillerEnd, FillerMillis int64
	// Cleaned says that compaction has left gaps.
	Cleaned bool
	// LogAppendTime says that the last batch has timestamps of that type.
	LogAppendTime bool
}

// A forecaster adds up a log's batches.
type forecaster struct {
	total Forecast
	// next is the offset after the last record, and reached that after the last batch.
	next, reached int64
	maxMillis     int64
	// cleaned is total as it was after the last batch that shows compaction, which is lastCleaned.
	cleaned     Forecast
	lastCleaned batch.Batch
}

// Predict reads a log from an offset on. If it gets through maxBytes first, it takes the rest to be alike and gives no FillerEnd.
// Tombstones says whether those may fill gaps.
func Predict(ctx context.Context, log Log, from int64, tombstones bool, maxBytes int64) (Forecast, error) {
	head := max(0, log.Start-from)
	from += head
	f := forecaster{next: from, reached: from}
	everything := log
	everything.Read = func(ctx context.Context, offset int64) (Chunk, error) {
		chunk, err := log.Read(ctx, offset)
		f.addChunk(chunk)
		return chunk, err
	}
	err := everything.Batches(ctx, from, func(batch.Batch) (bool, error) { return f.total.Bytes < maxBytes, nil })
	if err != nil {
		return Forecast{}, err
	}
	f.addGap(f.reached)
	if tombstones && (f.cleaned.Gaps >= manyGaps || f.cleaned.Markers >= manyGapOffsets) {
		if err := f.useTombstones(); err != nil {
			return Forecast{}, err
		}
	}
	if f.total.Bytes >= maxBytes && f.reached < log.End {
		f.total = f.total.scaled(float64(log.End-from) / float64(f.reached-from))
	}
	f.total.Head = head
	f.total.Cleaned = f.lastCleaned != nil
	return f.total, nil
}

func (f *forecaster) addChunk(c Chunk) {
	committed, _ := c.Committed()
	for b := range batch.All(c.Batches) {
		if b.EndOffset() <= f.reached {
			continue
		}
		for len(committed) > 0 && committed[0].BaseOffset() < b.BaseOffset() {
			committed = committed[1:]
		}
		f.add(b, len(committed) > 0 && committed[0].BaseOffset() == b.BaseOffset())
	}
}

func (f *forecaster) add(b batch.Batch, committed bool) {
	showsCompaction := b.BaseOffset() > f.reached || b.Thinned()
	f.reached = b.EndOffset()
	f.maxMillis = max(f.maxMillis, b.MaxTimestamp())
	if committed && holdsRecords(b) {
		f.addGap(b.BaseOffset())
		missing := b.EndOffset() - b.BaseOffset() - int64(b.Count())
		f.total.Markers += missing
		f.total.Gaps += min(missing, int64(b.Count()))
		f.total.Bytes += int64(len(b))
		f.total.LogAppendTime = b.LogAppendTime()
		f.next = b.EndOffset()
	}
	if showsCompaction {
		f.cleaned = f.total
		f.cleaned.Markers += f.reached - f.next
		f.cleaned.FillerMillis = f.maxMillis
		f.lastCleaned = b
	}
}

// addGap counts the offsets without a record up to end.
func (f *forecaster) addGap(end int64) {
	if end > f.next {
		f.total.Markers += end - f.next
		f.total.Gaps++
		f.next = end
	}
}

// useTombstones ends the filler after the last offset that compaction has emptied.
func (f *forecaster) useTombstones() error {
	records, err := decode(f.lastCleaned)
	end := f.lastCleaned.EndOffset()
	for len(records) > 0 && records[len(records)-1].Offset == end-1 {
		records = records[:len(records)-1]
		end--
	}
	f.total.FillerEnd = end
	f.total.FillerMillis = f.cleaned.FillerMillis
	f.total.Tombstones = min(f.cleaned.Markers, f.total.Markers)
	f.total.Markers -= f.total.Tombstones
	f.total.Gaps = min(f.total.Gaps-f.cleaned.Gaps, f.total.Markers)
	return err
}

func (f Forecast) scaled(by float64) Forecast {
	scale := func(n int64) int64 { return int64(float64(n) * by) }
	return Forecast{
		Bytes:         scale(f.Bytes),
		Tombstones:    scale(f.Tombstones),
		Markers:       scale(f.Markers),
		Gaps:          scale(f.Gaps),
		LogAppendTime: f.LogAppendTime,
	}
}

// Time estimates how long the target is busy with the push, and how long the partition waits for round trips besides. Partitions wait
// at the same time. Rate is the throttle in bytes a second, or 0.
func (f Forecast) Time(roundTrip time.Duration, rate int64) (busy, waiting time.Duration) {
	speed := bytesPerSecond
	if rate > 0 {
		speed = min(speed, float64(rate))
	}
	seconds := float64(f.Bytes)/speed + float64(f.Head)/headPerSecond + float64(f.Tombstones)/tombstonesPerSecond +
		float64(f.Markers)/markersPerSecond
	steps := 2*f.Gaps + f.Markers/MaxMarkers + (f.Head+f.Tombstones)/maxRecords + f.Bytes/stepBytes
	return time.Duration(seconds*float64(time.Second)) + time.Duration(f.Gaps)*gapTime, time.Duration(steps) * roundTrip
}
