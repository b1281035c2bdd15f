package storage

import (
	"bytes"
	"errors"
	"math"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/storage/vfs"
)

func errorIs(t tb, err error, targets ...error) {
	t.Helper()
	for _, target := range targets {
		if !errors.Is(err, target) {
			t.Fatalf("error = %v, want %v", err, target)
		}
	}
}

func sent(epoch int16, sequence int32, count int) batch.Batch {
	return build(batch.Producer{ID: 1, Epoch: epoch, Sequence: sequence}, strings.Fields(strings.Repeat("k=v ", count))...)
}

func TestIdempotenceRules(t *testing.T) {
	fence := func(epoch int16, coordinator int32) batch.Batch {
		return batch.BuildMarker(batch.Marker{ProducerID: 1, ProducerEpoch: epoch, CoordinatorEpoch: coordinator}, startMs)
	}
	list := func(batches ...batch.Batch) []batch.Batch { return batches }
	six := list(sent(0, 0, 1), sent(0, 1, 1), sent(0, 2, 1), sent(0, 3, 1), sent(0, 4, 1), sent(0, 5, 1))
	for name, tc := range map[string]struct {
		before []batch.Batch
		next   batch.Batch
		want   Appended
		err    error
	}{
		"a stranger may start anywhere":      {nil, sent(3, 17, 2), Appended{0, 2, false}, nil},
		"the fifth last batch is remembered": {six, sent(0, 1, 1), Appended{1, 2, true}, nil},
		"the sixth last is not":              {six, sent(0, 0, 1), Appended{}, kerr.OutOfOrderSequenceNumber},
		"a retry must have the same size":    {six, sent(0, 5, 2), Appended{}, kerr.OutOfOrderSequenceNumber},
		"a gap is refused":                   {six, sent(0, 7, 1), Appended{}, kerr.OutOfOrderSequenceNumber},
		"a new epoch starts at zero":         {six, sent(1, 0, 1), Appended{6, 7, false}, nil},
		"and nowhere else":                   {six, sent(1, 6, 1), Appended{}, kerr.OutOfOrderSequenceNumber},
		"an old epoch is fenced":             {list(sent(1, 0, 1)), sent(0, 1, 1), Appended{}, kerr.InvalidProducerEpoch},
		"sequences wrap between batches":     {list(sent(0, math.MaxInt32, 1)), sent(0, 0, 1), Appended{1, 2, false}, nil},
		"and inside one":                     {list(sent(0, math.MaxInt32, 3)), sent(0, 2, 1), Appended{3, 4, false}, nil},
		"a marker can fence its producer":    {list(inTxn(1, 0, "a"), fence(1, 0)), inTxn(1, 1, "a"), Appended{}, kerr.InvalidProducerEpoch},
		"sequences go on past a marker":      {list(inTxn(1, 0, "a"), fence(0, 0)), inTxn(1, 1, "a"), Appended{2, 3, false}, nil},
		"an old coordinator is fenced":       {list(fence(0, 5)), fence(0, 4), Appended{}, kerr.TransactionCoordinatorFenced},
		"a marker from an old epoch is too":  {list(sent(2, 0, 1)), fence(1, 0), Appended{}, kerr.InvalidProducerEpoch},
		"a coordinator needs no sequence":    {list(inTxn(1, -1, "a")), inTxn(1, -1, "a"), Appended{1, 2, false}, nil},
		"a transaction takes no plain write": {list(inTxn(1, 0, "a")), sent(0, 1, 1), Appended{}, kerr.InvalidTxnState},
	} {
		t.Run(name, func(t *testing.T) {
			l := openLog(t, vfs.NewMem(), Config{})
			put(t, l, tc.before...)
			got, err := restart(t, l).Append(tc.next, 0, t0)
			errorIs(t, err, tc.err)
			equal(t, "appended", got, tc.want)
		})
	}
}

func TestProducersOutliveTheirRecordsUntilTheyExpire(t *testing.T) {
	l := openLog(t, vfs.NewMem(), Config{ProducerExpiry: time.Hour})
	put(t, l, sent(0, 0, 2), inTxn(2, 0, "a"))
	must(t, l.AdvanceStart(3))
	l = restart(t, l)
	open := ProducerState{ID: 2, CoordinatorEpoch: -1, LastTimestamp: startMs, TxnFirstOffset: 2}
	must(t, l.Upkeep(t0.Add(time.Minute)))
	equal(t, "producers", l.Producers(), []ProducerState{{1, 0, -1, 1, startMs, -1}, open})
	must(t, l.Upkeep(t0.Add(time.Hour)))
	equal(t, "producers after an hour", l.Producers(), []ProducerState{open})
	must(t, l.AdvanceStart(10))
	equal(t, "producers once a range was skipped", l.Producers(), nil)
}

