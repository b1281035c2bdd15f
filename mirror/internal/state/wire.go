package state

// This file carries reads and writes between brokers.

import (
	"cmp"
	"context"
	"reflect"
	"sync"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/stored"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

func (k Key) wire() mirrormsg.StateKey {
	return mirrormsg.StateKey{SourceClusterID: k.SourceClusterID, TopicID: k.TopicID}
}

func keyOf(k mirrormsg.StateKey) Key {
	return Key{SourceClusterID: k.SourceClusterID, TopicID: k.TopicID}
}

// toWire also sends the record's JSON if the fixed fields of the wire cannot hold it all. So a record can gain a field, and that
// reaches the coordinator and later leaders whether or not they know it.
func toWire(packed *lifecycle.Packed) mirrormsg.PartitionState {
	r := packed.Unpack()
	state := r.Wire()
	if !reflect.DeepEqual(lifecycle.RecordOf(state), r) {
		state.Stored = encodeRecord(&r)
	}
	return state
}

func fromWire(state mirrormsg.PartitionState) (lifecycle.Record, error) {
	if len(state.Stored) == 0 {
		return lifecycle.RecordOf(state), nil
	}
	var r lifecycle.Record
	if err := stored.Decode(state.Stored, &r); err != nil {
		return r, protocol.Errorf(kerr.InvalidRequest, "the record of partition %d does not parse: %w", state.Partition, err)
	}
	r.Partition = state.Partition
	return r, nil
}

func resultsOf(answers []mirrormsg.StateResult) []result {
	results := make([]result, len(answers))
	for i, answer := range answers {
		results[i].err = answer.Err()
		for _, state := range answer.States {
			r, err := fromWire(state)
			results[i].err = cmp.Or(results[i].err, err)
			results[i].records = append(results[i].records, new(r.Pack()))
		}
	}
	return results
}

// ServeRead serves ReadMirrorStates.
func (s *Store) ServeRead(ctx context.Context, req *mirrormsg.ReadMirrorStatesRequest, resp *mirrormsg.ReadMirrorStatesResponse) error {
	resp.Topics = make([]mirrormsg.StateResult, len(req.Topics))
	keyAt := func(i int) Key { return keyOf(req.Topics[i].StateKey) }
	s.eachShard(resp.Topics, keyAt, func(index int32, positions []int) error {
		var queries []query
		for _, i := range positions {
			queries = append(queries, query{key: keyAt(i), partitions: req.Topics[i].Partitions})
		}
		results, err := s.readShard(ctx, index, queries)
		addResults(resp.Topics, positions, results)
		return err
	})
	return nil
}

// ServeWrite serves WriteMirrorStates.
func (s *Store) ServeWrite(ctx context.Context, req *mirrormsg.WriteMirrorStatesRequest, resp *mirrormsg.WriteMirrorStatesResponse) error {
	resp.Topics = make([]mirrormsg.StateResult, len(req.Topics))
	keyAt := func(i int) Key { return keyOf(req.Topics[i].StateKey) }
	s.eachShard(resp.Topics, keyAt, func(index int32, positions []int) error {
		var updates []update
		var topics []int // The position of each update's.
		for _, i := range positions {
			for _, state := range req.Topics[i].States {
				r, err := fromWire(state)
				if err != nil {
					return err
				}
				updates = append(updates, update{key: keyAt(i), record: r.Pack()})
				topics = append(topics, i)
			}
		}
		results, err := s.writeShard(ctx, index, updates)
		addResults(resp.Topics, topics, results)
		return err
	})
	return nil
}

// addResults adds the records of each result to the answer at its position.
func addResults(answers []mirrormsg.StateResult, positions []int, results []result) {
	for i, position := range positions {
		for _, r := range results[i].records {
			answers[position].States = append(answers[position].States, toWire(r))
		}
	}
}

// eachShard calls do, for all shards at once, with the positions of the request's topics that the shard holds. If do fails, its
// error replaces the results at those positions.
func (s *Store) eachShard(results []mirrormsg.StateResult, keyAt func(i int) Key, do func(index int32, positions []int) error) {
	byShard := map[int32][]int{}
	for i := range results {
		index := s.ShardOf(keyAt(i))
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
