package broker

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"time"

	"github.com/kmirror/kmirror/broker/internal/controller"
	"github.com/kmirror/kmirror/broker/internal/node"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/storage"
)

// A Survey is what a stopped node holds, and so what its cluster would be if it went on from that node alone.
type Survey struct {
	NodeID    int32
	ClusterID string
	Voters    []int32
	// Dropped lists the other brokers. Running lists those of them that answer now.
	Dropped, Running []int32
	// LastChange is when the metadata last changed, as far as the node knows, or zero.
	LastChange time.Time
	// PartialMetadata is set if the node had lost its metadata, and had not yet fetched all of it again.
	PartialMetadata bool
	// DefaultReplicas is default.replication.factor.
	DefaultReplicas int
	Partitions      []SurveyedPartition
	// Recovered is set once the change has been made. OldMetadata is then where a copy of the metadata log from before is kept.
	Recovered   bool
	OldMetadata string
}

// A SurveyedPartition is one partition of the cluster.
type SurveyedPartition struct {
	Topic string
	Index int32
	Fate  Fate
	// Internal is set for a coordinator's topic.
	Internal bool
	// StartOffset and EndOffset, which is exclusive, bound what the node holds. Err says why they could not be read.
	StartOffset, EndOffset int64
	Err                    error
}

// A Fate is what becomes of a partition in a recovery.
type Fate = controller.Fate

// The node leads what it held, in sync or behind. What it did not hold starts empty, if it is internal or read-only, or stays offline.
const (
	InSync  = controller.InSync
	Behind  = controller.Behind
	Emptied = controller.Emptied
	Offline = controller.Offline
)

// Recover surveys a stopped node. With force it then makes that node the only voter, and the only replica of every partition.
// It refuses that while enough voters answer for the cluster to go on as it is. The Survey is set if the node could be read.
func Recover(ctx context.Context, cfg Config, force bool, extensions ...Extension) (_ *Survey, err error) {
	opts, err := resolve(cfg, extensions)
	if err != nil {
		return nil, err
	}
	s, err := node.OpenSurvivor(opts)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, s.Close()) }()
	survey := surveyOf(s, opts)
	survey.Running, err = s.Running(ctx)
	switch {
	case err != nil || !force:
		return survey, err
	case survey.HasMajority() && !slices.Equal(survey.Voters, []int32{survey.NodeID}):
		return survey, fmt.Errorf("nodes %v are running, so the voters have a majority and nothing needs recovering; start this node as usual",
			survey.Running)
	case ctx.Err() != nil:
		return survey, ctx.Err()
	}
	survey.OldMetadata, err = s.Recover()
	survey.Recovered = err == nil
	return survey, err
}

// HasMajority reports whether this node and those that are running hold most of the votes.
func (s *Survey) HasMajority() bool {
	absent := metadata.Without(s.Voters, append(slices.Clone(s.Running), s.NodeID)...)
	return 2*len(absent) < len(s.Voters)
}

func surveyOf(s *node.Survivor, opts node.Options) *Survey {
	survey := &Survey{
		NodeID: opts.ID, ClusterID: s.Image.ClusterID, Voters: slices.Sorted(maps.Keys(s.Voters)),
		Dropped:    metadata.Without(slices.Sorted(maps.Keys(s.Image.Brokers)), opts.ID),
		LastChange: s.LastWrite, PartialMetadata: s.Partial,
		DefaultReplicas: opts.BrokerSchema.Values(opts.Given).Int("default.replication.factor"),
	}
	for _, name := range s.Image.TopicNames() {
		t := s.Image.Topics[name]
		for i, p := range t.Partitions {
			out := SurveyedPartition{Topic: name, Index: int32(i), Fate: controller.FateOf(t, p, opts.ID), Internal: t.Internal}
			if out.Fate == InSync || out.Fate == Behind {
				out.StartOffset, out.EndOffset, out.Err = s.Offsets(storage.LogID{Topic: name, Partition: out.Index, LocalID: t.LocalID})
			}
			if errors.Is(out.Err, fs.ErrNotExist) { // A log that was never written to has no files.
				out.Err = nil
			}
			survey.Partitions = append(survey.Partitions, out)
		}
	}
	return survey
}
