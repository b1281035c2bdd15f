package mirror_test

import (
	"errors"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kmirror/kmirror/mirror/admin"
)

func TestAnOutageDoesNotCountAgainstRetention(t *testing.T) {
	t.Parallel()
	source := startFake(t, kfake.SeedTopics(1, "t", "witness"))
	dr := startNode(t, 1, "log.retention.check.interval.ms=10")
	ok(t, source.set("t", "retention.ms", "3000"))
	dr.follow(source.endpoint)
	ok(t, source.kafka.ProduceSync(t.Context(), &kgo.Record{Topic: "t", Value: []byte("unread")}).FirstErr())
	dr.AwaitCaughtUp(t)
	dr.CutLink(source.addrs...)
	dr.Await(t, func(p admin.Partition) bool { return p.RPO > 3100*time.Millisecond })
	equal(t, "expiring records", dr.FailOver(t, "dr", "t").Topics[0].Receipts[0].ExpiringRecords, 0)

	// Once retention has emptied another topic, it has looked at this one too.
	dr.create("witness", 1, "retention.ms=1")
	dr.fill("witness", 0, "w", 1)
	eventually(t, "retention runs", func() bool { return dr.read("witness", 0).start == 1 })
	dr.holds("unread")
	eventually(t, "the record expires in the end", func() bool { return dr.read("t", 0).start == 1 })
}

func TestSettingsThatDecideWhatIsKeptFollowTheSource(t *testing.T) {
	t.Parallel()
	home := startNode(t, 1, "log.segment.bytes=10000000", "log.roll.ms=60000")
	dr := startNode(t, 1)
	home.create("t", 1)
	dr.follow(home.endpoint)
	equal(t, "segment.bytes and segment.ms", dr.setting("t", "segment.bytes")+" "+dr.setting("t", "segment.ms"), "10000000 60000")
}

func TestTombstonesThatTheSourceKeepsForEverStay(t *testing.T) {
	source, dr := startPair(t)
	ok(t, errors.Join(source.set("t", "cleanup.policy", "compact"), source.set("t", "delete.retention.ms", "-1")))
	dr.follow(source.endpoint)
	equal(t, "delete.retention.ms", dr.setting("t", "delete.retention.ms"), "9223372036854775807")
	equal(t, "differences", len(dr.verifyDifferences()), 0)
}
