package remote

// This file follows the end of one of the source's internal topics.

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/mirror/internal/gather"
	"github.com/kmirror/kmirror/protocol/batch"
)

const (
	// One fetch of a tail asks for up to tailPartitionBytes of each partition, and tailFetchBytes in all.
	tailPartitionBytes = 1 << 20
	tailFetchBytes     = 8 << 20
	// maxTailBytes bounds what one Read takes from one broker. To start anew is cheaper than to read more.
	maxTailBytes = 256 << 20
)

// ErrTailBroken means that a Tail can no longer give every record, and must be opened anew.
var ErrTailBroken = errors.New("records were passed over")

// A Tail reads all that is appended to a topic. It is for one goroutine.
type Tail struct {
	client     *Client
	topic      string
	partitions []*tailPartition
}

type tailPartition struct {
	leader Partition
	next   int64 // The offset to read from.
	goal   int64 // The high watermark that the current Read must reach, or -1 until it is known.
	// The last batch that was read, if any, began at lastOffset. While mustConfirm is set, a new leader is yet to show that it has it.
	lastOffset  int64
	lastCRC     uint32
	mustConfirm bool
}

// OpenTail starts at each partition's last stable offset, so that it lacks no part of an undecided transaction. It returns
// ErrNotListed if the source shows no such topic. Before Kafka 2.8, which has no topic ids, to ask for an internal topic by name
// creates it. So unless sourceHasIDs, the topic is looked for among all.
func (c *Client) OpenTail(ctx context.Context, topic string, sourceHasIDs bool) (*Tail, error) {
	var names []string
	if sourceHasIDs {
		names = []string{topic}
	}
	listing, err := c.List(ctx, names)
	if err != nil {
		return nil, err
	}
	listed, isListed := listing.Topics[topic]
	if !isListed || listed.Missing() {
		return nil, ErrNotListed
	}
	if listed.Err != nil {
		return nil, listed.Err
	}
	t := &Tail{client: c, topic: topic}
	for index := range int32(len(listed.Partitions)) {
		leader, err := listed.Partition(index)
		if err != nil {
			return nil, err
		}
		t.partitions = append(t.partitions, &tailPartition{leader: leader, lastOffset: -1})
	}
	err = t.eachLeader(func(led []*tailPartition) error {
		const readCommitted = 1
		if err := t.listEnds(ctx, led, readCommitted, func(p *tailPartition, end int64) { p.next = end }); err != nil {
			return err
		}
		_, err := t.fetch(ctx, led, 1) // ListOffsets needs only DESCRIBE.
		return err
	})
	return t, err
}

// Partitions counts those of the topic.
func (t *Tail) Partitions() int { return len(t.partitions) }

// Read shows visit each new batch, until it has had all that was below the high watermarks at the call. Visit is called for several
// partitions at once, and in order for each. After an error other than ErrTailBroken, the next Read goes on where this one ended.
func (t *Tail) Read(ctx context.Context, visit func(index int32, b batch.Batch) error) error {
	listing, err := t.client.List(ctx, []string{t.topic})
	if err != nil {
		return err
	}
	listed := listing.Topics[t.topic]
	if listed.Missing() || listed.Err == nil && len(listed.Partitions) != len(t.partitions) {
		return fmt.Errorf("%w: the topic has other partitions now", ErrTailBroken)
	}
	for index, p := range t.partitions {
		leader, err := listed.Partition(int32(index))
		if err != nil {
			return err
		}
		p.mustConfirm = p.mustConfirm || leader != p.leader
		p.leader = leader
		p.goal = -1
	}
	return t.eachLeader(func(led []*tailPartition) error { return t.readFrom(ctx, led, visit) })
}

func (t *Tail) eachLeader(do func(led []*tailPartition) error) error {
	type job struct {
		led []*tailPartition
		err error
	}
	jobs := map[int32]*job{}
	for _, p := range t.partitions {
		if jobs[p.leader.Leader] == nil {
			jobs[p.leader.Leader] = new(job)
		}
		jobs[p.leader.Leader].led = append(jobs[p.leader.Leader].led, p)
	}
	gather.Each(slices.Collect(maps.Values(jobs)), func(j *job) { j.err = do(j.led) })
	var failures []error
	for leader, j := range jobs {
		if j.err != nil {
			failures = append(failures, fmt.Errorf("read %s from source broker %d: %w", t.topic, leader, j.err))
		}
	}
	return errors.Join(failures...)
}

func (t *Tail) readFrom(ctx context.Context, led []*tailPartition, visit func(int32, batch.Batch) error) error {
	// A new leader's high watermark may be too low, which a fetch does not show and ListOffsets does.
	if slices.ContainsFunc(led, func(p *tailPartition) bool { return p.mustConfirm }) {
		const readUncommitted = 0
		if err := t.listEnds(ctx, led, readUncommitted, func(p *tailPartition, end int64) { p.goal = end }); err != nil {
			return err
		}
	}
	for total := 0; len(led) > 0; {
		answers, err := t.fetch(ctx, led, tailPartitionBytes)
		if err != nil {
			return err
		}
		before := total
		for _, p := range led {
			answer := answers[p.leader.Index]
			total += len(answer.RecordBatches)
			if err := p.take(answer, visit); err != nil {
				return err
			}
		}
		led = slices.DeleteFunc(led, func(p *tailPartition) bool { return p.next >= p.goal && !p.mustConfirm })
		switch {
		case total > maxTailBytes:
			return fmt.Errorf("%w: more than %d MiB were waiting", ErrTailBroken, maxTailBytes>>20)
		case total == before && len(led) > 0:
			return errors.New("it gives neither records nor an error, although its log goes on")
		}
	}
	return nil
}

