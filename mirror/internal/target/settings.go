package target

// This file reads and changes settings on the target.

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/protocol"
)

// Settings returns a topic's settings as any broker has them.
func (c *Client) Settings(ctx context.Context, topic string) (map[string]remote.Setting, error) {
	return c.SettingsAt(ctx, anyBroker, topic)
}

// AwaitSettings is Settings for a topic that may be so new that some broker has yet to hear of it.
func (c *Client) AwaitSettings(ctx context.Context, topic string) (settings map[string]remote.Setting, err error) {
	err = Until(ctx, func() error {
		settings, err = c.Settings(ctx, topic)
		return err
	})
	return settings, err
}

// AwaitOverrides returns once every running broker gives a topic no overrides but these. It leaves their values aside, which a broker may
// spell otherwise.
func (c *Client) AwaitOverrides(ctx context.Context, topic string, overrides map[string]string) error {
	return Until(ctx, func() error {
		listing, err := c.remote.List(ctx, []string{})
		if err != nil {
			return Blame(err)
		}
		for id := range listing.Brokers {
			settings, err := c.SettingsAt(ctx, id, topic)
			if err != nil {
				return err
			}
			for name, setting := range settings {
				if _, wanted := overrides[name]; setting.Override && !wanted {
					return fmt.Errorf("broker %d of the target still has the old %s", id, name)
				}
			}
		}
		return nil
	})
}

const anyBroker = -1

// SettingsAt returns a topic's settings as one broker has them. Concurrent calls share requests.
func (c *Client) SettingsAt(ctx context.Context, broker int32, topic string) (map[string]remote.Setting, error) {
	t, err := c.settings.Do(ctx, broker, topic)
	return t.Settings, Blame(errors.Join(err, t.Err))
}

func (c *Client) askSettings(ctx context.Context, broker int32, topics []string) ([]remote.TopicSettings, error) {
	ctx, cancel := context.WithTimeout(ctx, c.timeout)
	defer cancel()
	var whom kmsg.Requestor = c.remote.Kafka()
	if broker != anyBroker {
		whom = c.remote.Kafka().Broker(int(broker))
	}
	byName, err := c.remote.SettingsFrom(ctx, whom, slices.Compact(slices.Sorted(slices.Values(topics))))
	answers := make([]remote.TopicSettings, len(topics))
	for i, topic := range topics {
		answers[i] = byName[topic]
	}
	return answers, err
}

// ReplaceSettings leaves a topic with the given overrides and no others.
func (c *Client) ReplaceSettings(ctx context.Context, topic string, overrides map[string]string, validateOnly bool) error {
	resource := kmsg.AlterConfigsRequestResource{ResourceType: kmsg.ConfigResourceTypeTopic, ResourceName: topic}
	for _, name := range slices.Sorted(maps.Keys(overrides)) {
		resource.Configs = append(resource.Configs, kmsg.AlterConfigsRequestResourceConfig{Name: name, Value: new(overrides[name])})
	}
	req := &kmsg.AlterConfigsRequest{Resources: []kmsg.AlterConfigsRequestResource{resource}, ValidateOnly: validateOnly}
	resp, err := askPinned[*kmsg.AlterConfigsResponse](ctx, c, req)
	if err == nil && len(resp.Resources) != 1 {
		err = errUnanswered
	}
	if err == nil {
		err = protocol.ErrorFor(resp.Resources[0].ErrorCode, resp.Resources[0].ErrorMessage)
	}
	return failed("change the topic's settings", err)
}

// Rolling calls write while segment.ms is 1, so that an append of later timestamps closes the partition's segment. It then sets
// segment.ms back to usual, and reports whether nobody else had done so before.
func (c *Client) Rolling(ctx context.Context, p remote.Partition, usual string, write func() error) (rolled bool, err error) {
	// applyTime is for a broker to pass a setting that it already describes on to its logs.
	const applyTime = 200 * time.Millisecond
	c.countRolling(p.Topic, 1)
	defer func() {
		if c.countRolling(p.Topic, -1) == 0 {
			_ = c.setSegmentMillis(ctx, p.Topic, usual) // If this fails, the next round of sync does it.
		}
	}()
	inForce := func() error {
		replicas, err := c.Replicas(ctx, p) // Each closes its own segment.
		for broker := range replicas {
			settings, err := c.SettingsAt(ctx, broker, p.Topic)
			if err != nil {
				return err
			}
			if settings["segment.ms"].Value != "1" {
				return errors.Join(errors.New("segment.ms is not yet in force"), c.setSegmentMillis(ctx, p.Topic, "1"))
			}
		}
		return err
	}
	waiting, cancel := context.WithTimeout(ctx, c.timeout)
	defer cancel()
	if err := Until(waiting, inForce); err != nil {
		return false, err
	}
	sleep.For(ctx, applyTime)
	if err := write(); err != nil {
		return false, err
	}
	settings, _ := c.SettingsAt(ctx, p.Leader, p.Topic)
	return settings["segment.ms"].Value == "1", nil
}

func (c *Client) countRolling(topic string, change int) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	count := c.rolling[topic] + change
	c.rolling[topic] = count
	if count == 0 {
		delete(c.rolling, topic)
	}
	return count
}

func (c *Client) setSegmentMillis(ctx context.Context, topic, value string) error {
	return failed("change segment.ms", c.setSettings(ctx, kmsg.ConfigResourceTypeTopic, topic, map[string]string{"segment.ms": value}))
}

func (c *Client) setSettings(ctx context.Context, kind kmsg.ConfigResourceType, name string, settings map[string]string) error {
	resource := kmsg.IncrementalAlterConfigsRequestResource{ResourceType: kind, ResourceName: name}
	for setting, value := range settings {
		resource.Configs = append(resource.Configs, kmsg.IncrementalAlterConfigsRequestResourceConfig{Name: setting, Value: &value})
	}
	req := &kmsg.IncrementalAlterConfigsRequest{Resources: []kmsg.IncrementalAlterConfigsRequestResource{resource}}
	resp, err := askPinned[*kmsg.IncrementalAlterConfigsResponse](ctx, c, req)
	if err == nil && len(resp.Resources) == 1 {
		err = protocol.ErrorFor(resp.Resources[0].ErrorCode, resp.Resources[0].ErrorMessage)
	}
	return err
}
