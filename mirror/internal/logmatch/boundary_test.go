package logmatch

import (
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/kmirror/kmirror/protocol/batch"
)

func TestACopyStartsAtTheLastOffsetThatIsInsideNoTransaction(t *testing.T) {
	rapid.Check(t, func(rt *rapid.T) {
		type span struct{ first, last int64 }
		l := new(memLog)
		put := func(b batch.Batch) {
			b.SetBaseOffset(l.end)
			l.batches, l.end = append(l.batches, b), b.EndOffset()
		}
		var ended []span
		open := map[int64]*span{}
		sequences := map[int64]int32{}
		end := func(producer int64) {
			if s := open[producer]; s != nil {
				ended = append(ended, *s)
				delete(open, producer)
				put(batch.BuildMarker(batch.Marker{ProducerID: producer, Commit: true}, 0))
			}
		}
		for range rapid.IntRange(1, 60).Draw(rt, "steps") {
			producer := rapid.Int64Range(1, 3).Draw(rt, "producer")
			switch rapid.IntRange(0, 3).Draw(rt, "kind") {
			case 0:
				l.add(make([]string, rapid.SampledFrom([]int{1, 3, 300}).Draw(rt, "plain"))...)
			case 1:
				end(producer)
			default:
				if open[producer] == nil {
					open[producer] = &span{first: l.end}
				}
				put(batch.Build(batch.Producer{ID: producer, Sequence: sequences[producer], Transactional: true}, make([]batch.Record, 2)))
				sequences[producer] += 2
				open[producer].last = l.end - 1
			}
		}
		for producer := range int64(4) {
			end(producer)
		}
		asked := rapid.Int64Range(0, l.end).Draw(rt, "asked")
		want := asked
		for slices.ContainsFunc(ended, func(s span) bool { return s.first < want && want <= s.last }) {
			want--
		}
		got, err := BetweenTransactions(t.Context(), l.log(), asked)
		if err != nil || got != want {
			rt.Fatalf("got %d, %v; want %d, among %v", got, err, want, ended)
		}
	})
}
