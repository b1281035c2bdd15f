package broker_test

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/brokertest"
)

// filesIn returns every file below a directory, by name.
func filesIn(t *testing.T, dir string) map[string]string {
	files := map[string]string{}
	err := filepath.WalkDir(dir, func(path string, e os.DirEntry, err error) error {
		if err != nil || e.IsDir() || e.Name() == "reserve" {
			return err
		}
		data, err := os.ReadFile(path)
		files[path] = string(data)
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	return files
}

func TestOneNodeOfThreeGoesOnAlone(t *testing.T) {
	f := start(t, brokertest.Options{Brokers: 3, Dir: t.TempDir(), Settings: map[string]string{
		"min.insync.replicas": "2", "offsets.topic.replication.factor": "3", "log.disk.reserve.bytes": "65536",
	}})
	cluster := f.clusterID(3)
	f.create("t", [][]int32{{1, 2, 3}})
	f.create("elsewhere", [][]int32{{1, 2}})
	f.produce("t", numbers(0, 10)...)
	f.produce("elsewhere", "only on the lost nodes")
	_, err := f.Recover(f.ctx, 3, true)
	f.wantError(err, "stop it first")
	f.must(f.Kill(3))
	_, err = f.Recover(f.ctx, 3, true)
	f.wantError(err, "the voters have a majority")
	f.must(errors.Join(f.Kill(1), f.Kill(2)))

	before := filesIn(t, f.DataDir(3))
	survey, err := f.Recover(f.ctx, 3, false)
	f.must(err)
	want := []broker.SurveyedPartition{{Topic: "elsewhere", Fate: broker.Offline}, {Topic: "t", Fate: broker.InSync, EndOffset: 10}}
	if diff := cmp.Diff(want, survey.Partitions); diff != "" || survey.Recovered {
		t.Errorf("recovered: %v; partitions (-want +got):\n%s", survey.Recovered, diff)
	}
	if !cmp.Equal(before, filesIn(t, f.DataDir(3))) {
		t.Error("the survey changed the directory")
	}

	_, err = f.Recover(f.ctx, 3, true)
	f.must(errors.Join(err, f.Restart(3)))
	f.wantVoters(3, 3)
	f.produce("t", numbers(10, 20)...)
	f.wantValues("t", numbers(0, 20))
	f.awaitPartition(3, "elsewhere", -1)
	var offsets kadm.Offsets
	offsets.AddOffset("t", 0, 7, -1)
	brokertest.Eventually(t, func() error { return f.admin.CommitAllOffsets(f.ctx, "g", offsets) })
	if f.clusterID(3) != cluster {
		t.Errorf("the cluster's id went from %s to %s", cluster, f.clusterID(3))
	}

	// The two have a majority of the old voters.
	kept, err := f.logBytes(1, "elsewhere")
	f.must(errors.Join(err, f.Launch(1, 2)))
	f.wantError(f.AwaitReady(1), "recovered on node 3 without this node")
	f.wantError(f.AwaitReady(2), "recovered on node 3 without this node")
	_, err = f.Recover(f.ctx, 1, true)
	f.wantError(err, "recovered on node 3 without this node")
	if left, _ := f.logBytes(1, "elsewhere"); len(kept) == 0 || !bytes.Equal(left, kept) {
		t.Errorf("node 1 had %d bytes, and has %d", len(kept), len(left))
	}

	f.must(errors.Join(f.ReplaceDisk(2), f.Restart(2), f.addVoter(3, 2)))
	f.move("t", 3, 2)
	f.awaitSameBytes("t", 3, 2)
	elect := &kmsg.ElectLeadersRequest{ElectionType: 1, Topics: []kmsg.ElectLeadersRequestTopic{{Topic: "elsewhere", Partitions: []int32{0}}}}
	wantCode(t, "an unclean election", ask[*kmsg.ElectLeadersResponse](f, 3, elect).Topics[0].Partitions[0].ErrorCode, nil)
	f.produce("elsewhere", "anew")
}

func TestSurvivorThatWasOutOfSyncSaysSoAndLeads(t *testing.T) {
	f := start(t, brokertest.Options{Brokers: 3, Settings: map[string]string{"replica.lag.time.max.ms": "500"}})
	f.create("t", [][]int32{{1, 3}})
	f.produce("t", numbers(0, 5)...)
	f.must(f.Stop(3))
	f.produce("t", numbers(5, 10)...)
	f.must(errors.Join(f.Kill(1), f.Kill(2)))
	survey, err := f.Recover(f.ctx, 3, true)
	f.must(errors.Join(err, f.Restart(3)))
	if diff := cmp.Diff([]broker.SurveyedPartition{{Topic: "t", Fate: broker.Behind, EndOffset: 5}}, survey.Partitions); diff != "" {
		t.Errorf("partitions (-want +got):\n%s", diff)
	}
	f.wantValues("t", numbers(0, 5))
}
