package broker_test

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kmirror/kmirror/broker/brokertest"
)

// spoilRetention flips the bit that makes retention.ms 0 in a broker's metadata log, and returns the file's path.
func (f *fixture) spoilRetention(id int32) string {
	f.t.Helper()
	path := filepath.Join(f.DataDir(id), "metadata", "raft.db")
	data, err := os.ReadFile(path)
	f.must(err)
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	f.must(err)
	defer func() { f.must(file.Close()) }()
	const prefix = `"retention.ms":"`
	if !bytes.Contains(data, []byte(prefix+"8")) {
		f.t.Fatalf("%s lacks the setting", path)
	}
	for at := range data {
		if bytes.HasPrefix(data[at:], []byte(prefix+"8")) {
			_, err := file.WriteAt([]byte("0"), int64(at+len(prefix)))
			f.must(err)
		}
	}
	return path
}

const longRetention = "800000000"

func (f *fixture) wantRetentionKept() {
	f.t.Helper()
	if got := f.settledSetting("t", "retention.ms"); got != longRetention {
		f.t.Errorf("retention.ms is %s", got)
	}
	f.wantValues("t", numbers(0, 10))
}

func TestLoneBrokerMendsOrRefusesADamagedMetadataLog(t *testing.T) {
	f := start(t, brokertest.Options{Dir: t.TempDir()})
	f.create("t", [][]int32{{1}}, "retention.ms="+longRetention)
	f.produce("t", numbers(0, 10)...)
	f.spoilRetention(1)
	f.must(f.Stop(1))
	f.must(f.Restart(1))
	f.wantRetentionKept()

	f.must(f.Stop(1))
	path := f.spoilRetention(1)
	if err := f.Restart(1); err == nil || !strings.Contains(err.Error(), path+" is damaged") {
		t.Errorf("the start: %v", err)
	}
	if data, err := f.logBytes(1, "t"); err != nil || len(data) == 0 {
		t.Errorf("the records are gone: %v", err)
	}
}

func TestBrokersRecoverDamagedMetadataLogsFromTheQuorum(t *testing.T) {
	f := start(t, brokertest.Options{Brokers: 4, Dir: t.TempDir()})
	f.create("t", [][]int32{{1, 2, 3, 4}}, "retention.ms="+longRetention)
	f.produce("t", numbers(0, 10)...)
	for _, id := range f.IDs() { // The controller, the other voters, and a node that is no voter.
		f.must(f.Stop(id))
		f.spoilRetention(id)
		f.must(f.Restart(id))
	}
	f.wantRetentionKept()
	f.awaitSameBytes("t", f.IDs()...)
}
