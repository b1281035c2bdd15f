package admin

import (
	"context"

	"github.com/kmirror/kmirror/protocol/mirrormsg"
	"github.com/kmirror/kmirror/protocol/mirrormsg/report"
)

type (
	// A State is where a partition stands in its life cycle.
	State = mirrormsg.State
	// A Cause is one reason why something is unhealthy. Its message ends with the next step, if there is one to take.
	Cause = report.Cause
	// A LostRange holds offsets that the source deleted before they were copied.
	LostRange = report.LostRange
)

// The states of a partition. Unknown means that neither its leader nor its coordinator answered.
const (
	Unknown   = mirrormsg.Unknown
	Preparing = mirrormsg.Preparing
	Mirroring = mirrormsg.Mirroring
	Paused    = mirrormsg.Paused
	Failed    = mirrormsg.Failed
	Stopping  = mirrormsg.Stopping
	Stopped   = mirrormsg.Stopped
)

// In a description, a number that is unknown is negative.
type (
	// A Description is the state of some mirrors, sorted by mirror, topic and partition.
	Description = report.Description
	// A Partition is the state of one mirrored partition.
	Partition = report.Partition
	// A Sync is the health of one kind of a mirror's sync.
	Sync = report.MirrorSync
	// A Plan says what a failover of one mirror would guarantee now.
	Plan = report.Plan
	// A MovedOffset is a group's offset that a client has committed here, and that sync leaves alone.
	MovedOffset = report.MirrorMovedOffset
)

// Describe reports on the topics of a mirror. An empty mirror stands for all mirrors, and no topics for all topics.
func (c *Client) Describe(ctx context.Context, mirror string, topics ...string) (Description, error) {
	resp, err := call[*mirrormsg.DescribeMirrorsResponse](ctx, c,
		&mirrormsg.DescribeMirrorsRequest{Selection: mirrormsg.Selection{Mirror: mirror, Topics: topics}}, 0)
	if err != nil {
		return Description{}, err
	}
	return report.Of(resp.Mirrors...), nil
}
