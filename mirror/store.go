package mirror

// Progress is what partition leaders have done about the intent. It lives in __mirror_state, as JSON.

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/coord"
	"github.com/kmirror/kmirror/mirror/internal/gather"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// stateTopic holds one record for each source cluster, topic id and partition. A topic's are all in one shard.
const stateTopic = "__mirror_state"

type recordKey struct {
	SourceClusterID string        `json:"sourceClusterId"`
	TopicID         protocol.UUID `json:"topicId"`
	Partition       int32         `json:"partition"`
}

func shardKey(k mirrormsg.StateKey) string { return protocol.UUID(k.TopicID).String() }

// A shard is one partition of __mirror_state.
type shard map[mirrormsg.StateKey]map[int32]record

// Replay implements coord.Shard.
func (s shard) Replay(r coord.Record, at coord.Origin) error {
	var k recordKey
	var value record
	err := json.Unmarshal(r.Key, &k)
	if err == nil && r.Value != nil {
		err = json.Unmarshal(r.Value, &value)
	}
	if err != nil {
		return fmt.Errorf("the record at offset %d does not parse: %w", at.Offset, err)
	}
	key := mirrormsg.StateKey{SourceClusterID: k.SourceClusterID, TopicID: k.TopicID}
	if s[key] == nil {
		s[key] = map[int32]record{}
	}
	if value.Partition, value.Receipt.Partition = k.Partition, k.Partition; r.Value == nil {
		if delete(s[key], k.Partition); len(s[key]) == 0 {
			delete(s, key)
		}
	} else {
		s[key][k.Partition] = value
	}
	return nil
}

func newer(a, b record) bool {
	return cmp.Or(cmp.Compare(a.Run, b.Run), cmp.Compare(a.LeaderEpoch, b.LeaderEpoch), cmp.Compare(a.Revision, b.Revision)) > 0
}

// A store serves the shards that this broker coordinates, and reaches those of the others.
type store struct {
	host   *broker.Host
	shards *coord.Runtime[shard]
	reads  *gather.Group[int32, mirrormsg.StateQuery, mirrormsg.StateResult]
	writes *gather.Group[int32, mirrormsg.TopicStates, mirrormsg.StateResult]
}

func newStore(host *broker.Host) *store {
	s := &store{host: host}
	s.shards = coord.New(host, coord.Options{
		Topic: stateTopic, Sync: true,
		Partitions: host.Settings().Int("mirror.topic.num.partitions"), ReplicationFactor: host.InternalReplicas("mirror.topic.replication.factor"),
		// A failover must work with whatever brokers are left.
		Configs: map[string]string{"min.insync.replicas": "1", "segment.bytes": "16777216"},
	}, func(int32) shard { return shard{} })
	s.reads = gather.New(func(ctx context.Context, shard int32, queries []mirrormsg.StateQuery) ([]mirrormsg.StateResult, error) {
		resp, err := ask[*mirrormsg.ReadMirrorStatesResponse](ctx, host, s.coordinator(shard), &mirrormsg.ReadMirrorStatesRequest{Topics: queries})
		if err != nil {
			return nil, err
		}
		return resp.Topics, nil
	})
	s.writes = gather.New(func(ctx context.Context, shard int32, topics []mirrormsg.TopicStates) ([]mirrormsg.StateResult, error) {
		resp, err := ask[*mirrormsg.WriteMirrorStatesResponse](ctx, host, s.coordinator(shard), &mirrormsg.WriteMirrorStatesRequest{Topics: topics})
		if err != nil {
			return nil, err
		}
		return resp.Topics, nil
	})
	return s
}

func (s *store) run(ctx context.Context) {
	s.shards.Run(ctx)
	s.reads.Close()
	s.writes.Close()
}

func (s *store) coordinator(shard int32) int32 {
	image, _ := s.host.Watch()
	return image.Topics[stateTopic].Partitions[shard].Leader
}

// read returns the records of some of a topic's partitions, or of all if none is named, in order.
func (s *store) read(ctx context.Context, key mirrormsg.StateKey, partitions ...int32) ([]record, error) {
	return callShard(ctx, s, s.reads, key, mirrormsg.StateQuery{StateKey: key, Partitions: partitions})
}

