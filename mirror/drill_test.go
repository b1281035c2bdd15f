package mirror_test

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/internal/workload"
	"github.com/kmirror/kmirror/mirror"
	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/mirror/drill"
)

func (n *node) drillConfig(pairs ...string) drill.Config {
	pairs = append(pairs, "group.initial.rebalance.delay.ms=0", "offsets.topic.num.partitions=2", "transaction.state.log.num.partitions=2")
	bootstrap := strings.Join(n.addrs, ",")
	return drill.Config{Bootstrap: bootstrap, Mirror: "dr", Listen: "127.0.0.1:0", Dir: n.t.TempDir(), Settings: settings(pairs...)}
}

func startDrill(t *testing.T, cfg drill.Config) (*drill.Drill, *endpoint) {
	t.Helper()
	d := must(drill.Start(t.Context(), cfg))(t)
	t.Cleanup(func() { _ = d.Close() })
	return d, connect(t, []string{d.Report.Bootstrap})
}

// mentions checks that one of some messages has all the words.
func mentions(t *testing.T, messages []string, words ...string) {
	t.Helper()
	lacksOne := func(message string) bool {
		return slices.ContainsFunc(words, func(w string) bool { return !strings.Contains(message, w) })
	}
	if len(slices.DeleteFunc(slices.Clone(messages), lacksOne)) == 0 {
		t.Errorf("none of these has %q:\n%s", words, strings.Join(messages, "\n"))
	}
}

// visible returns all that consumers of an estate get, and where its group is.
func (e *endpoint) visible(estate workload.Estate) (lines []string) {
	for _, records := range must(workload.ReadCommitted(e.t.Context(), e.addrs, estate.Topics()...))(e.t) {
		for _, r := range records {
			if r.Topic != workload.Totals { // The clusters compact it at their own pace.
				lines = append(lines, fmt.Sprintf("%s-%d@%d %s=%s", r.Topic, r.Partition, r.Offset, r.Key, r.Value))
			}
		}
	}
	must(e.adm.FetchOffsets(e.t.Context(), estate.Group()))(e.t).Each(func(o kadm.OffsetResponse) {
		lines = append(lines, fmt.Sprintf("group in %s-%d at %d", o.Topic, o.Partition, o.At))
	})
	must(e.adm.ListEndOffsets(e.t.Context(), estate.Topics()...))(e.t).Each(func(o kadm.ListedOffset) {
		lines = append(lines, fmt.Sprintf("%s-%d ends at %d", o.Topic, o.Partition, o.Offset))
	})
	slices.Sort(lines)
	return lines
}

func TestADrillUnderLoadServesApplicationsAndLeavesTheStandbyMirroring(t *testing.T) {
	t.Parallel()
	d := startDisaster(t, workload.Estate{}, 3)
	d.run()
	eventually(t, "the applications work", func() bool { return d.dr.endOf(workload.CopyB) > 40 })
	d.dr.awaitGuarantee(admin.GuaranteeExactlyOnce)
	cfg := d.dr.drillConfig()
	running, copied := startDrill(t, cfg)
	equal(t, "guarantee", running.Report.Guarantee, admin.GuaranteeExactlyOnce)
	d.wantFlawless(&node{endpoint: copied}) // That runs the copier, which writes and commits.
	d.dr.AwaitCaughtUp(t)
	for _, topic := range []string{workload.Debits, workload.CopyA} {
		for partition := range int32(2) {
			if ours := d.dr.read(topic, partition).batches; !bytes.HasPrefix(d.source.read(topic, partition).batches, ours) {
				t.Errorf("the standby's %s-%d is no longer a copy of the source's", topic, partition)
			}
		}
	}
	ok(t, running.Close())
	equal(t, "files left", len(must(os.ReadDir(cfg.Dir))(t)), 0)
}

func TestADrillHoldsWhatAFailoverThenLeaves(t *testing.T) {
	t.Parallel()
	d := startDisaster(t, workload.Estate{}, 1)
	d.strike(admin.GuaranteeExactlyOnce)
	d.dr.Await(t, func(p admin.Partition) bool { return len(p.Causes) > 0 }) // No answer is on its way any more.
	running, copied := startDrill(t, d.dr.drillConfig())
	if running.Report.RolledBackRecords == 0 {
		t.Error("the drill has rolled nothing back")
	}
	mentions(t, running.Report.Findings, "readiness: ", "were not compared with the source's")
	d.dr.FailOver(t, "dr", allTopics...)
	equal(t, "the drill", copied.visible(d.estate), d.dr.visible(d.estate))
}

