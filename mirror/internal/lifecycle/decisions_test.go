package lifecycle

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/mirror/internal/logmatch"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

func TestWhereToCut(t *testing.T) {
	const none = logmatch.None
	// Each case edits this: our log of 100 offsets has never mirrored, the source has 200, and nothing is known to be common.
	base := Evidence{
		Local:               Span{0, 100},
		Source:              Span{0, 200},
		SourceHighWatermark: 200,
		Bound:               logmatch.NoBound,
		Match:               logmatch.Match{End: none, Differs: none},
	}
	type edit = func(*Evidence)
	aligned := func(e *Evidence) { e.Aligned = true }
	straddled := func(e *Evidence) { e.Straddled = true }
	agreeTo := func(offset int64) edit { return func(e *Evidence) { e.Match.End = offset } }
	differAt := func(offset int64) edit { return func(e *Evidence) { e.Match.Differs = offset } }
	cleanedTo := func(offset int64) edit { return func(e *Evidence) { e.CleanedEnd = offset } }
	bound := func(offset int64) edit { return func(e *Evidence) { e.Bound = offset } }
	source := func(start, highWatermark, end int64) edit {
		return func(e *Evidence) {
			e.Source = Span{start, end}
			e.SourceHighWatermark = highWatermark
		}
	}
	for name, tc := range map[string]struct {
		edits []edit
		want  string
	}{
		"a prefix stays":                        {[]edit{agreeTo(100)}, "cut 100, common 100"},
		"a compacted prefix stays":              {[]edit{agreeTo(100), cleanedTo(150)}, "cut 100, common 100"},
		"a fork is cut at the last common one":  {[]edit{agreeTo(60), differAt(70)}, "cut 60, common 60"},
		"so is a fork of a running copy":        {[]edit{aligned, agreeTo(60), differAt(70)}, "cut 60, common 60"},
		"a first add keeps only what is proven": {[]edit{agreeTo(60)}, "cut 60, common 60"},
		"nothing in common empties the log":     {[]edit{source(150, 200, 200)}, "cut 0, common 150"},
		"nothing but differences empties it":    {[]edit{differAt(0)}, "cut 0, common 0"},
		"compaction beyond the cut empties it":  {[]edit{agreeTo(60), differAt(70), cleanedTo(61)}, "cut 0, common 60"},
		"compaction up to the cut does not":     {[]edit{agreeTo(60), differAt(70), cleanedTo(60)}, "cut 60, common 60"},
		"a running copy needs no proof":         {[]edit{aligned, source(150, 200, 200)}, "cut 100, common 100"},
		"unless a batch lies across its end":    {[]edit{aligned, agreeTo(60), straddled}, "cut 60, common 60"},
		"or the source ends below it":           {[]edit{aligned, agreeTo(80), source(0, 80, 80)}, "cut 80, common 80, short"},
		"a short source is normal in failback":  {[]edit{agreeTo(80), source(0, 80, 80)}, "cut 80, common 80"},
		"a low high watermark tells nothing":    {[]edit{agreeTo(50), source(0, 50, 200)}, "retry"},
		"unless it has reached the bound":       {[]edit{agreeTo(50), source(0, 50, 200), bound(50)}, "cut 50, common 50"},
		"or a difference lies below it":         {[]edit{agreeTo(40), differAt(40), source(0, 50, 200)}, "cut 40, common 40"},
	} {
		t.Run(name, func(t *testing.T) {
			e := base
			for _, edit := range tc.edits {
				edit(&e)
			}
			c, err := Compare(e)
			got := fmt.Sprintf("cut %d, common %d", c.CutOffset, c.CommonEnd)
			if c.SourceIsShort {
				got += ", short"
			}
			if errors.Is(err, kerr.OffsetNotAvailable) {
				got = "retry"
			} else if hasReason := c.Reason != ""; hasReason != (c.CutOffset != e.Local.End) {
				t.Errorf("the reason is %q", c.Reason)
			}
			if got != tc.want {
				t.Errorf("got %s, want %s", got, tc.want)
			}
		})
	}
}

func TestCompactionNeverStandsInTheWayOfEmptyingALog(t *testing.T) {
	if CompactionPassed(0, 50) || !CompactionPassed(1, 50) {
		t.Error("only a cut that keeps compacted records is passed")
	}
}

