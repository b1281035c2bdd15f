package txn

import (
	"encoding/binary"
	"errors"
	"fmt"
	"iter"
	"slices"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/coord"
)

// Records are in Kafka's format, so that its tools can print them. Kafka keeps the previous epoch only in
// memory; we keep it in a tagged field of our own, so that a retry also works at a new coordinator.
const (
	valueVersion     = 1
	previousEpochTag = 12790

	// raisingVersion is the transaction.version whose markers raise the epoch.
	raisingVersion = 2
)

func (t transaction) version() int8 {
	if t.raised {
		return raisingVersion
	}
	return 0
}

func tombstone(id string) coord.Record {
	return coord.Record{Key: (&kmsg.TxnMetadataKey{TransactionalID: id}).AppendTo(nil)}
}

func (t transaction) record(id string) coord.Record {
	v := kmsg.NewTxnMetadataValue()
	v.Version = valueVersion
	v.ProducerID = t.producer.id
	v.ProducerEpoch = t.producer.epoch
	v.PreviousProducerID = t.previous.id
	v.State = t.state
	v.TimeoutMillis = t.timeoutMs
	v.StartTimestamp = t.startedMs
	v.LastUpdateTimestamp = t.updatedMs
	v.ClientTransactionVersion = int16(t.version())
	v.UnknownTags.Set(previousEpochTag, binary.BigEndian.AppendUint16(nil, uint16(t.previous.epoch)))
	for topic, indexes := range byTopic(t.partitions) {
		v.Topics = append(v.Topics, kmsg.TxnMetadataValueTopic{Topic: topic, Partitions: indexes})
	}
	r := tombstone(id)
	r.Value = v.AppendTo(nil)
	return r
}

// parse returns unknown() for a tombstone.
func parse(r coord.Record) (id string, t transaction, err error) {
	var k kmsg.TxnMetadataKey
	if err := k.ReadFrom(r.Key); err != nil || r.Value == nil {
		return k.TransactionalID, unknown(), err
	}
	var v kmsg.TxnMetadataValue
	if err := v.ReadFrom(r.Value); err != nil {
		return "", t, err
	}
	if k.Version != 0 || v.Version != valueVersion || v.State < empty || v.State > completeAbort {
		return "", t, errors.New("the transaction record is from a newer kmirror")
	}
	t = transaction{
		producer: producer{v.ProducerID, v.ProducerEpoch}, previous: nobody(), state: v.State, timeoutMs: v.TimeoutMillis,
		raised: v.ClientTransactionVersion >= raisingVersion, startedMs: v.StartTimestamp, updatedMs: v.LastUpdateTimestamp,
	}
	v.UnknownTags.Each(func(tag uint32, value []byte) {
		if tag == previousEpochTag && len(value) == 2 {
			t.previous = producer{v.PreviousProducerID, int16(binary.BigEndian.Uint16(value))}
		}
	})
	for _, topic := range v.Topics {
		t.partitions = appendPartitions(t.partitions, topic.Topic, topic.Partitions)
	}
	slices.SortFunc(t.partitions, comparePartitions)
	return k.TransactionalID, t, nil
}

// Describe renders a record of [Topic] for a person, or reports that it is none.
func Describe(key, value []byte) (string, bool) {
	id, t, err := parse(coord.Record{Key: key, Value: value})
	if err != nil {
		return "", false
	}
	if !t.exists() {
		return fmt.Sprintf("transaction=%q expired", id), true
	}
	return fmt.Sprintf("transaction=%q state=%s producer=%d epoch=%d timeoutMs=%d partitions=%v",
		id, t.state, t.producer.id, t.producer.epoch, t.timeoutMs, t.partitions), true
}

func (p partition) String() string { return fmt.Sprintf("%s-%d", p.Topic, p.Index) }

func appendPartitions(list []partition, topic string, indexes []int32) []partition {
	for _, index := range indexes {
		list = append(list, partition{topic, index})
	}
	return list
}

// byTopic yields each run of partitions that share a topic, as the protocol nests them.
func byTopic(partitions []partition) iter.Seq2[string, []int32] {
	return func(yield func(string, []int32) bool) {
		var run []int32
		for i, p := range partitions {
			run = append(run, p.Index)
			if i+1 < len(partitions) && partitions[i+1].Topic == p.Topic {
				continue
			}
			if !yield(p.Topic, run) {
				return
			}
			run = nil
		}
	}
}
