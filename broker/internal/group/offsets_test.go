package group

import (
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/coord"
	"github.com/kmirror/kmirror/broker/metadata"
)

const week = 7 * 24 * time.Hour

func TestMarkersSettleTransactionalOffsets(t *testing.T) {
	r := newRig(t)
	r.expect(r.commit(admin, 7, "t", 10), nil)
	r.reload()
	r.expectOffset("t", -2)
	r.endTxn(7, true)
	r.expectOffset("t", 10)
	r.expect(r.commit(admin, 7, "t", 20), nil)
	r.endTxn(7, false)
	r.expectOffset("t", 10)
	r.expect(r.commit(admin, 7, "t", 30), nil)
	r.expect(r.commit(admin, -1, "t", 25), nil) // Later in the log, so it is what compaction keeps.
	r.endTxn(7, true)
	r.reload()
	r.expectOffset("t", 25)
	r.expect(r.commit(admin, 7, "t", 40), nil)
	r.expect(r.do(func(s *shard) error { return s.deleteGroup("g") }), nil)
	r.endTxn(7, true)
	r.expectState("Dead")
}

func TestOffsetsExpireOnceNobodyReadsTheirTopic(t *testing.T) {
	r := newRig(t, "group.consumer.session.timeout.ms=2000000000")
	r.create("dropped", 1)
	r.expect(r.commit(admin, -1, "t", 1), nil)
	r.expect(r.commit(admin, -1, "dropped", 1), nil)
	c := r.consumer("a", "t")
	r.expect(c.beat(), nil)
	r.wait(week)
	r.expectOffset("dropped", -1)
	r.expect(c.leave(leaveEpoch), nil)
	r.wait(week - time.Hour)
	r.expectOffset("t", 1)
	r.wait(time.Hour)
	r.expectState("Dead")
	r.compact()
	if len(r.log) > 0 {
		t.Errorf("%d records outlive the group", len(r.log))
	}
}

func TestARecreatedTopicHasNoOffsets(t *testing.T) {
	r := newRig(t)
	r.expect(r.commit(admin, -1, "t", 5), nil)
	r.create("t", 4)
	r.expectOffset("t", -1)
	r.wait(time.Hour)
	r.expectState("Dead")
}

func TestOffsetsOfSubscribedTopicsCannotBeDeleted(t *testing.T) {
	r := newRig(t)
	r.create("other", 1)
	r.expect(r.commit(admin, -1, "t", 1), nil)
	r.expect(r.commit(admin, -1, "other", 1), nil)
	r.form(r.joiner(""))
	targets := []commit{{partition: partition{"t", 0}, code: new(int16)}, {partition: partition{"other", 0}, code: new(int16)}}
	r.expect(r.do(func(s *shard) error { return s.deleteOffsets("g", targets) }), nil)
	r.expect(kerr.ErrorForCode(*targets[0].code), kerr.GroupSubscribedToTopic)
	r.expectOffset("t", 1)
	r.expectOffset("other", -1)
	r.expect(r.do(func(s *shard) error { return s.deleteGroup("g") }), kerr.NonEmptyGroup)
}

var t0 = metadata.PartitionID{Topic: "t"}

func (r *rig) expectOwned(c OwnedOffset, want Outcome) {
	r.t.Helper()
	c.Group = "g"
	c.Partition = t0
	var got Outcome
	err := r.do(func(s *shard) (err error) {
		got, err = s.commitAsOwner("m", c)
		return err
	})
	if got != want {
		r.t.Fatalf("outcome = %d (%v), want %d", got, err, want)
	}
}

func (r *rig) lower(owner string, to int64) {
	_ = r.do(func(s *shard) error {
		s.lower([]Bound{{t0, to}}, owner)
		return nil
	})
}

func TestAnOffsetThatIsNotLoweredNamesTheTransactionInItsWay(t *testing.T) {
	r := newRig(t)
	r.expect(r.commit(admin, 7, "t", 1), nil)
	r.create("t", 4) // The transaction now holds an offset of a deleted topic.
	r.expect(r.commit(admin, -1, "t", 50), nil)
	var answer shardResponse
	r.expect(r.do(func(s *shard) (err error) {
		answer, err = s.serveShardRequest(&shardRequest{Bounds: []Bound{{t0, 10}}}, 0)
		return err
	}), nil)
	if diff := cmp.Diff([]int64{7}, answer.Beyond); diff != "" {
		t.Errorf("producers (-want +got):\n%s", diff)
	}
	r.endTxn(7, false)
	r.expectOffset("t", 50)
	r.lower("", 10)
	r.expectOffset("t", 10)
}

