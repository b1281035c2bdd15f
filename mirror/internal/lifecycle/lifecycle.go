// Package lifecycle holds the decisions about one mirrored partition: which step is due, whether and where its log is cut, and
// whether a fetch shows a fork. They are pure functions, with no I/O and no clock. Package pull gathers their facts and acts on them.
//
// Invariants:
//
//   - Every step can be repeated. A state is recorded only once the work for it is done.
//   - All that a failover needs is in the Record, so a new leader resumes where the old one died. None of it needs the source.
//   - Records are cut only with a permission (mayTruncate), and the operator's permission ends once the request has been answered.
package lifecycle

import (
	"slices"

	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// A Goal is what a topic's partitions are to do. Its values are stored.
type Goal string

// The goals.
const (
	Follow Goal = "follow"
	Pause  Goal = "pause"
	Stop   Goal = "stop"
)

// An Intent is what the operator last asked of a partition's topic.
type Intent struct {
	Goal Goal
	// Request numbers the request. It only grows.
	Request int64
	// Truncate and Recopy hold for a partition only until it has answered Request.
	Truncate, Recopy bool
	// SourceHasID is set if the source gave the topic an id, as Kafka does from 2.8 on.
	SourceHasID bool
	// AddedMillis is when the topic was added.
	AddedMillis int64
	// Start is nil if the whole of the source's log is wanted.
	Start *Start
	// Plan is what the failover keeps, once the Goal is Stop. With nil it keeps all, and guarantees nothing.
	Plan *Plan
}

// A SourceStatus is what the source's metadata has lately said about a topic.
type SourceStatus struct {
	// Known is set once the metadata has shown the topic, or confirmed that it is gone.
	Known bool
	// Gone is set if it is confirmed that the topic is no longer there.
	Gone Cause
}

// Facts are all that a partition's life cycle depends on.
type Facts struct {
	Record Record
	Intent Intent
	Source SourceStatus
	// MaybeDiverged is set when a fetch has given reason to compare our log with the source's.
	MaybeDiverged bool
	// Fatal is set when a fetch has met something that cannot be copied.
	Fatal Cause
	// Unmendable is set when the log has damage that the source's batches do not fit, as after compaction there.
	Unmendable bool
}

// PendingRequest reports whether the operator's last request is still to be answered.
func (f Facts) PendingRequest() bool { return f.Record.Request != f.Intent.Request }

// Recopy reports whether the partition is to be copied again at the operator's request. One that has no cause is audited first.
func (f Facts) Recopy() bool {
	return f.PendingRequest() && f.Intent.Recopy && len(f.Record.Causes) > 0
}

// ShouldFetch reports whether the partition belongs with a fetcher.
func (f Facts) ShouldFetch() bool {
	return f.Record.State == mirrormsg.Mirroring && f.Intent.Goal == Follow && !f.MaybeDiverged && !f.Source.Gone.IsSet()
}

// failure is why the partition is FAILED.
func (f Facts) failure() Cause {
	if i := slices.IndexFunc(f.Record.Causes, isFailure); i >= 0 {
		return f.Record.Causes[i]
	}
	return Cause{}
}

func isFailure(c Cause) bool { return !NeedsRepair(c.Kind) }

// failureCanEnd reports whether the failure ends by itself once the source's metadata is right again.
func (f Facts) failureCanEnd() bool {
	switch f.failure().Kind {
	case mirrormsg.CauseOtherCluster:
		return true
	case mirrormsg.CauseDeleted, mirrormsg.CauseRecreated:
		return f.Intent.SourceHasID // Without ids, a topic that is back cannot be the one that was deleted.
	}
	return false
}

// An Action is work that can be repeated without harm. Its text begins the message of its failure.
type Action string

// The actions.
const (
	StopFetching      Action = "stop fetching"
	Align             Action = "find the common prefix with the source"
	CheckDivergence   Action = "compare with the source"
	Repair            Action = "copy the partition again"
	MakeReceipt       Action = "note the last mirrored offset"
	LowerReceipt      Action = "confirm the last mirrored offset"
	RollBack          Action = "cut what the plan drops"
	RaiseEpoch        Action = "raise the leader epoch"
	Recommit          Action = "write again the COMMITs that the plan keeps"
	AbortTransactions Action = "abort open transactions"
	AwaitReplicas     Action = "wait for the in-sync replicas"
	SyncToDisk        Action = "sync the log"
	ClampOffsets      Action = "clamp the synced group offsets"
	CommitOffsets     Action = "commit the offsets of the transactions that are kept"
	NoteGroups        Action = "note the groups that were copied"
	MakeWritable      Action = "make the partition writable"
)

// A Step is some actions, and the state to record once all of them have succeeded.
type Step struct {
	Do      []Action
	Then    mirrormsg.State // Unknown: record nothing.
	Because Cause           // Why, if Then is FAILED.
}

// NeedsSource reports whether the step reads from the source, and so may wait for a long time.
func (s Step) NeedsSource() bool {
	return slices.Contains(s.Do, Align) || slices.Contains(s.Do, CheckDivergence) || s.Repairs()
}

// Repairs reports whether the step is one slice of a repair, during which fetching goes on.
func (s Step) Repairs() bool { return slices.Contains(s.Do, Repair) }

// Fail returns the step that records a failure.
func Fail(because Cause) Step { return Step{Then: mirrormsg.Failed, Because: because} }

// The actions of the steps that every partition takes. Steps share them, so they are never changed.
var (
	prepare        = []Action{StopFetching, Align, AwaitReplicas}
	beginStopping  = []Action{StopFetching, MakeReceipt}
	finishStopping = []Action{
		LowerReceipt, // Before the markers, which would hide that records are missing.
		RollBack,
		RaiseEpoch,
		Recommit, // Before the rest is aborted.
		AbortTransactions,
		AwaitReplicas,
		SyncToDisk,
		ClampOffsets,
		CommitOffsets,
		NoteGroups,
	}
	becomeWritable = []Action{RollBack, Recommit, AbortTransactions, MakeWritable}
)

// Next is the life cycle of a read-only partition. It reports false when nothing is due.
func Next(f Facts) (Step, bool) {
	switch state := f.Record.State; {
	case state == mirrormsg.Stopping: // Never turn back: half a failover may be on disk.
		return Step{Do: finishStopping, Then: mirrormsg.Stopped}, true
	case state == mirrormsg.Stopped: // A leader from an unclean election may lack the cut or the markers.
		return Step{Do: becomeWritable}, true
	case f.Intent.Goal == Stop:
		return Step{Do: beginStopping, Then: mirrormsg.Stopping}, true
	case f.Intent.Goal == Pause && state == mirrormsg.Failed: // Answer the request, but do not hide the failure.
		return Fail(f.failure()), f.PendingRequest()
	case f.Intent.Goal == Pause:
		return Step{Do: []Action{StopFetching}, Then: mirrormsg.Paused}, f.PendingRequest() || state != mirrormsg.Paused
	}
	return nextWhileFollowing(f)
}

func nextWhileFollowing(f Facts) (Step, bool) {
	state := f.Record.State
	gone := f.Source.Gone
	carryOn := Step{Then: mirrormsg.Mirroring}
	if !f.Record.Aligned || f.Record.Emptied {
		carryOn.Then = mirrormsg.Preparing
	}
	mustCompare := state == mirrormsg.Failed || f.Intent.Truncate || f.Recopy()
	switch {
	case state != mirrormsg.Preparing && f.PendingRequest() && mustCompare:
		return Step{Do: []Action{StopFetching}, Then: mirrormsg.Preparing}, true
	case state == mirrormsg.Paused:
		return carryOn, true
	case state == mirrormsg.Failed && gone.IsSet():
		return Fail(gone), f.failureCanEnd() && gone.Kind != f.failure().Kind
	case state == mirrormsg.Failed:
		return carryOn, f.failureCanEnd() && f.Source.Known
	case gone.IsSet():
		return Step{Do: []Action{StopFetching}, Then: mirrormsg.Failed, Because: gone}, true
	case f.Fatal.IsSet():
		return Step{Do: []Action{StopFetching}, Then: mirrormsg.Failed, Because: f.Fatal}, true
	case state == mirrormsg.Preparing:
		return Step{Do: prepare, Then: mirrormsg.Mirroring}, true
	case f.PendingRequest():
		return Step{Then: mirrormsg.Mirroring}, true
	case f.Unmendable, f.Record.NeedsRepair() && !f.MaybeDiverged: // Damage may be what keeps the logs from being compared.
		return Step{Do: []Action{Repair}}, true
	case f.MaybeDiverged:
		return Step{Do: []Action{StopFetching, CheckDivergence}}, true
	}
	return Step{}, false
}

// After returns the record that follows r once s is done. PREPARING does not answer a request, so that the request's permission
// to cut lasts until the cut is made, and no longer.
func (s Step) After(r Record, intent Intent, nowMillis int64) Record {
	preparing := s.Then == mirrormsg.Preparing
	if r.State != mirrormsg.Preparing && (preparing || r.Request != intent.Request) {
		r.Cuts = nil
	}
	if r.State == mirrormsg.Mirroring && s.Then == mirrormsg.Mirroring && r.Request != intent.Request { // A resume with nothing to resume.
		r.LostRanges = slices.Clone(r.LostRanges)
		for i := range r.LostRanges {
			r.LostRanges[i].Acknowledged = true
		}
	}
	if r.State != s.Then {
		r.State = s.Then
		r.SinceMillis = nowMillis
	}
	if !preparing {
		r.Request = intent.Request
	}
	if !preparing || !intent.Recopy { // Until a recopy is done, the causes mark the partition as one that needs it.
		r.Causes = slices.DeleteFunc(slices.Clone(r.Causes), isFailure)
	}
	switch s.Then {
	case mirrormsg.Failed:
		r.Causes = slices.Insert(r.Causes, 0, s.Because)
	case mirrormsg.Mirroring:
		r.Aligned = true
	}
	return r
}
