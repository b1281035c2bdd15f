package mirror_test

// These tests are about brokers of other releases.

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/protocol/mirrormsg"

	"github.com/twmb/franz-go/pkg/kfake"
)

func TestRewrittenEntriesAndRecordsKeepTheFieldsOfALaterRelease(t *testing.T) {
	t.Parallel()
	source := startFake(t, kfake.SeedTopics(1, "t"))
	dr, hosts := startNodeWithHosts(t, 1)
	source.write("a")
	dr.follow(source.endpoint)
	dr.pause()

	const later = `"later":{"n":9007199254740993}`
	withLater := func(object []byte) []byte { return []byte("{" + later + "," + string(object[1:])) }
	entries := map[string]string{"mirror": "dr", "mirror.topic": "t"}
	for space, key := range entries {
		entry := metadata.Entry{Space: space, Key: key, Value: withLater(hosts.of(1).Image().Entries(space)[key])}
		ok(t, hosts.of(1).Change(t.Context(), metadata.Change{Put: []metadata.Entry{entry}})[0])
	}
	dr.rewriteStateOfT(func(s *mirrormsg.PartitionState) { s.Stored = withLater(must(json.Marshal(lifecycle.RecordOf(*s)))(t)) })
	dr.restart()

	dr.alter("client.id=other")
	dr.resume(admin.ResumeOptions{})
	dr.FailOver(t, "dr", "t")
	for space, key := range entries {
		if entry := string(hosts.of(1).Image().Entries(space)[key]); !strings.Contains(entry, later) {
			t.Errorf("the entry in %s has become %s", space, entry)
		}
	}
	if state := dr.stateOfT().States[0]; state.State != mirrormsg.Stopped || !strings.Contains(string(state.Stored), later) {
		t.Errorf("the record has become %v, stored as %s", state.State, state.Stored)
	}
}

func TestQuestionsOfABrokerOfFormatVersion1AreAnswered(t *testing.T) {
	source, dr := startPair(t)
	source.write("a")
	dr.follow(source.endpoint)
	dr.FailOver(t, "dr", "t")
	dr.write("ours")

	describe := &mirrormsg.DescribeMirrorsRequest{Selection: mirrormsg.Selection{Topics: []string{"t", "not a name ("}}, LeadersOnly: true}
	described := must(dr.Request(t.Context(), 1, describe))(t).(*mirrormsg.DescribeMirrorsResponse)
	ok(t, described.Err())
	equal(t, "high watermark", described.Mirrors[0].Topics[0].Partitions[0].DestinationOffset, 2)

	add := &mirrormsg.AddTopicsToMirrorRequest{
		Selection:    mirrormsg.Selection{Mirror: "dr", Topics: topicT},
		ValidateOnly: true,
		LeadersOnly:  true,
	}
	previewed := must(dr.Request(t.Context(), 1, add))(t).(*mirrormsg.AddTopicsToMirrorResponse).Topics[0]
	ok(t, previewed.Err()) // A client's request would be refused for lack of --truncate.
	equal(t, "offset and records of the cut", []int64{previewed.Cuts[0].Offset, previewed.Cuts[0].Records}, []int64{1, 1})
}
