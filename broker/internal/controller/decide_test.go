package controller

import (
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

// A scenario applies decisions to an image of running brokers, with no quorum. Its topic "t" has one partition.
type scenario struct {
	t       *testing.T
	image   *metadata.Image
	unclean bool
}

var partitionT = metadata.PartitionID{Topic: "t", LocalID: 1}

func newScenario(t *testing.T, format int, replicas ...int32) *scenario {
	s := &scenario{t: t, image: &metadata.Image{Cluster: metadata.Cluster{Format: format}}}
	for id := range int32(4) {
		s.restart(id+1, crashed)
	}
	s.must(metadata.Change{CreateTopic: &metadata.CreateTopic{Name: "t", LocalID: 1, Assignment: [][]int32{replicas}}})
	return s
}

func (s *scenario) decide(c metadata.Change) error {
	s.t.Helper()
	policy := Policy{Unclean: func(*metadata.Image, *metadata.Topic) bool { return s.unclean }}
	d, outcome := policy.Decide(s.image, c)
	draft := s.image.Draft()
	for _, r := range d.Records {
		if err := draft.Apply(r); err != nil {
			s.t.Fatal(err)
		}
	}
	draft.Index++
	s.image = &draft.Image
	return outcome
}

func (s *scenario) must(c metadata.Change) {
	s.t.Helper()
	if err := s.decide(c); err != nil {
		s.t.Fatal(err)
	}
}

func (s *scenario) partition() metadata.Partition { return s.image.Topics["t"].Partitions[0] }

func (s *scenario) leadership() metadata.Leadership {
	return metadata.Leadership{PartitionID: partitionT, LeaderEpoch: s.partition().LeaderEpoch}
}

func (s *scenario) setState(state metadata.BrokerState, ids ...int32) {
	for _, id := range ids {
		s.must(metadata.Change{SetBrokerState: &metadata.SetBrokerState{Broker: id, Epoch: s.image.Brokers[id].Epoch, State: state}})
	}
}

type lastRun int

const (
	crashed lastRun = iota
	stoppedCleanly
	lostItsDisk
)

func (s *scenario) restart(id int32, last lastRun) {
	r := &metadata.Register{NewestFormat: metadata.NewestFormat}
	r.Broker = metadata.Broker{ID: id, Incarnation: protocol.NewUUID(), Dirs: []string{"first"}}
	switch last {
	case stoppedCleanly:
		r.CleanEpoch = s.image.Brokers[id].Epoch
	case lostItsDisk:
		r.Dirs = []string{"second"}
	}
	s.must(metadata.Change{Register: r})
	s.setState(metadata.Active, id)
}

// propose is the leader's word on who is in sync and who stays eligible.
func (s *scenario) propose(e metadata.Eligibility, isr ...int32) {
	s.must(metadata.Change{
		AlterPartition: &metadata.AlterPartition{Leadership: s.leadership(), Epoch: s.partition().Epoch, ISR: isr, Eligibility: e},
	})
}

// report describes a log whose epochs 0, 1 and so on end at the given offsets.
func (s *scenario) report(id int32, ends ...int64) metadata.LogReport {
	r := metadata.LogReport{Broker: id, BrokerEpoch: s.image.Brokers[id].Epoch}
	for epoch, end := range ends {
		r.Epochs = append(r.Epochs, metadata.EpochEnd{Epoch: int32(epoch), End: end})
	}
	return r
}

// compare asks for an election by logs, which may be refused.
func (s *scenario) compare(waited bool, logs ...metadata.LogReport) {
	s.t.Helper()
	err := s.decide(metadata.Change{ElectByLogs: &metadata.ElectByLogs{Leadership: s.leadership(), Logs: logs, Waited: waited}})
	if err != nil && !errors.Is(err, kerr.EligibleLeadersNotAvailable) {
		s.t.Fatal(err)
	}
}

// crashAll brings some of brokers 1 to 3 back from a crash, and fences the rest.
func (s *scenario) crashAll(back ...int32) {
	for _, id := range back {
		s.restart(id, crashed)
	}
	s.setState(metadata.Fenced, metadata.Without([]int32{1, 2, 3}, back...)...)
}

func (s *scenario) fail(id int32, unreadable bool) {
	leave := &metadata.LeaveISR{PartitionID: partitionT, Broker: id, BrokerEpoch: s.image.Brokers[id].Epoch, Failed: true}
	leave.Unreadable = unreadable
	s.must(metadata.Change{LeaveISR: leave})
}

func TestElections(t *testing.T) {
	const none = metadata.NoLeader
	committed := metadata.Eligibility{ELR: []int32{2, 3}, Committed: &metadata.EpochEnd{End: 50}}
	for name, tc := range map[string]struct {
		play   func(*scenario)
		leader int32
		isr    []int32
	}{
		"a member of the ISR succeeds a fenced leader":         {func(s *scenario) { s.setState(metadata.Fenced, 1) }, 2, []int32{2, 3}},
		"the last to return from a crash does not lead unseen": {func(s *scenario) { s.crashAll(1, 2, 3) }, none, nil},
		"the longest log leads, in sync with its equal": {func(s *scenario) {
			s.crashAll(1, 2, 3)
			s.compare(false, s.report(1, 10), s.report(2, 90), s.report(3, 90))
		}, 2, []int32{2, 3}},
		"a later epoch beats a longer log": {func(s *scenario) {
			s.crashAll(1, 2, 3)
			s.compare(false, s.report(1, 90), s.report(2, 90), s.report(3, 40, 50))
		}, 3, []int32{3}},
		"a sound log beats its damaged equal": {func(s *scenario) {
			s.crashAll(1, 2, 3)
			damaged := s.report(1, 90)
			damaged.Damaged = true
			s.compare(false, damaged, s.report(2, 90), s.report(3, 10))
		}, 2, []int32{2}},
		"a running replica must answer": {func(s *scenario) {
			s.crashAll(1, 2, 3)
			s.compare(true, s.report(1, 10), s.report(2, 10))
		}, none, nil},
		"an answer from before a restart does not count": {func(s *scenario) {
			s.crashAll(1, 2, 3)
			stale := s.report(3, 90)
			s.restart(3, crashed)
			s.compare(true, s.report(1, 10), s.report(2, 10), stale)
		}, none, nil},
		"two of three wait a session for the third": {func(s *scenario) {
			s.crashAll(1, 2)
			s.compare(false, s.report(1, 10), s.report(2, 90))
		}, none, []int32{3}},
		"and then go on without it": {func(s *scenario) {
			s.crashAll(1, 2)
			s.compare(true, s.report(1, 10), s.report(2, 90))
		}, 2, []int32{2}},
		"one of three does not": {func(s *scenario) {
			s.crashAll(1)
			s.compare(true, s.report(1, 90))
		}, none, []int32{3}},
		"one that stopped cleanly is waited for": {func(s *scenario) {
			s.setState(metadata.Stopping, 3)
			s.crashAll(1, 2)
			s.compare(true, s.report(1, 90), s.report(2, 90))
		}, none, nil},
		"a replica that the leader has dropped is no candidate": {func(s *scenario) {
			s.propose(metadata.Eligibility{}, 1)
			s.crashAll(2, 3)
			s.compare(true, s.report(2, 90), s.report(3, 90))
		}, none, []int32{1}},
		"but leads if it holds all that a candidate does, and more": {func(s *scenario) {
			s.propose(metadata.Eligibility{}, 1)
			s.crashAll(1, 2, 3)
			s.compare(false, s.report(1, 10), s.report(2, 20), s.report(3, 5))
		}, 2, []int32{2}},
		"and not for an epoch that was never committed": {func(s *scenario) {
			s.propose(metadata.Eligibility{}, 1)
			s.crashAll(1, 2, 3)
			s.compare(false, s.report(1, 100), s.report(2, 50, 51), s.report(3, 5))
		}, 1, []int32{1}},
		"an eligible replica leads when the last in sync is fenced": {func(s *scenario) {
			s.propose(committed, 1)
			s.setState(metadata.Fenced, 1)
		}, 2, []int32{2}},
		"after a crash it shows that it reaches what is committed": {func(s *scenario) {
			s.propose(committed, 1)
			s.crashAll(3)
			s.compare(false, s.report(3, 50))
		}, 3, []int32{3}},
		"or else the others are waited for": {func(s *scenario) {
			s.propose(committed, 1)
			s.crashAll(2, 3)
			s.compare(true, s.report(2, 49), s.report(3, 49))
		}, none, []int32{1}},
		"unless unclean elections are allowed": {func(s *scenario) {
			s.unclean = true
			s.propose(committed, 1)
			s.crashAll(2, 3)
			s.compare(false, s.report(2, 48), s.report(3, 49))
		}, 3, []int32{3}},
		"an empty disk never leads": {func(s *scenario) {
			s.propose(metadata.Eligibility{}, 1)
			s.restart(1, lostItsDisk)
			s.compare(true, s.report(1, 0), s.report(2, 90), s.report(3, 90))
		}, none, nil},
		"a clean restart keeps the last member's place": {func(s *scenario) {
			s.propose(metadata.Eligibility{}, 1)
			s.restart(1, stoppedCleanly)
		}, 1, []int32{1}},
		"a failed log leads only as the last member": {func(s *scenario) {
			s.fail(1, false)
			s.fail(2, false)
			s.fail(3, false)
			s.setState(metadata.Fenced, 3)
			s.setState(metadata.Active, 3)
		}, 3, []int32{3}},
		"a log that does not open makes way for one that reaches as far": {func(s *scenario) {
			s.propose(metadata.Eligibility{}, 1)
			s.fail(1, true)
			unreadable := s.report(1, 90)
			unreadable.Unreadable = true
			s.compare(false, unreadable, s.report(2, 89), s.report(3, 90))
		}, 3, []int32{3}},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScenario(t, metadata.NewestFormat, 1, 2, 3)
			tc.play(s)
			if p := s.partition(); p.Leader != tc.leader || !slices.Equal(p.ISR, tc.isr) {
				t.Errorf("got %+v, want leader %d and ISR %v", p, tc.leader, tc.isr)
			}
		})
	}
}