func TestADrillSinceATimeKeepsCompactedTopicsSettingsAndAccess(t *testing.T) {
	t.Parallel()
	source, dr := startAuthorizingNode(t, 1), startAuthorizingNode(t, 1, "log.message.timestamp.type=LogAppendTime")
	source.create("t", 1, "retention.ms=86400001")
	source.create("table", 1, "cleanup.policy=compact")
	for i, topic := range []string{"t", "table", "t", "table"} {
		r := &kgo.Record{Topic: topic, Key: []byte{byte(i)}, Value: fmt.Append(nil, i), Timestamp: epoch.Add(time.Duration(i-4) * time.Hour)}
		ok(t, source.kafka.ProduceSync(t.Context(), r).FirstErr())
	}
	source.commitAt("late", "t", 0, -1)
	must(source.adm.CreateACLs(t.Context(), aclsOn("t").Allow("User:app").Operations(kadm.OpRead)))(t)
	dr.mirrorWith(source.endpoint, allTopics, "mirror.metadata.refresh.interval.ms=100")
	dr.AwaitCaughtUp(t)
	dr.awaitVerified()

	cfg := dr.drillConfig()
	cfg.Since = epoch.Add(-150 * time.Minute)
	abandoned := filepath.Join(cfg.Dir, "kmirror-drill-1")
	ok(t, os.MkdirAll(filepath.Join(abandoned, "data"), 0o700))
	ok(t, os.WriteFile(filepath.Join(abandoned, "drill.lock"), nil, 0o600))
	running, copied := startDrill(t, cfg)
	copied.holds("2")
	copied.sameAs(source.endpoint, "table", 1)
	equal(t, "retention", copied.setting("t", "retention.ms"), "86400001")
	equal(t, "the standby's default", copied.setting("t", "message.timestamp.type"), "LogAppendTime")
	equal(t, "ACLs", running.Report.ACLs, 1)
	mentions(t, running.Report.Findings, "below the start that --since", "late")
	mentions(t, running.Report.Findings, "no way to log in", "User:app")
	mentions(t, running.Report.Findings, "does not enforce them")
	copied.write("test")
	dr.holds("0", "2")
	if _, err := os.Stat(abandoned); err == nil {
		t.Error("the data of a drill that was killed is still there")
	}

	cfg.Settings = settings("listeners=PLAINTEXT://127.0.0.1:0", "advertised.listeners=PLAINTEXT://dr-test.invalid:9092")
	cfg.Listen = ""
	refused(t, errOf(drill.Start(t.Context(), cfg)), "the standby guards its data")
	equal(t, "directories", len(must(os.ReadDir(cfg.Dir))(t)), 1)
	copied.holds("2", "test")
}

func TestADrillTakesAStandbyNodesFileAndNothingThatIsThatNodes(t *testing.T) {
	source, dr := startPair(t, kfake.SeedTopics(1, "other"))
	source.write("a")
	dr.follow(source.endpoint)
	theirs := t.TempDir()
	cfg := dr.drillConfig("node.id=3", "log.dirs="+theirs, "process.roles=broker,controller", "controller.listener.names=CONTROLLER",
		"controller.quorum.voters=1@127.0.0.1:1,3@127.0.0.1:3", "listeners=INSIDE://:0,OUTSIDE://:0,CONTROLLER://127.0.0.1:3",
		"advertised.listeners=INSIDE://127.0.0.1:4,OUTSIDE://"+dr.addrs[0], "inter.broker.listener.name=INSIDE",
		"listener.security.protocol.map=INSIDE:PLAINTEXT,OUTSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT",
		"default.replication.factor=3", "offsets.topic.replication.factor=3", "min.insync.replicas=2")
	running, copied := startDrill(t, cfg)
	copied.write("b")
	copied.commitAt("test", "t", 1, -1)
	copied.holds("a", "b")
	mentions(t, running.Report.Findings, "in no mirror", "other")
	equal(t, "files in the node's log.dirs", len(must(os.ReadDir(theirs))(t)), 0)

	cfg.Listen = ""
	refused(t, errOf(drill.Start(t.Context(), cfg)), dr.addrs[0], "--listen")
	cfg = dr.drillConfig()
	cfg.Mirror = "typo"
	refused(t, errOf(drill.Start(t.Context(), cfg)), `mirror "typo" does not exist`)
	dr.FailOver(t, "dr", "t")
	refused(t, errOf(drill.Start(t.Context(), dr.drillConfig())), "nothing to rehearse")
}

func TestADrillAdvertisesNoAddressOfAnyOfTheStandbysListeners(t *testing.T) {
	const forApplications = "127.0.0.1:4"
	listeners := []string{
		"listeners=APPS://127.0.0.1:0,OPS://127.0.0.1:0", "advertised.listeners=APPS://" + forApplications + ",OPS://127.0.0.1:0",
		"listener.security.protocol.map=APPS:PLAINTEXT,OPS:PLAINTEXT", "inter.broker.listener.name=OPS",
	}
	standbys := settings(listeners...)
	standbys["listeners"] = "OPS://127.0.0.1:0,APPS://127.0.0.1:0"
	standbys["log.dirs"] = t.TempDir()
	standby := must(broker.Start(broker.Config{Settings: standbys}, mirror.New()))(t)
	t.Cleanup(func() { _ = standby.Kill() })
	source := startFake(t, kfake.SeedTopics(1, "t"))
	client := must(admin.New(admin.Config{Bootstrap: standby.Addr()}))(t)
	must(client.Create(t.Context(), "dr", settings("bootstrap.servers="+source.addrs[0]), admin.CreateOptions{}))(t)
	must(client.Add(t.Context(), "dr", topicT, admin.AddOptions{}))(t)

	cfg := drill.Config{Bootstrap: standby.Addr(), Mirror: "dr", Dir: t.TempDir(), Settings: settings(listeners...)}
	running, err := drill.Start(t.Context(), cfg)
	if err == nil {
		t.Cleanup(func() { _ = running.Close() })
	}
	refused(t, err, forApplications+" is an address of the standby's", "--listen")
}
