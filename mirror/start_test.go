package mirror_test

import (
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kmirror/kmirror/mirror/admin"
)

func TestACopyFromATimeKeepsItsStartAndNamesTheGroupsBelowIt(t *testing.T) {
	t.Parallel()
	source, dr := startNode(t, 1), startNode(t, 1)
	source.create("t", 2)
	for i, value := range []string{"a", "b", "c"} {
		r := &kgo.Record{Topic: "t", Value: []byte(value), Timestamp: epoch.Add(time.Duration(i-3) * time.Hour)}
		ok(t, source.kafka.ProduceSync(t.Context(), r).FirstErr())
	}
	ok(t, source.kafka.ProduceSync(t.Context(), &kgo.Record{Topic: "t", Partition: 1, Timestamp: epoch.Add(-4 * time.Hour)}).FirstErr())
	source.commitAt("late", "t", 0, -1)
	source.commitAt("timely", "t", 1, -1)
	spec := "mirror.start.offset.spec=" + epoch.Add(-150*time.Minute).In(time.FixedZone("", 3600)).Format(time.RFC3339)
	given := settings(spec, "bootstrap.servers="+source.addrs[0], "mirror.metadata.refresh.interval.ms=100")
	must(dr.Admin.Create(t.Context(), "dr", given, admin.CreateOptions{}))(t)
	added := must(dr.Admin.Add(t.Context(), "dr", topicT, admin.AddOptions{}))(t)
	mentions(t, added.Warnings, "1 group(s) are below the start", "late")
	dr.AwaitCaughtUp(t, "t")
	dr.holds("b", "c")
	equal(t, "the start for a time past the end", dr.read("t", 1).start, 1)
	eventually(t, "the description names the group", func() bool { return strings.Contains(strings.Join(dr.plan().Notes, ""), "late") })

	dr.alter("mirror.start.offset.spec=earliest")
	dr.restart()
	source.write("d")
	for _, p := range dr.AwaitCaughtUp(t, "t") {
		equal(t, "causes", p.Causes, nil)
	}
	dr.holds("b", "c", "d")
	dr.awaitVerified()
	mentions(t, must(dr.Admin.Remove(t.Context(), "dr", topicT, admin.RemoveOptions{DryRun: true}))(t).Warnings, "below the start", "late")

	dr.FailOver(t, "dr", "t")
	must(dr.Admin.Add(t.Context(), "dr", topicT, admin.AddOptions{}))(t)
	eventually(t, "a new add has fetched the rest", func() bool { return dr.read("t", 0).start == 0 })
	dr.AwaitCaughtUp(t, "t")
	dr.holds("a", "b", "c", "d")
}

func TestACopyFromLatestStartsOutsideTransactionsAndHasAllThatIsNew(t *testing.T) {
	t.Parallel()
	source, dr := startNode(t, 1), startNode(t, 1)
	source.create("t", 1)
	source.write("old")
	first, second := source.client(kgo.TransactionalID("first")), source.client(kgo.TransactionalID("second"))
	ok(t, first.BeginTransaction())
	ok(t, second.BeginTransaction())
	ok(t, first.ProduceSync(t.Context(), recordOf("first-1")).FirstErr())
	ok(t, second.ProduceSync(t.Context(), recordOf("second-1")).FirstErr())
	ok(t, first.ProduceSync(t.Context(), recordOf("first-2")).FirstErr())
	ok(t, first.EndTransaction(t.Context(), kgo.TryCommit))
	given := settings("mirror.start.offset.spec=latest", "bootstrap.servers="+source.addrs[0], "mirror.topics.include=.*",
		"mirror.metadata.refresh.interval.ms=100")
	source.create("found", 1)
	source.fill("found", 0, "old", 2)
	must(dr.Admin.Create(t.Context(), "dr", given, admin.CreateOptions{}))(t)
	dr.AwaitCaughtUp(t, "t", "found")
	dr.holds("first-1", "second-1", "first-2")
	equal(t, "the start of a topic that was there", dr.read("found", 0).start, 2)
	eventually(t, "the first round has ended", func() bool {
		syncs := must(dr.Admin.Describe(t.Context(), "dr"))(t).Syncs
		return len(syncs) > 0 && syncs[0].LastSuccessMillis > 0
	})

	dr.CutLink(source.addrs...)
	source.create("new", 1)
	source.fill("new", 0, "new", 2)
	must(source.adm.CreatePartitions(t.Context(), 1, "found"))(t)
	connect(t, source.addrs).fill("found", 1, "new", 2)
	dr.HealLinks()
	dr.Await(t, func(p admin.Partition) bool { return p.DestinationOffset == 2 }, "new", "found")
	dr.sameAs(source.endpoint, "new", 1)
	eventually(t, "the new partition is whole", func() bool { return len(recordsOf(t, dr.read("found", 1).batches)) == 2 })

	for _, spec := range []string{"yesterday", "2026-01-31", "2026-01-31T08:00:00"} {
		refused(t, dr.Admin.Alter(t.Context(), "dr", settings("mirror.start.offset.spec="+spec)), "earliest, latest or a time", "zone")
	}
}
