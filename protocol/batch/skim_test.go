package batch

import (
	"bytes"
	"errors"
	"runtime"
	"testing"

	"github.com/klauspost/compress/zstd"

	"github.com/kmirror/kmirror/protocol/budget"
)

// wantSkimmed checks that Skim agrees with what Records gave.
func wantSkimmed(t *testing.T, b Batch, records []Record, recordsErr error) {
	t.Helper()
	var skimmed []Record
	err := b.Skim(budget.New(64<<20, 0), MaxDecompressed, func(r Record) bool {
		skimmed = append(skimmed, r)
		return true
	})
	if (err == nil) != (recordsErr == nil) || err == nil && len(skimmed) != len(records) {
		t.Fatalf("%s: Skim gives %d records and %v, but Records %d and %v", b.Codec(), len(skimmed), err, len(records), recordsErr)
	}
	for i := 0; err == nil && i < len(records); i++ {
		got, want := skimmed[i], records[i]
		sameNils := (got.Key == nil) == (want.Key == nil) && (got.Value == nil) == (want.Value == nil)
		if got.Offset != want.Offset || got.Timestamp != want.Timestamp || !sameNils {
			t.Fatalf("%s: record %d is skimmed as %+v", b.Codec(), i, got)
		}
	}
}

func compressed(t *testing.T, b Batch, c Codec) Batch {
	t.Helper()
	out, err := b.withRecords(b[HeaderSize:], c)
	if err != nil {
		t.Fatal(err)
	}
	return out
}

func TestSkimAgreesWithRecordsOnLargeRecords(t *testing.T) {
	large := make([]byte, skimBytes+1)
	plain := Build(NoProducer(), []Record{
		{Timestamp: 5, Key: large, Headers: []Header{{"h", nil}, {"i", large}}},
		{Timestamp: 7, Key: []byte{}, Value: []byte("small")},
		{Timestamp: 6, Value: make([]byte, smallBytes)},
	})
	cutShort := changed(plain, func(b Batch) { b.put32(atCount, 4) })
	tooLong := changed(plain, func(b Batch) { b.put32(atCount, 2) })
	badLength := changed(plain, func(b Batch) { b[HeaderSize] += 2 })
	for c := Uncompressed; c <= Zstd; c++ {
		for i, b := range []Batch{plain, cutShort, tooLong, badLength} {
			b = compressed(t, b, c)
			records, err := collect(b, MaxDecompressed)
			if (err == nil) != (i == 0) {
				t.Fatalf("%s, batch %d: %v", c, i, err)
			}
			wantSkimmed(t, b, records, err)
		}
		err := compressed(t, plain, c).Skim(nil, smallBytes, func(Record) bool { return true })
		if c != Uncompressed && !errors.Is(err, errTooLarge) {
			t.Errorf("%s: above the limit, got %v", c, err)
		}
	}
}

func TestAZstdFrameWithAWideWindowIsRead(t *testing.T) {
	plain := Build(NoProducer(), []Record{{Value: []byte("first")}, {Value: make([]byte, 1<<20)}})
	b := bytes.NewBuffer(bytes.Clone(plain[:HeaderSize]))
	for i, part := range [][]byte{plain[HeaderSize : HeaderSize+20], plain[HeaderSize+20:]} {
		w, err := zstd.NewWriter(b, zstd.WithWindowSize([]int{1 << 20, 2 * maxStreamWindow}[i]), zstd.WithEncoderConcurrency(1))
		if err != nil {
			t.Fatal(err)
		}
		_, err = w.Write(part)
		if err := errors.Join(err, w.Close()); err != nil {
			t.Fatal(err)
		}
	}
	wide := changed(b.Bytes(), func(b Batch) { b[atAttributes+1] |= byte(Zstd) })
	records, err := collect(wide, MaxDecompressed)
	if len(records) != 2 {
		t.Fatalf("got %d records and %v", len(records), err)
	}
	wantSkimmed(t, wide, records, err)
}

func TestAdmitHoldsLittleOfWhatABatchExpandsTo(t *testing.T) {
	const expanded = 96 << 20
	plain := Build(NoProducer(), []Record{{Timestamp: now.UnixMilli(), Value: make([]byte, expanded)}})
	for _, c := range []Codec{Gzip, LZ4, Zstd} {
		b := compressed(t, plain, c)
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		if _, err := Admit(b, lenient(), now); err != nil {
			t.Fatal(err)
		}
		runtime.ReadMemStats(&after)
		if got := after.TotalAlloc - before.TotalAlloc; got > expanded/3 {
			t.Errorf("%s: %d bytes were allocated", c, got)
		}
	}
}
