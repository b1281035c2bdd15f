package remote

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/security"
)

// A Listing is one answer about the source's brokers and topics.
type Listing struct {
	ClusterID string
	From      int32            // The broker that answered, or -1 if that is not known.
	Brokers   map[int32]string // To their addresses. Never empty.
	Topics    map[string]Topic
}

// A Topic is a topic of the source.
type Topic struct {
	Name       string
	ID         protocol.UUID // Zero before Kafka 2.8.
	Internal   bool
	Partitions []Partition
	Err        error
}

// A Partition is a partition of the source and its leader.
type Partition struct {
	Topic   string
	Index   int32
	Leader  int32  // -1 for none.
	Epoch   int32  // The leader's; -1 if the source does not say.
	Address string // The leader's.
}

// Missing reports whether the broker that answered does not know the topic. That alone does not make it deleted.
func (t Topic) Missing() bool { return errors.Is(t.Err, kerr.UnknownTopicOrPartition) }

// Is reports whether t is there, and can be the topic that had the given id.
func (t Topic) Is(id protocol.UUID) bool {
	return t.Err == nil && (t.ID == id || t.ID == protocol.UUID{} || id == protocol.UUID{})
}

// Partition returns a partition that has a leader.
func (t Topic) Partition(index int32) (Partition, error) {
	switch {
	case t.Err != nil:
		return Partition{}, t.Err
	case int(index) >= len(t.Partitions):
		return Partition{}, protocol.Errorf(kerr.UnknownTopicOrPartition, "the source lists only %d partition(s) of %q", len(t.Partitions),
			t.Name)
	case t.Partitions[index].Address == "":
		return Partition{}, protocol.Errorf(kerr.LeaderNotAvailable, "the partition has no leader on the source")
	}
	return t.Partitions[index], nil
}

// List returns the named topics, each with or without an error, or all topics if names is nil.
func (c *Client) List(ctx context.Context, names []string) (Listing, error) {
	if c.refusal != nil {
		return Listing{}, c.refusal
	}
	ctx, cancel := context.WithTimeout(ctx, c.cfg.RequestTimeout)
	defer cancel()
	l, err := c.listFromAny(ctx, names)
	if err != nil {
		return Listing{}, fmt.Errorf("the source at %s does not answer: %w", c.cfg.Bootstrap, c.explainHangUp(ctx, err))
	}
	return l, c.pinned(l)
}

// A listing is kept by kgo, at 700 bytes a partition, only if it asks for fewTopics and none so far has had more than fewPartitions.
const fewTopics, fewPartitions = 100, 500

// uncached sends Metadata in a type that kgo does not know, and so keeps no copy of. kgo then learns where the
// brokers are by itself, in the background.
type uncached struct{ *kgo.Client }

func (u uncached) Request(ctx context.Context, req kmsg.Request) (kmsg.Response, error) {
	resp, err := u.Client.Request(ctx, struct{ kmsg.Request }{req})
	if err == nil {
		u.ForceMetadataRefresh()
	}
	return resp, err
}

// explainHangUp tells a source that closes the connection on a wrong password from one that is going down.
// Only a connection of our own says at which step it ended.
func (c *Client) explainHangUp(ctx context.Context, err error) error {
	if !errors.Is(err, io.EOF) || len(c.security.Mechanisms()) == 0 {
		return err
	}
	first, _, _ := strings.Cut(c.cfg.Bootstrap, ",")
	if conn, _, why := c.connect(ctx, first); why == nil {
		_ = conn.Close()
	} else if errors.Is(why, security.ErrSASL) {
		return why
	}
	return err
}