func TestAnOwnerGivesWayToClients(t *testing.T) {
	r := newRig(t)
	r.expect(r.commit(admin, -1, "t", 7), nil) // From before mirroring began.
	r.wait(time.Second)
	since := r.now
	r.expectOwned(OwnedOffset{Offset: 50, Since: since}, Applied)
	r.expectOwned(OwnedOffset{Offset: 40, Since: since}, Applied)
	written := len(r.log)
	r.expectOwned(OwnedOffset{Offset: 40, Since: since}, Applied)
	if len(r.log) > written {
		t.Error("an unchanged offset was written again")
	}
	c := r.consumer("a", "t")
	r.expect(c.beat(), nil)
	r.expectOwned(OwnedOffset{Offset: 60, Since: since}, Active)
	r.expect(r.commit(c.as(), -1, "t", 80), nil)
	r.expect(c.leave(leaveEpoch), nil)
	r.reload()
	r.expectOwned(OwnedOffset{Offset: 60, Since: since}, Moved)
	r.lower("m", 10)
	r.expectOffset("t", 80)
	r.lower("", 70)
	r.expectOwned(OwnedOffset{Offset: 60, Since: since}, Moved)
	r.expectOffset("t", 70)
	r.expect(r.do(func(s *shard) error { return s.deleteOffsets("g", []commit{{partition: partition{"t", 0}}}) }), nil)
	r.expectOwned(OwnedOffset{Offset: 60, Since: since}, Applied)
	r.lower("m", 10)
	r.expectOffset("t", 10)
	r.expectOwned(OwnedOffset{Share: true}, Failed)
}

func TestAnOwnersOffsetsLastWhileTheTopicIsReadOnlyAndThenSome(t *testing.T) {
	r := newRig(t)
	readOnly := r.image.Topics["t"].Header()
	readOnly.ReadOnly = &metadata.ReadOnly{Owner: "m"}
	open := r.image.Topics["t"].Header()
	r.apply(metadata.Record{Topic: readOnly})
	r.expectOwned(OwnedOffset{Offset: 50}, Applied)
	r.wait(3 * week)
	r.apply(metadata.Record{Topic: open})
	r.wait(week / 2)
	r.expectOffset("t", 50)
	r.wait(week)
	r.expectOffset("t", -1)
}

func TestShareStateIsFencedByLeadersAndByResets(t *testing.T) {
	r := newRig(t)
	call := func(save bool, state ShareState, want error) (got ShareState) {
		t.Helper()
		r.expect(r.do(func(s *shard) (err error) {
			got, err = s.serveLeader(&shareCall{"g", t0, save, state})
			return err
		}), want)
		return got
	}
	call(false, ShareState{}, kerr.GroupIDNotFound)
	r.expectOwned(OwnedOffset{Share: true, Offset: 5, Since: r.now}, Applied)
	first := call(false, ShareState{LeaderEpoch: 1}, nil)
	early := first
	late := first
	early.Sequence = 1
	early.Start = 6
	late.Sequence = 2
	late.Start = 8
	late.Spans = []ShareSpan{{First: 9, End: 20, Done: true}}
	call(true, late, nil)
	call(true, early, nil)
	r.expectOwned(OwnedOffset{Share: true, Offset: 5, Since: r.now}, Moved)
	second := call(false, ShareState{LeaderEpoch: 2}, nil)
	if second.Start != 8 || second.lag(30) != 11 {
		t.Errorf("the second leader got %+v", second)
	}
	call(true, late, kerr.FencedLeaderEpoch)
	r.lower("", 12)
	r.reload()
	call(true, second, kerr.FencedStateEpoch)
	if diff := cmp.Diff([]ShareSpan{{First: 9, End: 12, Done: true}}, call(false, second, nil).Spans); diff != "" {
		t.Errorf("spans after the cut (-want +got):\n%s", diff)
	}
}

func FuzzReplayedShardsKeepWorking(f *testing.F) {
	seed := newRig(f)
	seed.expect(seed.commit(admin, -1, "t", 1), nil)
	j := seed.joiner("a")
	seed.form(j)
	seed.wait(time.Minute)
	seed.expect(seed.consumer("a", "t").beat(), nil)
	for _, e := range seed.log {
		f.Add(e.Key, e.Value)
	}
	f.Fuzz(func(t *testing.T, key, value []byte) {
		r := newRig(t)
		rec := coord.Record{Key: key, Value: value}
		if newShard(r.env).Replay(rec, coord.Origin{ProducerID: -1}) != nil {
			return
		}
		r.log = []entry{{Record: rec, producer: -1}}
		r.reload()
		r.wait(week)
		r.reload() // What it wrote must load too.
	})
}
