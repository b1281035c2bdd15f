package metadata

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol"
)

func applied(t *testing.T, base *Image, records ...Record) *Image {
	t.Helper()
	draft := base.Draft()
	for _, r := range records {
		if err := draft.Apply(r); err != nil {
			t.Fatal(err)
		}
	}
	return &draft.Image
}

func wantImage(t *testing.T, got, want *Image) {
	t.Helper()
	if diff := cmp.Diff(want, got, cmp.AllowUnexported(Image{})); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

var (
	grant       = ACL{ResourceType: kmsg.ACLResourceTypeTopic, ResourceName: "t", Principal: "User:a", Operation: 99}
	groupConfig = Resource{Type: kmsg.ConfigResourceTypeGroupConfig, Name: "g"}
)

// sample has a record of every kind that adds something.
func sample() []Record {
	partition := Partition{Replicas: []int32{1, 2}, ISR: []int32{1}, Leader: 1}
	partition.Eligibility = Eligibility{ELR: []int32{2}, Committed: &EpochEnd{Epoch: 3, End: 40}}
	return []Record{
		{Cluster: &Cluster{ClusterID: "c", Controller: 1, NextProducerID: 1 << 40, Format: NewestFormat}},
		{Broker: &Broker{ID: 1, Epoch: 5, State: Active, Dirs: []string{"d"}}},
		{Topic: &Topic{Name: "t", ID: protocol.UUID{1}, LocalID: 7, Partitions: []Partition{partition}}},
		{Topic: &Topic{Name: "u", ID: protocol.UUID{2}, LocalID: 8, Partitions: []Partition{partition, partition}}},
		{Configs: &ConfigsRecord{Resource: groupConfig, Values: map[string]string{"k": "v"}}},
		{ACL: &OwnedACL{ACL: grant, Owner: "m"}},
		{Entry: &Entry{Space: "s", Key: "k", Value: []byte("v")}},
	}
}

func TestADraftLeavesItsBaseAndSharesWhatItDoesNotChange(t *testing.T) {
	base := applied(t, &Image{}, sample()...)
	next := applied(t, base,
		Record{Partition: &PartitionRecord{Topic: "t", Partition: Partition{Leader: NoLeader}}},
		Record{RemoveBroker: new(int32(1))},
		Record{Configs: &ConfigsRecord{Resource: groupConfig}},
		Record{RemoveACL: &OwnedACL{ACL: grant}},
		Record{Entry: &Entry{Space: "s", Key: "k"}},
	)
	wantImage(t, base, applied(t, &Image{}, sample()...))
	if left := len(next.Brokers) + len(next.Configs) + len(next.ACLs) + len(next.Entries("s")); left > 0 {
		t.Errorf("%d things that were removed are left: %+v", left, next)
	}
	if next.Topics["u"] != base.Topics["u"] || next.Topics["t"].Partitions[0].Leader != NoLeader {
		t.Errorf("the topics are %+v and %+v", next.Topics["t"], next.Topics["u"])
	}
}

func TestTopicsAreFoundByIDAndTheirPartitionsCounted(t *testing.T) {
	base := applied(t, &Image{}, sample()...)
	grown := base.Topics["t"].Header()
	grown.ID = protocol.UUID{3}
	grown.Partitions = make([]Partition, 4)
	next := applied(t, base, Record{Topic: grown}, Record{RemoveTopic: "u"})
	if next.TopicByID(protocol.UUID{1}) != nil || next.TopicByID(protocol.UUID{2}) != nil || next.TopicByID(grown.ID) != next.Topics["t"] {
		t.Error("an id leads to the wrong topic")
	}
	if n := next.PartitionCount(); n != 5 || next.Topics["t"].Partitions[0].Leader != 1 {
		t.Errorf("there are %d partitions, and t has %+v", n, next.Topics["t"].Partitions)
	}
}

func TestAnImageComesBackFromTheJSONOfItsRecords(t *testing.T) {
	image := applied(t, &Image{}, sample()...)
	stored, err := json.Marshal(slices.Collect(image.Records()))
	if err != nil {
		t.Fatal(err)
	}
	var records []Record
	if err := json.Unmarshal(stored, &records); err != nil {
		t.Fatal(err)
	}
	wantImage(t, applied(t, &Image{}, records...), image)
}

func TestARecordThatDoesNotFollowIsRefused(t *testing.T) {
	for name, r := range map[string]Record{
		"of no kind":           {},
		"of an unknown topic":  {Partition: &PartitionRecord{Topic: "none"}},
		"beyond a topic's end": {Partition: &PartitionRecord{Topic: "t", Index: 1}},
	} {
		if applied(t, &Image{}, sample()...).Draft().Apply(r) == nil {
			t.Errorf("a record %s was applied", name)
		}
	}
}

// Nodes of format 1 read these names, on disk and in changes, whatever the fields are called in Go.
func TestJSONNamesAreThoseOfFormatOne(t *testing.T) {
	for want, value := range map[string]any{
		`{"r":null,"i":null,"l":0,"f":true,"move":{"from":null,"to":null}}`: Partition{
			ReadOnly: true, Reassignment: &Reassignment{},
		},
		`{"SetISR":{"topic":"","index":0,"LeaderEpoch":0,"Epoch":0,"ISR":null,"Joining":null}}`: Change{AlterPartition: &AlterPartition{}},
		`{"ReleaseFence":{"topic":"","index":0,"LeaderEpoch":0}}`:                               Change{MakeWritable: &MakeWritable{}},
	} {
		if got, _ := json.Marshal(value); string(got) != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
	for _, value := range []any{CreateTopic{ReadOnly: &ReadOnly{Ending: true}}, AlterTopic{ReadOnly: &ReadOnly{Ending: true}}} {
		if got, _ := json.Marshal(value); !strings.Contains(string(got), `"Fence":{"owner":"","reason":"","lifting":true}`) {
			t.Errorf("got %s", got)
		}
	}
}
