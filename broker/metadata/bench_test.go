package metadata

import (
	"fmt"
	"slices"
	"testing"

	"github.com/kmirror/kmirror/protocol"
)

func apply(b *testing.B, base *Image, records ...Record) *Image {
	d := base.Draft()
	for _, r := range records {
		if err := d.Apply(r); err != nil {
			b.Fatal(err)
		}
	}
	return &d.Image
}

// BenchmarkImage works on 1,000 topics of 100 partitions.
func BenchmarkImage(b *testing.B) {
	partition := Partition{Replicas: []int32{1, 2, 3}, ISR: []int32{1, 2, 3}, Leader: 1}
	var topics []Record
	for i := range 1000 {
		topics = append(topics, Record{
			Topic: &Topic{Name: fmt.Sprint("t-", i), ID: protocol.NewUUID(), Partitions: slices.Repeat([]Partition{partition}, 100)},
		})
	}
	image := apply(b, &Image{}, topics...)
	b.Run("change one partition", func(b *testing.B) {
		for b.Loop() {
			apply(b, image, Record{Partition: &PartitionRecord{Topic: "t-500", Index: 50, Partition: partition}})
		}
	})
	b.Run("rebuild from its records", func(b *testing.B) {
		for b.Loop() {
			if got := apply(b, &Image{}, slices.Collect(image.Records())...).PartitionCount(); got != image.PartitionCount() {
				b.Fatalf("got %d partitions, want %d", got, image.PartitionCount())
			}
		}
	})
}
