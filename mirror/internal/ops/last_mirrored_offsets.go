package ops

import (
	"context"
	"slices"

	"github.com/kmirror/kmirror/mirror/internal/gather"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/state"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// lastMirroredOffsets serves LastMirroredOffsets. It goes by the asking cluster's id, and never by a mirror's name.
func (s *Server) lastMirroredOffsets(
	ctx context.Context, req *mirrormsg.LastMirroredOffsetsRequest, resp *mirrormsg.LastMirroredOffsetsResponse,
) error {
	ctx, cancel := context.WithTimeout(ctx, defaultTimeout)
	defer cancel()
	v := s.intents.Recent(ctx)
	if req.Access {
		describeAccess(v, req, resp)
	}
	resp.Topics = make([]mirrormsg.LastMirroredTopic, len(req.Topics))
	var known []*mirrormsg.LastMirroredTopic
	for i, name := range req.Topics {
		answer := &resp.Topics[i]
		answer.Topic = name
		local := v.Image.Topics[name]
		if local == nil || v.Image.Topics[state.Topic] == nil {
			continue
		}
		answer.TopicID = local.ID
		if t := v.Topics[name]; t != nil && !t.Stopped() && t.Entry.SourceClusterID == req.ClusterID {
			answer.Mirror = t.Entry.Mirror
		}
		known = append(known, answer)
	}
	gather.Each(known, func(answer *mirrormsg.LastMirroredTopic) {
		records, err := s.states.Read(ctx, state.Key{SourceClusterID: req.ClusterID, TopicID: answer.TopicID})
		answer.Fail(err)
		for _, r := range records {
			if r.StoppedMillis > 0 {
				last := mirrormsg.LastMirrored{Partition: r.Partition, Offset: r.Receipt.LastMirroredOffset, StoppedMillis: r.StoppedMillis}
				last.Groups = r.Groups
				if r.State == mirrormsg.Stopped && len(r.Faults()) > 0 { // No part of it is known to equal the asker's log.
					last.Offset = -1
				}
				answer.Partitions = append(answer.Partitions, last)
			}
		}
	})
	return nil
}

// describeAccess tells a cluster that mirrors us what we have mirrored of it, and of its former sources.
func describeAccess(v *intent.View, req *mirrormsg.LastMirroredOffsetsRequest, resp *mirrormsg.LastMirroredOffsetsResponse) {
	for name, t := range v.Topics {
		if t.Entry.SourceClusterID == req.ClusterID && !t.Removed() {
			resp.Mirrored = append(resp.Mirrored, name)
		}
	}
	describeShared := func(clusterID string, heldToo bool) {
		for acl := range v.RememberedACLs(clusterID) {
			if _, held := v.Image.ACLs[acl]; !held || heldToo {
				resp.SharedACLs = append(resp.SharedACLs, remote.ACLToWire(acl))
			}
		}
	}
	describeShared(req.ClusterID, len(resp.Mirrored) > 0)
	slices.Sort(req.FormerSources)
	for _, clusterID := range slices.Compact(req.FormerSources) {
		describeShared(clusterID, false)
	}
}
