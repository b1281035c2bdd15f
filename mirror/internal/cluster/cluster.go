// Package cluster asks the brokers of our own cluster, this one included: for the status of partitions, for what adding a topic would
// cut, and, as a client would, for records and group offsets. It never asks a source.
package cluster

import (
	"context"
	"sync"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/state"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// A Client is safe for concurrent use.
type Client struct {
	host   *broker.Host
	states *state.Store
}

// New returns a client that asks through host.
func New(host *broker.Host, states *state.Store) *Client {
	return &Client{host: host, states: states}
}

// A PartitionName names a partition in either cluster.
type PartitionName struct {
	Topic string
	Index int32
}

// A brokerSet holds broker ids.
type brokerSet map[int32]bool

func (s brokerSet) addLeaders(t *metadata.Topic) {
	for _, p := range t.Partitions {
		if p.Leader >= 0 {
			s[p.Leader] = true
		}
	}
}

func leadersOf(topics []*intent.Topic) brokerSet {
	leaders := brokerSet{}
	for _, t := range topics {
		leaders.addLeaders(t.Topic)
	}
	return leaders
}

// askAll calls ask for some brokers at once, and take with each outcome in turn.
func askAll[A any](brokers brokerSet, ask func(broker int32) (A, error), take func(broker int32, answer A, err error)) {
	var mu sync.Mutex
	var wg sync.WaitGroup
	for id := range brokers {
		wg.Go(func() {
			answer, err := ask(id)
			mu.Lock()
			defer mu.Unlock()
			take(id, answer, err)
		})
	}
	wg.Wait()
}

// PreviewCuts asks the leaders of topics what adding them to a mirror would cut. It returns a result with one cut for each partition
// whose leader answered, and the errors of the leaders that did not.
func (c *Client) PreviewCuts(
	ctx context.Context, mirror string, topics []*metadata.Topic, timeoutMillis int32,
) ([]mirrormsg.TopicResult, []error) {
	query := CutsQuery{Mirror: mirror, TimeoutMillis: timeoutMillis}
	leaders := brokerSet{}
	for _, t := range topics {
		query.Topics = append(query.Topics, t.Name)
		leaders.addLeaders(t)
	}
	var results []mirrormsg.TopicResult
	var failures []error
	ask := func(broker int32) ([]mirrormsg.TopicResult, error) { return c.askCuts(ctx, broker, query) }
	askAll(leaders, ask, func(_ int32, answer []mirrormsg.TopicResult, err error) {
		if err != nil {
			failures = append(failures, err)
			return
		}
		results = append(results, answer...)
	})
	return results, failures
}
