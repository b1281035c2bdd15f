package lifecycle

import (
	"testing"
	"time"

	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

func TestOnlyALogThatWasReplacedLosesItsCauses(t *testing.T) {
	before := Record{Causes: []Cause{{Kind: mirrormsg.CauseStale}}, Replacement: Replacement{Epoch: 8, WholeMillis: 5}}
	for firstEpoch, replaced := range map[int32]bool{-1: false, 7: false, 8: true} {
		r, changed := before.SettleReplacement(firstEpoch)
		if !changed || r.Replacement.Epoch != 0 || r.Aligned != replaced || r.NeedsRepair() == replaced || (r.WholeMillis == 5) != replaced {
			t.Errorf("with a first epoch of %d: %+v", firstEpoch, r)
		}
	}
}

func TestWhichMissingHeadIsWorthANewCopy(t *testing.T) {
	const large = 1 << 30
	now := time.Now()
	old := now.Add(-2 * time.Hour).UnixMilli()
	for name, tc := range map[string]struct {
		bytes, newest int64
		keep          Retention
		want          bool
	}{
		"one that is kept for ever":        {large, old, Retention{-1, -1}, true},
		"one within both limits":           {large, old, Retention{3 * time.Hour, 2 * large}, true},
		"one without timestamps":           {large, -1, Retention{time.Hour, -1}, true},
		"any, if the log is small":         {1 << 20, old, Retention{time.Hour, 1}, true},
		"not one that has expired by age":  {large, old, Retention{time.Hour, -1}, false},
		"nor one that has expired by size": {large, old, Retention{-1, large}, false},
	} {
		if got := WorthFetchingHead(tc.bytes, tc.newest, tc.keep, now); got != tc.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

func TestSinceWhenAnAddedLogMayHaveMissedTombstones(t *testing.T) {
	now := time.UnixMilli(1000)
	for name, tc := range map[string]struct {
		record Record
		last   LastBatch
		want   int64
	}{
		"an empty one has missed nothing":     {Record{StoppedMillis: 10}, LastBatch{}, 1000},
		"since its last record":               {Record{}, LastBatch{Present: true, MaxTimestamp: 500}, 500},
		"or its failover, if that is earlier": {Record{StoppedMillis: 10}, LastBatch{Present: true, MaxTimestamp: 500}, 10},
		"a timestamp to come tells nothing":   {Record{}, LastBatch{Present: true, MaxTimestamp: 2000}, 1},
	} {
		if got := WholeAtAlignment(tc.record, tc.last, now); got != tc.want {
			t.Errorf("%s: got %d, want %d", name, got, tc.want)
		}
	}
}

func TestALogThatWasReplacedTakesItsFaultsBackIfItLeads(t *testing.T) {
	drilled := Record{State: mirrormsg.Preparing, Request: 3, StoppedMillis: 1, Receipt: Receipt{LastMirroredOffset: 9}}
	drilled.Replacement.Epoch = 5
	stale, _ := drilled.SettleReplacement(5)
	stale = Step{Then: mirrormsg.Mirroring}.After(stale, Intent{Request: 4}, 0).WithCause(Stale(time.Now()))
	stale.Replacement.Epoch = 8
	whole, _ := stale.SettleReplacement(8)
	for firstEpoch, want := range map[int32]struct{ needsRepair, aligned bool }{8: {false, true}, 5: {true, true}, 4: {true, false}} {
		r, _ := whole.Reinstate(firstEpoch, time.Now())
		if r.NeedsRepair() != want.needsRepair || r.Aligned != want.aligned || (r.Request == 4) != want.aligned {
			t.Errorf("with a first epoch of %d: %+v", firstEpoch, r)
		}
		if _, again := r.Reinstate(firstEpoch, time.Now()); again {
			t.Errorf("the log of epoch %d is reinstated twice", firstEpoch)
		}
	}
	whole.State = mirrormsg.Stopped
	whole.Receipt.LastMirroredOffset = 20
	if r, _ := whole.Reinstate(4, time.Now()); r.State != mirrormsg.Stopping || r.Receipt.Wire().LastMirroredOffset != 9 {
		t.Errorf("in a failover: %+v", r)
	}
}
