package fetch

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol/batch"
)

func batchAt(offset int64) []byte {
	b := batch.Build(batch.NoProducer(), []batch.Record{{Value: []byte("value")}})
	b.SetBaseOffset(offset)
	return b
}

func answer(records []byte) kmsg.FetchResponseTopicPartition {
	rp := kmsg.NewFetchResponseTopicPartition()
	rp.RecordBatches = records
	return rp
}

func TestOnlyWholeBatchesAreDelivered(t *testing.T) {
	old := batchAt(5)
	old[16] = 1
	for name, tc := range map[string]struct {
		records []byte
		end     int64
		err     error
	}{
		"a partial last batch is dropped":      {slices.Concat(batchAt(5), batchAt(6)[:65]), 6, nil},
		"a partial header is dropped":          {slices.Concat(batchAt(5), batchAt(6)[:3]), 6, nil},
		"a partial only batch is no error":     {batchAt(5)[:65], 5, nil},
		"a gap is passed over":                 {slices.Concat(batchAt(9), batchAt(20)), 21, nil},
		"an old format is named":               {old, 5, batch.ErrOldFormat},
		"batches before an old format arrive":  {slices.Concat(batchAt(5), old), 6, nil},
		"an answer that gets nowhere is wrong": {batchAt(4), 5, batch.ErrCorrupt},
	} {
		rp := answer(tc.records)
		r := resultOf(&rp, at(5), time.Time{})
		if r.Position.Offset != tc.end || !errors.Is(r.Err, tc.err) || len(r.Batches)%len(old) != 0 {
			t.Errorf("%s: got end %d, %d bytes, %v", name, r.Position.Offset, len(r.Batches), r.Err)
		}
	}
}

func TestWithoutASessionEachPartitionComesFirstInTurn(t *testing.T) {
	p := newPlan(Limits{}.withDefaults(), false)
	for i := range int32(3) {
		p.add(Partition{Topic: "t", Index: i}, at(0), nil, time.Time{})
	}
	var firsts []int32
	for range 5 {
		first := p.request(lastByName, 1<<20, time.Time{}).Topics[0].Partitions[0]
		firsts = append(firsts, first.Partition)
		rp := answer(batchAt(first.FetchOffset))
		rp.Partition = first.Partition
		resp := &kmsg.FetchResponse{Topics: []kmsg.FetchResponseTopic{{Topic: "t", Partitions: []kmsg.FetchResponseTopicPartition{rp}}}}
		if _, err := p.response(resp, time.Time{}, nil); err != nil {
			t.Fatal(err)
		}
	}
	if want := []int32{0, 1, 2, 0, 1}; !slices.Equal(firsts, want) {
		t.Errorf("first partitions = %v, want %v", firsts, want)
	}
}

func TestAddingAgainLeavesTheSessionFirstSoThatTheBrokerRepeatsItsNews(t *testing.T) {
	p := newPlan(Limits{}.withDefaults(), false)
	exchange := func() *kmsg.FetchRequest {
		req := p.request(lastByName, 1<<20, time.Time{})
		if _, err := p.response(&kmsg.FetchResponse{SessionID: 1}, time.Time{}, nil); err != nil {
			t.Fatal(err)
		}
		return req
	}
	p.add(Partition{Topic: "t"}, at(0), nil, time.Time{})
	exchange()
	p.add(Partition{Topic: "t"}, at(7), nil, time.Time{})
	if req := exchange(); len(req.ForgottenTopics) != 1 || len(req.Topics) != 0 || req.MaxWaitMillis != 0 {
		t.Errorf("first request = %+v, want it only to forget, at once", req)
	}
	if req := exchange(); len(req.ForgottenTopics) != 0 || req.Topics[0].Partitions[0].FetchOffset != 7 {
		t.Errorf("second request = %+v, want offset 7", req)
	}
}

func FuzzResult(f *testing.F) {
	f.Add(slices.Concat(batchAt(5), batchAt(6)))
	f.Fuzz(func(t *testing.T, records []byte) {
		rp := answer(records)
		if r := resultOf(&rp, at(5), time.Time{}); (len(r.Batches) > 0) != (r.Position.Offset > 5) {
			t.Fatalf("%d bytes moved the position to %d", len(r.Batches), r.Position.Offset)
		}
	})
}