// fetchOffset goes back to the last batch while that is to be confirmed.
func (p *tailPartition) fetchOffset() int64 {
	if p.mustConfirm && p.lastOffset >= 0 {
		return p.lastOffset
	}
	return p.next
}

func (p *tailPartition) take(answer kmsg.FetchResponseTopicPartition, visit func(int32, batch.Batch) error) error {
	if p.goal < 0 {
		p.goal = answer.HighWatermark
	}
	p.mustConfirm = p.mustConfirm && p.lastOffset >= 0
	for b := range batch.All(answer.RecordBatches) {
		if err := b.Check(); err != nil {
			return err
		}
		if p.mustConfirm && b.BaseOffset() == p.lastOffset && b.CRC() == p.lastCRC {
			p.mustConfirm = false
			continue
		}
		if p.mustConfirm || b.BaseOffset() != p.next || b.Thinned() {
			return fmt.Errorf("%w: partition %d has been compacted or cut at offset %d", ErrTailBroken, p.leader.Index, p.next)
		}
		if err := visit(p.leader.Index, b); err != nil {
			return err
		}
		p.next = b.EndOffset()
		p.lastOffset = b.BaseOffset()
		p.lastCRC = b.CRC()
	}
	if p.mustConfirm && len(answer.RecordBatches) == 0 && p.goal <= p.lastOffset {
		return fmt.Errorf("%w: partition %d has been cut at offset %d", ErrTailBroken, p.leader.Index, p.goal)
	}
	return nil
}

// fetch returns an answer without an error for each partition of one leader, by index.
func (t *Tail) fetch(ctx context.Context, led []*tailPartition, maxBytes int32) (map[int32]kmsg.FetchResponseTopicPartition, error) {
	req := kmsg.NewPtrFetchRequest()
	req.ReplicaID = consumer
	req.SessionEpoch = -1
	req.MaxBytes = tailFetchBytes
	req.Topics = []kmsg.FetchRequestTopic{{Topic: t.topic}}
	for _, p := range led {
		asked := kmsg.NewFetchRequestTopicPartition()
		asked.Partition = p.leader.Index
		asked.CurrentLeaderEpoch = p.leader.Epoch
		asked.FetchOffset = p.fetchOffset()
		asked.PartitionMaxBytes = maxBytes
		req.Topics[0].Partitions = append(req.Topics[0].Partitions, asked)
	}
	req.Version = 10 // From 11 on, a leader may send us to a follower, whose high watermark lags.
	resp, err := t.client.readers.exchange(ctx, t.client, led[0].leader.Address, req)
	if err != nil {
		return nil, err
	}
	answers := map[int32]kmsg.FetchResponseTopicPartition{}
	for _, topic := range resp.Topics {
		for _, answer := range topic.Partitions {
			if answer.ErrorCode == kerr.OffsetOutOfRange.Code {
				return nil, fmt.Errorf("%w: %w", ErrTailBroken, kerr.OffsetOutOfRange)
			}
			if answer.ErrorCode != 0 {
				return nil, kerr.ErrorForCode(answer.ErrorCode)
			}
			answers[answer.Partition] = answer
		}
	}
	for _, p := range led {
		if _, answered := answers[p.leader.Index]; !answered {
			return nil, errors.Join(kerr.ErrorForCode(resp.ErrorCode), errors.New("its answer leaves a partition out"))
		}
	}
	return answers, nil
}

// listEnds gives found the end of each partition of one leader, as a consumer at an isolation level sees it.
func (t *Tail) listEnds(ctx context.Context, led []*tailPartition, isolation int8, found func(*tailPartition, int64)) error {
	ctx, cancel := context.WithTimeout(ctx, t.client.cfg.RequestTimeout)
	defer cancel()
	var leaders []Partition
	for _, p := range led {
		leaders = append(leaders, p.leader)
	}
	req := offsetsRequest(leaders, consumer, latest)
	req.IsolationLevel = isolation
	resp, err := request[*kmsg.ListOffsetsResponse](ctx, t.client.kafka.Broker(int(leaders[0].Leader)), req)
	if err != nil {
		return err
	}
	answers := map[int32]kmsg.ListOffsetsResponseTopicPartition{}
	for _, topic := range resp.Topics {
		for _, answer := range topic.Partitions {
			answers[answer.Partition] = answer
		}
	}
	for _, p := range led {
		answer, answered := answers[p.leader.Index]
		if answer.ErrorCode != 0 {
			return kerr.ErrorForCode(answer.ErrorCode)
		}
		if !answered || answer.Offset < 0 {
			return errors.New("its answer has no offset for a partition")
		}
		found(p, answer.Offset)
	}
	return nil
}

// OngoingProducers returns the producers whose transaction the source's coordinators call undecided. It leaves out those that the
// mirror may not see, and returns none before Kafka 3.0.
func (c *Client) OngoingProducers(ctx context.Context) map[int64]bool {
	ctx, cancel := context.WithTimeout(ctx, c.cfg.RequestTimeout)
	defer cancel()
	const ongoing = "Ongoing"
	req := kmsg.NewPtrListTransactionsRequest()
	req.StateFilters = []string{ongoing}
	producers := map[int64]bool{}
	for _, shard := range c.kafka.RequestSharded(ctx, req) {
		if resp, ok := shard.Resp.(*kmsg.ListTransactionsResponse); ok && shard.Err == nil {
			for _, t := range resp.TransactionStates {
				producers[t.ProducerID] = t.TransactionState == ongoing
			}
		}
	}
	return producers
}
