package ops

import (
	"context"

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
		describeAccess(v, req.ClusterID, resp)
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
				answer.Partitions = append(answer.Partitions, last)
			}
		}
	})
	return nil
}

// describeAccess tells a cluster that mirrors us what we have mirrored of it.
func describeAccess(v *intent.View, clusterID string, resp *mirrormsg.LastMirroredOffsetsResponse) {
	for name, t := range v.Topics {
		if t.Entry.SourceClusterID == clusterID && !t.Removed() {
			resp.Mirrored = append(resp.Mirrored, name)
		}
	}
	for acl := range v.SharedACLs(clusterID) {
		if _, held := v.Image.ACLs[acl]; !held || len(resp.Mirrored) > 0 {
			resp.SharedACLs = append(resp.SharedACLs, remote.ACLToWire(acl))
		}
	}
}
