package admin

import (
	"context"
	"time"

	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

type (
	// A State is where a partition stands in its life cycle.
	State = mirrormsg.State
	// A Cause is one reason why something is unhealthy. Its message ends with the next step, if there is one to take.
	Cause = mirrormsg.Cause
	// A LostRange holds offsets that the source deleted before they were copied.
	LostRange = mirrormsg.LostRange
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

// A Description is the state of some mirrors, sorted by mirror, topic and partition.
type Description struct {
	Partitions   []Partition
	Syncs        []Sync
	MovedOffsets []MovedOffset
}

// A Partition is the state of one mirrored partition. A number that is unknown is negative.
type Partition struct {
	Mirror, Topic string
	Partition     int32
	Leader        int32
	State         State
	// SourceOffset and DestinationOffset are high watermarks.
	SourceOffset, DestinationOffset int64
	// RPO is the time since the copy last held all that the source had.
	RPO        time.Duration
	Causes     []Cause
	LostRanges []LostRange
}

// Lag is the number of offsets by which the copy is behind, or -1 if that is unknown.
func (p Partition) Lag() int64 {
	if p.SourceOffset < 0 || p.DestinationOffset < 0 {
		return -1
	}
	return max(0, p.SourceOffset-p.DestinationOffset)
}

// A Sync is the health of one kind of a mirror's sync.
type Sync struct {
	Mirror string
	mirrormsg.Sync
}

// A MovedOffset is a group's offset that a client has committed here, and that sync leaves alone.
type MovedOffset struct {
	Mirror string
	mirrormsg.MovedOffset
}

// Describe reports on the topics of a mirror. An empty mirror stands for all mirrors, and no topics for all topics.
func (c *Client) Describe(ctx context.Context, mirror string, topics ...string) (Description, error) {
	resp, err := call[*mirrormsg.DescribeMirrorsResponse](ctx, c,
		&mirrormsg.DescribeMirrorsRequest{Selection: mirrormsg.Selection{Mirror: mirror, Topics: topics}}, 0)
	if err != nil {
		return Description{}, err
	}
	var d Description
	for _, m := range resp.Mirrors {
		for _, t := range m.Topics {
			for _, p := range t.Partitions {
				d.Partitions = append(d.Partitions, Partition{
					m.Mirror, t.Topic, p.Partition, p.Leader, p.State, p.SourceOffset, p.DestinationOffset,
					time.Duration(p.RPOMillis) * time.Millisecond, p.Causes, p.LostRanges,
				})
			}
		}
		for _, s := range m.Syncs {
			d.Syncs = append(d.Syncs, Sync{m.Mirror, s})
		}
		for _, o := range m.MovedOffsets {
			d.MovedOffsets = append(d.MovedOffsets, MovedOffset{m.Mirror, o})
		}
	}
	return d, nil
}