func TestSourceIsReadForABatchAcrossOurEndOnlyIfItCanHaveOne(t *testing.T) {
	for name, tc := range map[string]struct {
		matchEnd, sourceStart, highWatermark int64
		want                                 bool
	}{
		"our last batches were not matched": {60, 0, 200, true},
		"our end is a boundary there":       {100, 0, 200, false},
		"the source starts at our end":      {logmatch.None, 100, 200, false},
		"the source has nothing beyond":     {60, 0, 100, false},
	} {
		e := Evidence{
			Local:               Span{0, 100},
			Source:              Span{tc.sourceStart, 200},
			SourceHighWatermark: tc.highWatermark,
			Aligned:             true,
			Match:               logmatch.Match{End: tc.matchEnd, Differs: logmatch.None},
		}
		if got := e.MayStraddle(); got != tc.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}

func TestTheLaterFailoverBoundsTheCut(t *testing.T) {
	ours := Record{StoppedMillis: 1000, Receipt: Receipt{LastMirroredOffset: 9}}
	for name, tc := range map[string]struct {
		ours   Record
		theirs mirrormsg.LastMirrored
		want   int64
	}{
		"neither has failed over": {Record{}, mirrormsg.LastMirrored{}, logmatch.NoBound},
		"only we have":            {ours, mirrormsg.LastMirrored{}, 10},
		"they did later":          {ours, mirrormsg.LastMirrored{Offset: 19, StoppedMillis: 2000}, 20},
		"they did earlier":        {ours, mirrormsg.LastMirrored{Offset: 19, StoppedMillis: 500}, 10},
	} {
		if got := UpperBound(tc.ours, tc.theirs); got != tc.want {
			t.Errorf("%s: got %d, want %d", name, got, tc.want)
		}
	}
}

func TestShortSourceIsAForkOnlyOnceItHasStayedShort(t *testing.T) {
	short := Comparison{SourceIsShort: true}
	if short.Unsettled(time.Second) == nil || short.Unsettled(shortLogGrace) != nil || (Comparison{}).Unsettled(0) != nil {
		t.Error("only a log that has been short for less than shortLogGrace is unsettled")
	}
}

func TestWhetherToCutAndWithWhosePermission(t *testing.T) {
	whole := Comparison{Local: Span{0, 100}, Source: Span{0, 200}, CutOffset: 100}
	forked := Comparison{Local: Span{0, 100}, Source: Span{0, 200}, CutOffset: 60}
	empty := Comparison{Local: Span{50, 50}, Source: Span{50, 200}, CutOffset: 0}
	emptyAboveSource := Comparison{Local: Span{50, 50}, Source: Span{0, 20}, CutOffset: 0}
	refilled := Comparison{Local: Span{10, 50}, Source: Span{50, 200}, CutOffset: 0}

	mirrored := in(preparing)
	firstAdd := Record{State: preparing}
	broken := in(preparing, mirrormsg.CauseFork)
	emptied := Record{State: preparing, Emptied: true}
	plain := Intent{Request: 2}
	truncate := Intent{Request: 2, Truncate: true}
	recopy := Intent{Request: 2, Recopy: true}
	type outcome struct {
		Verdict            Verdict
		CutOffset, Records int64
	}
	for name, tc := range map[string]struct {
		record      Record
		intent      Intent
		followForks bool
		comparison  Comparison
		want        outcome
	}{
		"a prefix is kept":                      {mirrored, truncate, true, whole, outcome{Keep, 0, 0}},
		"a fork is not cut unasked":             {mirrored, plain, false, forked, outcome{Refuse, 60, 40}},
		"--truncate allows it":                  {mirrored, truncate, false, forked, outcome{Truncate, 60, 40}},
		"on a first add too":                    {firstAdd, truncate, false, forked, outcome{Truncate, 60, 40}},
		"but not once it has been answered":     {mirrored, Intent{Request: 1, Truncate: true}, false, forked, outcome{Refuse, 60, 40}},
		"the policy follow allows it":           {mirrored, plain, true, forked, outcome{Truncate, 60, 40}},
		"but never on a first add":              {firstAdd, plain, true, forked, outcome{Refuse, 60, 40}},
		"--recopy replaces a failed partition":  {broken, recopy, false, whole, outcome{Replace, 0, 100}},
		"or empties it, if the source is empty": {broken, recopy, false, Comparison{Local: Span{0, 100}}, outcome{Truncate, 0, 100}},
		"a replacement needs permission too":    {firstAdd, plain, true, refilled, outcome{Refuse, 0, 40}},
		"a failure alone does not":              {broken, plain, false, whole, outcome{Keep, 0, 0}},
		"--recopy spares a healthy one":         {mirrored, recopy, false, whole, outcome{Keep, 0, 0}},
		"and ends once it has been answered":    {broken, Intent{Request: 1, Recopy: true}, false, whole, outcome{Keep, 0, 0}},
		"a cut of no records needs no leave":    {firstAdd, plain, false, empty, outcome{Truncate, 0, 0}},
		"an emptied log is not cut again":       {emptied, plain, false, empty, outcome{Keep, 0, 0}},
		"unless it lies beyond the source":      {emptied, plain, false, emptyAboveSource, outcome{Truncate, 0, 0}},
		"or the cut was recorded but not made":  {emptied, truncate, false, refilled, outcome{Replace, 0, 40}},
	} {
		t.Run(name, func(t *testing.T) {
			d := DecideCut(Facts{Record: tc.record, Intent: tc.intent}, tc.comparison, 0, tc.followForks)
			if diff := cmp.Diff(tc.want, outcome{d.Verdict, d.CutOffset, d.Cut.Records}); diff != "" {
				t.Errorf("(-want +got):\n%s", diff)
			}
		})
	}
	for name, tc := range map[string]struct {
		followForks bool
		comparison  Comparison
		want        Verdict
	}{
		"a false alarm goes on":      {false, whole, Keep},
		"a fork fails":               {false, forked, Refuse},
		"unless forks are followed":  {true, forked, Truncate},
		"or there is nothing to cut": {false, emptyAboveSource, Truncate},
	} {
		if got := DecideDivergence(tc.comparison, 0, tc.followForks).Verdict; got != tc.want {
			t.Errorf("while mirroring, %s: got verdict %d, want %d", name, got, tc.want)
		}
	}
}

func TestPermissionToCutLastsThroughPreparingAndNoLonger(t *testing.T) {
	f := Facts{Record: in(failed, mirrormsg.CauseFork), Intent: Intent{Goal: Follow, Request: 2, Truncate: true}}
	for _, want := range []bool{true, false} {
		step, _ := Next(f)
		f.Record = step.After(f.Record, f.Intent, 0)
		if got := mayTruncate(f, false); got != want {
			t.Errorf("in %v, mayTruncate = %t", f.Record.State, got)
		}
	}
}

func TestOnlyALogThatHasMirroredLosesWhatTheSourceHasDeleted(t *testing.T) {
	overtaken := Comparison{Local: Span{0, 100}, Source: Span{150, 200}}
	if lost, ok := overtaken.Lost(Record{Aligned: true}, time.UnixMilli(7)); !ok ||
		lost != (LostRange{StartOffset: 100, EndOffset: 150, FoundMillis: 7}) {
		t.Errorf("got %v, %t", lost, ok)
	}
	for _, r := range []Record{{}, {Aligned: true, Emptied: true}} {
		if _, ok := overtaken.Lost(r, time.Time{}); ok {
			t.Errorf("%+v has lost records", r)
		}
	}
}

func TestWhetherAFetchShowsAFork(t *testing.T) {
	at := func(offset int64, values ...string) []byte {
		var records []batch.Record
		for _, v := range values {
			records = append(records, batch.Record{Value: []byte(v)})
		}
		b := batch.Build(batch.NoProducer(), records)
		b.SetBaseOffset(offset)
		return b
	}
	last := at(8, "a", "b")
	next := at(10, "c")
	across := at(9, "b", "c")
	steady := Tail{Log: Span{0, 10}, Last: LastBatchOf(last)}
	unsure := Tail{Log: Span{0, 10}, Last: LastBatchOf(last), MustRefetchLast: true}
	bringing := func(batches ...[]byte) Response {
		return Response{HighWatermark: 20, Batches: slices.Concat(batches...)}
	}
	for name, tc := range map[string]struct {
		tail     Tail
		response Response
		want     FetchVerdict
		fresh    []byte
	}{
		"the next batch is appended":          {steady, bringing(next), FetchAppend, next},
		"so is one after a gap":               {steady, bringing(at(15, "c")), FetchAppend, at(15, "c")},
		"no news is good":                     {steady, Response{HighWatermark: 10}, FetchAppend, nil},
		"our last batch confirms the rest":    {unsure, bringing(last, next), FetchAppend, next},
		"other bytes in its place do not":     {unsure, bringing(at(8, "a", "x"), next), FetchMayHaveDiverged, nil},
		"nor the same bytes elsewhere":        {unsure, bringing(at(7, "a", "b"), next), FetchMayHaveDiverged, nil},
		"nor does an empty response":          {unsure, bringing(), FetchAgain, nil},
		"a batch across our end":              {steady, bringing(across), FetchMayHaveDiverged, nil},
		"an empty log may begin within one":   {Tail{Log: Span{10, 10}}, bringing(across), FetchAppend, across},
		"a source that ends below us":         {steady, Response{HighWatermark: 9}, FetchMayHaveDiverged, nil},
		"an offset that is out of range":      {steady, Response{Err: kerr.OffsetOutOfRange}, FetchMayHaveDiverged, nil},
		"an old format":                       {steady, Response{Err: batch.ErrOldFormat}, FetchMayHaveDiverged, nil},
		"a diverging epoch":                   {steady, Response{HighWatermark: 20, Diverging: true}, FetchMayHaveDiverged, nil},
		"any other error is retried":          {steady, Response{Err: kerr.NotLeaderForPartition}, FetchFailed, nil},
		"a quota's empty response is no news": {steady, Response{Throttled: true}, FetchThrottled, nil},
	} {
		if got, fresh := CheckFetch(tc.tail, tc.response); got != tc.want || !slices.Equal(fresh, tc.fresh) {
			t.Errorf("%s: got verdict %d with %d bytes, want %d with %d", name, got, len(fresh), tc.want, len(tc.fresh))
		}
	}
}

func TestBatchesMayRunOnBeyondTheHighWatermarkButNotLeapThere(t *testing.T) {
	for base, possible := range map[int64]bool{10: true, 11: false} {
		r := Response{HighWatermark: 11, Batches: batch.BuildEmpty(base, 2)}
		if err := r.Impossible(10); (err == nil) != possible {
			t.Errorf("a batch at %d: %v", base, err)
		}
	}
}
