package controller

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/internal/quorum"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

// A testController is the controller of a quorum of one, node 1.
type testController struct {
	*Controller
	t     *testing.T
	store *quorum.Store
	stop  func()
}

func (o *testController) must(err error) {
	o.t.Helper()
	if err != nil {
		o.t.Fatal(err)
	}
}

func (o *testController) await(what string, done func() bool) {
	o.t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			o.t.Fatalf("still waiting for %s", what)
		}
	}
}

// startController starts a controller that knows only what is in the store.
func startController(t *testing.T, store *quorum.Store) *testController {
	o := &testController{t: t, store: store}
	logger := slog.New(slog.DiscardHandler)
	q, err := quorum.Open(quorum.Options{NodeID: 1, Voters: map[int32]string{1: ""}, Store: store, Logger: logger, Dial: unreachable})
	o.must(err)
	policy := Policy{Unclean: func(*metadata.Image, *metadata.Topic) bool { return false }}
	o.Controller = New(q, Options{Policy: policy, NodeID: 1, SessionTimeout: time.Hour, Logger: logger})
	ctx, cancel := context.WithCancel(t.Context())
	var wg sync.WaitGroup
	wg.Go(func() { o.Run(ctx) })
	o.stop = sync.OnceFunc(func() {
		cancel()
		wg.Wait()
		o.must(q.Close())
	})
	t.Cleanup(o.stop)
	o.await("the controller", o.Active)
	return o
}

func unreachable(context.Context, quorum.Target) (net.Conn, error) {
	return nil, errors.New("down")
}

func (o *testController) successor() *testController {
	o.stop()
	return startController(o.t, o.store)
}

func (o *testController) change(change metadata.Change) error {
	o.t.Helper()
	_, outcomes, err := o.Propose(Attempt{}, []metadata.Change{change})
	o.must(err)
	return outcomes[0]
}

func (o *testController) register(id int32, format int) error {
	broker := metadata.Broker{ID: id, Incarnation: protocol.NewUUID()}
	return o.change(metadata.Change{Register: &metadata.Register{Broker: broker, NewestFormat: format}})
}

func (o *testController) setState(id int32, state metadata.BrokerState) {
	epoch := o.quorum.Image().Brokers[id].Epoch
	o.must(o.change(metadata.Change{SetBrokerState: &metadata.SetBrokerState{Broker: id, Epoch: epoch, State: state}}))
}

// oldCluster has a cluster as an older release left it, with brokers 1 to 3.
func oldCluster(t *testing.T) *testController {
	o := startController(t, quorum.NewMemoryStore())
	cluster := o.quorum.Image().Cluster
	if cluster.Format != metadata.NewestFormat {
		t.Errorf("a new cluster has format %d", cluster.Format)
	}
	cluster.Format = 0
	_, err := o.quorum.Commit(o.quorum.Image(), []metadata.Record{{Cluster: &cluster}})
	o.must(err)
	for id := range int32(3) {
		o.must(o.register(1+id, 0))
	}
	return o
}

func (o *testController) wantHeldBackBy(want ...int32) {
	o.t.Helper()
	got, err := o.raiseFormat()
	o.must(err)
	if version := o.quorum.Image().FormatVersion(); !slices.Equal(got, want) || (version == 1) != (len(want) > 0) {
		o.t.Fatalf("format %d is held back by %v, want %v", version, got, want)
	}
}

func TestFormatRisesWithTheLastNodesRegistration(t *testing.T) {
	o := oldCluster(t)
	o.must(o.register(1, metadata.NewestFormat))
	o.must(o.register(2, metadata.NewestFormat))
	o.wantHeldBackBy(3)
	o.setState(2, metadata.Fenced)
	o.must(o.register(3, metadata.NewestFormat))
	o.wantHeldBackBy(2) // It has stopped, and may come back older.
	o.must(o.register(2, 0))
	o.wantHeldBackBy(2)
	o.must(o.register(2, metadata.NewestFormat))
	if version := o.quorum.Image().FormatVersion(); version != metadata.NewestFormat {
		t.Errorf("the format is %d right after the last registration", version)
	}
	if err := o.register(3, 0); !errors.Is(err, kerr.UnsupportedVersion) {
		t.Errorf("an old node registers: %v", err)
	}
}

