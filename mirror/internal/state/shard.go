package state

// This file is the coordinator's side: the shards that this broker leads.

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/kmirror/kmirror/broker/coord"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/stored"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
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

// A shard is one partition of __mirror_state. No inner map is empty.
type shard struct {
	records map[Key]map[int32]lifecycle.Record // By topic and partition.
	plans   map[string]map[string][]byte       // By mirror and part.
}

func newShard() shard {
	return shard{records: map[Key]map[int32]lifecycle.Record{}, plans: map[string]map[string][]byte{}}
}

// Replay implements coord.Shard.
func (s shard) Replay(r coord.Record, at coord.Origin) error {
	if bytes.HasPrefix(r.Key, []byte(planKeyPrefix)) {
		return s.replayPlan(r, at)
	}
	var k recordKey
	var record lifecycle.Record
	err := json.Unmarshal(r.Key, &k)
	if err == nil && r.Value != nil {
		err = stored.Decode(r.Value, &record)
	}
	if err != nil {
		return fmt.Errorf("the record at offset %d does not parse: %w", at.Offset, err)
	}
	key := Key{SourceClusterID: k.SourceClusterID, TopicID: k.TopicID}
	if r.Value == nil {
		delete(s.records[key], k.Partition)
		if len(s.records[key]) == 0 {
			delete(s.records, key)
		}
		return nil
	}
	if s.records[key] == nil {
		s.records[key] = map[int32]lifecycle.Record{}
	}
	record.Partition = k.Partition
	record.Receipt.Partition = k.Partition
	s.records[key][k.Partition] = record
	return nil
}

// read returns the records that a query selects and that exist.
func (s shard) read(query mirrormsg.StateQuery) []mirrormsg.PartitionState {
	records := s.records[keyOf(query.StateKey)]
	partitions := query.Partitions
	if len(partitions) == 0 {
		partitions = slices.Sorted(maps.Keys(records))
	}
	var states []mirrormsg.PartitionState
	for _, partition := range partitions {
		if r, ok := records[partition]; ok {
			states = append(states, toWire(r))
		}
	}
	return states
}

// ServeRead serves ReadMirrorStates.
func (s *Store) ServeRead(ctx context.Context, req *mirrormsg.ReadMirrorStatesRequest, resp *mirrormsg.ReadMirrorStatesResponse) error {
	resp.Topics = make([]mirrormsg.StateResult, len(req.Topics))
	keyAt := func(i int) Key { return keyOf(req.Topics[i].StateKey) }
	s.eachShard(resp.Topics, keyAt, func(index int32, positions []int) error {
		return s.shards.Read(ctx, index, func(sh shard) error {
			for _, i := range positions {
				resp.Topics[i].States = sh.read(req.Topics[i])
			}
			return nil
		})
	})
	return nil
}

// ServeWrite serves WriteMirrorStates.
func (s *Store) ServeWrite(ctx context.Context, req *mirrormsg.WriteMirrorStatesRequest, resp *mirrormsg.WriteMirrorStatesResponse) error {
	resp.Topics = make([]mirrormsg.StateResult, len(req.Topics))
	keyAt := func(i int) Key { return keyOf(req.Topics[i].StateKey) }
	s.eachShard(resp.Topics, keyAt, func(index int32, positions []int) error {
		return s.shards.Write(ctx, index, func(sh shard) ([]coord.Record, error) {
			var writes []coord.Record
			accepted := map[recordKey]lifecycle.Record{} // The shard sees this request's records only after this function.
			for _, i := range positions {
				key := keyAt(i)
				for _, state := range req.Topics[i].States {
					r, err := fromWire(state)
					if err != nil {
						return nil, err
					}
					k := key.of(r.Partition)
					old, twice := accepted[k]
					if !twice {
						old = sh.records[key][r.Partition]
					}
					if old.NewerThan(r) {
						resp.Topics[i].States = append(resp.Topics[i].States, toWire(old))
						continue
					}
					accepted[k] = r
					writes = append(writes, coord.Record{Key: stored.Encode(k), Value: stored.Encode(r)})
				}
			}
			return writes, nil
		})
	})
	return nil
}

// eachShard calls do, for all shards at once, with the positions of the request's topics that the shard holds. If do fails, its
// error replaces the results at those positions.
func (s *Store) eachShard(results []mirrormsg.StateResult, keyAt func(i int) Key, do func(index int32, positions []int) error) {
	byShard := map[int32][]int{}
	for i := range results {
		index := s.shards.Partition(keyAt(i).shardKey())
		byShard[index] = append(byShard[index], i)
	}
	var wg sync.WaitGroup
	for index, positions := range byShard {
		wg.Go(func() {
			if err := do(index, positions); err != nil {
				for _, i := range positions {
					results[i] = mirrormsg.StateResult{Status: mirrormsg.StatusOf(err)}
				}
			}
		})
	}
	wg.Wait()
}

// forgetDeletedIn drops a shard's records of topics that no longer exist. A topic that is added again has the same key, so a record
// goes only if it was there before its topic was found missing, and has not been written since.
func (s *Store) forgetDeletedIn(ctx context.Context, index int32) error {
	deleted := func(key Key) bool { return s.host.Image().TopicByID(key.TopicID) == nil }
	orphans := map[Key]map[int32]lifecycle.Record{}
	err := s.shards.Read(ctx, index, func(sh shard) error {
		for key, records := range sh.records {
			if deleted(key) {
				orphans[key] = maps.Clone(records)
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
	return s.shards.Write(ctx, index, func(sh shard) ([]coord.Record, error) {
		var tombstones []coord.Record
		for key, records := range orphans {
			for partition, seen := range records {
				if len(tombstones) < maxTombstones && deleted(key) && !sh.records[key][partition].NewerThan(seen) {
					tombstones = append(tombstones, coord.Record{Key: stored.Encode(key.of(partition))})
				}
			}
		}
		return tombstones, nil
	})
}
