//go:build interop

package apps

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/mirror"
)

// franzSuite names franz-go's tests that need a broker but no security.
const franzSuite = `
	TestUnknownGroupOffsetFetchPinned TestPing TestIssue1034 TestShareGroup TestIssue325 TestConsumeTopicRetrieval
	TestConsumeTopicRetrieval_Many TestConsumeRegex TestConsumeRegexShareSkipsInternal TestIssue337
	TestDirectPartitionPurge TestIssue434 TestAddRemovePartitions TestPauseIssue489 TestPauseIssueOct2023 TestIssue523 TestIssue648
	TestIssue810 TestIssue865 TestIssueFetchLargerThanBrokerMaxReadBytes TestPooling TestGroupSimple TestHookPollStart
	TestConsumeMaxDecompressBatchBytes TestGroupETL TestClient_Produce TestIssue769
	TestIssueProduceSyncManualPartitionNegativeDoesNotPanic TestIssue831 TestClient_ProduceLargeMessages TestShareGroupETL
	TestShareGroupAckOnClose TestShareGroupOffsetsAdmin TestTxnEtl`

// oneBrokerSuite needs its two topics to arrive in one fetch: it stops at any two, and __consumer_offsets can be one.
const oneBrokerSuite = "Test848RegexBrokerResolves"

func TestFranzGoSuite(t *testing.T) {
	program := filepath.Join(t.TempDir(), "kgo.test")
	build := exec.CommandContext(t.Context(), "go", "test", "-c", "-o", program, "github.com/twmb/franz-go/pkg/kgo")
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("build franz-go's tests: %v\n%s", err, out)
	}
	for name, opts := range map[string]brokertest.Options{
		"one node alone":           {Brokers: 1},
		"three nodes with mirrors": {Brokers: 3, Extensions: func() []broker.Extension { return []broker.Extension{mirror.New()} }},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel() // Much of the suite is waiting.
			cluster := startCluster(t, opts)
			names := strings.Fields(franzSuite)
			if opts.Brokers == 1 {
				names = append(names, oneBrokerSuite)
			}
			cmd := exec.CommandContext(t.Context(), program,
				"-test.v", "-test.timeout=15m", "-test.parallel=8", "-test.run=^("+strings.Join(names, "|")+")$")
			cmd.Env = []string{
				"PATH=" + os.Getenv("PATH"), "KGO_SEEDS=" + strings.Join(cluster.Addrs(), ","),
				fmt.Sprint("KGO_TEST_RF=", opts.Brokers), "KGO_TEST_RECORDS=20000", "KGO_LOG_LEVEL=error",
			}
			out, err := cmd.CombinedOutput()
			for _, test := range names {
				if !strings.Contains(string(out), "--- PASS: "+test+" (") {
					t.Errorf("%s did not pass", test)
				}
			}
			if err != nil || t.Failed() || strings.Contains(string(out), "--- SKIP") {
				out = regexp.MustCompile(`(?m)^.*\[INFO\].*\n`).ReplaceAll(out, nil) // The clients' logs would bury the failure.
				t.Errorf("the suite failed or skipped a test: %v\n%s", err, out[max(0, len(out)-256<<10):])
			}
		})
	}
}
