package pushplan

import (
	"strings"
	"testing"

	"github.com/kmirror/kmirror/protocol/batch"
)

// logOf has a word for each offset: "k=v" or "k" for a record, with a leading + in a transaction that "commit" or "abort" ends,
// "_" for a hole, and "x" for an offset below the start.
func logOf(text string) Log {
	l := newLog(0)
	first := int64(None)
	for word := range strings.FieldsSeq(text) {
		switch {
		case word == "x":
			l.start++
			l.end++
		case word == "_":
			l.end++
		case word == "commit" || word == "abort":
			if word == "abort" && first != None {
				l.aborted[Aborted{1, first}] = l.end
			}
			l.mark(1, word == "commit")
			first = None
		case word[0] == '+':
			if first == None {
				first = l.end
			}
			l.write(batch.Producer{ID: 1, Transactional: true}, word[1:])
		default:
			l.write(batch.NoProducer(), word)
		}
	}
	return l.log()
}

func TestAPushGoesOnOnlyFromAPrefixThatContentConfirms(t *testing.T) {
	long := strings.Repeat("a=1 ", 200)
	for name, tc := range map[string]struct {
		ours, theirs string
		compacted    bool
		trusted      int64
		conflict     string
		lacking      int64
	}{
		"an empty target":           {ours: "x x a=1"},
		"a prefix":                  {ours: "a=1 b=1 c=1", theirs: "a=1 b=1"},
		"a prefix that was pushed":  {ours: "+a=1 commit +b=1 abort c=1", theirs: "a=1 abort abort abort"},
		"both aborted the last":     {ours: "a=1 +b=1 abort c=1", theirs: "a=1 +b=1 abort"},
		"the target has older ones": {ours: "x b=1 c=1", theirs: "a=1 b=1"},
		"an uncopied tail":          {ours: "a=1 b=1", theirs: "a=1 b=1 c=1 d=1", conflict: "not here", lacking: 2},
		"a fork far back":           {ours: "a=1 " + strings.Repeat("b=1 ", 200), theirs: long, conflict: "offset 1:", lacking: 199},
		"a marker on our record":    {ours: "a=1 b=1", theirs: "a=1 abort", conflict: "lacks the record"},
		"markers beyond our end":    {ours: "a=1", theirs: "a=1 abort", conflict: "beyond our end"},
		"committed there only":      {ours: "+b=1 " + long + "abort", theirs: "+b=1 " + long + "commit", conflict: "aborted here", lacking: 1},
		"pushed, then rolled back":  {ours: "+b=1 " + long + "abort", theirs: "b=1 " + long, conflict: "offset 0:", lacking: 1},
		"the same, compacted": {
			ours: "+b=1 " + long + "abort", theirs: "b=1 " + long, compacted: true, trusted: 201, conflict: "aborted here", lacking: 1,
		},
		"a commit on no record":      {ours: "a=1 abort", theirs: "a=1 commit", conflict: "not committed here"},
		"a hole between the logs":    {ours: "x x x a=1", theirs: "a=1 b=1", conflict: "below our start", lacking: 2},
		"nothing in common":          {ours: "x x a=1", theirs: "a=1 b=1", conflict: "no record in common", lacking: 2},
		"nothing in common, trusted": {ours: "x x a=1", theirs: "a=1 b=1", trusted: 2},
		"an emptied target":          {ours: "a=1 b=1", theirs: "x", conflict: "is empty"},
		"compacted differently":      {ours: "_ b=1 a=2 b=2", theirs: "a=1 _ a=2 b=2", compacted: true},
		"a tail in our gap":          {ours: "a=1 _ b=2", theirs: "a=1 z=1", compacted: true, trusted: 1, conflict: "no later", lacking: 1},
		"a copied record in our gap": {ours: "a=1 _ b=2", theirs: "a=1 b=1", compacted: true, trusted: 2},
	} {
		got, err := FindPrefix(t.Context(), logOf(tc.ours), logOf(tc.theirs), tc.compacted, tc.trusted)
		if err != nil || (got.Conflict == "") != (tc.conflict == "") || !strings.Contains(got.Conflict, tc.conflict) ||
			got.Lacking != tc.lacking {
			t.Errorf("%s: got %+v, %v; want %q and %d records", name, got, err, tc.conflict, tc.lacking)
		}
	}
}

func TestAKeyWhoseTombstoneIsGoneHereIsAConflict(t *testing.T) {
	for theirs, want := range map[string]int64{"a=1 b=1": 1, "a=1 b=1 a": 0, "b=1": 0} {
		got, err := FindDeletedKeys(t.Context(), logOf("_ _ _ _ b=2"), logOf(theirs))
		if err != nil || got.Lacking != want || (got.Conflict != "") != (want > 0) {
			t.Errorf("against %q: got %+v, %v; want %d keys", theirs, got, err, want)
		}
	}
}
