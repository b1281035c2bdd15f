package mirror_test

// Each test here fails if one action is taken out of a failover.

import (
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/mirror/internal/rig"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
	"github.com/kmirror/kmirror/protocol/props"
	"github.com/kmirror/kmirror/storage/vfs"
)

// hosts is an extension that gives a test each broker's Host.
type hosts struct{ byID sync.Map }

func (*hosts) Settings() (_, _ []props.Def) { return nil, nil }

func (h *hosts) Attach(host *broker.Host) error {
	h.byID.Store(host.ID(), host)
	return nil
}

func (h *hosts) of(id int32) *broker.Host {
	host, _ := h.byID.Load(id)
	return host.(*broker.Host)
}

func startNodeWithHosts(t *testing.T, brokers int, pairs ...string) (*node, *hosts) {
	h := new(hosts)
	c := rig.Start(t, rig.Options{Brokers: brokers, Settings: settings(pairs...), Beside: []broker.Extension{h}})
	return &node{c, connect(t, c.Addrs())}, h
}

// holdWrites makes a broker's writes to the paths that contain part wait until release. Held is closed once one does.
func (n *node) holdWrites(id int32, part string) (held <-chan struct{}, release func()) {
	reached := make(chan struct{})
	released := make(chan struct{})
	reach := sync.OnceFunc(func() { close(reached) })
	n.Disk(id).Inject(func(op vfs.Op, path string) error {
		if op == vfs.OpWrite && strings.Contains(path, part) {
			reach()
			<-released
		}
		return nil
	})
	release = sync.OnceFunc(func() { close(released) })
	n.t.Cleanup(release)
	return reached, release
}

// startFailOver fails "t" over in the background. The function that it returns waits for the receipt of partition 0.
func (n *node) startFailOver() func() admin.Receipt {
	var result admin.Result
	var err error
	var running sync.WaitGroup
	running.Go(func() { result, err = n.Admin.Remove(n.t.Context(), "dr", topicT, admin.RemoveOptions{}) })
	return func() admin.Receipt {
		n.t.Helper()
		running.Wait()
		ok(n.t, err)
		return result.Topics[0].Receipts[0]
	}
}

// stateOfT returns the stored record of partition 0 of "t", in a cluster of one broker.
func (n *node) stateOfT() mirrormsg.TopicStates {
	n.t.Helper()
	key := mirrormsg.StateKey{
		SourceClusterID: must(n.Admin.List(n.t.Context()))(n.t)[0].SourceClusterID,
		TopicID:         must(n.adm.ListTopics(n.t.Context(), "t"))(n.t)["t"].ID,
	}
	req := &mirrormsg.ReadMirrorStatesRequest{Topics: []mirrormsg.StateQuery{{StateKey: key}}}
	result := must(n.Request(n.t.Context(), 1, req))(n.t).(*mirrormsg.ReadMirrorStatesResponse).Topics[0]
	ok(n.t, result.Err())
	return mirrormsg.TopicStates{StateKey: key, States: result.States}
}

// rewriteStateOfT stores what another leader might have left. The partition takes it up in its next leader epoch.
func (n *node) rewriteStateOfT(edit func(*mirrormsg.PartitionState)) {
	n.t.Helper()
	states := n.stateOfT()
	states.States[0].Revision += 1000
	edit(&states.States[0])
	req := &mirrormsg.WriteMirrorStatesRequest{Topics: []mirrormsg.TopicStates{states}}
	result := must(n.Request(n.t.Context(), 1, req))(n.t).(*mirrormsg.WriteMirrorStatesResponse).Topics[0]
	ok(n.t, result.Err())
	equal(n.t, "newer records", len(result.States), 0)
}

