package controller

// This file raises the cluster's format version, once every node is known to read the newer one.

import (
	"maps"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

// A reader is what one run of a node has said of itself. It is not in the log, where an old node would drop it.
type reader struct {
	incarnation protocol.UUID
	// format is the newest version that the run reads, or 0 from a build that does not say.
	format int
}

func (c *Controller) noteReader(b *metadata.Broker, format int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.readers[b.ID] = reader{b.Incarnation, format}
}

// holdingBack lists the voters and registered brokers that are not known to read the newest format. A node that
// is not running is among them, since it may start again with an older build.
func holdingBack(image *metadata.Image, voters []int32, readers map[int32]reader) (ids []int32) {
	nodes := slices.Concat(voters, slices.Collect(maps.Keys(image.Brokers)))
	slices.Sort(nodes)
	for _, id := range slices.Compact(nodes) {
		b := image.Brokers[id]
		running := b != nil && (b.State == metadata.Starting || b.State == metadata.Active)
		if !running || readers[id].incarnation != b.Incarnation || readers[id].format < metadata.NewestFormat {
			ids = append(ids, id)
		}
	}
	return ids
}

func (c *Controller) holdingBack(image *metadata.Image) []int32 {
	c.mu.Lock()
	defer c.mu.Unlock()
	return holdingBack(image, c.quorum.Voters(), c.readers)
}

func newestFormat(image *metadata.Image) []metadata.Record {
	cluster := image.Cluster
	cluster.Format = metadata.NewestFormat
	return []metadata.Record{{Cluster: &cluster}}
}

// admit refuses a node that cannot read the cluster's format. If the node is the last that the cluster was waiting
// for, it returns the record that raises the format, so that the registration is decided by the new rules.
func (c *Controller) admit(image *metadata.Image, r *metadata.Register) ([]metadata.Record, error) {
	reads := max(r.NewestFormat, 1)
	if reads < image.FormatVersion() {
		return nil, protocol.Errorf(kerr.UnsupportedVersion,
			"the cluster has format version %d, and the kmirror of node %d reads up to %d; upgrade it", image.FormatVersion(), r.ID, reads)
	}
	c.noteReader(&r.Broker, reads)
	if image.FormatVersion() >= metadata.NewestFormat || reads < metadata.NewestFormat {
		return nil, nil
	}
	if len(metadata.Without(c.holdingBack(image), r.ID)) > 0 {
		return nil, nil
	}
	return newestFormat(image), nil
}

// raiseFormat raises the format if no node holds it back, and returns those that do.
func (c *Controller) raiseFormat() ([]int32, error) {
	if c.quorum.Image().FormatVersion() >= metadata.NewestFormat {
		return nil, nil
	}
	c.deciding.Lock()
	defer c.deciding.Unlock()
	image := c.quorum.Image()
	waiting := c.holdingBack(image)
	if len(waiting) > 0 || image.FormatVersion() >= metadata.NewestFormat {
		return waiting, nil
	}
	_, err := c.quorum.Commit(image, newestFormat(image))
	return nil, err
}

func (c *Controller) logHeldBack(nodes []int32) {
	c.opts.Logger.Info("the format version rises once these nodes run a kmirror that reads the newest, or are unregistered",
		"version", c.quorum.Image().FormatVersion(), "newest", metadata.NewestFormat, "nodes", nodes)
}
