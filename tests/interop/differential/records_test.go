//go:build interop

package differential

import (
	"encoding/base64"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol/batch"
)

// baseMs is far enough ahead of any retention, and the same for every broker.
var baseMs = time.Now().Add(-time.Hour).UnixMilli()

// recordsFrom stamps its nth value with baseMs plus ten n.
func recordsFrom(p batch.Producer, values ...string) batch.Batch {
	var all []batch.Record
	for i, v := range values {
		all = append(all, batch.Record{Timestamp: baseMs + int64(10*i), Value: []byte(v)})
	}
	return batch.Build(p, all)
}

func records(values ...string) batch.Batch { return recordsFrom(batch.NoProducer(), values...) }

func describeBatches(encoded any) (all []string) {
	text, _ := encoded.(string)
	data, _ := base64.StdEncoding.DecodeString(text) // It comes from json.Marshal.
	for b := range batch.All(data) {
		m, isMarker := b.Marker()
		all = append(all, fmt.Sprintf("offsets %d-%d, leader epoch %d, producer epoch %d, sequence %d, %d bytes, marker %v, commit %v",
			b.BaseOffset(), b.LastOffset(), b.LeaderEpoch(), b.ProducerEpoch(), b.BaseSequence(), len(b), isMarker, m.Commit))
	}
	return all
}

func produce(version int16, topic string, partition int32, records []byte) *kmsg.ProduceRequest {
	return &kmsg.ProduceRequest{Version: version, Acks: -1, TimeoutMillis: 30_000, Topics: []kmsg.ProduceRequestTopic{
		{Topic: topic, Partitions: []kmsg.ProduceRequestTopicPartition{{Partition: partition, Records: records}}}}}
}

func (s *script) produce() {
	s.ask("produce v3", produce(3, "t", 0, records("a", "b", "c")))
	s.ask("produce v12", produce(12, "t", 0, records("d")))
	byID := produce(13, "", 0, records("e"))
	byID.Topics[0].TopicID = s.topicID
	s.ask("produce by id", byID)
	byID.Topics[0].TopicID = [16]byte{9}
	s.ask("produce to an unknown id", byID)
	acks := produce(12, "t", 0, records("a"))
	acks.Acks = 2
	s.ask("produce with acks=2", acks)
	s.ask("produce with LogAppendTime", produce(12, "stamped", 0, records("a")), "LogAppendTime")

	flipped, moved, old := records("a"), records("a"), records("a")
	flipped[len(flipped)-2]++
	moved.SetBaseOffset(5)
	old[16] = 1
	future := batch.Build(batch.NoProducer(), []batch.Record{{Timestamp: baseMs + 24*time.Hour.Milliseconds()}})
	for name, req := range map[string]*kmsg.ProduceRequest{
		"to an unknown topic":         produce(12, "none", 0, records("a")),
		"to an unknown partition":     produce(12, "t", 9, records("a")),
		"to a negative partition":     produce(12, "t", -1, records("a")),
		"to an internal topic":        produce(12, "__consumer_offsets", 0, records("a")),
		"with min.insync.replicas=2":  produce(12, "strict", 0, records("a")),
		"too much":                    produce(12, "small", 0, records(strings.Repeat("x", 100))),
		"no key to a compacted topic": produce(12, "compacted", 0, records("a")),
		"no bytes":                    produce(12, "t", 0, []byte{}),
		"no records":                  produce(12, "t", 0, records()),
		"half a batch":                produce(12, "t", 0, records("abcdef")[:65]),
		"two batches":                 produce(12, "t", 0, slices.Concat(records("a"), records("b"))),
		"a bad CRC":                   produce(12, "t", 0, flipped),
		"a base offset":               produce(12, "t", 0, moved),
		"an old format":               produce(12, "t", 0, old),
		"a future timestamp":          produce(12, "t", 0, future),
	} {
		// Kafka adds the log's start and a list of records to some refusals. No client needs either.
		s.ask("produce "+name, req, "LogStartOffset", "ErrorRecords")
	}
	// It is refused for two reasons, which the brokers check in different orders. The base offset shows the refusal.
	s.ask("produce a marker", produce(12, "t", 0, batch.BuildMarker(batch.Marker{ProducerID: 1}, baseMs)), "ErrorCode")
}

func (s *script) initProducer(name string, id *string, timeoutMs int32, p batch.Producer) batch.Producer {
	resp := ask[*kmsg.InitProducerIDResponse](s, name, &kmsg.InitProducerIDRequest{
		Version: 5, TransactionalID: id, TransactionTimeoutMillis: timeoutMs, ProducerID: p.ID, ProducerEpoch: p.Epoch})
	return batch.Producer{ID: resp.ProducerID, Epoch: resp.ProducerEpoch, Transactional: id != nil}
}

func (s *script) idempotence() {
	p := s.initProducer("init an idempotent producer", nil, 0, batch.NoProducer())
	for i, step := range [][2]int32{{0, 0}, {0, 0}, {0, 2}, {0, 0}, {0, 6}, {0, 3}, {1, 4}, {1, 0}, {0, 4}, {1, -1}} {
		p.Epoch, p.Sequence = int16(step[0]), step[1]
		s.ask(fmt.Sprint("idempotent write ", i, step), produce(12, "ids", 0, recordsFrom(p, "a", "b")), "LogStartOffset", "LogAppendTime")
	}
	s.ask("describe producers", &kmsg.DescribeProducersRequest{Topics: []kmsg.DescribeProducersRequestTopic{
		{Topic: "ids", Partitions: []int32{0, 9}}, {Topic: "none", Partitions: []int32{0}}}})
}

