package target

// This file creates, grows and deletes the target's topics.

import (
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/retry"
	"github.com/kmirror/kmirror/protocol"
)

// Until calls check until it returns nil, or an error that no wait mends. When ctx ends, it returns the last error.
func Until(ctx context.Context, check func() error) error {
	var last error
	for attempt := 0; ; attempt++ {
		err := check()
		if err != nil && last != nil && ctx.Err() != nil {
			return last // An attempt that was cut short says less.
		}
		code, isCoded := errors.AsType[*kerr.Error](err)
		if err == nil || isCoded && !code.Retriable || !sleep.For(ctx, retry.Backoff(attempt)) {
			return err
		}
		last = err
	}
}

// askPinned is ask for a request that changes something, and that kgo routes. It first checks that the address leads to the target.
func askPinned[R kmsg.Response](ctx context.Context, c *Client, req kmsg.Request) (none R, _ error) {
	if _, err := c.remote.List(ctx, []string{}); err != nil {
		return none, err
	}
	return ask[R](ctx, c, c.remote.Kafka(), req)
}

// CreateTopic returns once the topic is listed. Replicas may be 0 for the target's default.
func (c *Client) CreateTopic(ctx context.Context, name string, partitions, replicas int, settings map[string]string) (remote.Topic, error) {
	topic := kmsg.CreateTopicsRequestTopic{Topic: name, NumPartitions: int32(partitions), ReplicationFactor: int16(replicas)}
	for _, setting := range slices.Sorted(maps.Keys(settings)) {
		topic.Configs = append(topic.Configs, kmsg.CreateTopicsRequestTopicConfig{Name: setting, Value: new(settings[setting])})
	}
	var err error
	if replicas <= 0 {
		if topic.ReplicationFactor, err = c.defaultReplicas(ctx); err != nil {
			return remote.Topic{}, err
		}
	}
	req := &kmsg.CreateTopicsRequest{Topics: []kmsg.CreateTopicsRequestTopic{topic}, TimeoutMillis: c.timeoutMillis()}
	resp, err := askPinned[*kmsg.CreateTopicsResponse](ctx, c, req)
	if err == nil && len(resp.Topics) != 1 {
		err = errUnanswered
	}
	if err == nil {
		err = protocol.ErrorFor(resp.Topics[0].ErrorCode, resp.Topics[0].ErrorMessage)
	}
	if err != nil {
		return remote.Topic{}, failed("create the topic", err)
	}
	return c.awaitPartitions(ctx, name, resp.Topics[0].TopicID, partitions)
}

// defaultReplicas is -1, which stands for the default from Kafka 2.4 on, or before that three if there are brokers enough.
func (c *Client) defaultReplicas(ctx context.Context) (int16, error) {
	const firstWithDefaults = 4
	version, err := c.newestVersion(ctx, kmsg.CreateTopics)
	if err != nil || version >= firstWithDefaults {
		return -1, err
	}
	listing, err := c.remote.List(ctx, []string{})
	return int16(min(3, len(listing.Brokers))), Blame(err)
}

// newestVersion returns -1 for an API that the target does not serve.
func (c *Client) newestVersion(ctx context.Context, key kmsg.Key) (int16, error) {
	req := &kmsg.ApiVersionsRequest{ClientSoftwareName: "kmirror", ClientSoftwareVersion: "1"}
	resp, err := ask[*kmsg.ApiVersionsResponse](ctx, c, c.remote.Kafka(), req)
	if err != nil {
		return -1, failed("list the APIs", err)
	}
	for _, served := range resp.ApiKeys {
		if served.ApiKey == key.Int16() {
			return served.MaxVersion, nil
		}
	}
	return -1, failed("list the APIs", kerr.ErrorForCode(resp.ErrorCode))
}

func (c *Client) awaitPartitions(ctx context.Context, name string, id protocol.UUID, partitions int) (t remote.Topic, err error) {
	err = Until(ctx, func() error {
		if t, err = c.Topic(ctx, name); err == nil && (!t.Is(id) || len(t.Partitions) < partitions) {
			return Blame(ErrGone)
		}
		return err
	})
	return t, err
}

