package replica

import (
	"errors"
	"testing"
	"time"

	"github.com/kmirror/kmirror/broker/fetch"
	"github.com/kmirror/kmirror/broker/internal/replication"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/storage"
	"github.com/kmirror/kmirror/storage/vfs"
)

func TestFollowerThatMissesACutToTheStartKeepsNoOpenTransaction(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	withOpenTxn := func() *storage.Log {
		dir, err := storage.OpenDir(vfs.NewMem(), "/data", storage.DirOptions{})
		must(err)
		t.Cleanup(func() { must(dir.Close()) })
		log, err := dir.Open(storage.LogID{Topic: "t"}, storage.Config{})
		must(err)
		_, err = log.Append(batch.Build(batch.Producer{ID: 7, Transactional: true}, []batch.Record{{Value: []byte("a")}}), 0, time.Now())
		must(err)
		return log
	}
	leader := withOpenTxn()
	log := withOpenTxn()
	must(errors.Join(leader.Reset(0), leader.AdvanceStart(1)))
	if d, diverges := replication.Diverges(leader, log.Offsets().End, log.LastEpoch()); diverges {
		t.Fatalf("the leader tells of the cut: %+v", d)
	}
	must((&follower{p: &Partition{log: log}}).take(fetch.Result{LogStartOffset: 1, HighWatermark: 1}))
	if got := log.Producers(); len(got) > 0 || log.Offsets() != leader.Offsets() {
		t.Errorf("the follower has offsets %+v and producers %+v; the leader has %+v and none", log.Offsets(), got, leader.Offsets())
	}
}