func TestLastStableOffsetWaitsForTheMarkerToReplicate(t *testing.T) {
	l := openLog(t, vfs.NewMem(), Config{})
	put(t, l, plain("a"), inTxn(1, 0, "b"), inTxn(2, 0, "c"))
	must(t, l.AppendAt(concat(at(3, marker(2, true)), at(4, marker(1, false))), 0, t0))
	equal(t, "offsets", l.Offsets(), Offsets{0, 1, 3, 5})
	l.SetHighWatermark(4)
	equal(t, "offsets", l.Offsets(), Offsets{0, 1, 4, 5})
	equal(t, "moved", []bool{l.SetHighWatermark(99), l.SetHighWatermark(99), l.SetHighWatermark(2)}, []bool{true, false, false})
	equal(t, "offsets", l.Offsets(), Offsets{0, 5, 5, 5})

	must(t, l.TruncateTo(4))
	equal(t, "offsets without the abort", l.Offsets(), Offsets{0, 1, 4, 4})
	aborted, err := l.Aborted(0, 4)
	must(t, err)
	equal(t, "aborted", aborted, nil)
}

func TestAppendAtRefusesWithoutHarm(t *testing.T) {
	good := at(20, plain("x=1"))
	flipped := at(21, plain("y=1"))
	old := at(21, plain("y=1"))
	flipped[len(flipped)-2]++
	old[16] = 1
	for name, tc := range map[string]struct {
		batches []byte
		err     error
	}{
		"a bad CRC":              {concat(good, flipped), batch.ErrCorrupt},
		"a partial batch":        {concat(good, flipped[:70]), batch.ErrCorrupt},
		"an old format":          {concat(good, old), batch.ErrOldFormat},
		"a negative offset":      {at(-5, plain("a")), batch.ErrCorrupt},
		"an offset that wraps":   {at(math.MaxInt64, plain("a")), batch.ErrCorrupt},
		"a straddling batch":     {at(11, plain("a", "b")), ErrOverlap},
		"batches that go back":   {concat(good, good), ErrOverlap},
		"a batch that we do own": {at(10, plain("a", "b")), ErrOverlap},
	} {
		t.Run(name, func(t *testing.T) {
			l := openLog(t, vfs.NewMem(), Config{})
			must(t, l.AppendAt(at(10, plain("a=1", "b=1")), 0, t0))
			errorIs(t, l.AppendAt(bytes.Clone(tc.batches), 0, t0), tc.err)
			must(t, l.Err())
			equal(t, "log", contents(t, restart(t, l)), "10:a=1 11:b=1")
		})
	}
}

func TestAppendAtAllocatesNothingPerBatch(t *testing.T) {
	d, err := OpenDir(vfs.OS(), t.TempDir(), DirOptions{})
	must(t, err)
	defer d.Close()
	l, err := d.Open(testID, Config{})
	must(t, err)
	buf := bytes.Repeat(sent(0, 0, 1), 1000)
	if n := testing.AllocsPerRun(10, func() { appendAgain(t, l, buf) }); n > 5 {
		t.Errorf("%v allocations for 1,000 batches", n)
	}
}

// appendAgain moves the batches to the log's end, and appends them.
func appendAgain(t tb, l *Log, batches []byte) {
	end := l.Offsets().End
	for b := range batch.All(batches) {
		end = at(end, b).EndOffset()
	}
	must(t, l.AppendAt(batches, 1, t0))
}

func TestEpochsStartAtTheEndBeforeTheirFirstBatch(t *testing.T) {
	l := openLog(t, vfs.NewMem(), Config{})
	ends := func() (all [][2]int64) {
		for epoch := int32(-1); epoch < 6; epoch += 2 {
			found, end := l.EpochEnd(epoch)
			all = append(all, [2]int64{int64(found), end})
		}
		return all
	}
	equal(t, "ends in an empty log", ends(), [][2]int64{{-1, 0}, {1, 0}, {3, 0}, {5, 0}})
	must(t, l.AppendAt(at(5, plain("a", "b")), 2, t0))
	must(t, l.AppendAt(at(20, plain("c")), 4, t0))
	equal(t, "ends", ends(), [][2]int64{{-1, 0}, {1, 0}, {2, 7}, {4, 21}})
	must(t, l.AdvanceStart(30))
	l = restart(t, l)
	equal(t, "ends once emptied", ends(), [][2]int64{{-1, 30}, {1, 30}, {3, 30}, {4, 30}})
	equal(t, "last epoch", l.LastEpoch(), 4)
}