// Replication returns the number of replicas of a topic's first partition.
func (c *Client) Replication(ctx context.Context, topic string) (int, error) {
	resp, err := c.metadata(ctx, topic)
	if err != nil {
		return 0, err
	}
	return len(resp.Topics[0].Partitions[0].Replicas), nil
}

// RequireBrokers fails unless the target has enough brokers running for a topic with so many replicas.
func (c *Client) RequireBrokers(ctx context.Context, replicas int) error {
	listing, err := c.remote.List(ctx, []string{})
	if err == nil && len(listing.Brokers) < replicas {
		const format = "the topic needs %d replicas, and the target has %d broker(s) running"
		return protocol.Errorf(kerr.InvalidReplicationFactor, format, replicas, len(listing.Brokers))
	}
	return Blame(err)
}

// AddPartitions returns once the topic is listed with at least so many.
func (c *Client) AddPartitions(ctx context.Context, t remote.Topic, partitions int) error {
	if len(t.Partitions) >= partitions {
		return nil
	}
	topics := []kmsg.CreatePartitionsRequestTopic{{Topic: t.Name, Count: int32(partitions)}}
	req := &kmsg.CreatePartitionsRequest{Topics: topics, TimeoutMillis: c.timeoutMillis()}
	resp, err := askPinned[*kmsg.CreatePartitionsResponse](ctx, c, req)
	if err == nil && len(resp.Topics) == 1 && resp.Topics[0].ErrorCode != kerr.InvalidPartitions.Code { // Another broker was first.
		err = protocol.ErrorFor(resp.Topics[0].ErrorCode, resp.Topics[0].ErrorMessage)
	}
	if err != nil {
		return failed("add partitions", err)
	}
	_, err = c.awaitPartitions(ctx, t.Name, t.ID, partitions)
	return err
}

// DeleteTopic deletes a topic, by its id if it has one, and returns once no broker lists it.
func (c *Client) DeleteTopic(ctx context.Context, t remote.Topic) error {
	req := &kmsg.DeleteTopicsRequest{TopicNames: []string{t.Name}, TimeoutMillis: c.timeoutMillis()}
	req.Topics = []kmsg.DeleteTopicsRequestTopic{{TopicID: t.ID}}
	if t.ID == (protocol.UUID{}) {
		req.Topics[0].Topic = &t.Name
	}
	resp, err := askPinned[*kmsg.DeleteTopicsResponse](ctx, c, req)
	if err == nil && len(resp.Topics) == 1 {
		err = protocol.ErrorFor(resp.Topics[0].ErrorCode, resp.Topics[0].ErrorMessage)
	}
	if err != nil {
		return failed("delete the topic", err)
	}
	return failed("delete the topic", Until(ctx, func() error {
		listing, err := c.remote.List(ctx, []string{})
		if err != nil {
			return err
		}
		known, err := c.remote.AnyBrokerKnows(ctx, listing.Brokers, map[string]protocol.UUID{t.Name: t.ID})
		if known[t.Name] {
			return errors.New("some broker still lists it")
		}
		return err
	}))
}

// DeleteBelow moves the start of a partition's log up to offset.
func (c *Client) DeleteBelow(ctx context.Context, p remote.Partition, offset int64) error {
	partitions := []kmsg.DeleteRecordsRequestTopicPartition{{Partition: p.Index, Offset: offset}}
	req := &kmsg.DeleteRecordsRequest{TimeoutMillis: c.timeoutMillis()}
	req.Topics = []kmsg.DeleteRecordsRequestTopic{{Topic: p.Topic, Partitions: partitions}}
	resp, err := ask[*kmsg.DeleteRecordsResponse](ctx, c, c.remote.Kafka().Broker(int(p.Leader)), req)
	if err == nil && (len(resp.Topics) != 1 || len(resp.Topics[0].Partitions) != 1) {
		err = errUnanswered
	}
	if err == nil {
		err = kerr.ErrorForCode(resp.Topics[0].Partitions[0].ErrorCode)
	}
	return failed("delete filler", err)
}
