package target

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/mirror/internal/pushplan"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/batch"
)

// ScratchPrefix begins the name of the topic on which Probe tries a target.
const ScratchPrefix = "kmirror-probe-"

// Abilities are what Probe found beyond what every push needs.
type Abilities struct{ Markers, Tombstones bool }

// A probe is one run of Probe.
type probe struct {
	client   *Client
	topic    remote.Topic
	leader   remote.Partition
	producer int64
	found    Abilities
}

// Probe tries what a push does on a scratch topic, which it deletes again. Its error names every grant that it found missing.
func (c *Client) Probe(ctx context.Context) (Abilities, error) {
	p := probe{client: c}
	name := fmt.Sprintf("%s%x", ScratchPrefix, protocol.NewUUID())[:len(ScratchPrefix)+12]
	var err error
	if p.topic, err = c.CreateTopic(ctx, name, 1, 0, map[string]string{"cleanup.policy": "delete"}); err != nil {
		return Abilities{}, explain(err, "CREATE on the topics, and on those that begin with "+ScratchPrefix)
	}
	var failures []error
	for _, trial := range []struct {
		run   func(context.Context) error
		grant string
	}{
		{p.describeSettings, "DESCRIBE_CONFIGS on the topics"},
		{p.alterSettings, "ALTER_CONFIGS on the topics"},
		{p.addPartition, "ALTER on the topics"},
		{p.appendRecord, "WRITE on the topics and, before Kafka 2.8, IDEMPOTENT_WRITE on the cluster"},
		{p.writeMarkers, "ALTER on the cluster or, before Kafka 3.8, CLUSTER_ACTION"},
		{p.appendTombstone, "WRITE on the topics"},
		{p.read, "READ on the topics"},
	} {
		failures = append(failures, explain(Until(ctx, func() error { return trial.run(ctx) }), trial.grant))
	}
	cleaning, cancel := context.WithTimeout(context.WithoutCancel(ctx), c.timeout)
	defer cancel()
	if err := c.DeleteTopic(cleaning, p.topic); err != nil {
		failures = append(failures, fmt.Errorf("%w; %s is left there", explain(err, "DELETE on the topics"), name))
	}
	return p.found, errors.Join(failures...)
}

// explain names the grant whose lack an error shows.
func explain(err error, grant string) error {
	if errors.Is(err, kerr.TopicAuthorizationFailed) || errors.Is(err, kerr.ClusterAuthorizationFailed) {
		return protocol.Errorf(kerr.PolicyViolation, "the target refuses the mirror, which needs %s", grant)
	}
	return err
}

func (p *probe) describeSettings(ctx context.Context) error {
	_, err := p.client.Settings(ctx, p.topic.Name)
	return err
}

func (p *probe) alterSettings(ctx context.Context) error {
	settings := map[string]string{"cleanup.policy": "delete", "retention.ms": "-1", "message.timestamp.type": "CreateTime"}
	return p.client.ReplaceSettings(ctx, p.topic.Name, settings, false)
}

func (p *probe) addPartition(ctx context.Context) error {
	return p.client.AddPartitions(ctx, p.topic, 2)
}

// end finds the partition's leader, and where its log ends.
func (p *probe) end(ctx context.Context) (_ int64, err error) {
	if p.leader, err = p.client.Leader(ctx, p.topic.Name, p.topic.ID, 0); err != nil {
		return 0, err
	}
	return p.client.End(p.leader)
}

// lands makes a write, and checks that the target gives the offset that follows from its end.
func (p *probe) lands(ctx context.Context, ahead int64, write func(lease time.Time) (int64, error)) error {
	end, err := p.end(ctx)
	if err != nil {
		return err
	}
	offset, err := write(time.Now().Add(p.client.timeout))
	if err == nil && offset != end+ahead {
		return protocol.Errorf(kerr.PolicyViolation, "the target gave the offset %d where Kafka gives %d", offset, end+ahead)
	}
	return err
}

func (p *probe) appendRecord(ctx context.Context) (err error) {
	if p.producer, err = p.client.NewProducerID(ctx); err != nil {
		return err
	}
	b := batch.Build(batch.Producer{ID: p.producer}, []batch.Record{{Timestamp: time.Now().UnixMilli(), Key: []byte("k")}})
	return p.lands(ctx, 0, func(lease time.Time) (int64, error) { return p.client.Append(p.leader, p.topic.ID, b, lease) })
}

func (p *probe) writeMarkers(ctx context.Context) error {
	if version, err := p.client.newestVersion(ctx, kmsg.WriteTxnMarkers); version < 0 {
		return err
	}
	const count = 2
	marker := batch.Marker{ProducerID: p.producer, ProducerEpoch: 1}
	err := p.lands(ctx, count, func(lease time.Time) (int64, error) { return p.client.Mark(p.leader, marker, count, lease) })
	p.found.Markers = err == nil
	return err
}

// appendTombstone finds out whether the target takes a delete horizon. Kafka goes by one from 3.1 on, when Fetch got version 13.
func (p *probe) appendTombstone(ctx context.Context) error {
	const firstWithHorizons = 13
	if version, err := p.client.newestVersion(ctx, kmsg.Fetch); version < firstWithHorizons {
		return err
	}
	b, err := pushplan.LastFiller(batch.NoProducer())
	if err != nil {
		return err
	}
	err = p.lands(ctx, 0, func(lease time.Time) (int64, error) { return p.client.Append(p.leader, p.topic.ID, b, lease) })
	p.found.Tombstones = err == nil
	if errors.Is(err, kerr.InvalidRecord) || errors.Is(err, kerr.CorruptMessage) || errors.Is(err, kerr.InvalidTimestamp) ||
		errors.Is(err, kerr.TopicAuthorizationFailed) {
		return nil
	}
	return err
}

func (p *probe) read(ctx context.Context) error {
	if _, err := p.end(ctx); err != nil {
		return err
	}
	_, err := p.client.remote.FetchOnce(ctx, p.leader, 0, readBytes, true)
	return failed("read", err)
}
