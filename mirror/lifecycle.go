package mirror

import (
	"slices"

	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

type (
	record = mirrormsg.PartitionState
	cause  = mirrormsg.Cause
)

const (
	preparing = mirrormsg.Preparing
	mirroring = mirrormsg.Mirroring
	paused    = mirrormsg.Paused
	failed    = mirrormsg.Failed
	stopping  = mirrormsg.Stopping
	stopped   = mirrormsg.Stopped
)

// An action is work that can be repeated without harm.
type action string

const (
	stopFetching      action = "stop fetching"
	align             action = "find the common prefix with the source"
	examine           action = "compare with the source"
	makeReceipt       action = "note the last mirrored offset"
	lowerReceipt      action = "confirm the last mirrored offset"
	raiseEpoch        action = "raise the leader epoch"
	abortTransactions action = "abort open transactions"
	awaitReplicas     action = "wait for the in-sync replicas"
	syncToDisk        action = "sync the log"
	clampOffsets      action = "clamp the synced group offsets"
	releaseFence      action = "lift the fence"
)

// A step is some actions, and the state to record once all of them have succeeded.
type step struct {
	do      []action
	then    mirrormsg.State // Unknown: record nothing.
	because cause           // Why, if then is FAILED.
}

// A look is what the source's metadata has lately said about a topic.
type look struct {
	taken bool
	gone  cause // Set if it is confirmed that the topic is no longer there.
}

// facts are all that a partition's life cycle depends on.
type facts struct {
	have record
	want topicEntry
	look look
	// doubt is set when a fetch has given reason to compare our log with the source's.
	doubt bool
	// fatal is set when a fetch has met something that cannot be copied.
	fatal cause
}

// asked reports whether the operator's last request is still to be answered.
func (f facts) asked() bool { return f.have.Request != f.want.Request }

// recopy reports whether the partition is to start afresh. One that has never got anywhere has no need to.
func (f facts) recopy() bool { return f.asked() && f.want.Recopy && len(f.have.Causes) > 0 }

// fetches reports whether the partition should be with a fetcher.
func (f facts) fetches() bool {
	return f.have.State == mirroring && f.want.Goal == follow && !f.doubt && f.look.gone.Kind == ""
}

// failure is why the partition is FAILED.
func (f facts) failure() cause {
	if i := slices.IndexFunc(f.have.Causes, isFailure); i >= 0 {
		return f.have.Causes[i]
	}
	return cause{}
}

func isFailure(c cause) bool { return c.Kind != mirrormsg.CauseStale }

// mayPass reports whether a failure ends by itself once the source's metadata is right again. Without topic
// ids, a topic that is back cannot be the one that was deleted.
func (f facts) mayPass() bool {
	kind := f.failure().Kind
	return kind == mirrormsg.CauseOtherCluster ||
		(kind == mirrormsg.CauseDeleted || kind == mirrormsg.CauseRecreated) && f.want.SourceTopicID != [16]byte{}
}

// next is the life cycle of a fenced partition. It reports false when nothing is due. All that it needs to
// finish a failover is durable, so a new leader resumes where the old one died.
func next(f facts) (step, bool) {
	halt := []action{stopFetching}
	switch state := f.have.State; {
	case state == stopping: // Never turn back: half a failover may be on disk.
		return step{do: []action{lowerReceipt, raiseEpoch, abortTransactions, awaitReplicas, syncToDisk, clampOffsets}, then: stopped}, true
	case state == stopped: // A leader from an unclean election may lack the markers.
		return step{do: []action{abortTransactions, releaseFence}}, true
	case f.want.Goal == stop:
		return step{do: []action{stopFetching, makeReceipt}, then: stopping}, true
	case f.want.Goal == pause && state == failed:
		return step{then: failed, because: f.failure()}, f.asked()
	case f.want.Goal == pause:
		return step{do: halt, then: paused}, f.asked() || state != paused
	}
	return nextWhileFollowing(f)
}

func nextWhileFollowing(f facts) (step, bool) {
	halt, gone := []action{stopFetching}, f.look.gone
	whereItWas := step{then: mirroring}
	if !f.have.Aligned || f.have.Afresh {
		whereItWas.then = preparing
	}
	switch state := f.have.State; {
	case state != preparing && f.asked() && (state == failed || f.want.Truncate || f.recopy()):
		return step{do: halt, then: preparing}, true
	case state == paused:
		return whereItWas, true
	case state == failed && gone.Kind != "":
		return step{then: failed, because: gone}, f.mayPass() && gone.Kind != f.failure().Kind
	case state == failed:
		return whereItWas, f.mayPass() && f.look.taken
	case gone.Kind != "":
		return step{do: halt, then: failed, because: gone}, true
	case f.fatal.Kind != "":
		return step{do: halt, then: failed, because: f.fatal}, true
	case state == preparing:
		return step{do: []action{stopFetching, align, awaitReplicas}, then: mirroring}, true
	case f.asked():
		return step{then: mirroring}, true
	}
	return step{do: []action{stopFetching, examine}}, f.doubt
}

// after returns the record that follows r once s is done. PREPARING does not answer a request, so that
// its permission to cut lasts until the cut is made, and no longer.
func (s step) after(r record, want topicEntry, nowMillis int64) record {
	if r.State != preparing && (s.then == preparing || r.Request != want.Request) {
		r.Cuts = nil
	}
	if r.State != s.then {
		r.State, r.SinceMillis = s.then, nowMillis
	}
	if s.then != preparing {
		r.Request = want.Request
	}
	if s.then != preparing || !want.Recopy { // Until a recopy is done, the causes mark the partition as one that needs it.
		r.Causes = slices.DeleteFunc(slices.Clone(r.Causes), isFailure)
	}
	if s.then == failed {
		r.Causes = slices.Insert(r.Causes, 0, s.because)
	}
	r.Aligned = r.Aligned || s.then == mirroring
	return r
}

// resume returns the record from which a partition's leader starts, given the stored one, if any.
func resume(stored record, want topicEntry, nowMillis int64) record {
	if stored.Run == want.Run {
		return stored
	}
	return record{
		Run: want.Run, State: preparing, SinceMillis: nowMillis,
		SourceEpoch: stored.SourceEpoch, StoppedMillis: stored.StoppedMillis, Receipt: stored.Receipt,
	}
}
