package mirror_test

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"
	"golang.org/x/sync/errgroup"

	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
	"github.com/kmirror/kmirror/storage/vfs"
)

func (n *node) memory(id int32) *vfs.Mem { return n.Disk(id).Unwrap().(*vfs.Mem) }

func (n *node) firstSegment(id int32, partition string) string {
	return filepath.Join(n.DataDir(id), partition, "00000000000000000000.log")
}

// flip changes a bit that is some share of the way into a broker's first segment of a partition.
func (n *node) flip(id int32, partition string, percent int) {
	n.t.Helper()
	path := n.firstSegment(id, partition)
	size := len(must(vfs.ReadFile(n.Disk(id), path))(n.t))
	ok(n.t, n.memory(id).FlipBit(path, int64(8*(size-1)*percent/100)))
}

func (n *node) partitionOf(topic string) kadm.PartitionDetail {
	return must(n.adm.ListTopicsWithInternal(n.t.Context(), topic))(n.t)[topic].Partitions[0]
}

func (n *node) verifyDifferences() []admin.Difference {
	return must(n.Admin.Verify(n.t.Context(), "dr", topicT, admin.VerifyOptions{}))(n.t).Differences
}

func numbered(n int) (values []string) {
	for i := range n {
		values = append(values, fmt.Sprint(i))
	}
	return values
}

func TestACopyIsSyncedOnlyOnceItsSourceStopsAnswering(t *testing.T) {
	for name, stop := range map[string]func(*node, *fake){
		"refused": func(dr *node, source *fake) { dr.CutLink(source.addrs...) },
		"silent":  func(dr *node, source *fake) { dr.BlackholeLink(source.addrs...) },
		"paused":  func(dr *node, _ *fake) { dr.pause() },
	} {
		t.Run(name, func(t *testing.T) {
			source, dr := startPair(t)
			dr.follow(source.endpoint)
			dr.alter("request.timeout.ms=600000") // So that no timeout stands in for noticing the silence.
			path := dr.firstSegment(1, "t-0")
			synced := func() bool {
				onDisk, _ := vfs.ReadFile(dr.memory(1).CrashClone(0), path)
				return len(onDisk) == len(must(vfs.ReadFile(dr.Disk(1), path))(t))
			}
			var written []string
			eventually(t, "a record is not synced while the source answers", func() bool { // A busy machine can look like a silent source.
				written = append(written, fmt.Sprint(len(written)))
				source.write(written[len(written)-1])
				dr.AwaitCaughtUp(t)
				return !synced()
			})
			stop(dr, source)
			eventually(t, "the copy is synced", synced)
			dr.CutLink(source.addrs...)
			ok(t, errors.Join(dr.CutPower(1, 0), dr.Restart(1)))
			dr.FailOver(t, "dr", "t")
			dr.holds(written...)
		})
	}
}

func TestADamagedCopyWithNoOtherReplicaIsMendedFromItsSource(t *testing.T) {
	source, dr := startPair(t)
	source.write(numbered(20)...)
	dr.follow(source.endpoint)
	dr.flip(1, "t-0", 50)
	if found := dr.verifyDifferences(); len(found) == 0 {
		t.Fatal("verify finds nothing")
	}
	dr.sameAs(source.endpoint, "t", 1)
	dr.AwaitCaughtUp(t)
	equal(t, "differences", len(dr.verifyDifferences()), 0)
}

func TestADamagedCopyWhoseSourceIsGoneIsNamedAndFailsOverUncut(t *testing.T) {
	source, dr := startPair(t)
	source.write(numbered(20)...)
	dr.follow(source.endpoint)
	dr.CutLink(source.addrs...)
	ok(t, dr.Stop(1))
	dr.flip(1, "t-0", 100)
	ok(t, dr.Restart(1))
	refused(t, dr.awaitCause(admin.Mirroring, mirrormsg.CauseDamaged), "00000000000000000000.log", "offsets 19 to 19")
	equal(t, "last mirrored offset", dr.FailOver(t, "dr", "t").Topics[0].Receipts[0].LastMirroredOffset, 19)
	dr.write("after")
	equal(t, "end", must(dr.adm.ListEndOffsets(t.Context(), "t"))(t)["t"][0].Offset, 21)
}

func TestVerifyFindsDamageOnAFollowerWhichThenMendsItself(t *testing.T) {
	t.Parallel()
	source, dr := startFake(t, kfake.SeedTopics(1, "t")), startNode(t, 3)
	source.write(numbered(20)...)
	dr.follow(source.endpoint)
	follower := dr.partitionOf("t").Replicas[1]
	sound := must(vfs.ReadFile(dr.Disk(follower), dr.firstSegment(follower, "t-0")))(t)
	dr.flip(follower, "t-0", 10)
	found := dr.verifyDifferences()
	if len(found) != 1 || found[0].Kind != "replica" || !strings.Contains(found[0].Message, fmt.Sprint("broker ", follower)) {
		t.Fatalf("verify finds %+v", found)
	}
	eventually(t, "verify finds nothing", func() bool { return len(dr.verifyDifferences()) == 0 })
	equal(t, "segment", must(vfs.ReadFile(dr.Disk(follower), dr.firstSegment(follower, "t-0")))(t), sound)
}

func TestDamageToOneReplicaOfTheMirrorStatesDoesNotStopAFailover(t *testing.T) {
	t.Parallel()
	source, dr := startFake(t, kfake.SeedTopics(1, "t")), startNode(t, 3, "mirror.topic.num.partitions=1")
	source.write("a")
	dr.follow(source.endpoint)
	replicas := dr.partitionOf("__mirror_state").Replicas
	dr.flip(replicas[1], "__mirror_state-0", 50)
	ok(t, dr.Stop(replicas[0]))
	dr.FailOver(t, "dr", "t")
	dr.holds("a")
}

