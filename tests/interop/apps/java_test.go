//go:build interop

package apps

import (
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kmirror/kmirror/internal/apache"
)

func (s *site) file(text string) string {
	path := filepath.Join(s.t.TempDir(), "file.json")
	s.must(os.WriteFile(path, []byte(text), 0o600))
	return path
}

// The tools for groups and share groups are in ../groups.
func TestJavaAdminTools(t *testing.T) {
	s := newSite(t)
	s.java("", "topics --create --topic t --replica-assignment 1:2 --config retention.ms=7200000", "^Created topic t")
	s.java("a\nb\nc\n", "console-producer --topic t --compression-codec snappy", "")
	s.java("", "topics --alter --topic t --partitions 2", "")
	s.java("", "configs --alter --topic t --add-config cleanup.policy=[compact,delete] --delete-config retention.ms", "Completed")
	s.java("", "topics --describe --topic t",
		"PartitionCount: 2 ReplicationFactor: 2 Configs: .*cleanup.policy=compact,delete.* Partition: 0 Leader: 1 Replicas: 1,2 Isr: 1,2")
	s.java("", "configs --alter --entity-type brokers --entity-default --add-config log.retention.bytes=123456789", "Completed")
	s.java("", "configs --describe --all --topic t", "retention.bytes=123456789 .*DYNAMIC_DEFAULT_BROKER_CONFIG:log.retention.bytes=123456789")
	s.java("", "configs --describe --entity-type topics", "Dynamic configs for topic t are: cleanup.policy=compact,delete")
	s.java("", "log-dirs --describe --broker-list 2 --topic-list t", `"partition":"t-0","size":[1-9]`)
	s.java("", "delete-records --offset-json-file "+s.file(`{"version":1,"partitions":[{"topic":"t","partition":0,"offset":1}]}`),
		"low_watermark: 1")
	s.java("", "get-offsets --topic t --time earliest", "^t:0:1 t:1:0$")

	plan := s.file(`{"version":1,"partitions":[{"topic":"t","partition":0,"replicas":[3,1]}]}`)
	s.java("", "reassign-partitions --execute --throttle 1000000 --reassignment-json-file "+plan,
		"throttle limit was set.*Successfully started")
	s.java("", "console-consumer --topic t --partition 0 --offset earliest --max-messages 2", "^b c$")
	s.java("", "reassign-partitions --verify --reassignment-json-file "+plan, "t-0 is completed.*Clearing broker-level throttles")
	s.java("", "leader-election --election-type preferred --topic t --partition 0", "t-0")
	s.java("", "configs --alter --user u --add-config producer_byte_rate=1024,request_percentage=200", "Completed")
	s.java("", "configs --describe --entity-type users", "user-principal 'u' are .*producer_byte_rate=1024")
	s.java("", "org.apache.kafka.tools.FeatureCommand describe", `metadata.version .* FinalizedVersionLevel: 4\.3-IV0`)
	s.java("", "broker-api-versions", `Produce\(0\): 0 to 13`)
	s.java("", "topics --delete --topic t", "")
	s.java("", "topics --list --exclude-internal", "^$")
}

func TestJavaTransactionsAndTheirTool(t *testing.T) {
	s := newSite(t, "t")
	s.java("", "producer-perf-test --topic t --num-records 20000 --record-size 100 --throughput -1 "+
		"--transactional-id perf --transaction-duration-ms 50", "20000 records sent")
	open := s.Client(t, kgo.TransactionalID("open"), kgo.DefaultProduceTopic("t"))
	s.must(open.BeginTransaction())
	s.must(open.ProduceSync(s.ctx, kgo.StringRecord("never")).FirstErr())
	s.java("", "transactions list", `perf \d \d+ CompleteCommit`)
	s.java("", "transactions describe-producers --topic t --partition 0", `CurrentTransactionStartOffset .* None`)
	s.java("", "transactions find-hanging --topic t", "Duration\\(min\\)$")
	s.java("", "transactions forceTerminateTransaction --transactionalId open", "")
	s.java("", "transactions describe --transactional-id open", `open \d+ \d+ Empty`)
	s.java("", "console-consumer --topic __transaction_state --from-beginning --max-messages 3 "+
		"--formatter org.apache.kafka.tools.consumer.TransactionLogMessageFormatter",
		`"transactionalId":"(perf|open)"`)

	s.must(s.client.ProduceSync(s.ctx, &kgo.Record{Topic: "t"}).FirstErr())
	count := 0
	s.consume("t", func(r *kgo.Record) bool {
		count++
		return r.Value != nil
	})
	if count != 20001 {
		t.Errorf("read %d committed records, want 20001", count)
	}
}

func (s *site) startWordCount() *exec.Cmd {
	cmd, err := apache.Java{}.Command(s.ctx, filepath.Join("testdata", "WordCount.java"), strings.Join(s.Addrs(), ","), s.t.TempDir(), "3")
	s.must(err)
	cmd.Stdout, cmd.Stderr = s.t.Output(), s.t.Output()
	s.must(cmd.Start())
	s.t.Cleanup(func() { kill(cmd) })
	return cmd
}

func kill(cmd *exec.Cmd) {
	_ = cmd.Process.Kill() // It may be dead already.
	_ = cmd.Wait()
}

// With no cache, every word gives one update. So each word's committed counts must be 1, 2, 3 and so on, although
// the first run is killed at work, and the second has to restore its state from the changelog.
func TestStreamsCountsWordsExactlyOnce(t *testing.T) {
	const lines = 3000
	s := newSite(t, "lines", "counts")
	want, got := map[string]int{}, map[string]int{}
	write := func() {
		var records []*kgo.Record
		for i := range lines {
			word := fmt.Sprint("w", i%7)
			want["the"]++
			want[word]++
			records = append(records, &kgo.Record{Topic: "lines", Value: []byte("the " + word)})
		}
		s.must(s.client.ProduceSync(s.ctx, records...).FirstErr())
	}
	write()
	first := s.startWordCount()
	s.consume("counts", func(*kgo.Record) bool { return false })
	write()
	kill(first)
	s.startWordCount()
	s.consume("counts", func(r *kgo.Record) bool {
		got[string(r.Key)]++
		if string(r.Value) != strconv.Itoa(got[string(r.Key)]) {
			t.Fatalf("update %d of %q is %s", got[string(r.Key)], r.Key, r.Value)
		}
		return !maps.Equal(got, want)
	})
}