func fetch(version int16, topic string, partition int32, offset int64) *kmsg.FetchRequest {
	req := kmsg.NewPtrFetchRequest()
	p := kmsg.NewFetchRequestTopicPartition()
	p.Partition = partition
	p.FetchOffset = offset
	p.PartitionMaxBytes = 1 << 20
	req.Version = version
	req.Topics = []kmsg.FetchRequestTopic{{Topic: topic, Partitions: []kmsg.FetchRequestTopicPartition{p}}}
	return req
}

func (s *script) fetch() {
	for _, version := range []int16{4, 7, 12} {
		s.ask(fmt.Sprint("fetch v", version), fetch(version, "t", 0, 1))
	}
	for _, offset := range []int64{-1, 5, 6} {
		s.ask(fmt.Sprint("fetch from ", offset), fetch(12, "t", 0, offset))
	}
	s.ask("fetch an empty partition", fetch(12, "t", 1, 0))
	s.ask("fetch an unknown partition", fetch(12, "t", 9, 0))
	s.ask("fetch an unknown topic", fetch(12, "none", 0, 0))
	for name, change := range map[string]func(*kmsg.FetchRequest, *kmsg.FetchRequestTopicPartition){
		"by id": func(r *kmsg.FetchRequest, _ *kmsg.FetchRequestTopicPartition) {
			r.Version = 17
			r.Topics[0].TopicID = s.topicID
		},
		"by an unknown id": func(r *kmsg.FetchRequest, _ *kmsg.FetchRequestTopicPartition) {
			r.Version = 17
			r.Topics[0].TopicID[0] = 9
		},
		"one byte in all":   func(r *kmsg.FetchRequest, _ *kmsg.FetchRequestTopicPartition) { r.MaxBytes = 1 },
		"one byte of each":  func(_ *kmsg.FetchRequest, p *kmsg.FetchRequestTopicPartition) { p.PartitionMaxBytes = 1 },
		"committed":         func(r *kmsg.FetchRequest, _ *kmsg.FetchRequestTopicPartition) { r.IsolationLevel = 1 },
		"in a lost session": func(r *kmsg.FetchRequest, _ *kmsg.FetchRequestTopicPartition) { r.SessionID, r.SessionEpoch = 99, 3 },
		"in a future epoch": func(_ *kmsg.FetchRequest, p *kmsg.FetchRequestTopicPartition) { p.CurrentLeaderEpoch = 5 },
		"after a fork": func(_ *kmsg.FetchRequest, p *kmsg.FetchRequestTopicPartition) {
			p.LastFetchedEpoch = 0
			p.FetchOffset = 9
		},
	} {
		req := fetch(12, "t", 0, 0)
		change(req, &req.Topics[0].Partitions[0])
		s.ask("fetch "+name, req)
	}
}

func listOffsets(version int16, topic string, partition int32, timestamp int64) *kmsg.ListOffsetsRequest {
	return &kmsg.ListOffsetsRequest{Version: version, ReplicaID: -1, TimeoutMillis: 30_000, Topics: []kmsg.ListOffsetsRequestTopic{
		{Topic: topic, Partitions: []kmsg.ListOffsetsRequestTopicPartition{
			{Partition: partition, CurrentLeaderEpoch: -1, Timestamp: timestamp},
		}},
	}}
}

func (s *script) offsets() {
	list := func(when string) {
		for _, at := range []int64{-1, -2, -3, -4, -5, -6, 0, baseMs + 5, baseMs + 99} {
			for partition := range int32(2) {
				s.ask(fmt.Sprintf("list %s: partition %d at %d", when, partition, at%baseMs+at/baseMs), listOffsets(11, "t", partition, at))
			}
		}
	}
	list("at first")
	s.ask("list an unknown partition", listOffsets(7, "t", 9, -1))
	s.ask("list the largest timestamp in too old a version", listOffsets(6, "t", 0, -3))
	twice := listOffsets(7, "t", 0, -1)
	twice.Topics[0].Partitions = slices.Repeat(twice.Topics[0].Partitions, 2)
	s.ask("list a partition twice", twice)
	for _, asked := range [][3]int32{{0, -1, 0}, {0, -1, 3}, {0, -1, -1}, {0, 3, 0}, {1, -1, 0}, {9, -1, 0}} {
		partition := kmsg.OffsetForLeaderEpochRequestTopicPartition{Partition: asked[0], CurrentLeaderEpoch: asked[1], LeaderEpoch: asked[2]}
		topic := kmsg.OffsetForLeaderEpochRequestTopic{Topic: "t", Partitions: []kmsg.OffsetForLeaderEpochRequestTopicPartition{partition}}
		req := &kmsg.OffsetForLeaderEpochRequest{Version: 4, ReplicaID: -1, Topics: []kmsg.OffsetForLeaderEpochRequestTopic{topic}}
		s.ask(fmt.Sprint("end of an epoch ", asked), req)
	}
	for _, d := range []struct {
		topic  string
		offset int64
	}{{"t", 2}, {"t", 1}, {"t", 6}, {"t", -2}, {"ids", -1}, {"compacted", 0}, {"none", 0}} {
		s.ask(fmt.Sprint("delete records ", d),
			&kmsg.DeleteRecordsRequest{Version: 2, TimeoutMillis: 30_000, Topics: []kmsg.DeleteRecordsRequestTopic{
				{Topic: d.topic, Partitions: []kmsg.DeleteRecordsRequestTopicPartition{{Offset: d.offset}}}}})
	}
	list("after deleting")
	s.ask("fetch what was deleted", fetch(12, "t", 0, 1))
	s.ask("fetch from inside the first batch", fetch(12, "t", 0, 2))
}