func TestLeaderThatLacksRecordsCorrectsTheReceiptAndTheSyncedOffsets(t *testing.T) {
	t.Parallel()
	source := startFake(t, kfake.SeedTopics(1, "t"))
	dr, hosts := startNodeWithHosts(t, 1, "mirror.metadata.refresh.interval.ms=20")
	source.write("a", "b", "c", "d")
	source.commitAt("g", "t", 4, -1)
	dr.follow(source.endpoint)
	dr.awaitOffset("g", 4)
	dr.pause()

	// The leader that had all four records began the failover and died. Its successor has two.
	dr.rewriteStateOfT(func(s *mirrormsg.PartitionState) {
		s.State = mirrormsg.Stopping
		s.StoppedMillis = time.Now().UnixMilli()
		s.Receipt.LastMirroredOffset = 3
	})
	lead := must(hosts.of(1).Lead("t", 0))(t)
	must(lead.Cut(t.Context(), 2))(t)

	want := []admin.Receipt{{LastMirroredOffset: 1, LostRecords: 2, Guarantee: admin.GuaranteeNone}}
	equal(t, "receipts", dr.FailOver(t, "dr", "t").Topics[0].Receipts, want)
	equal(t, "the group's offsets, which must not skip the next writes", dr.offsetsOf("g"), map[string]int64{"t": 2})
}

func TestLeaderThatLacksTheMarkersOfARecordedFailoverAppendsThem(t *testing.T) {
	source, dr := startPair(t)
	source.transactions()
	dr.follow(source.endpoint)
	dr.pause()
	dr.rewriteStateOfT(func(s *mirrormsg.PartitionState) { s.State = mirrormsg.Stopped })
	dr.restart()
	dr.FailOver(t, "dr", "t")
	equal(t, "end, with one ABORT marker", dr.read("t", 0).end, 5)
}

func TestPartitionTakesNoWritesUntilItsInSyncReplicasHoldTheMarkers(t *testing.T) {
	t.Parallel()
	source := startFake(t, kfake.SeedTopics(1, "t"))
	dr, hosts := startNodeWithHosts(t, 3, "mirror.topic.num.partitions=1", "mirror.topic.replication.factor=1")
	source.transactions()
	dr.follow(source.endpoint)
	dr.awaitFullISR()
	leader := dr.leaderOf("t")
	coordinator := dr.leaderOf("__mirror_state")
	follower := slices.DeleteFunc(dr.IDs(), func(id int32) bool { return id == leader || id == coordinator })[0]

	held, release := dr.holdWrites(follower, "/t-0/00000000000000000000.log")
	receipt := dr.startFailOver()
	<-held
	time.Sleep(time.Second) // Time enough for the rest of the failover, if nothing holds it.
	if p := hosts.of(leader).Image().Topics["t"].Partitions[0]; !p.ReadOnly && slices.Contains(p.ISR, follower) {
		t.Errorf("the partition takes writes, although broker %d is in sync without the ABORT marker", follower)
	}
	release()
	equal(t, "aborted transactions", receipt().AbortedTransactions, 1)
}

func TestNothingIsCopiedBeyondTheLastMirroredOffset(t *testing.T) {
	source, dr := startPair(t)
	source.write("a")
	dr.follow(source.endpoint)
	held, release := dr.holdWrites(1, "__mirror_state-")
	receipt := dr.startFailOver()
	<-held
	source.write("late")
	time.Sleep(300 * time.Millisecond) // Time enough to fetch it, if anything does.
	release()
	last := receipt().LastMirroredOffset
	equal(t, "end", dr.read("t", 0).end, last+1)
}

func TestRecordsAndMarkersOfAFailoverSurviveAPowerCut(t *testing.T) {
	t.Parallel()
	source := startFake(t, kfake.SeedTopics(1, "t"))
	source.transactions()
	for seed := range uint64(4) {
		dr := startNode(t, 1)
		dr.follow(source.endpoint)
		dr.FailOver(t, "dr", "t")
		ok(t, dr.CutPower(1, seed))
		ok(t, dr.Restart(1))
		equal(t, "end, with one ABORT marker", dr.read("t", 0).end, 5)
	}
}

func TestPartitionReportsAndFailsOverWhenItsSettingsAllowNoClient(t *testing.T) {
	t.Parallel()
	source := startFake(t, kfake.SeedTopics(1, "t"))
	dr, hosts := startNodeWithHosts(t, 1)
	source.write("a")
	dr.follow(source.endpoint)
	storeUnchecked(t, hosts.of(1), settings("client.id="+strings.Repeat("x", 300)))
	refused(t, dr.awaitCause(admin.Mirroring, mirrormsg.CauseLocalError), "the mirror's settings allow no client")
	equal(t, "last mirrored offset", dr.FailOver(t, "dr", "t").Topics[0].Receipts[0].LastMirroredOffset, 0)
}
