package logmatch

import (
	"context"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/kmirror/kmirror/protocol/batch"
)

// table has a batch for each word: "k=v", the tombstone "k=", the same after "t:" in a transaction, "commit", "abort", or "-" for a gap.
func table(words string) *memLog {
	l := new(memLog)
	for word := range strings.FieldsSeq(words) {
		l.end++
		producer := batch.NoProducer()
		if rest, inTxn := strings.CutPrefix(word, "t:"); inTxn {
			word = rest
			producer = batch.Producer{ID: 7, Transactional: true}
		}
		b := batch.BuildMarker(batch.Marker{ProducerID: 7, Commit: word == "commit"}, 0)
		if key, value, keyed := strings.Cut(word, "="); keyed {
			r := batch.Record{Key: []byte(key)}
			if value != "" {
				r.Value = []byte(value)
			}
			b = batch.Build(producer, []batch.Record{r})
		}
		if word != "-" {
			b.SetBaseOffset(l.end - 1)
			l.batches = append(l.batches, b)
		}
	}
	return l
}

func TestCompareTables(t *testing.T) {
	for name, tc := range map[string]struct {
		local, source string
		want          *Stray
	}{
		"only the source has cleaned":          {"a=1 b=1 a=2 b= z=1", "- - a=2 - z=1", nil},
		"only we have":                         {"- - a=2 - z=1", "a=1 b=1 a=2 b= z=1", nil},
		"the successor is not copied yet":      {"a=1 b=1", "- - a=2 b=", nil},
		"a missed tombstone":                   {"a=1 b=1 - z=1", "a=1 - - z=1", &Stray{1, true}},
		"one that we are about to miss":        {"a=1 b=1", "a=1 - - z=1", &Stray{1, true}},
		"one that the source still has":        {"a=1 - z=1", "- a= z=1", &Stray{0, true}},
		"one whose key was written again":      {"a=1 - a=2", "- - a=2", nil},
		"a key that only the source has":       {"- z=1", "a=1 z=1", &Stray{0, false}},
		"aborted records":                      {"t:a=1 abort z=1", "- - z=1", nil},
		"an aborted successor":                 {"a=1 - t:a=2 abort z=1", "- - - - z=1", &Stray{0, true}},
		"a committed successor":                {"a=1 t:a=2 commit", "- t:a=2 commit", nil},
		"a successor before the commit":        {"t:a=1 a=2 commit", "- a=2 commit", nil},
		"a missed marker":                      {"t:a=1 - a=2", "- - a=2", &Stray{0, true}},
		"a transaction that is open on both":   {"a=1 t:a=2", "a=1 t:a=2", nil},
		"many keys, of which one was deleted":  {"a=1 b=1 c=1 d=1 e=1 a=2 b=2 - d=2 e=2", "- - - - - a=2 b=2 - d=2 e=2", &Stray{2, true}},
		"many keys, which all have successors": {"a=1 b=1 c=1 d=1 e=1 a=2 b=2 c=2 d=2 e=2", "- - - - - a=2 b=2 c=2 d=2 e=2", nil},
	} {
		for _, maxRecords := range []int{100, 3} {
			open := func(context.Context) (Log, Log, error) { return table(tc.local).log(), table(tc.source).log(), nil }
			got, err := CompareTables(t.Context(), open, maxRecords)
			if err != nil || !cmp.Equal(got, tc.want) {
				t.Errorf("%s, with room for %d: got %+v and %v, want %+v", name, maxRecords, got, err, tc.want)
			}
		}
	}
}

func TestARecordThatIsCleanedDuringTheComparisonIsNoStray(t *testing.T) {
	for name, later := range map[string][2]string{
		"for a successor beyond the end": {"a=1 z=1 a=2", "- z=1 a=2"},
		"here too":                       {"- z=1", "- z=1"},
	} {
		logs := [2]string{"a=1 z=1", "- z=1"}
		open := func(context.Context) (Log, Log, error) {
			defer func() { logs = later }()
			return table(logs[0]).log(), table(logs[1]).log(), nil
		}
		if got, err := CompareTables(t.Context(), open, 100); got != nil || err != nil {
			t.Errorf("%s: got %+v and %v", name, got, err)
		}
	}
}
