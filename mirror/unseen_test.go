package mirror_test

// These tests are about what a source does that its answers do not announce.

import (
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/mirror/internal/rig"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// Redpanda's cleaner gives the records that it leaves in a batch other timestamps.
func TestShiftedTimestampsInABatchThatLostRecordsAreNoFork(t *testing.T) {
	source, dr := startPair(t)
	ok(t, source.set("t", "cleanup.policy", "compact"))
	build := func(shiftMillis int64) batch.Batch {
		var records []batch.Record
		for i, key := range []string{"a", "b", "a"} {
			records = append(records, batch.Record{Timestamp: epoch.UnixMilli() + int64(i) + shiftMillis, Key: []byte(key), Value: []byte(key)})
		}
		return batch.Build(batch.NoProducer(), records)
	}
	written := build(0)
	written.SetLeaderEpoch(-1)
	ok(t, source.send(written))
	dr.follow(source.endpoint)
	dr.pause()
	cleaned := must(build(1).Filter(func(r batch.Record) bool { return r.Offset > 0 }, -1))(t)
	cleaned.SetLeaderEpoch(0)
	source.script(func(offset int64, _ *kmsg.FetchResponse, p *kmsg.FetchResponseTopicPartition) bool {
		p.HighWatermark = 4
		p.RecordBatches = cleaned
		return offset >= 0 && offset < 3
	})
	source.write("z=1")
	dr.resume(admin.ResumeOptions{})
	p := dr.Await(t, func(p admin.Partition) bool { return p.State == admin.Failed || p.DestinationOffset == 4 })[0]
	equal(t, "causes", p.Causes, nil)
	equal(t, "differences", dr.differences(), nil)
}

func TestOnlyATrimBeyondTheTopicsRetentionIsLogged(t *testing.T) {
	t.Parallel()
	log := must(os.Create(filepath.Join(t.TempDir(), "log")))(t)
	t.Cleanup(func() { _ = log.Close() })
	source := startFake(t, kfake.SeedTopics(1, "t"))
	c := rig.Start(t, rig.Options{Logger: slog.New(slog.NewTextHandler(log, nil))})
	dr := &node{c, connect(t, c.Addrs())}
	expired := recordOf("expired")
	expired.Timestamp = time.Now().AddDate(0, 0, -30)
	ok(t, source.kafka.ProduceSync(t.Context(), expired).FirstErr())
	source.write("a", "b", "c")
	dr.follow(source.endpoint)
	loggedAfterTrimTo := func(start int64) []string {
		source.trimTo(start)
		source.write("more")
		eventually(t, "the trim", func() bool { return dr.read("t", 0).start == start })
		lines := strings.Split(string(must(os.ReadFile(log.Name()))(t)), "\n")
		return slices.DeleteFunc(lines, func(line string) bool { return !strings.Contains(line, "ahead of the topic's retention") })
	}
	equal(t, "lines for a record that has expired", len(loggedAfterTrimTo(1)), 0)
	lines := loggedAfterTrimTo(3)
	if len(lines) != 1 || !strings.Contains(lines[0], "topic=t partition=0 from=1 to=2") {
		t.Errorf("the log has %q", lines)
	}
}

func TestTheAgeOfASourceThatHangsCountsFromItsLastAnswer(t *testing.T) {
	source, dr := startPair(t)
	source.write("a")
	dr.Mirror(t, "dr", source.addrs)
	dr.alter("request.timeout.ms=1000", "replica.socket.timeout.ms=1000")
	must(dr.Admin.Add(t.Context(), "dr", topicT, admin.AddOptions{}))(t)
	dr.AwaitCaughtUp(t)
	dr.BlackholeLink(source.addrs...)
	hung := time.Now().UnixMilli()
	// Its connection times out, and so does the next. Neither starts the outage again.
	dr.Await(t, func(p admin.Partition) bool {
		for _, c := range p.Causes {
			if c.Kind == mirrormsg.CauseUnreachable && c.SinceMillis > hung+900 {
				t.Errorf("the outage is said to have begun %d ms after the source hung: %s", c.SinceMillis-hung, c.Message)
				return true
			}
		}
		return len(p.Causes) > 0 && p.RPO > 3*time.Second
	})
}
