package mirror_test

import (
	"testing"

	"github.com/twmb/franz-go/pkg/kfake"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror/internal/rig"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
	"github.com/kmirror/kmirror/protocol/props"
)

// An onlooker is an extension through which a test reads a broker's metadata.
type onlooker struct{ *broker.Host }

func (*onlooker) Settings() (forBrokers, forTopics []props.Def) { return nil, nil }

func (o *onlooker) Attach(host *broker.Host) error {
	o.Host = host
	return nil
}

func TestOnlyADeletedTopicIsForgotten(t *testing.T) {
	source, host := startFake(t, kfake.SeedTopics(2, "t", "kept")), new(onlooker)
	c := rig.Start(t, rig.Options{Settings: settings("mirror.metadata.refresh.interval.ms=20"), Beside: []broker.Extension{host}})
	dr := &node{c, connect(t, c.Addrs())}
	dr.Mirror(t, "dr", source.addrs, "t", "kept")
	dr.FailOver(t, "dr", "t", "kept")
	states := func(topic string) int {
		key := mirrormsg.StateKey{SourceClusterID: "kfake", TopicID: source.TopicInfo(topic).TopicID}
		resp := must(dr.Request(t.Context(), 1, &mirrormsg.ReadMirrorStatesRequest{Topics: []mirrormsg.StateQuery{{StateKey: key}}}))(t)
		result := resp.(*mirrormsg.ReadMirrorStatesResponse).Topics[0]
		ok(t, result.Err())
		return len(result.States)
	}
	entries := func() map[string][]byte { return host.Image().Entries("mirror.topic") }
	equal(t, "states and entries", []int{states("t"), len(entries())}, []int{2, 2})

	must(dr.adm.DeleteTopic(t.Context(), "t"))(t)
	eventually(t, "the deleted topic to be forgotten", func() bool { return states("t") == 0 && entries()["t"] == nil })
	equal(t, "what is left", []int{states("kept"), len(entries())}, []int{2, 1})

	source.write("a")
	dr.follow(source.endpoint)
	dr.holds("a")
}
