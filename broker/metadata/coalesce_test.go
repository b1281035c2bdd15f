package metadata

import (
	"encoding/json"
	"math/rand/v2"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func imageAfter(t *testing.T, records []Record) *Image {
	t.Helper()
	text, err := json.Marshal(records)
	var decoded []Record
	if err == nil {
		err = json.Unmarshal(text, &decoded)
	}
	d := new(Image).Draft()
	for i := 0; i < len(decoded) && err == nil; i++ {
		err = d.Apply(decoded[i])
	}
	if err != nil {
		t.Fatal(err)
	}
	return &d.Image
}

func topicOfSize(name string, partitions int) Record {
	return Record{Topic: &Topic{Name: name, ID: [16]byte{name[0]}, Partitions: make([]Partition, partitions)}}
}

func TestCoalescedRecordsHaveTheSameEffect(t *testing.T) {
	for seed := range uint64(20) {
		random := rand.New(rand.NewPCG(seed, 0))
		records := []Record{topicOfSize("a", 60), topicOfSize("b", 60)}
		kinds := 1 + random.Int32N(2*maxKinds)
		for range 150 {
			name := []string{"a", "b"}[random.IntN(2)]
			if random.IntN(30) == 0 {
				records = append(records, Record{RemoveTopic: name}, topicOfSize(name, 60))
			}
			p := Partition{Leader: 1, ISR: []int32{1, random.Int32N(kinds)}}
			records = append(records, Record{Partition: &PartitionRecord{Topic: name, Index: random.Int32N(60), Partition: p}})
		}
		want := imageAfter(t, records).Topics
		if diff := cmp.Diff(want, imageAfter(t, Coalesce(records)).Topics); diff != "" {
			t.Fatalf("seed %d: topics (-want +got):\n%s", seed, diff)
		}
		if diff := cmp.Diff(want, imageAfter(t, records).Topics); diff != "" {
			t.Fatalf("seed %d: Coalesce has changed its argument:\n%s", seed, diff)
		}
	}
}

func TestPartitionsThatBecomeAlikeShareARecordAndNoSpareRoom(t *testing.T) {
	records := []Record{topicOfSize("a", 90)}
	for i := range int32(90) {
		records = append(records, Record{Partition: &PartitionRecord{Topic: "a", Index: i, Partition: Partition{ISR: []int32{i % 3, 5, 6}}}})
	}
	records = Coalesce(records)
	if len(records) != 4 {
		t.Fatalf("%d records, want the topic's and three", len(records))
	}
	partitions := imageAfter(t, records).Topics["a"].Partitions
	first, second := append(partitions[0].ISR, 7), append(partitions[3].ISR, 8) //nolint:gocritic // As a careless caller would.
	if first[3] != 7 || second[3] != 8 {
		t.Errorf("appending to two partitions' ISRs gave %v and %v", first, second)
	}
}