func TestBeforeTheFormatRisesNoReplicaIsEligible(t *testing.T) {
	s := newScenario(t, 1, 1, 2, 3)
	s.crashAll(1, 2, 3)
	if p := s.partition(); p.Leader != 3 || !p.SameEligibility(metadata.Eligibility{}) {
		t.Errorf("got %+v, which a node of format 1 would misread", p)
	}
}

func TestAReassignmentEndsOnceTheNewReplicaIsInSync(t *testing.T) {
	s := newScenario(t, metadata.NewestFormat, 1, 2)
	s.must(metadata.Change{Reassign: &metadata.Reassign{PartitionID: partitionT, Replicas: []int32{4, 2}}})
	join := func(brokerEpoch int64) error {
		return s.decide(metadata.Change{AlterPartition: &metadata.AlterPartition{
			Leadership: s.leadership(), Epoch: s.partition().Epoch, ISR: []int32{1, 2, 4}, Joining: map[int32]int64{4: brokerEpoch},
		}})
	}
	if err := join(s.image.Brokers[4].Epoch - 1); !errors.Is(err, kerr.IneligibleReplica) {
		t.Errorf("a replica that has restarted since it caught up: got %v", err)
	}
	if err := join(s.image.Brokers[4].Epoch); err != nil {
		t.Fatal(err)
	}
	want := metadata.Partition{Replicas: []int32{4, 2}, ISR: []int32{2, 4}, Leader: 4, LeaderEpoch: 1, Epoch: 3, RiskEpoch: 1}
	if diff := cmp.Diff(want, s.partition(), cmpopts.EquateEmpty()); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func TestAReadOnlyTopicRefusesEveryoneButItsOwner(t *testing.T) {
	s := newScenario(t, metadata.NewestFormat, 1)
	alter := func(c metadata.AlterTopic) metadata.Change {
		c.Name = "t"
		return metadata.Change{AlterTopic: &c}
	}
	set := func(name string) metadata.Edit { return metadata.Edit{Set: map[string]string{name: "1"}} }
	s.must(alter(metadata.AlterTopic{Owner: "m", ReadOnly: &metadata.ReadOnly{Owner: "m", Alterable: []string{"local.*"}}}))
	for i, tc := range []struct {
		change metadata.Change
		want   error
	}{
		{metadata.Change{DeleteTopic: &metadata.DeleteTopic{Name: "t"}}, kerr.PolicyViolation},
		{alter(metadata.AlterTopic{Partitions: 2}), kerr.PolicyViolation},
		{alter(metadata.AlterTopic{Edit: set("retention.ms")}), kerr.PolicyViolation},
		{alter(metadata.AlterTopic{Owner: "other", Edit: set("retention.ms")}), kerr.PolicyViolation},
		{alter(metadata.AlterTopic{Edit: set("local.x")}), nil},
		{alter(metadata.AlterTopic{Owner: "m", Edit: set("retention.ms")}), nil},
		{metadata.Change{MakeWritable: &metadata.MakeWritable{Leadership: s.leadership()}}, metadata.ErrConflict},
		{alter(metadata.AlterTopic{Owner: "m", ReadOnly: &metadata.ReadOnly{Owner: "m", Ending: true}}), nil},
		{metadata.Change{MakeWritable: &metadata.MakeWritable{Leadership: s.leadership()}}, nil},
		{metadata.Change{DeleteTopic: &metadata.DeleteTopic{Name: "t"}}, nil},
	} {
		if err := s.decide(tc.change); !errors.Is(err, tc.want) {
			t.Errorf("change %d: got %v, want %v", i, err, tc.want)
		}
	}
}

func TestPlacementSpreadsLeadersAndRacks(t *testing.T) {
	image := &metadata.Image{Brokers: map[int32]*metadata.Broker{}}
	for id := range int32(6) {
		image.Brokers[id] = &metadata.Broker{ID: id, State: metadata.Active, Rack: fmt.Sprint(id / 2)}
	}
	assignment, err := place(image, 7, 0, 60, 3)
	if err != nil {
		t.Fatal(err)
	}
	led := map[int32]int{}
	for _, replicas := range assignment {
		led[replicas[0]]++
		if racks := map[int32]bool{replicas[0] / 2: true, replicas[1] / 2: true, replicas[2] / 2: true}; len(racks) < 3 {
			t.Errorf("%v share a rack", replicas)
		}
	}
	for id := range image.Brokers {
		if led[id] != 10 {
			t.Errorf("broker %d leads %d partitions, want 10", id, led[id])
		}
	}
}

func TestAnOnlyReplicaThatLostADirectoryLeadsAgainOnlyWithRecords(t *testing.T) {
	s := newScenario(t, metadata.NewestFormat, 1)
	s.restart(1, lostItsDisk)
	s.compare(true, s.report(1, 0))
	if leader := s.partition().Leader; leader != metadata.NoLeader {
		t.Fatalf("broker %d leads with an empty log", leader)
	}
	s.compare(false, s.report(1, 90))
	if leader := s.partition().Leader; leader != 1 {
		t.Errorf("the leader is %d once the log is back", leader)
	}
}

func TestAnUncleanElectionGivesUpOnlyALogThatDoesNotOpenAndOnlyOnce(t *testing.T) {
	s := newScenario(t, metadata.NewestFormat, 1)
	givenUp := func() bool {
		return s.partition().RiskEpoch > 0 && s.partition().RiskEpoch == s.partition().LeaderEpoch
	}
	for _, unreadable := range []bool{false, true} {
		s.fail(1, unreadable)
		report := s.report(1, 90)
		report.Unreadable = unreadable
		err := s.decide(metadata.Change{Elect: &metadata.Elect{PartitionID: partitionT, Unclean: true, Logs: []metadata.LogReport{report}}})
		if (err == nil) != unreadable || givenUp() != unreadable {
			t.Fatalf("unreadable %v: error %v, partition %+v", unreadable, err, s.partition())
		}
	}
	s.restart(1, stoppedCleanly)
	if givenUp() {
		t.Error("the election outlasts a restart")
	}
}

func TestAnElectionCompletesTheReassignmentThatWaitedForIt(t *testing.T) {
	s := newScenario(t, metadata.NewestFormat, 1, 2, 3)
	s.setState(metadata.Fenced, 1, 2, 3)
	var logs []metadata.LogReport
	for id := int32(1); id <= 3; id++ {
		s.restart(id, crashed)
		logs = append(logs, metadata.LogReport{Broker: id, BrokerEpoch: s.image.Brokers[id].Epoch, Epochs: []metadata.EpochEnd{{End: 5}}})
	}
	s.must(metadata.Change{Reassign: &metadata.Reassign{PartitionID: partitionT, Replicas: []int32{2}}})
	s.must(metadata.Change{ElectByLogs: &metadata.ElectByLogs{Leadership: s.leadership(), Logs: logs}})
	if p := s.partition(); p.Reassignment != nil || p.Leader != 2 || !slices.Equal(p.Replicas, []int32{2}) {
		t.Errorf("the partition is %+v", p)
	}
}