func TestNewControllerLearnsFormatsFromHeartbeats(t *testing.T) {
	o := oldCluster(t)
	o.must(o.register(1, metadata.NewestFormat))
	o = o.successor()
	o.wantHeldBackBy(1, 2, 3)
	for _, id := range []int32{1, 2} {
		_, err := o.Heartbeat(id, o.quorum.Image().Brokers[id].Epoch, metadata.NewestFormat)
		o.must(err)
	}
	o.setState(3, metadata.Fenced)
	o.wantHeldBackBy(3)
	o.must(o.change(metadata.Change{Unregister: new(int32(3))}))
	o.wantHeldBackBy()
}

func TestVoterThatNeverRegisteredHoldsTheFormatBack(t *testing.T) {
	if got := holdingBack(&metadata.Image{}, []int32{4}, nil); !slices.Equal(got, []int32{4}) {
		t.Errorf("held back by %v", got)
	}
}

func TestRepeatedChangesTakeEffectOnceUnderAnyController(t *testing.T) {
	o := startController(t, quorum.NewMemoryStore())
	o.must(o.register(1, metadata.NewestFormat))
	o.setState(1, metadata.Active)
	for _, name := range []string{"grown", "deleted"} {
		o.must(o.change(metadata.Change{CreateTopic: &metadata.CreateTopic{Name: name, ID: protocol.NewUUID(), Assignment: [][]int32{{1}}}}))
	}
	firstID := o.quorum.Image().NextProducerID
	changes := []metadata.Change{
		{AlterTopic: &metadata.AlterTopic{Name: "grown", Partitions: 2}},
		{DeleteTopic: &metadata.DeleteTopic{Name: "absent"}},
		{DeleteTopic: &metadata.DeleteTopic{Name: "deleted"}},
		{ClaimProducerIDs: &metadata.ClaimProducerIDs{First: firstID, Count: 10}},
		{Require: []metadata.Entry{{Space: "s", Key: "k"}}, Put: []metadata.Entry{{Space: "s", Key: "k", Value: []byte("v")}}},
		{RaiseEpoch: &metadata.RaiseEpoch{Leadership: metadata.Leadership{PartitionID: metadata.PartitionID{Topic: "grown"}}}},
		// This one is refused, and still has a record.
		{AlterPartition: &metadata.AlterPartition{Leadership: metadata.Leadership{PartitionID: metadata.PartitionID{Topic: "grown", Index: 1}}}},
	}
	for i := range changes {
		changes[i].Serial = uint64(1 + i)
	}
	want := []int16{0, kerr.UnknownTopicOrPartition.Code, 0, 0, 0, 0, kerr.InvalidRequest.Code}
	attempt := Attempt{Broker: 1, Epoch: 5}
	send := func(from int) {
		t.Helper()
		attempt.Number++
		_, outcomes, err := o.Propose(attempt, changes[from:])
		o.must(err)
		for i, outcome := range outcomes {
			if protocol.Code(outcome) != want[from+i] {
				t.Errorf("attempt %d, change %d: %v, want code %d", attempt.Number, from+i, outcome, want[from+i])
			}
		}
	}
	send(0)
	send(0)
	o = o.successor()
	send(0)
	// One caller has given up, and another has come.
	changes = append(changes, metadata.Change{Serial: 8, AlterTopic: &metadata.AlterTopic{Name: "grown", Partitions: 3}})
	want = append(want, 0)
	send(1)
	o = o.successor()
	send(2)
	if image := o.quorum.Image(); image.NextProducerID != firstID+10 || image.Topics["grown"].Partitions[0].LeaderEpoch != 1 {
		t.Errorf("a change took effect twice: %+v", image)
	}

	for _, late := range []Attempt{{1, 5, 1}, attempt, {1, 4, 99}} {
		if _, _, err := o.Propose(late, changes); !errors.Is(err, kerr.NotController) {
			t.Errorf("the delayed attempt %v: %v", late, err)
		}
	}
	// The next run of the broker numbers its changes from 1 again.
	attempt.Epoch++
	changes = []metadata.Change{{Serial: 3, DeleteTopic: &metadata.DeleteTopic{Name: "deleted"}}}
	want = []int16{kerr.UnknownTopicOrPartition.Code}
	send(0)
}

func TestEditOfSettingsThatHaveChangedConflicts(t *testing.T) {
	o := startController(t, quorum.NewMemoryStore())
	edit := metadata.Edit{Set: map[string]string{"a": "1"}, Base: metadata.Digest(nil)}
	change := metadata.Change{SetConfigs: &metadata.SetConfigs{Resource: metadata.Resource{Type: kmsg.ConfigResourceTypeBroker}, Edit: edit}}
	o.must(o.change(change))
	if err := o.change(change); !errors.Is(err, metadata.ErrConflict) {
		t.Errorf("the second edit: %v", err)
	}
}
