package mirror

import (
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// untilRest takes every step that is due, and returns the states that it records and the actions that it does.
func untilRest(t rapid.TB, f facts) (rest facts, states []mirrormsg.State, done []action) {
	for s, due := next(f); due && !slices.Contains(done, releaseFence); s, due = next(f) {
		if done = append(done, s.do...); len(done)+len(states) > 30 {
			t.Fatalf("never comes to rest: %v", states)
		}
		if slices.Contains(s.do, examine) || slices.Contains(s.do, align) {
			f.doubt = false
		}
		if s.then != mirrormsg.Unknown {
			f.have, states = s.after(f.have, f.want, 0), append(states, s.then)
		}
	}
	return f, states, done
}

func TestLifeCycle(t *testing.T) {
	type states = []mirrormsg.State
	in := func(state mirrormsg.State, causes ...string) record {
		r := record{State: state, Aligned: true, Request: 1}
		for _, kind := range causes {
			r.Causes = append(r.Causes, cause{Kind: kind})
		}
		return r
	}
	steady := topicEntry{Goal: follow, Request: 1, SourceTopicID: protocol.UUID{1}}
	asked := func(g goal) topicEntry { return topicEntry{Goal: g, Request: 2} }
	deleted := look{true, cause{Kind: mirrormsg.CauseDeleted}}
	for name, tc := range map[string]struct {
		facts
		states states
	}{
		"a new run prepares, whatever the last one left": {facts{have: resume(in(stopped), topicEntry{Run: 2}, 0), want: asked(follow)}, states{mirroring}},
		"a running mirror rests":                         {facts{have: in(mirroring), want: steady}, nil},
		"failover stops a running mirror":                {facts{have: in(mirroring), want: asked(stop)}, states{stopping, stopped}},
		"a failover never turns back":                    {facts{have: in(stopping), want: asked(follow)}, states{stopped}},
		"resuming needs no source":                       {facts{have: in(paused), want: asked(follow)}, states{mirroring}},
		"a pause does not hide a failure":                {facts{have: in(failed, mirrormsg.CauseFork), want: asked(pause)}, states{failed}},
		"a fork waits for the operator":                  {facts{have: in(failed, mirrormsg.CauseFork), want: steady, look: look{taken: true}}, nil},
		"resuming a failure compares again":              {facts{have: in(failed, mirrormsg.CauseFork), want: asked(follow)}, states{preparing, mirroring}},
		"a deleted topic fails":                          {facts{have: in(mirroring), want: steady, look: deleted}, states{failed}},
		"a new leader does not take a failure for over":  {facts{have: in(failed, mirrormsg.CauseDeleted), want: steady}, nil},
		"a topic that is back with its id goes on":       {facts{have: in(failed, mirrormsg.CauseDeleted), want: steady, look: look{taken: true}}, states{mirroring}},
		"a topic that is back without ids does not": {
			facts{have: in(failed, mirrormsg.CauseDeleted), want: topicEntry{Goal: follow, Request: 1}, look: look{taken: true}}, nil},
		"a pause just after a cut to the start ends in preparing, which alone clears Afresh": {
			facts{have: record{State: paused, Aligned: true, Afresh: true, Request: 1}, want: asked(follow)}, states{preparing, mirroring}},
		"recopy spares a healthy partition": {facts{have: in(mirroring), want: topicEntry{Goal: follow, Request: 2, Recopy: true}}, states{mirroring}},
		"recopy takes a stale partition": {
			facts{have: in(mirroring, mirrormsg.CauseStale), want: topicEntry{Goal: follow, Request: 2, Recopy: true}}, states{preparing, mirroring}},
	} {
		t.Run(name, func(t *testing.T) {
			_, got, _ := untilRest(t, tc.facts)
			if diff := cmp.Diff(tc.states, got); diff != "" {
				t.Errorf("states (-want +got):\n%s", diff)
			}
		})
	}
}

func TestFromAnyFactsTheLifeCycleRestsAndAFailoverNeedsNoSource(t *testing.T) {
	kinds := rapid.SampledFrom([]string{mirrormsg.CauseDeleted, mirrormsg.CauseRecreated, mirrormsg.CauseOtherCluster, mirrormsg.CauseFork})
	rapid.Check(t, func(t *rapid.T) {
		flag := func(name string) bool { return rapid.Bool().Draw(t, name) }
		f := facts{
			have: record{State: mirrormsg.State(rapid.IntRange(int(preparing), int(stopping)).Draw(t, "state")), Aligned: flag("aligned")},
			want: topicEntry{
				Goal: rapid.SampledFrom([]goal{follow, pause, stop}).Draw(t, "goal"), Request: rapid.Int64Range(0, 1).Draw(t, "request"),
				Truncate: flag("truncate"), Recopy: flag("recopy"), SourceTopicID: protocol.UUID{rapid.ByteRange(0, 1).Draw(t, "id")},
			},
			look: look{taken: flag("looked")}, doubt: flag("doubt"),
		}
		if f.have.State == failed {
			f.have.Causes = []cause{{Kind: kinds.Draw(t, "failure")}}
		}
		if flag("gone") {
			f.look = look{true, cause{Kind: kinds.Draw(t, "verdict")}}
		}
		rest, states, done := untilRest(t, f)
		if rest.asked() && rest.have.State != stopped {
			t.Fatalf("the request is unanswered after %v", states)
		}
		if f.want.Goal != follow && (rest.fetches() || slices.Contains(done, align) || slices.Contains(done, examine)) {
			t.Fatalf("%s used the source: %q", f.want.Goal, done)
		}
		if f.want.Goal == stop && (rest.have.State != stopped || done[len(done)-1] != releaseFence || !slices.Contains(done, syncToDisk)) {
			t.Fatalf("a failover went through %v and did %q", states, done)
		}
	})
}

func TestLostRangesAreMergedAndBounded(t *testing.T) {
	var ranges []mirrormsg.LostRange
	for i := range int64(100) {
		for range 2 { // As after a crash.
			ranges = withLost(ranges, mirrormsg.LostRange{StartOffset: 10 * i, EndOffset: 10*i + 5})
		}
	}
	if n := len(ranges); n != maxLostRanges || ranges[0].StartOffset != 0 || ranges[n-1] != (mirrormsg.LostRange{StartOffset: 990, EndOffset: 995}) {
		t.Errorf("got %v", ranges)
	}
}