// write stores a record durably, unless a newer one is there.
func (s *store) write(ctx context.Context, key mirrormsg.StateKey, r record) error {
	newer, err := callShard(ctx, s, s.writes, key, mirrormsg.TopicStates{StateKey: key, States: []record{r}})
	if err == nil && len(newer) > 0 {
		err = protocol.Errorf(kerr.FencedLeaderEpoch, "a later leader, of epoch %d, has written the partition's state", newer[0].LeaderEpoch)
	}
	return err
}

func callShard[In any](ctx context.Context, s *store, calls *gather.Group[int32, In, mirrormsg.StateResult], key mirrormsg.StateKey, in In) ([]record, error) {
	shard, _, err := s.shards.Locate(ctx, shardKey(key))
	var result mirrormsg.StateResult
	if err == nil {
		result, err = calls.Do(ctx, shard, in)
	}
	if err = cmp.Or(err, result.Err()); err != nil {
		return nil, fmt.Errorf("reach %s-%d: %w", stateTopic, shard, err)
	}
	return result.States, nil
}

// eachShard calls do, for all shards at once, with the positions of the n keys that each one holds.
func (s *store) eachShard(n int, key func(i int) mirrormsg.StateKey, do func(shard int32, held []int, results []mirrormsg.StateResult) error) []mirrormsg.StateResult {
	byShard := map[int32][]int{}
	for i := range n {
		shard := s.shards.Partition(shardKey(key(i)))
		byShard[shard] = append(byShard[shard], i)
	}
	results := make([]mirrormsg.StateResult, n)
	var wg sync.WaitGroup
	for shard, held := range byShard {
		wg.Go(func() {
			if err := do(shard, held, results); err != nil {
				for _, i := range held {
					results[i] = mirrormsg.StateResult{Status: mirrormsg.StatusOf(err)}
				}
			}
		})
	}
	wg.Wait()
	return results
}

// serveRead serves ReadMirrorStates.
func (s *store) serveRead(ctx context.Context, req *mirrormsg.ReadMirrorStatesRequest, resp *mirrormsg.ReadMirrorStatesResponse) error {
	key := func(i int) mirrormsg.StateKey { return req.Topics[i].StateKey }
	resp.Topics = s.eachShard(len(req.Topics), key, func(index int32, held []int, results []mirrormsg.StateResult) error {
		return s.shards.Read(ctx, index, func(sh shard) error {
			for _, i := range held {
				records, partitions := sh[key(i)], req.Topics[i].Partitions
				if len(partitions) == 0 {
					partitions = slices.Sorted(maps.Keys(records))
				}
				for _, p := range partitions {
					if r, ok := records[p]; ok {
						results[i].States = append(results[i].States, r)
					}
				}
			}
			return nil
		})
	})
	return nil
}

// serveWrite serves WriteMirrorStates.
func (s *store) serveWrite(ctx context.Context, req *mirrormsg.WriteMirrorStatesRequest, resp *mirrormsg.WriteMirrorStatesResponse) error {
	key := func(i int) mirrormsg.StateKey { return req.Topics[i].StateKey }
	resp.Topics = s.eachShard(len(req.Topics), key, func(index int32, held []int, results []mirrormsg.StateResult) error {
		return s.shards.Write(ctx, index, func(sh shard) (records []coord.Record, _ error) {
			accepted := map[recordKey]record{} // The shard sees this request's records only once it returns.
			for _, i := range held {
				for _, r := range req.Topics[i].States {
					k := recordKey{key(i).SourceClusterID, key(i).TopicID, r.Partition}
					old, twice := accepted[k]
					if !twice {
						old = sh[key(i)][r.Partition]
					}
					if newer(old, r) {
						results[i].States = append(results[i].States, old)
						continue
					}
					accepted[k], records = r, append(records, coord.Record{Key: encode(k), Value: encode(r)})
				}
			}
			return records, nil
		})
	})
	return nil
}
