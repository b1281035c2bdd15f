package controller

// This file gives a new voter its share of the internal topics. They are made with no more replicas than there are voters, and
// a recovery leaves them one, so without this the cluster would go on depending on its first node.

import (
	"context"
	"slices"
	"time"

	"github.com/kmirror/kmirror/broker/metadata"
)

const (
	// maxCopyWait bounds the wait of a change of voters for the new replicas. They go on copying after it.
	maxCopyWait = 10 * time.Second
	// maxNamedTopics bounds the topics that one warning names.
	maxNamedTopics = 20
)

// destined lists the replicas that p has once any reassignment is complete.
func destined(p metadata.Partition) []int32 {
	if p.Reassignment != nil {
		return p.Reassignment.To
	}
	return p.Replicas
}

// widen adds a broker to each internal partition that has too few replicas, and a leader from which to copy.
func (p Policy) widen(image *metadata.Image, broker int32) (Decision, error) {
	d := &decision{Policy: p, image: image}
	for _, name := range image.TopicNames() {
		t := image.Topics[name]
		if !t.Internal {
			continue
		}
		for i, partition := range t.Partitions {
			replicas := destined(partition)
			if len(replicas) >= p.InternalReplicas(name) || slices.Contains(replicas, broker) || needsLeader(partition) {
				continue
			}
			id := metadata.PartitionID{Topic: name, LocalID: t.LocalID, Index: int32(i)}
			if err := d.reassign(&metadata.Reassign{PartitionID: id, Replicas: append(slices.Clone(replicas), broker)}); err != nil {
				return Decision{}, err
			}
		}
	}
	return d.done(), nil
}

// shareInternalTopics is for a node that has become a voter. It may be repeated.
func (c *Controller) shareInternalTopics(voter int32) error {
	c.deciding.Lock()
	defer c.deciding.Unlock()
	if !c.Active() {
		return c.notController()
	}
	image := c.quorum.Image()
	d, err := c.opts.widen(image, voter)
	if err == nil && len(d.Records) > 0 {
		_, err = c.commit(image, d)
	}
	if err != nil {
		return err
	}
	if topics := unreplicated(c.quorum.Image()); len(topics) > 0 {
		c.opts.Logger.Warn("these topics have partitions with one replica, which stop with its node; "+
			"give them more with kafka-reassign-partitions.sh", "count", len(topics), "topics", topics[:min(len(topics), maxNamedTopics)])
	}
	return nil
}

// unreplicated lists the topics that have a partition with one replica, the internal ones first.
func unreplicated(image *metadata.Image) []string {
	var internal, others []string
	for _, name := range image.TopicNames() {
		t := image.Topics[name]
		switch {
		case !slices.ContainsFunc(t.Partitions, func(p metadata.Partition) bool { return len(destined(p)) == 1 }):
		case t.Internal:
			internal = append(internal, name)
		default:
			others = append(others, name)
		}
	}
	return slices.Concat(internal, others)
}

// awaitInternalCopies waits a while for a new voter's replicas, since Kafka's tool starts no reassignment while another runs.
func (c *Controller) awaitInternalCopies(ctx context.Context, voter int32) {
	ctx, cancel := context.WithTimeout(ctx, maxCopyWait)
	defer cancel()
	for image, newer := c.quorum.Watch(); copiesInternal(image, voter); image, newer = c.quorum.Watch() {
		select {
		case <-newer:
		case <-ctx.Done():
			return
		}
	}
}

func copiesInternal(image *metadata.Image, broker int32) bool {
	adding := func(p metadata.Partition) bool {
		return p.Reassignment != nil && slices.Contains(p.Reassignment.Adding(), broker)
	}
	for _, t := range image.Topics {
		if t.Internal && slices.ContainsFunc(t.Partitions, adding) {
			return true
		}
	}
	return false
}
