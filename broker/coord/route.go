package coord

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/internal/sleep"
)

// routePause spaces the attempts of Route.
const routePause = 100 * time.Millisecond

// A Request is work for some shards of one coordinator, wherever they are. It must be safe to repeat.
type Request[A any] struct {
	// Topic is the coordinator's. It must exist, unless Shards is empty.
	Topic  string
	Shards []int32
	// Send takes the work to a broker that leads some of the shards, and returns one answer for each of those, in order. The broker
	// is metadata.NoLeader for shards that have none. Calls for different brokers run at the same time.
	Send func(ctx context.Context, leader int32, shards []int32) []A
	// Again reports whether an answer means that its shard is to be asked again. If it is nil, each is asked once.
	Again func(A) bool
}

// Route takes a request to the leader of each of its shards, and follows the shards that move, until none is to be asked again or
// ctx ends. It returns the last answer of every shard.
func Route[A any](ctx context.Context, broker Broker, req Request[A]) map[int32]A {
	answers := make(map[int32]A, len(req.Shards))
	pending := req.Shards
	for {
		image, _ := broker.Watch()
		byLeader := map[int32][]int32{}
		for _, shard := range pending {
			leader := image.Topics[req.Topic].Partitions[shard].Leader
			byLeader[leader] = append(byLeader[leader], shard)
		}
		pending = nil
		var mu sync.Mutex // Guards answers and pending.
		var wg sync.WaitGroup
		for leader, shards := range byLeader {
			wg.Go(func() {
				sent := req.Send(ctx, leader, shards)
				mu.Lock()
				defer mu.Unlock()
				for i, shard := range shards {
					answers[shard] = sent[i]
					if req.Again != nil && req.Again(sent[i]) {
						pending = append(pending, shard)
					}
				}
			})
		}
		wg.Wait()
		if len(pending) == 0 || !sleep.For(ctx, routePause) {
			return answers
		}
	}
}

// AllShards lists the shards of a coordinator's topic. There are none before the topic's first use.
func AllShards(broker Broker, topic string) []int32 {
	var shards []int32
	if image, _ := broker.Watch(); image.Topics[topic] != nil {
		for i := range image.Topics[topic].Partitions {
			shards = append(shards, int32(i))
		}
	}
	return shards
}

// IsRetriable reports whether an error of a Runtime's means that the caller should find the shard's leader and try again.
func IsRetriable(err error) bool {
	return errors.Is(err, kerr.NotCoordinator) || errors.Is(err, kerr.CoordinatorNotAvailable) ||
		errors.Is(err, kerr.CoordinatorLoadInProgress)
}
