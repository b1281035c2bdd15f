package mirror_test

// This file has the steps that a model's applications take.

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol/batch"
)

// The kinds of topic. A topic's name begins with its kind.
const (
	keptTopic      = "m-kept"      // Only a trim deletes its records.
	retainedTopic  = "m-retained"  // Retention spares its last retainedBatches.
	compactedTopic = "m-compacted" // Its tombstones soon expire.

	retainedBatches = 3
)

var (
	topicKinds  = []string{keptTopic, retainedTopic, compactedTopic}
	modelGroups = []string{"g0", "g1"}
)

type partitionID struct {
	topic string
	index int32
}

func (p partitionID) String() string { return fmt.Sprint(p.topic, "/", p.index) }

func (p partitionID) is(kind string) bool { return strings.HasPrefix(p.topic, kind) }

func (m *model) unique(prefix string) string {
	m.serial++
	return fmt.Sprint(prefix, m.serial)
}

func (m *model) createTopic(kind string, partitions int32) partitionID {
	topic := m.unique(kind)
	m.note("create %s with %d partition(s)", topic, partitions)
	given := map[string]*string{"segment.bytes": new("250")}
	switch kind {
	case retainedTopic:
		given["retention.bytes"] = new("600") // A batch has less than 150 bytes.
	case compactedTopic:
		given["cleanup.policy"] = new("compact")
		given["min.cleanable.dirty.ratio"] = new("0")
		given["delete.retention.ms"] = new("40")
	}
	m.until("the topic is created", func() error {
		_, err := m.primary.adm.CreateTopic(m.t.Context(), partitions, -1, given, topic)
		if errors.Is(err, kerr.TopicAlreadyExists) {
			return nil
		}
		return err
	})
	m.awaitPartitions(topic, partitions)
	return partitionID{topic: topic}
}

func (m *model) addPartition() {
	topic := m.pickPartition(m.primary, "").topic
	m.growTopic(topic, m.partitionCounts(m.primary)[topic]+1)
}

func (m *model) growTopic(topic string, count int32) {
	m.note("grow %s to %d partitions", topic, count)
	ok(m.t, must(m.primary.adm.UpdatePartitions(m.t.Context(), int(count), topic))(m.t).Error())
	m.awaitPartitions(topic, count)
}

// awaitPartitions waits until every broker of the primary knows of a topic's partitions.
func (m *model) awaitPartitions(topic string, count int32) {
	for _, id := range m.primary.IDs() {
		m.until("the partitions are listed", func() error {
			if listed := m.metadata(m.primary, id)[topic]; len(listed.Partitions) < int(count) {
				return fmt.Errorf("broker %d lists %+v", id, listed)
			}
			return nil
		})
	}
}

// metadata returns the model's topics as one broker knows them, past any client's cache.
func (m *model) metadata(n *node, id int32) map[string]kmsg.MetadataResponseTopic {
	topics := map[string]kmsg.MetadataResponseTopic{}
	for _, t := range must(n.Request(m.t.Context(), id, kmsg.NewPtrMetadataRequest()))(m.t).(*kmsg.MetadataResponse).Topics {
		if !t.IsInternal {
			topics[*t.Topic] = t
		}
	}
	return topics
}

// partitionCounts goes by the broker that knows most.
func (m *model) partitionCounts(n *node) map[string]int32 {
	counts := map[string]int32{}
	for _, id := range n.IDs() {
		for name, t := range m.metadata(n, id) {
			counts[name] = max(counts[name], int32(len(t.Partitions)))
		}
	}
	return counts
}

// partitions returns those of n, in order.
func (m *model) partitions(n *node) (all []partitionID) {
	counts := m.partitionCounts(n)
	for _, topic := range slices.Sorted(maps.Keys(counts)) {
		for index := range counts[topic] {
			all = append(all, partitionID{topic, index})
		}
	}
	return all
}

// pickPartition picks one of a kind of topic, or of any kind for "".
func (m *model) pickPartition(n *node, kind string) partitionID {
	all := slices.DeleteFunc(m.partitions(n), func(p partitionID) bool { return !p.is(kind) })
	return all[m.pick(len(all))]
}

// pick is IntN, but draws once whatever the count, so that what timing has changed does not shift a seed's later choices.
func (m *model) pick(count int) int { return int(m.Float64() * float64(count)) }

func (m *model) write(n *node, p partitionID) {
	var written []string
	for range 2 + m.IntN(3) {
		keys := []string{fmt.Sprint("k", m.IntN(6)), fmt.Sprint("k", m.IntN(6))}[:1+m.IntN(2)]
		written = append(written, fmt.Sprint(keys, "@", m.produce(n, p, false, keys...)))
	}
	m.note("write to %s on %s: %s", p, m.names[n], strings.Join(written, " "))
}