func list(ctx context.Context, from kmsg.Requestor, names []string) (Listing, error) {
	req := kmsg.NewPtrMetadataRequest()
	req.AllowAutoTopicCreation = false
	if names != nil {
		req.Topics = make([]kmsg.MetadataRequestTopic, len(names))
	}
	for i := range names {
		req.Topics[i].Topic = &names[i]
	}
	resp, err := request[*kmsg.MetadataResponse](ctx, from, req)
	if err != nil {
		return Listing{}, err
	} else if err := kerr.ErrorForCode(resp.ErrorCode); err != nil {
		return Listing{}, err
	} else if len(resp.Brokers) == 0 {
		return Listing{}, errors.New("it lists no brokers, as one does that is starting")
	}
	l := Listing{Brokers: map[int32]string{}, Topics: map[string]Topic{}}
	if resp.ClusterID != nil {
		l.ClusterID = *resp.ClusterID
	}
	for _, b := range resp.Brokers {
		l.Brokers[b.NodeID] = net.JoinHostPort(b.Host, strconv.Itoa(int(b.Port)))
	}
	for _, name := range names {
		l.Topics[name] = Topic{Name: name, Err: errors.New("the source's answer leaves it out")}
	}
	for _, t := range resp.Topics {
		if t.Topic != nil {
			l.Topics[*t.Topic] = l.topicOf(t, resp.Version)
		}
	}
	return l, nil
}

func (l Listing) topicOf(rt kmsg.MetadataResponseTopic, version int16) Topic {
	t := Topic{
		Name:       *rt.Topic,
		ID:         rt.TopicID,
		Internal:   rt.IsInternal,
		Err:        kerr.ErrorForCode(rt.ErrorCode),
		Partitions: make([]Partition, len(rt.Partitions)),
	}
	for _, p := range rt.Partitions {
		if p.Partition < 0 || int(p.Partition) >= len(t.Partitions) {
			t.Err = fmt.Errorf("the source lists partition %d among only %d", p.Partition, len(t.Partitions))
			break
		}
		if version < 9 { // Before Kafka 2.4 the epoch could be stale during a reassignment, and would be refused.
			p.LeaderEpoch = -1
		}
		t.Partitions[p.Partition] = Partition{t.Name, p.Partition, p.Leader, p.LeaderEpoch, l.Brokers[p.Leader]}
	}
	if t.Err == nil && len(t.Partitions) == 0 {
		t.Err = kerr.LeaderNotAvailable // It is being created.
	}
	if t.Err != nil {
		t.Err = fmt.Errorf("look up the topic on the source: %w", t.Err)
	}
	return t
}

// Topic looks up one topic afresh. Concurrent calls share requests.
func (c *Client) Topic(ctx context.Context, name string) (Topic, error) {
	return c.topics.Do(ctx, struct{}{}, name)
}

func (c *Client) lookUpTopics(ctx context.Context, _ struct{}, names []string) ([]Topic, error) {
	l, err := c.List(ctx, distinct(names))
	topics := make([]Topic, len(names))
	for i, name := range names {
		topics[i] = l.Topics[name]
	}
	return topics, err
}

// AnyBrokerKnows asks every broker about topics, given by name and id, and returns those that some broker
// does not deny having. One broker's stale metadata thus never makes a topic deleted. It fails if none answers.
func (c *Client) AnyBrokerKnows(ctx context.Context, brokers map[int32]string, topics map[string]protocol.UUID) (map[string]bool, error) {
	ctx, cancel := context.WithTimeout(ctx, c.cfg.ConnectTimeout)
	defer cancel()
	var mu sync.Mutex
	var wg sync.WaitGroup
	var failures []error
	known := map[string]bool{}
	names := slices.Collect(maps.Keys(topics))
	for id := range brokers {
		wg.Go(func() {
			l, err := list(ctx, c.kafka.Broker(int(id)), names)
			if err == nil {
				err = c.pinned(l)
			}
			mu.Lock()
			defer mu.Unlock()
			if err != nil {
				failures = append(failures, err)
				return
			}
			for name, id := range topics {
				t := l.Topics[name]
				known[name] = known[name] || t.Is(id) || t.Err != nil && !t.Missing()
			}
		})
	}
	wg.Wait()
	if len(failures) == len(brokers) {
		return nil, errors.Join(failures...)
	}
	return known, nil
}

// A Setting is the value in force of a topic's setting.
type Setting struct {
	Value    string
	Override bool // It is set on the topic itself.
}

