package batch

import (
	"bytes"
	"errors"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/klauspost/compress/snappy/xerial"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

var now = time.UnixMilli(10_000)

func sampleRecords() []Record {
	return []Record{
		{Offset: 0, Timestamp: 9000, Key: []byte("k"), Value: bytes.Repeat([]byte("v"), 70_000),
			Headers: []Header{{"h", []byte("x")}, {"", nil}}},
		{Offset: 1, Timestamp: 9900, Key: []byte{}},
		{Offset: 2, Timestamp: 8000, Value: []byte{}},
	}
}

func sample(t testing.TB, c Codec) Batch {
	b := Build(Producer{ID: 7, Epoch: 2, Sequence: 40, Transactional: true}, sampleRecords())
	b, err := b.withRecords(b[HeaderSize:], c)
	if err != nil {
		t.Fatal(err)
	}
	return b
}

// javaSnappy is sample in the framing that the Java client writes.
func javaSnappy(t testing.TB) Batch {
	b := sample(t, Uncompressed)
	b = append(b[:HeaderSize:HeaderSize], xerial.Encode(nil, b[HeaderSize:])...)
	b[atAttributes+1] |= byte(Snappy)
	return b.seal()
}

func everyCodec(t testing.TB) []Batch {
	return []Batch{sample(t, Uncompressed), sample(t, Gzip), sample(t, Snappy), sample(t, LZ4), sample(t, Zstd), javaSnappy(t)}
}

func collect(b Batch, maxBytes int) (all []Record, err error) {
	for r, err := range b.Records(maxBytes) {
		if err != nil {
			return all, err
		}
		all = append(all, r)
	}
	return all, nil
}

func wantRecords(t *testing.T, b Batch, want []Record) {
	t.Helper()
	got, err := collect(b, MaxDecompressed)
	sameBytes := cmp.Comparer(func(a, b []byte) bool { return bytes.Equal(a, b) && (a == nil) == (b == nil) })
	if diff := cmp.Diff(want, got, sameBytes); diff != "" || errors.Join(err, b.Check()) != nil {
		t.Fatalf("%s: %v, %v; records (-want +got):\n%s", b.Codec(), err, b.Check(), diff)
	}
}

func lenient() Rules {
	return Rules{MaxBytes: 1 << 20, MaxBefore: math.MaxInt64, MaxAfter: math.MaxInt64, Codec: "producer"}
}

func TestFranzGoReadsWhatWeWrite(t *testing.T) {
	for _, b := range everyCodec(t) {
		wantRecords(t, b, sampleRecords())
		b.SetBaseOffset(100)
		b.SetLeaderEpoch(3)
		fetched, next := kgo.ProcessFetchPartition(kgo.ProcessFetchPartitionOpts{},
			&kmsg.FetchResponseTopicPartition{RecordBatches: b}, kgo.DefaultDecompressor(), nil)
		if fetched.Err != nil || next != 103 || len(fetched.Records) != 3 {
			t.Fatalf("%s: %d records up to %d: %v", b.Codec(), len(fetched.Records), next, fetched.Err)
		}
		r := fetched.Records[1]
		if r.Offset != 101 || r.Timestamp.UnixMilli() != 9900 || r.LeaderEpoch != 3 || r.ProducerID != 7 || r.ProducerEpoch != 2 ||
			!r.Attrs.IsTransactional() || r.Value != nil || b.MaxTimestamp() != 9900 || b.LastSequence() != 42 {
			t.Errorf("%s: the second record is %+v", b.Codec(), r)
		}
	}
}

func TestDecompressionIsBounded(t *testing.T) {
	size := len(sample(t, Uncompressed)) - HeaderSize
	for _, b := range everyCodec(t)[1:] {
		_, over := collect(b, size-1)
		if _, exact := collect(b, size); exact != nil || !errors.Is(over, errTooLarge) {
			t.Errorf("%s: at the limit %v, and over it %v", b.Codec(), exact, over)
		}
	}
}

func changed(b Batch, change func(Batch)) Batch {
	b = bytes.Clone(b)
	change(b)
	return b
}

func TestFraming(t *testing.T) {
	b := sample(t, Zstd)
	for n := range len(b) {
		if _, _, err := Next(b[:n]); !errors.Is(err, ErrPartial) {
			t.Fatalf("%d bytes of %d: %v", n, len(b), err)
		}
	}
	for want, bad := range map[error]Batch{
		ErrOldFormat: changed(b, func(b Batch) { b[atMagic] = 1 })[:20],
		ErrCorrupt:   make(Batch, 100),
	} {
		if _, _, err := Next(bad); !errors.Is(err, want) {
			t.Errorf("error = %v, want %v", err, want)
		}
	}
	if diff := cmp.Diff([]Batch{b, b}, slices.Collect(All(slices.Concat(b, b, b[:70])))); diff != "" {
		t.Errorf("batches (-want +got):\n%s", diff)
	}
}

func TestMarkers(t *testing.T) {
	for _, want := range []Marker{{1 << 41, 3, 9, true}, {0, 0, -1, false}} {
		b := BuildMarker(want, 5)
		if got, ok := b.Marker(); got != want || !ok || !b.Control() || !b.Transactional() || b.Check() != nil {
			t.Errorf("marker = %+v, %v; want %+v", got, ok, want)
		}
		emptied, err := b.Filter(func(Record) bool { return false }, -1)
		if _, ok := emptied.Marker(); ok || err != nil {
			t.Errorf("an emptied batch has a marker: %v", err)
		}
	}
}

func TestFilterKeepsOffsetsTimestampsAndTheFirstHorizon(t *testing.T) {
	for _, original := range everyCodec(t) {
		b, err := original.Filter(func(r Record) bool { return r.Offset < 2 }, 50_000)
		if err == nil {
			b, err = b.Filter(func(r Record) bool { return r.Offset == 0 }, 60_000)
		}
		if err != nil {
			t.Fatal(err)
		}
		wantRecords(t, b, sampleRecords()[:1])
		if ms, ok := b.DeleteHorizon(); ms != 50_000 || !ok || b.LastOffset() != 2 || b.MaxTimestamp() != 9000 || b.Codec() != original.Codec() {
			t.Errorf("%s: horizon %d, last offset %d, max timestamp %d", b.Codec(), ms, b.LastOffset(), b.MaxTimestamp())
		}
	}
}

func TestAdmitRefusesAsKafkaDoes(t *testing.T) {
	good := sample(t, Uncompressed)
	resealed := func(change func(Batch)) Batch { return changed(good, change).seal() }
	sparse, _ := good.Filter(func(r Record) bool { return r.Offset != 1 }, -1)
	for name, tc := range map[string]struct {
		produced Batch
		rule     func(*Rules)
		want     error
	}{
		"nothing":       {nil, nil, kerr.InvalidRecord},
		"two batches":   {slices.Concat(good, good), nil, kerr.InvalidRecord},
		"an old format": {changed(good, func(b Batch) { b[atMagic] = 1 }), nil, kerr.InvalidRecord},
		"a bad length":  {changed(good, func(b Batch) { b.put32(atLength, 3) }), nil, kerr.CorruptMessage},
		"a bad CRC":     {changed(good, func(b Batch) { b[100]++ }), nil, kerr.CorruptMessage},
		"a base offset": {changed(good, func(b Batch) { b.SetBaseOffset(1) }), nil, kerr.InvalidRecord},
		"no records":    {Build(NoProducer(), nil), nil, kerr.InvalidRecord},
		"a wrong count": {resealed(func(b Batch) { b.put32(atCount, 2) }), nil, kerr.InvalidRecord},
		"uncounted records": {resealed(func(b Batch) {
			b.put32(atCount, 2)
			b.put32(atLastDelta, 1)
		}), nil, kerr.InvalidRecord},
		"a gap in the offsets":   {changed(sparse, func(b Batch) { b.put32(atLastDelta, 1) }).seal(), nil, kerr.InvalidRecord},
		"a false codec":          {resealed(func(b Batch) { b[atAttributes+1] |= byte(LZ4) }), nil, kerr.InvalidRecord},
		"a marker":               {BuildMarker(Marker{}, 0), nil, kerr.InvalidRecord},
		"a negative sequence":    {resealed(func(b Batch) { b.put32(atBaseSequence, -1) }), nil, kerr.InvalidRecord},
		"too many bytes":         {good, func(r *Rules) { r.MaxBytes = len(good) - 1 }, kerr.MessageTooLarge},
		"too many once inflated": {sample(t, Gzip), func(r *Rules) { r.MaxBytes, r.Codec = 5000, "uncompressed" }, kerr.MessageTooLarge},
		"a missing key":          {good, func(r *Rules) { r.RequireKeys = true }, kerr.InvalidRecord},
		"an old timestamp":       {good, func(r *Rules) { r.MaxBefore = 1999 }, kerr.InvalidTimestamp},
		"a future timestamp":     {Build(NoProducer(), []Record{{Timestamp: 10_001}}), func(r *Rules) { r.MaxAfter = 0 }, kerr.InvalidTimestamp},
		"all just within limits": {good, func(r *Rules) { r.MaxBytes, r.MaxBefore, r.MaxAfter = len(good), 2000, 0 }, nil},
	} {
		rules := lenient()
		if tc.rule != nil {
			tc.rule(&rules)
		}
		if _, err := Admit(tc.produced, rules, now); !errors.Is(err, tc.want) {
			t.Errorf("%s: error = %v, want %v", name, err, tc.want)
		}
	}
}

func TestAdmitMendsRecompressesAndStamps(t *testing.T) {
	for _, produced := range everyCodec(t) {
		b, err := Admit(changed(produced, func(b Batch) { b.put64(atMaxTime, -1) }).seal(), lenient(), now)
		if err != nil || !bytes.Equal(b, produced) {
			t.Fatalf("%s: the max timestamp was not mended: %v", produced.Codec(), err)
		}
		rules := lenient()
		want := sampleRecords()
		rules.Codec = "lz4"
		rules.LogAppendTime = true
		if b, err = Admit(produced, rules, now); err != nil || b.Codec() != LZ4 {
			t.Fatalf("%s was not recompressed: %v", produced.Codec(), err)
		}
		for i := range want {
			want[i].Timestamp = now.UnixMilli()
		}
		wantRecords(t, b, want)
	}
}

func FuzzBatch(f *testing.F) {
	for _, b := range append(everyCodec(f)[1:], BuildMarker(Marker{}, 1), Build(NoProducer(), sampleRecords()[1:])) {
		f.Add([]byte(b))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		b, _, err := Next(bytes.Clone(data))
		if err != nil {
			return
		}
		b.seal() // Or nothing would get past the CRC.
		b.Marker()
		records, err := collect(b, 1<<20)
		if errors.Is(err, errTooLarge) {
			return
		}
		wantSkimmed(t, b, records, err)
		if err == nil {
			same, err := b.Filter(func(Record) bool { return true }, 1)
			if err != nil {
				t.Fatal(err)
			}
			wantRecords(t, same, records)
		}
		if _, refusal := Admit(b, lenient(), now); refusal == nil && err != nil {
			t.Fatalf("admitted a batch that cannot be read: %v", err)
		}
	})
}

func BenchmarkAdmit(b *testing.B) {
	for _, produced := range everyCodec(b)[:5] {
		b.Run(produced.Codec().String(), func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				if _, err := Admit(produced, lenient(), now); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
