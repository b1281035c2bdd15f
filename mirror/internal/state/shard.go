package state

// This file is the coordinator's side: the shards that this broker leads.

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/kmirror/kmirror/broker/coord"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/stored"
	"github.com/kmirror/kmirror/protocol"
)

// maxTombstones bounds a shard's write in one round of ForgetDeleted. The rest wait for the next.
const maxTombstones = 4096

// A recordKey is the stored key of one partition's record. Compaction goes by its bytes, so it can never gain a field.
type recordKey struct {
	SourceClusterID string        `json:"sourceClusterId"`
	TopicID         protocol.UUID `json:"topicId"`
	Partition       int32         `json:"partition"`
}

func (k Key) of(partition int32) recordKey {
	return recordKey{SourceClusterID: k.SourceClusterID, TopicID: k.TopicID, Partition: partition}
}

// A shard is one partition of __mirror_state. No inner map or list is empty.
type shard struct {
	records map[Key]topicRecords
	plans   map[string]map[string][]byte // By mirror and part.
	// writing has the records of the write under way that have not been replayed yet. It spares Replay from parsing them.
	writing []encodedRecord
}

// An encodedRecord is a record, and the bytes that it was encoded to.
type encodedRecord struct {
	encoded coord.Record
	key     recordKey
	record  lifecycle.Packed
}

// topicRecords are in order of partition.
type topicRecords []*lifecycle.Packed

func (t topicRecords) search(partition int32) (position int, found bool) {
	return slices.BinarySearchFunc(t, partition, func(r *lifecycle.Packed, partition int32) int {
		return cmp.Compare(r.Partition(), partition)
	})
}

// of returns a partition's record, or nil.
func (t topicRecords) of(partition int32) *lifecycle.Packed {
	if i, found := t.search(partition); found {
		return t[i]
	}
	return nil
}

func newShard() *shard {
	return &shard{records: map[Key]topicRecords{}, plans: map[string]map[string][]byte{}}
}

// Replay implements coord.Shard.
func (s *shard) Replay(r coord.Record, at coord.Origin) error {
	if bytes.HasPrefix(r.Key, []byte(planKeyPrefix)) {
		return s.replayPlan(r, at)
	}
	k, record, err := s.decode(r)
	if err != nil {
		return fmt.Errorf("the record at offset %d does not parse: %w", at.Offset, err)
	}
	key := Key{SourceClusterID: k.SourceClusterID, TopicID: k.TopicID}
	records := s.records[key]
	switch i, found := records.search(k.Partition); {
	case r.Value != nil && found:
		records[i] = &record
	case r.Value != nil:
		s.records[key] = slices.Insert(records, i, &record)
	case found && len(records) == 1:
		delete(s.records, key)
	case found:
		s.records[key] = slices.Delete(records, i, i+1)
	}
	return nil
}

func (s *shard) decode(r coord.Record) (recordKey, lifecycle.Packed, error) {
	if len(s.writing) > 0 {
		next := s.writing[0]
		s.writing = s.writing[1:]
		if len(s.writing) == 0 {
			s.writing = nil
		}
		if bytes.Equal(next.encoded.Key, r.Key) && bytes.Equal(next.encoded.Value, r.Value) {
			return next.key, next.record, nil
		}
	}
	var k recordKey
	var record lifecycle.Record
	err := json.Unmarshal(r.Key, &k)
	if err == nil && r.Value != nil {
		err = stored.Decode(r.Value, &record)
	}
	record.Partition = k.Partition
	return k, record.Pack(), err
}

// A query selects some of a topic's records, or all if it names no partition.
type query struct {
	key        Key
	partitions []int32
}

// An update is a record to be written.
type update struct {
	key    Key
	record lifecycle.Packed
}

// A result has the records that a query found, or the newer one that an update met.
type result struct {
	records []*lifecycle.Packed // They never change.
	err     error
}

// readShard answers queries from a shard that this broker leads.
func (s *Store) readShard(ctx context.Context, index int32, queries []query) ([]result, error) {
	results := make([]result, len(queries))
	return results, s.shards.Read(ctx, index, func(sh *shard) error {
		for i, q := range queries {
			records := sh.records[q.key]
			if len(q.partitions) == 0 {
				results[i].records = slices.Clone(records)
			}
			for _, partition := range q.partitions {
				if position, found := records.search(partition); found {
					results[i].records = append(results[i].records, records[position])
				}
			}
		}
		return nil
	})
}

// writeShard makes updates in a shard that this broker leads.
func (s *Store) writeShard(ctx context.Context, index int32, updates []update) ([]result, error) {
	results := make([]result, len(updates))
	return results, s.shards.Write(ctx, index, func(sh *shard) ([]coord.Record, error) {
		writes := make([]coord.Record, 0, len(updates))
		sh.writing = make([]encodedRecord, 0, len(updates))
		accepted := make(map[recordKey]*lifecycle.Packed, len(updates)) // The shard sees these only after this function.
		r := new(lifecycle.Record)
		for i := range updates {
			u := &updates[i]
			*r = u.record.Unpack()
			k := u.key.of(r.Partition)
			old := cmp.Or(accepted[k], sh.records[u.key].of(r.Partition))
			if old != nil && old.Unpack().NewerThan(*r) {
				results[i].records = []*lifecycle.Packed{old}
				continue
			}
			accepted[k] = &u.record
			encoded := coord.Record{Key: stored.Encode(k), Value: encodeRecord(r)}
			writes = append(writes, encoded)
			sh.writing = append(sh.writing, encodedRecord{encoded: encoded, key: k, record: u.record})
		}
		return writes, nil
	})
}

// encodeRecord leaves out a receipt that only names its partition, as Unpack gives one before the first failover.
func encodeRecord(r *lifecycle.Record) []byte {
	if r.Receipt == (lifecycle.Receipt{Partition: r.Partition}) {
		r.Receipt = lifecycle.Receipt{}
	}
	return stored.Encode(r)
}

// forgetDeletedIn drops a shard's records of topics that no longer exist. A topic that is added again has the same key, so a record
// goes only if it was there before its topic was found missing, and has not been written since.
func (s *Store) forgetDeletedIn(ctx context.Context, index int32) error {
	deleted := func(key Key) bool { return s.host.Image().TopicByID(key.TopicID) == nil }
	orphans := map[Key]topicRecords{}
	err := s.shards.Read(ctx, index, func(sh *shard) error {
		for key, records := range sh.records {
			if deleted(key) {
				orphans[key] = slices.Clone(records)
			}
		}
		return nil
	})
	if err != nil || len(orphans) == 0 {
		return err
	}
	if err := s.host.CatchUp(ctx); err != nil {
		return err
	}
	return s.shards.Write(ctx, index, func(sh *shard) ([]coord.Record, error) {
		var tombstones []coord.Record
		for key, records := range orphans {
			for _, seen := range records {
				partition := seen.Partition()
				if len(tombstones) < maxTombstones && deleted(key) && sh.records[key].of(partition) == seen {
					tombstones = append(tombstones, coord.Record{Key: stored.Encode(key.of(partition))})
				}
			}
		}
		return tombstones, nil
	})
}