// TopicSettings are the settings of one topic, or why they cannot be read.
type TopicSettings struct {
	Settings map[string]Setting // Shared with the topics that have the same, and never changed.
	Err      error
	// Unsupported is set, with no settings and no error, if the source does not serve DescribeConfigs.
	Unsupported bool
}

// Settings returns an entry for each of topics, which the source has listed. The broker that answers may not have heard
// of a new one yet, so those are asked for again, for some 2.5 s.
func (c *Client) Settings(ctx context.Context, topics []string) (map[string]TopicSettings, error) {
	all := map[string]TopicSettings{}
	for pause := 20 * time.Millisecond; ; pause *= 2 {
		answers, err := c.SettingsFrom(ctx, c.kafka, topics)
		if err != nil {
			return nil, err
		}
		maps.Copy(all, answers)
		topics = slices.DeleteFunc(slices.Clone(topics), func(name string) bool {
			return !errors.Is(all[name].Err, kerr.UnknownTopicOrPartition)
		})
		if len(topics) == 0 || pause > 2*time.Second || !sleep.For(ctx, pause) {
			return all, nil
		}
	}
}

// SettingsFrom is Settings from one answer, which whom gives.
func (c *Client) SettingsFrom(ctx context.Context, whom kmsg.Requestor, topics []string) (map[string]TopicSettings, error) {
	const topicsPerRequest = 200
	shared := sharedSettings{}
	all := map[string]TopicSettings{}
	for names := range slices.Chunk(topics, topicsPerRequest) {
		req := kmsg.NewPtrDescribeConfigsRequest()
		for _, name := range names {
			req.Resources = append(req.Resources, kmsg.DescribeConfigsRequestResource{ResourceType: kmsg.ConfigResourceTypeTopic,
				ResourceName: name})
			all[name] = TopicSettings{Err: errors.New("the source's answer leaves out the topic's settings")}
		}
		resp, err := request[*kmsg.DescribeConfigsResponse](ctx, whom, req)
		if err != nil && c.lacksAPI(ctx, kmsg.DescribeConfigs.Int16()) {
			for _, name := range topics {
				all[name] = TopicSettings{Unsupported: true}
			}
			return all, nil
		}
		if err != nil {
			return nil, fmt.Errorf("read topic settings from the source: %w", err)
		}
		for _, r := range resp.Resources {
			t := TopicSettings{Settings: shared.of(r.Configs)}
			if err := protocol.ErrorFor(r.ErrorCode, r.ErrorMessage); err != nil {
				t.Err = fmt.Errorf("read the settings of %q from the source: %w", r.ResourceName, err)
			}
			all[r.ResourceName] = t
		}
	}
	return all, nil
}

// sharedSettings has one map for all the topics that have the same settings, by their text. Each takes some 5 KB.
type sharedSettings map[string]map[string]Setting

func (shared sharedSettings) of(configs []kmsg.DescribeConfigsResponseResourceConfig) map[string]Setting {
	configs = slices.DeleteFunc(configs, func(s kmsg.DescribeConfigsResponseResourceConfig) bool { return s.Value == nil })
	text := make([]byte, 0, 4<<10)
	for _, s := range configs {
		text = append(binary.AppendUvarint(text, uint64(len(s.Name))), s.Name...)
		text = append(binary.AppendUvarint(text, uint64(len(*s.Value))), *s.Value...)
		text = append(text, byte(s.Source))
	}
	if settings, known := shared[string(text)]; known {
		return settings
	}
	settings := make(map[string]Setting, len(configs))
	for _, s := range configs {
		settings[s.Name] = Setting{*s.Value, s.Source == kmsg.ConfigSourceDynamicTopicConfig}
	}
	shared[string(text)] = settings
	return settings
}

// lacksAPI reports whether the source answers, and does not list an API.
func (c *Client) lacksAPI(ctx context.Context, key int16) bool {
	resp, err := request[*kmsg.ApiVersionsResponse](ctx, c.kafka, kmsg.NewPtrApiVersionsRequest())
	if err != nil || resp.ErrorCode != 0 {
		return false
	}
	return !slices.ContainsFunc(resp.ApiKeys, func(k kmsg.ApiVersionsResponseApiKey) bool { return k.ApiKey == key })
}