// produce writes one batch, with a new value or a tombstone for each key, and returns its offset.
func (m *model) produce(n *node, p partitionID, tombstones bool, keys ...string) (offset int64) {
	records := make([]batch.Record, len(keys))
	for i, key := range keys {
		records[i] = batch.Record{Timestamp: time.Now().UnixMilli(), Key: []byte(key)}
		if !tombstones {
			records[i].Value = []byte(m.unique("v"))
		}
	}
	b := batch.Build(batch.NoProducer(), records)
	b.SetLeaderEpoch(-1)
	m.until("the write is taken", func() error {
		t := m.metadata(n, 1)[p.topic]
		if int(p.index) >= len(t.Partitions) || t.Partitions[p.index].Leader < 0 {
			return kerr.LeaderNotAvailable
		}
		partitions := []kmsg.ProduceRequestTopicPartition{{Partition: p.index, Records: b}}
		topics := []kmsg.ProduceRequestTopic{{Topic: p.topic, TopicID: t.TopicID, Partitions: partitions}}
		resp, err := n.Request(m.t.Context(), t.Partitions[p.index].Leader, &kmsg.ProduceRequest{Acks: -1, TimeoutMillis: 30_000, Topics: topics})
		if err != nil {
			return err
		}
		answer := resp.(*kmsg.ProduceResponse).Topics[0].Partitions[0]
		offset = answer.BaseOffset
		return kerr.ErrorForCode(answer.ErrorCode)
	})
	m.owe(n, p, offset, records)
	return offset
}

// deleteKey writes a tombstone for a key that has a value, if there is one.
func (m *model) deleteKey(n *node) (p partitionID, offset int64) {
	p = m.pickPartition(n, compactedTopic)
	keys := append(slices.Sorted(maps.Keys(m.readLog(n, p).table())), "none")
	keys = slices.DeleteFunc(keys, func(key string) bool { return key == "filler" })
	key := keys[m.pick(len(keys)-1)]
	offset = m.produce(n, p, true, key)
	m.note("delete %s from %s on %s, at offset %d", key, p, m.names[n], offset)
	return p, offset
}

func (m *model) deleteKeyForGood(n *node) {
	p, offset := m.deleteKey(n)
	m.until("the tombstone has expired", func() error {
		m.produce(n, p, false, "filler")
		if slices.ContainsFunc(m.readLog(n, p).records, func(r batch.Record) bool { return r.Offset == offset }) {
			return fmt.Errorf("%s still has offset %d", p, offset)
		}
		return nil
	})
	m.note("its tombstone has expired")
}

func (m *model) outgrowRetention(n *node) {
	p := m.pickPartition(n, retainedTopic)
	start := m.readLog(n, p).start
	m.until("retention deletes a segment", func() error {
		for range 4 {
			m.produce(n, p, false, "filler")
		}
		if m.readLog(n, p).start == start {
			return fmt.Errorf("%s still starts at %d", p, start)
		}
		return nil
	})
	m.note("retention moves the start of %s on %s beyond %d", p, m.names[n], start)
}

func (m *model) trim(n *node) {
	p := m.pickPartition(n, keptTopic)
	log := m.readLog(n, p)
	offset := min(log.end, log.start+1+int64(m.pick(int(log.end-log.start))))
	m.note("trim %s on %s to offset %d", p, m.names[n], offset)
	m.release(n, p, func(r *owedRecord) bool { return r.offset < offset })
	m.until("the trim is taken", func() error {
		resp, err := n.adm.DeleteRecords(m.t.Context(), kadm.Offsets{p.topic: {p.index: {Topic: p.topic, Partition: p.index, At: offset}}})
		return cmp.Or(err, resp.Error())
	})
}

func (m *model) commit(n *node) {
	group := modelGroups[m.IntN(len(modelGroups))]
	p := m.pickPartition(n, "")
	log := m.readLog(n, p)
	offset := log.start + int64(m.pick(int(log.end-log.start+1)))
	m.note("%s commits offset %d of %s on %s", group, offset, p, m.names[n])
	offsets := kadm.Offsets{p.topic: {p.index: {Topic: p.topic, Partition: p.index, At: offset, LeaderEpoch: -1}}}
	m.until("the commit is taken", func() error { return n.adm.CommitAllOffsets(m.t.Context(), group, offsets) })
	m.ownOffsets[n][offsetName(group, p)] = true
}

func (m *model) deleteGroup() {
	group := modelGroups[m.IntN(len(modelGroups))]
	m.note("delete %s", group)
	m.until("the group is deleted", func() error {
		resp, err := m.primary.adm.DeleteGroup(m.t.Context(), group)
		if err = cmp.Or(err, resp.Err); errors.Is(err, kerr.GroupIDNotFound) {
			return nil
		}
		return err
	})
	maps.DeleteFunc(m.ownOffsets[m.primary], func(name string, _ bool) bool { return strings.HasPrefix(name, group+" ") })
}

func (m *model) grant() {
	principal := m.unique("User:u")
	topic := m.pickPartition(m.primary, "").topic
	m.note("grant %s %s", principal, topic)
	m.primary.grant(principal, topic)
	m.awaitGrant(principal+" "+topic, true)
}

func (m *model) revoke() {
	grants := m.grants(m.primary)
	i := m.pick(len(grants))
	if len(grants) == 0 {
		return
	}
	m.note("revoke %s", grants[i])
	principal, topic, _ := strings.Cut(grants[i], " ")
	m.primary.deleteACLs(readGrant(principal, topic))
	m.awaitGrant(grants[i], false)
}

// awaitGrant waits until every broker of the primary has a grant, or lacks it.
func (m *model) awaitGrant(grant string, want bool) {
	for _, id := range m.primary.IDs() {
		m.until("each broker has the change", func() error {
			if slices.Contains(m.grantsOn(m.primary, id), grant) != want {
				return fmt.Errorf("broker %d lacks it", id)
			}
			return nil
		})
	}
}
