package fetch

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol"
)

// BenchmarkFetch has one answer of 1 MiB as its operation. The allocations include the source's.
func BenchmarkFetch(b *testing.B) {
	synthetic := kfake.SyntheticFetch(kfake.SyntheticBatch{Records: 128, RecordBytes: 1000})
	source := kfake.MustCluster(kfake.NumBrokers(1), kfake.SeedTopics(1, "t"), synthetic)
	defer source.Close()
	f := New(Config{Dial: func(ctx context.Context) (*protocol.Conn, error) {
		return protocol.Dial(ctx, source.ListenAddrs()[0], protocol.ConnOptions{})
	}})
	defer f.Close()
	ctx, cancel := context.WithCancel(b.Context())
	defer cancel()
	sizes := make(chan int)
	f.Add(Partition{Topic: "t"}, at(0), func(r Result) Next {
		select {
		case sizes <- len(r.Batches):
		case <-ctx.Done():
		}
		return Next{Position: r.Position}
	})
	b.SetBytes(int64(<-sizes))
	for b.Loop() {
		<-sizes
	}
}

// BenchmarkIdleRound shows that a round of a session costs nothing for the partitions that have no news.
func BenchmarkIdleRound(b *testing.B) {
	for _, partitions := range []int32{100, 100_000} {
		b.Run(fmt.Sprint(partitions), func(b *testing.B) {
			p := newPlan(Limits{}.withDefaults(), false)
			now := time.Now()
			for i := range partitions {
				p.add(Partition{Topic: "t", Index: i}, at(0), nil, now)
			}
			round := func() {
				p.request(lastByName, 1<<20, now)
				if _, err := p.response(&kmsg.FetchResponse{SessionID: 1}, now, nil); err != nil {
					b.Fatal(err)
				}
			}
			round()
			for b.Loop() {
				round()
			}
		})
	}
}