func TestTwoNodesFailOverAfterACrashOfAllThree(t *testing.T) {
	t.Parallel()
	source, dr := startFake(t, kfake.SeedTopics(3, "t")), startNode(t, 3, "min.insync.replicas=2")
	source.write("a", "b")
	dr.follow(source.endpoint)
	dr.CutLink(source.addrs...)
	for _, id := range dr.IDs() {
		dr.Isolate(id)
	}
	ok(t, errors.Join(dr.Kill(1), dr.Kill(2), dr.Kill(3)))
	dr.Rejoin(1)
	dr.Rejoin(2)
	ok(t, dr.Restart(1, 2))
	dr.FailOver(t, "dr", "t")
	dr.write("c")
	dr.holds("a", "b", "c")
}

func TestAFailoverCompletesWithOneReplicaInSync(t *testing.T) {
	for name, promote := range map[string]bool{"remove": false, "promote": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			source, dr := startFake(t, kfake.SeedTopics(1, "t")), startNode(t, 3, "min.insync.replicas=2")
			source.write("a")
			dr.Mirror(t, "dr", source.addrs)
			must(dr.Admin.Add(t.Context(), "dr", topicT, admin.AddOptions{ReplicationFactor: 2}))(t)
			dr.AwaitCaughtUp(t)
			follower := dr.partitionOf("t").Replicas[1]
			ok(t, dr.Stop(follower))
			source.write("b", "c")
			var offsets kadm.Offsets
			offsets.AddOffset("t", 0, 3, -1)
			ok(t, source.adm.CommitAllOffsets(t.Context(), "g", offsets))
			dr.Await(t, func(p admin.Partition) bool { return p.SourceOffset == 3 }, "t")
			dr.holds("a")

			if promote {
				must(dr.Admin.Promote(t.Context(), "dr", topicT, admin.PromoteOptions{QuietPeriod: 100 * time.Millisecond}))(t)
				equal(t, "the group's offset", must(dr.adm.FetchOffsets(t.Context(), "g"))(t)["t"][0].At, 3)
			} else {
				dr.FailOver(t, "dr", "t")
			}
			dr.holds("a", "b", "c")
		})
	}
}

func TestAFullDiskCanFailOverOrResumeCopying(t *testing.T) {
	for _, name := range []string{"fail over", "resume"} {
		t.Run(name, func(t *testing.T) {
			source, dr := startPair(t)
			dr.memory(1).SetCapacity(4 << 20)
			dr.follow(source.endpoint)
			source.write(slices.Repeat([]string{strings.Repeat("v", 100_000)}, 50)...)
			refused(t, dr.awaitCause(admin.Mirroring, mirrormsg.CauseDisk), "no room")
			if name == "resume" {
				dr.memory(1).SetCapacity(40 << 20)
				dr.AwaitCaughtUp(t)
				dr.sameAs(source.endpoint, "t", 1)
				return
			}
			last := dr.FailOver(t, "dr", "t").Topics[0].Receipts[0].LastMirroredOffset
			if got := len(recordsOf(t, dr.read("t", 0).batches)); got != int(last)+1 || got < 20 {
				t.Errorf("%d records are served, and the last mirrored offset is %d", got, last)
			}
		})
	}
}

func TestAFailbackCutsMoreThanTheDiskHasFree(t *testing.T) {
	home, dr := startTwo(t)
	home.memory(1).SetCapacity(10 << 20)
	home.write("shared")
	dr.follow(home.endpoint)
	dr.FailOver(t, "dr", "t")
	tail := slices.Repeat([]string{strings.Repeat("v", 100_000)}, 60)
	home.write(tail...)
	equal(t, "cut", home.failBack(dr.endpoint), [2]int64{1, 60})
	dr.write("later")
	home.AwaitCaughtUp(t)
	home.holds("shared", "later")
	equal(t, "saved records of the tail", len(slices.DeleteFunc(home.saved(), func(v string) bool { return v == "shared" })), len(tail))
}

func TestConcurrentAppendsToAMirrorsSettingAllCount(t *testing.T) {
	t.Parallel()
	source, dr := startFake(t), startNode(t, 3)
	dr.Mirror(t, "dr", source.addrs)
	const setting = "mirror.groups.exclude"
	var appends errgroup.Group
	for i, group := range numbered(20) {
		appends.Go(func() error {
			resp, err := dr.Request(t.Context(), int32(1+i%3), &kmsg.IncrementalAlterConfigsRequest{
				Resources: []kmsg.IncrementalAlterConfigsRequestResource{{
					ResourceType: mirrormsg.ConfigResourceType, ResourceName: "dr",
					Configs: []kmsg.IncrementalAlterConfigsRequestResourceConfig{{Name: setting, Op: kmsg.IncrementalAlterConfigOpAppend, Value: &group}},
				}},
			})
			if err != nil {
				return err
			}
			out := resp.(*kmsg.IncrementalAlterConfigsResponse).Resources[0]
			return protocol.ErrorFor(out.ErrorCode, out.ErrorMessage)
		})
	}
	ok(t, appends.Wait())
	eventually(t, "every group is in the list", func() bool {
		resp := must(dr.Request(t.Context(), 1, &kmsg.DescribeConfigsRequest{Resources: []kmsg.DescribeConfigsRequestResource{
			{ResourceType: mirrormsg.ConfigResourceType, ResourceName: "dr", ConfigNames: []string{setting}},
		}}))(t)
		list := strings.Split(*resp.(*kmsg.DescribeConfigsResponse).Resources[0].Configs[0].Value, ",")
		return !slices.ContainsFunc(numbered(20), func(group string) bool { return !slices.Contains(list, group) })
	})
}