func TestAFailedWriteOrSyncLastsUntilRevived(t *testing.T) {
	for name, do := range map[string]func(*Log) error{
		"write": func(l *Log) error { return l.AppendAt(at(1, plain("b=1")), 0, t0) },
		"sync":  (*Log).Sync,
	} {
		t.Run(name, func(t *testing.T) {
			fs := vfs.NewFaulty(vfs.NewMem())
			l := openLog(t, fs, Config{})
			put(t, l, plain("a=1"))
			fs.Fail(syscall.ENOSPC)
			errorIs(t, do(l), kerr.KafkaStorageError, syscall.ENOSPC)
			fs.Fail(nil)
			_, err := l.Append(plain("c=1"), 0, t0)
			errorIs(t, err, l.Err(), syscall.ENOSPC)
			errorIs(t, l.Sync(), l.Err())
			equal(t, "the offline log", contents(t, l), "0:a=1")

			l = restart(t, l)
			equal(t, "clean", l.dir.WasClean(), false)
			put(t, l, plain("d=1"))
			equal(t, "log", contents(t, l), "0:a=1 1:d=1")
		})
	}
}

func TestRunningOutOfDescriptorsIsNotSticky(t *testing.T) {
	fs := vfs.NewFaulty(vfs.NewMem())
	l := openLog(t, fs, Config{})
	fs.Inject(func(_ vfs.Op, path string) error {
		if strings.HasSuffix(path, ".id") {
			return syscall.EMFILE
		}
		return nil
	})
	_, err := l.Append(plain("a=1"), 0, t0)
	errorIs(t, err, kerr.KafkaStorageError, syscall.EMFILE)
	fs.Inject(nil)
	put(t, l, plain("a=1"))
}

func TestOnlyFlushSettingsAndUpkeepSync(t *testing.T) {
	for name, tc := range map[string]struct {
		cfg                   Config
		appended, afterUpkeep int64
	}{
		"by default nothing does": {Config{}, 0, 0},
		"flush.messages":          {Config{FlushMessages: 2}, 2, 2},
		"flush.ms":                {Config{FlushInterval: time.Second}, 0, 3},
		"a roll is synced later":  {Config{SegmentBytes: 1}, 0, 2},
	} {
		t.Run(name, func(t *testing.T) {
			fs := vfs.NewMem()
			l := openLog(t, fs, tc.cfg)
			durable := func() int64 { return openLog(t, fs.CrashClone(0), tc.cfg).Offsets().End }
			put(t, l, plain("a"), plain("b"), plain("c"))
			equal(t, "durable end", durable(), tc.appended)
			must(t, l.Upkeep(t0.Add(time.Second)))
			equal(t, "durable end after upkeep", durable(), tc.afterUpkeep)
		})
	}
}

func TestRetention(t *testing.T) {
	size := int64(len(plain("a")))
	for name, tc := range map[string]struct {
		cfg           Config
		highWatermark int64
		want          int64
	}{
		"no limit":                  {Config{Delete: true, RetentionAge: -1, RetentionBytes: -1}, 4, 0},
		"not a deleting topic":      {Config{Compact: true}, 4, 0},
		"by age, up to a young one": {Config{Delete: true, RetentionAge: 90 * time.Minute, RetentionBytes: -1}, 4, 1},
		"by size, whole segments":   {Config{Delete: true, RetentionAge: -1, RetentionBytes: size + 1}, 4, 2},
		"the active segment too":    {Config{Delete: true, RetentionBytes: -1}, 4, 4},
		"only what is replicated":   {Config{Delete: true}, 3, 3},
	} {
		t.Run(name, func(t *testing.T) {
			tc.cfg.SegmentBytes = 1
			l := openLog(t, vfs.NewMem(), tc.cfg)
			for _, ms := range []int64{startMs - 3_600_000, -1, startMs - 3_600_000, startMs} {
				_, err := l.Append(batch.Build(batch.NoProducer(), []batch.Record{{Timestamp: ms, Key: []byte("a")}}), 0, t0)
				must(t, err)
			}
			l.SetHighWatermark(tc.highWatermark)
			equal(t, "retained from", l.RetainedFrom(t0.Add(time.Hour)), tc.want)
			must(t, l.AdvanceStart(tc.want))
			equal(t, "size", l.Size(), (4-tc.want)*size)
		})
	}
}
