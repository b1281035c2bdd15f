package pull

import (
	"context"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/gather"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/state"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// PreviewCuts finds what adding topics to m would cut, and changes nothing. It returns one result, with one cut, for each of their
// partitions that this broker leads.
func (e *Engine) PreviewCuts(ctx context.Context, v *intent.View, m *intent.Mirror, topics []string) []mirrormsg.TopicResult {
	client := e.sources.Open(m.Name, m.Settings.Connection.Source)
	defer client.Close()
	var results []mirrormsg.TopicResult
	var positions []int
	for _, name := range topics {
		local := v.Image.Topics[name]
		if local == nil {
			continue
		}
		for i, p := range local.Partitions {
			if p.Leader == e.host.ID() {
				positions = append(positions, len(results))
				results = append(results, mirrormsg.TopicResult{Topic: name, Cuts: []mirrormsg.Cut{{Partition: int32(i)}}})
			}
		}
	}
	gather.Each(positions, func(i int) {
		r := &results[i]
		r.Fail(e.previewCut(ctx, v, m, client, v.Image.Topics[r.Topic], &r.Cuts[0]))
	})
	return results
}

// previewCut fills in a cut that names its partition.
func (e *Engine) previewCut(
	ctx context.Context, v *intent.View, m *intent.Mirror, client *remote.Client, local *metadata.Topic, cut *mirrormsg.Cut,
) error {
	lead, err := e.host.Lead(local.Name, cut.Partition)
	if err != nil || spanOf(lead).Empty() {
		return err
	}
	theirs, err := client.Topic(ctx, local.Name)
	if err != nil {
		return err
	}
	// A copy of a source without topic ids has an id of its own making, which says nothing.
	old := v.Topics[local.Name]
	madeUpID := old != nil && !metadata.HasID(old.Entry.SourceTopicID)
	if theirs.Err == nil && !theirs.Is(local.ID) && !madeUpID && !v.WasHandedOver(local.Name, m.Entry.SourceClusterID, theirs.ID) {
		const format = "it has data here under the topic id %s, and is another topic than the source's, %s; " +
			"delete it here to mirror the source's"
		return protocol.Errorf(kerr.InconsistentTopicID, format, local.ID, theirs.ID)
	}
	record, err := e.states.ReadOne(ctx, state.Key{SourceClusterID: m.Entry.SourceClusterID, TopicID: local.ID}, cut.Partition)
	if err != nil {
		return err
	}
	pair := logPair{lead: lead, client: client, clusterID: v.Image.ClusterID, topicID: local.ID, sourceID: theirs.ID, record: record}
	c, _, err := pair.withHandover(e.host, v, m.Entry.SourceClusterID).compare(ctx)
	if err != nil {
		return err
	}
	*cut = c.Cut(cut.Partition).Wire()
	return nil
}
