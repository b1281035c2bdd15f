package state

// This file keeps each mirror's plan in the shard of its name. So the broker that syncs a mirror has the plan at hand, and one that
// has been deposed cannot change it.

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"maps"

	"github.com/kmirror/kmirror/broker/coord"
	"github.com/kmirror/kmirror/mirror/internal/stored"
)

// A planKey is the stored key of one part of a plan. Compaction goes by its bytes, so it can never gain a field.
type planKey struct {
	Mirror string `json:"planOf"`
	Part   string `json:"part"`
}

const planKeyPrefix = `{"planOf":`

// ShardOfPlan returns the partition of Topic that holds a mirror's plan.
func ShardOfPlan(mirror string, shards int) int32 { return coord.PartitionFor(mirror, shards) }

func (s *shard) replayPlan(r coord.Record, at coord.Origin) error {
	var k planKey
	if err := json.Unmarshal(r.Key, &k); err != nil {
		return fmt.Errorf("the key at offset %d does not parse: %w", at.Offset, err)
	}
	if s.plans[k.Mirror] == nil {
		s.plans[k.Mirror] = map[string][]byte{}
	}
	s.plans[k.Mirror][k.Part] = bytes.Clone(r.Value)
	if r.Value == nil {
		delete(s.plans[k.Mirror], k.Part)
	}
	if len(s.plans[k.Mirror]) == 0 {
		delete(s.plans, k.Mirror)
	}
	return nil
}

// ReadPlan returns the parts of a mirror's plan. It fails unless this broker syncs the mirror.
func (s *Store) ReadPlan(ctx context.Context, mirror string) (parts map[string][]byte, err error) {
	err = s.shards.Read(ctx, s.shards.Partition(mirror), func(sh *shard) error {
		parts = maps.Clone(sh.plans[mirror])
		return nil
	})
	return parts, err
}

// WritePlan durably replaces some parts of a mirror's plan, all or none. Nil deletes one. It fails unless this broker syncs the mirror.
func (s *Store) WritePlan(ctx context.Context, mirror string, parts map[string][]byte) error {
	var records []coord.Record
	for part, value := range parts {
		records = append(records, coord.Record{Key: stored.Encode(planKey{Mirror: mirror, Part: part}), Value: value})
	}
	return s.shards.Write(ctx, s.shards.Partition(mirror), func(*shard) ([]coord.Record, error) { return records, nil })
}

// ForgetPlans drops the plans of the mirrors that do not exist, from the shards that this broker coordinates.
func (s *Store) ForgetPlans(ctx context.Context, exists func(mirror string) bool) error {
	for _, index := range s.shards.Led() {
		err := s.shards.Write(ctx, index, func(sh *shard) (tombstones []coord.Record, _ error) {
			for mirror, parts := range sh.plans {
				if exists(mirror) {
					continue
				}
				for part := range parts {
					tombstones = append(tombstones, coord.Record{Key: stored.Encode(planKey{Mirror: mirror, Part: part})})
				}
			}
			return tombstones, nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}
