package mirror_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"

	"github.com/kmirror/kmirror/mirror/admin"
)

// askFor asks for a topic as a consumer does, which may create it.
func (n *node) askFor(topic string) error {
	req := &kmsg.MetadataRequest{AllowAutoTopicCreation: true, Topics: []kmsg.MetadataRequestTopic{{Topic: &topic}}}
	return kerr.ErrorForCode(must(n.Request(n.t.Context(), 1, req))(n.t).(*kmsg.MetadataResponse).Topics[0].ErrorCode)
}

func TestNoTopicIsAutoCreatedUnderTheIncludeOfAnArmedMirror(t *testing.T) {
	source, dr := syncingPair(t)
	dr.alter("mirror.topics.include=orders.*", "mirror.topics.exclude=orders-local")
	refused(t, dr.askFor("orders-eu"), "UNKNOWN_TOPIC_OR_PARTITION")
	ok(t, dr.askFor("orders-local"))
	ok(t, dr.askFor("other"))
	source.create("orders-eu", 2)
	source.fill("orders-eu", 1, "v", 3)
	dr.AwaitCaughtUp(t, "orders-eu")
	dr.sameAs(source.endpoint, "orders-eu", 2)
	dr.FailOver(t, "dr", ".*")
	ok(t, dr.askFor("orders-us"))
}

func TestAnIncludedTopicThatExistsHereIsTakenOverIfEmptyAndIsOtherwiseACause(t *testing.T) {
	source, dr := syncingPair(t)
	for _, topic := range []string{"empty", "written"} {
		source.create(topic, 2)
		source.fill(topic, 1, "theirs", 3)
		ok(t, dr.askFor(topic))
	}
	dr.fill("written", 0, "ours", 1)
	dr.alter("mirror.topics.include=.*")
	dr.AwaitCaughtUp(t, "empty")
	connect(t, dr.addrs).sameAs(source.endpoint, "empty", 2)
	words := []string{"written", "has been written to here"}
	dr.awaitSyncCause("topics", words...)
	refused(t, fmt.Errorf("%+v", dr.verifyAll().Differences), words...)
	options := admin.PromoteOptions{QuietPeriod: 20 * time.Millisecond, Timeout: runsOut}
	refused(t, errOf(dr.Admin.Promote(t.Context(), "dr", []string{".*"}, options)), words...)
	equal(t, "values", valuesOf(recordsOf(t, dr.read("written", 0).batches)), []string{"ours0"})

	must(dr.adm.DeleteTopic(t.Context(), "written"))(t)
	dr.AwaitCaughtUp(t, "written")
	dr.awaitSync()
	ok(t, dr.cutOver(".*"))
}

func TestDiscoveryNeverTakesACopyOfOurs(t *testing.T) {
	main, dr := startTwins(t, "t", "kept")
	dr.create("theirs", 1)
	dr.standBy(main, "t|kept")
	main.standBy(dr, "theirs", "mirror.topics.include=.*")
	must(main.adm.DeleteTopic(t.Context(), "t"))(t)
	main.awaitSync()
	equal(t, "topics", main.topics(), []string{"kept", "theirs"})
	refused(t, errOf(main.Admin.Add(t.Context(), "dr", topicT, admin.AddOptions{})), "still mirroring it from this cluster")

	dr.FailOver(t, "dr", "t")
	main.awaitSyncCause("topics", "has mirrored it from this cluster", "--add")
	equal(t, "topics once the copy has failed over", main.topics(), []string{"kept", "theirs"})
	must(main.Admin.Add(t.Context(), "dr", topicT, admin.AddOptions{}))(t)
	main.awaitSync()
}

func TestASourceWithoutDescribeConfigsIsCopiedIfAllSettingsAreExcluded(t *testing.T) {
	versions := kversion.Stable()
	versions.SetMaxKeyVersion(kmsg.DescribeConfigs.Int16(), -1)
	source, dr := startPair(t, kfake.MaxVersions(versions), kfake.SeedTopics(1, "found"))
	source.write("a")
	refused(t, errOf(dr.add(source.endpoint, admin.AddOptions{})), "DescribeConfigs", "mirror.topic.properties.exclude=*")
	dr.alter("mirror.topic.properties.exclude=*", "mirror.topics.include=found", quickSync)
	must(dr.Admin.Add(t.Context(), "dr", topicT, admin.AddOptions{}))(t)
	dr.AwaitCaughtUp(t, "found")
	dr.AwaitCaughtUp(t, "t")
	dr.awaitSync()
	equal(t, "differences", len(must(dr.Admin.Verify(t.Context(), "dr", []string{".*"}, admin.VerifyOptions{}))(t).Differences), 0)
	ok(t, dr.cutOver(".*"))
	dr.holds("a")
}
