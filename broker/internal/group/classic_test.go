package group

import (
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// A joiner is a client of classic group g, with a session of 10 s and a rebalance timeout of 30 s.
type joiner struct {
	*rig
	id, instance string
	protocols    []string
	joined       *kmsg.JoinGroupResponse
	joins        chan *kmsg.JoinGroupResponse
	syncs        chan *kmsg.SyncGroupResponse
}

func (r *rig) joiner(instance string, protocols ...string) *joiner {
	if protocols == nil {
		protocols = []string{"range"}
	}
	return &joiner{rig: r, instance: instance, protocols: protocols}
}

func (j *joiner) join() error {
	req := &kmsg.JoinGroupRequest{Version: 9, Group: "g", MemberID: j.id, InstanceID: orNil(j.instance), ProtocolType: "consumer",
		SessionTimeoutMillis: 10_000, RebalanceTimeoutMillis: 30_000}
	for _, name := range j.protocols {
		req.Protocols = append(req.Protocols, kmsg.JoinGroupRequestProtocol{
			Name: name, Metadata: (&kmsg.ConsumerMemberMetadata{Topics: []string{"t"}}).AppendTo(nil),
		})
	}
	j.joins = make(chan *kmsg.JoinGroupResponse, 1)
	err := j.do(func(s *shard) error { return s.join(client, req, j.joins) })
	if err == nil && j.id == "" && j.instance == "" {
		invitation := <-j.joins
		j.expect(kerr.ErrorForCode(invitation.ErrorCode), kerr.MemberIDRequired)
		j.id = invitation.MemberID
		return j.join()
	}
	return err
}

// sync takes the reply to a join and sends a sync. A leader assigns each member its own id.
func (j *joiner) sync() {
	j.t.Helper()
	if len(j.joins) == 0 {
		j.t.Fatalf("the join has no reply")
	}
	j.joined = <-j.joins
	j.expect(kerr.ErrorForCode(j.joined.ErrorCode), nil)
	j.id = j.joined.MemberID
	j.syncs = make(chan *kmsg.SyncGroupResponse, 1)
	req := &kmsg.SyncGroupRequest{Group: "g", MemberID: j.id, InstanceID: orNil(j.instance), Generation: j.joined.Generation}
	for _, m := range j.joined.Members {
		req.GroupAssignment = append(req.GroupAssignment, kmsg.SyncGroupRequestGroupAssignment{
			MemberID: m.MemberID, MemberAssignment: []byte(m.MemberID),
		})
	}
	j.expect(j.do(func(s *shard) error { return s.sync(req, j.syncs) }), nil)
}

func (j *joiner) beat() error {
	return j.do(func(s *shard) error {
		return s.classicHeartbeat(&kmsg.HeartbeatRequest{
			Group: "g", MemberID: j.id, InstanceID: orNil(j.instance), Generation: j.joined.Generation,
		})
	})
}

func (j *joiner) as() committer {
	return committer{member: j.id, instance: j.instance, epoch: j.joined.Generation}
}

// form makes a stable group that the first joiner leads.
func (r *rig) form(joiners ...*joiner) {
	r.t.Helper()
	for i, j := range joiners {
		r.expect(j.join(), nil)
		for _, earlier := range joiners[:i] {
			r.expect(earlier.beat(), kerr.RebalanceInProgress)
			r.expect(earlier.join(), nil)
		}
		for k := i; k >= 0; k-- {
			joiners[k].sync()
		}
	}
	r.expectState("Stable")
}

func TestMembersGetTheLeadersAssignmentUnderTheProtocolThatMostPrefer(t *testing.T) {
	r := newRig(t)
	all := []*joiner{r.joiner("", "own", "range", "sticky"), r.joiner("", "sticky", "range"), r.joiner("", "sticky", "range")}
	r.form(all...)
	for _, j := range all {
		if got := <-j.syncs; string(got.MemberAssignment) != j.id || *got.Protocol != "sticky" {
			t.Errorf("%s got %q under %s", j.id, got.MemberAssignment, *got.Protocol)
		}
	}
	r.expect(r.joiner("", "own").join(), kerr.InconsistentGroupProtocol)
}

func TestANewGroupGathersMembersBeforeItsFirstGeneration(t *testing.T) {
	r := newRig(t, "group.initial.rebalance.delay.ms=3000", "group.max.size=2")
	a := r.joiner("")
	b := r.joiner("")
	r.expect(a.join(), nil)
	r.wait(2 * time.Second)
	r.expect(b.join(), nil)
	r.expect(r.joiner("").join(), kerr.GroupMaxSizeReached)
	r.wait(2 * time.Second)
	r.expectState("PreparingRebalance")
	r.wait(time.Second)
	a.sync()
	if a.joined.Generation != 1 || len(a.joined.Members) != 2 {
		t.Errorf("first generation = %+v", a.joined)
	}
}

func TestStragglersAreRemoved(t *testing.T) {
	for name, straggle := range map[string]func(r *rig, a, b *joiner){
		"one that is silent for its session": func(r *rig, a, _ *joiner) {
			r.wait(9 * time.Second)
			r.expect(a.beat(), nil)
			r.wait(time.Second)
		},
		"one that beats but does not join": func(r *rig, a, b *joiner) {
			r.expect(a.join(), nil)
			for range 6 {
				r.expect(b.beat(), kerr.RebalanceInProgress)
				r.wait(5 * time.Second)
			}
			a.sync()
		},
		"one that joins but does not sync": func(r *rig, a, b *joiner) {
			r.expect(a.join(), nil)
			r.expect(b.join(), nil)
			a.sync()
			b.joined = <-b.joins
			for range 6 {
				r.expect(a.beat(), nil)
				r.expect(b.beat(), nil)
				r.wait(5 * time.Second)
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			a := r.joiner("")
			b := r.joiner("")
			r.form(a, b)
			straggle(r, a, b)
			r.expect(b.beat(), kerr.UnknownMemberID)
			r.expect(r.commit(b.as(), -1, "t", 1), kerr.UnknownMemberID)
			r.expect(a.join(), nil)
			a.sync()
			r.expectState("Stable")
		})
	}
}

func TestARestartedStaticLeaderKeepsItsAssignmentAndFencesItsOldSelf(t *testing.T) {
	r := newRig(t)
	old := r.joiner("a")
	other := r.joiner("b")
	next := r.joiner("a")
	r.form(old, other)
	r.expect(next.join(), nil)
	next.sync()
	if got := <-next.syncs; string(got.MemberAssignment) != old.id || !next.joined.SkipAssignment {
		t.Errorf("assignment %q after %+v, want that of %s", got.MemberAssignment, next.joined, old.id)
	}
	r.reload()
	r.expect(other.beat(), nil)
	r.expect(next.beat(), nil)
	r.expect(old.beat(), kerr.FencedInstanceID)
	r.expect(r.do(func(s *shard) error { return s.leave(s.group("g"), "", "a") }), nil)
	r.expect(other.beat(), kerr.RebalanceInProgress)
}

func TestOnlyThePresentGenerationCommits(t *testing.T) {
	r := newRig(t)
	a := r.joiner("")
	b := r.joiner("")
	r.expect(r.commit(committer{member: "x", epoch: 1}, -1, "t", 1), kerr.IllegalGeneration)
	r.form(a)
	r.expect(r.commit(admin, -1, "t", 1), kerr.UnknownMemberID)
	r.expect(b.join(), nil)
	r.expect(r.commit(a.as(), -1, "t", 2), nil) // On its way to joining again.
	r.expect(a.join(), nil)
	r.expect(r.commit(a.as(), -1, "t", 3), kerr.IllegalGeneration)
	b.sync()
	r.expect(r.commit(b.as(), -1, "t", 4), kerr.RebalanceInProgress)
	r.expectOffset("t", 2)
	r.expect(r.joiner("").join(), nil)
	r.expect(kerr.ErrorForCode((<-b.syncs).ErrorCode), kerr.RebalanceInProgress)
}
