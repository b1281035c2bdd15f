package lifecycle

import (
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

const (
	preparing = mirrormsg.Preparing
	mirroring = mirrormsg.Mirroring
	paused    = mirrormsg.Paused
	failed    = mirrormsg.Failed
	stopping  = mirrormsg.Stopping
	stopped   = mirrormsg.Stopped
)

// untilRest takes every step that is due, and returns the states that it records and the actions that it does.
func untilRest(t rapid.TB, f Facts) (rest Facts, states []mirrormsg.State, done []Action) {
	for {
		step, due := Next(f)
		if !due || slices.Contains(done, MakeWritable) {
			return f, states, done
		}
		done = append(done, step.Do...)
		if len(done)+len(states) > 30 {
			t.Fatalf("never comes to rest: %v", states)
		}
		if step.NeedsSource() {
			f.MaybeDiverged = false
		}
		if step.Repairs() {
			f.Record.Causes = nil
			f.Unmendable = false
		}
		if step.Then != mirrormsg.Unknown {
			f.Record = step.After(f.Record, f.Intent, 0)
			states = append(states, step.Then)
		}
	}
}

// in returns the record of a partition that has mirrored, and has answered request 1.
func in(state mirrormsg.State, causes ...string) Record {
	r := Record{State: state, Aligned: true, Request: 1}
	for _, kind := range causes {
		r.Causes = append(r.Causes, Cause{Kind: kind})
	}
	return r
}

func TestLifeCycle(t *testing.T) {
	type states = []mirrormsg.State
	steady := Intent{Goal: Follow, Request: 1, SourceHasID: true}
	asked := func(g Goal) Intent { return Intent{Goal: g, Request: 2} }
	recopy := Intent{Goal: Follow, Request: 2, Recopy: true}
	present := SourceStatus{Known: true}
	gone := SourceStatus{Known: true, Gone: Cause{Kind: mirrormsg.CauseDeleted}}
	forked := in(failed, mirrormsg.CauseFork)
	deleted := in(failed, mirrormsg.CauseDeleted)
	for name, tc := range map[string]struct {
		facts Facts
		want  states
	}{
		"a new add prepares, whatever the last one left": {Facts{Record: Resume(in(stopped), 2, 0), Intent: asked(Follow)}, states{mirroring}},
		"a running mirror rests":                         {Facts{Record: in(mirroring), Intent: steady}, nil},
		"failover stops a running mirror":                {Facts{Record: in(mirroring), Intent: asked(Stop)}, states{stopping, stopped}},
		"a failover never turns back":                    {Facts{Record: in(stopping), Intent: asked(Follow)}, states{stopped}},
		"resuming needs no source":                       {Facts{Record: in(paused), Intent: asked(Follow)}, states{mirroring}},
		"a pause does not hide a failure":                {Facts{Record: forked, Intent: asked(Pause)}, states{failed}},
		"a fork waits for the operator":                  {Facts{Record: forked, Intent: steady, Source: present}, nil},
		"resuming a failure compares again":              {Facts{Record: forked, Intent: asked(Follow)}, states{preparing, mirroring}},
		"a deleted topic fails":                          {Facts{Record: in(mirroring), Intent: steady, Source: gone}, states{failed}},
		"a new leader does not take a failure for over":  {Facts{Record: deleted, Intent: steady}, nil},
		"a topic that is back with its id goes on":       {Facts{Record: deleted, Intent: steady, Source: present}, states{mirroring}},
		"recopy spares a healthy partition":              {Facts{Record: in(mirroring), Intent: recopy}, states{mirroring}},

		"a topic that is back without ids does not": {
			Facts{Record: deleted, Intent: Intent{Goal: Follow, Request: 1}, Source: present}, nil,
		},
		"a pause just after a cut to the start ends in preparing, which alone clears Emptied": {
			Facts{Record: Record{State: paused, Aligned: true, Emptied: true, Request: 1}, Intent: asked(Follow)}, states{preparing, mirroring},
		},
		"recopy takes a stale partition": {
			Facts{Record: in(mirroring, mirrormsg.CauseStale), Intent: recopy}, states{preparing, mirroring},
		},
	} {
		t.Run(name, func(t *testing.T) {
			_, got, _ := untilRest(t, tc.facts)
			if diff := cmp.Diff(tc.want, got); diff != "" {
				t.Errorf("states (-want +got):\n%s", diff)
			}
		})
	}
}

// The tests of package mirror show what each action is for. This one holds their order.
func TestFailoverDoesItsActionsInOrder(t *testing.T) {
	_, _, got := untilRest(t, Facts{Record: in(mirroring), Intent: Intent{Goal: Stop, Request: 2}})
	want := []Action{
		StopFetching, MakeReceipt,
		LowerReceipt, RollBack, RaiseEpoch, Recommit, AbortTransactions, AwaitReplicas, SyncToDisk, ClampOffsets, CommitOffsets, NoteGroups,
		RollBack, Recommit, AbortTransactions, MakeWritable,
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func TestFromAnyFactsTheLifeCycleRestsAndAFailoverNeedsNoSource(t *testing.T) {
	kinds := rapid.SampledFrom([]string{mirrormsg.CauseDeleted, mirrormsg.CauseRecreated, mirrormsg.CauseOtherCluster, mirrormsg.CauseFork})
	rapid.Check(t, func(t *rapid.T) {
		flag := func(name string) bool { return rapid.Bool().Draw(t, name) }
		f := Facts{
			Record: Record{State: mirrormsg.State(rapid.IntRange(int(preparing), int(stopping)).Draw(t, "state")), Aligned: flag("aligned")},
			Intent: Intent{
				Goal:        rapid.SampledFrom([]Goal{Follow, Pause, Stop}).Draw(t, "goal"),
				Request:     rapid.Int64Range(0, 1).Draw(t, "request"),
				Truncate:    flag("truncate"),
				Recopy:      flag("recopy"),
				SourceHasID: flag("id"),
			},
			Source:        SourceStatus{Known: flag("known")},
			MaybeDiverged: flag("diverged"),
			Unmendable:    flag("unmendable"),
		}
		if f.Record.State == failed {
			f.Record.Causes = []Cause{{Kind: kinds.Draw(t, "failure")}}
		}
		if flag("gone") {
			f.Source = SourceStatus{Known: true, Gone: Cause{Kind: kinds.Draw(t, "why")}}
		}
		rest, states, done := untilRest(t, f)
		if rest.PendingRequest() && rest.Record.State != stopped {
			t.Fatalf("the request is unanswered after %v", states)
		}
		if f.Intent.Goal != Follow && (rest.ShouldFetch() || Step{Do: done}.NeedsSource()) {
			t.Fatalf("%s used the source: %q", f.Intent.Goal, done)
		}
		if f.Intent.Goal == Stop && (rest.Record.State != stopped || done[len(done)-1] != MakeWritable || !slices.Contains(done, SyncToDisk)) {
			t.Fatalf("a failover went through %v and did %q", states, done)
		}
	})
}

func TestLostRangesAreMergedAndBounded(t *testing.T) {
	var ranges []LostRange
	for i := range int64(100) {
		for range 2 { // As after a crash.
			ranges = WithLost(ranges, LostRange{StartOffset: 10 * i, EndOffset: 10*i + 5})
		}
	}
	last := LostRange{StartOffset: 990, EndOffset: 995}
	if len(ranges) != maxLostRanges || ranges[0].StartOffset != 0 || ranges[len(ranges)-1] != last {
		t.Errorf("got %v", ranges)
	}
}
