package controller

import (
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

// put records a new version of a partition. The removal of a replica ends the leader epoch too, and with it the
// leader's knowledge of a log that is being deleted.
func (d *decision) put(t *metadata.Topic, index int32, p metadata.Partition) {
	if p.Reassignment != nil { // An election can bring in the last replica that it waits for.
		d.completeReassignment(&p)
		if p.Reassignment == nil {
			d.chooseLeader(&p)
		}
	}
	old := t.Partitions[index]
	p.Epoch = old.Epoch + 1
	if p.Leader != old.Leader || len(metadata.Without(old.Replicas, p.Replicas...)) > 0 {
		p.LeaderEpoch = max(p.LeaderEpoch, old.LeaderEpoch+1)
	}
	if p.Leader != metadata.NoLeader && !slices.Contains(old.ISR, p.Leader) {
		p.RiskEpoch = p.LeaderEpoch
	}
	if p.Leader != metadata.NoLeader {
		p.LostDirs = nil
	}
	p.ELR = outsideISR(p, p.ELR)
	p.LastKnownELR = outsideISR(p, p.LastKnownELR)
	p.Fallback = outsideISR(p, p.Fallback)
	d.emit(metadata.Record{Partition: &metadata.PartitionRecord{Topic: t.Name, Index: index, Partition: p}})
}

// settle completes p's reassignment if it can, gives it the leader that it should have, and records it if it has changed.
func (d *decision) settle(t *metadata.Topic, index int32, p metadata.Partition) {
	d.completeReassignment(&p)
	d.chooseLeader(&p)
	d.fallBack(t, index, &p)
	// Once logs can be compared, an unclean election waits for that.
	if !d.keepsEligible() && needsLeader(p) && d.allowsUnclean(t) {
		d.electUncleanly(t, index, &p, nil)
	}
	old := t.Partitions[index]
	sameReplicas := slices.Equal(p.ISR, old.ISR) && slices.Equal(p.Offline, old.Offline) && p.SameEligibility(old.Eligibility) &&
		slices.Equal(p.Fallback, old.Fallback)
	if p.Leader != old.Leader || p.Epoch != old.Epoch || p.Reassignment != old.Reassignment || !sameReplicas {
		d.put(t, index, p)
	}
}

// allowsUnclean asks the policy once for a run of one topic's partitions, since reading its settings is not cheap.
func (d *decision) allowsUnclean(t *metadata.Topic) bool {
	if d.uncleanTopic != t {
		d.uncleanTopic = t
		d.unclean = d.Unclean(d.image, t)
	}
	return d.unclean
}

// isEligible reports whether a replica is able to lead, or to join the ISR.
func (d *decision) isEligible(p metadata.Partition, id int32) bool {
	return d.active(id) && !slices.Contains(p.Offline, id)
}

// successor is the most preferred member of the ISR that is eligible to lead.
func (d *decision) successor(p metadata.Partition) int32 {
	for _, id := range p.Replicas {
		if d.isEligible(p, id) && slices.Contains(p.ISR, id) {
			return id
		}
	}
	return metadata.NoLeader
}

// completeReassignment drops the old replicas once the new ones are in sync, and one of those that stay can lead.
func (d *decision) completeReassignment(p *metadata.Partition) {
	if p.Reassignment == nil || len(metadata.Without(p.Reassignment.Adding(), p.ISR...)) > 0 {
		return
	}
	next := *p
	next.Replicas = p.Reassignment.To
	next.Reassignment = nil
	next.ISR = metadata.Without(p.ISR, p.Reassignment.Removing()...)
	next.Offline = metadata.Without(p.Offline, p.Reassignment.Removing()...)
	shrinksBelowTarget := len(p.Reassignment.To) < len(p.Reassignment.From) && len(next.ISR) < len(p.Reassignment.To)
	if !shrinksBelowTarget && d.successor(next) != metadata.NoLeader {
		*p = next
	}
}

func (d *decision) partition(id metadata.PartitionID) (*metadata.Topic, metadata.Partition, error) {
	if _, err := d.topic(id.Topic, id.LocalID); err != nil {
		return nil, metadata.Partition{}, err
	}
	return d.image.Partition(id.Topic, id.Index)
}

// partitionForLeader looks up a partition for a change that only its current leader may ask for.
func (d *decision) partitionForLeader(l metadata.Leadership) (*metadata.Topic, metadata.Partition, error) {
	t, p, err := d.partition(l.PartitionID)
	if err == nil && p.LeaderEpoch != l.LeaderEpoch {
		err = protocol.Errorf(kerr.FencedLeaderEpoch,
			"leader epoch %d of %s has ended; it is now %d", l.LeaderEpoch, l.PartitionID, p.LeaderEpoch)
	}
	return t, p, err
}

func (d *decision) alterPartition(c *metadata.AlterPartition) error {
	t, p, err := d.partitionForLeader(c.Leadership)
	if err != nil {
		return err
	}
	if p.Epoch != c.Epoch {
		return protocol.Errorf(metadata.ErrConflict, "%s has changed since its leader proposed an ISR", c.PartitionID)
	}
	for _, id := range metadata.Without(c.ISR, p.ISR...) {
		// A replica that has restarted since it caught up may have lost what it had.
		if !slices.Contains(p.Replicas, id) || !d.isEligible(p, id) || d.image.Brokers[id].Epoch != c.Joining[id] {
			err = protocol.Errorf(kerr.IneligibleReplica, "broker %d cannot join the ISR of %s", id, c.PartitionID)
		}
	}
	if !slices.Contains(c.ISR, p.Leader) {
		err = protocol.Errorf(kerr.InvalidRequest, "the ISR of %s must hold its leader", c.PartitionID)
	}
	p.Epoch++
	if err == nil {
		p.ISR = c.ISR
		p.Eligibility = c.Eligibility
	}
	d.settle(t, c.Index, p)
	return err
}

func (d *decision) leaveISR(c *metadata.LeaveISR) error {
	if _, err := d.broker(c.Broker, c.BrokerEpoch); err != nil {
		return err
	}
	t, p, err := d.partition(c.PartitionID)
	if err != nil || !slices.Contains(p.Replicas, c.Broker) {
		return err
	}
	if c.Failed && !slices.Contains(p.Offline, c.Broker) {
		p.Offline = append(slices.Clone(p.Offline), c.Broker)
	}
	d.leave(&p, c.Broker)
	switch {
	case !c.Failed && !slices.Contains(p.ISR, c.Broker):
		disqualify(&p, c.Broker)
		p.LeaderEpoch++ // The leader must forget how far the replica had got.
	case c.Unreadable || !slices.Contains(p.ISR, c.Broker):
		d.distrust(&p, c.Broker)
	}
	p.Epoch++ // Voids a proposal, still on its way, that would add the replica.
	d.settle(t, c.Index, p)
	if !c.Failed && slices.Contains(p.ISR, c.Broker) {
		return protocol.Errorf(kerr.NotEnoughReplicas, "broker %d is the last in-sync replica of %s", c.Broker, c.PartitionID)
	}
	return nil
}

func (d *decision) raiseEpoch(c *metadata.RaiseEpoch) error {
	t, p, err := d.partitionForLeader(c.Leadership)
	if err != nil {
		return err
	}
	p.LeaderEpoch = max(p.LeaderEpoch+1, min(c.AtLeast, metadata.MaxRaisedEpoch))
	if c.Alone && d.active(p.Leader) {
		p.Fallback = slices.Concat(p.Fallback, p.ISR)
		p.ISR = []int32{p.Leader}
		p.Eligibility = metadata.Eligibility{}
		p.RiskEpoch = p.LeaderEpoch
	}
	d.put(t, c.Index, p)
	return nil
}

func (d *decision) elect(c *metadata.Elect) error {
	t, p, err := d.partition(c.PartitionID)
	if err != nil {
		return err
	}
	preferred := p.Replicas[0]
	switch {
	case c.Unclean && !needsLeader(p), !c.Unclean && p.Leader == preferred:
		return protocol.Errorf(kerr.ElectionNotNeeded, "%s is led by broker %d already", c.PartitionID, p.Leader)
	case c.Unclean:
		logs := d.current(p, c.Logs)
		if !d.electUncleanly(t, c.Index, &p, logs) && !d.giveUpLog(t, c.Index, &p, logs) {
			return protocol.Errorf(kerr.EligibleLeadersNotAvailable, "no replica of %s is running", c.PartitionID)
		}
	case d.successor(p) != preferred:
		return protocol.Errorf(kerr.PreferredLeaderNotAvailable, "broker %d is not in the ISR of %s", preferred, c.PartitionID)
	default:
		p.Leader = preferred
	}
	d.put(t, c.Index, p)
	return nil
}

func (d *decision) reassign(c *metadata.Reassign) error {
	t, p, err := d.partition(c.PartitionID)
	if err != nil {
		return err
	}
	from := p.Replicas
	if p.Reassignment != nil {
		from = p.Reassignment.From
	}
	if c.Replicas == nil {
		return d.cancelReassignment(t, c.PartitionID, p)
	}
	if err := d.checkReplicas(c.Replicas); err != nil {
		return err
	}
	if c.KeepCount && len(c.Replicas) != len(from) {
		return protocol.Errorf(kerr.InvalidReplicationFactor,
			"%s has %d replica(s), and the request does not allow that to change", c.PartitionID, len(from))
	}
	// Replicas of an earlier, unfinished reassignment may be in the ISR, so they stay until this one completes.
	p.Reassignment = &metadata.Reassignment{From: slices.Concat(from, metadata.Without(p.ISR, from...)), To: c.Replicas}
	p.Replicas = slices.Concat(p.Reassignment.To, p.Reassignment.Removing())
	p.Epoch++
	d.settle(t, c.Index, p)
	return nil
}

func (d *decision) cancelReassignment(t *metadata.Topic, id metadata.PartitionID, p metadata.Partition) error {
	if p.Reassignment == nil {
		return protocol.Errorf(kerr.NoReassignmentInProgress, "%s is not being reassigned", id)
	}
	isr := metadata.Without(p.ISR, p.Reassignment.Adding()...)
	if len(isr) == 0 {
		return protocol.Errorf(kerr.InvalidReplicaAssignment, "only the new replicas of %s are in sync, so going back would lose records", id)
	}
	p.Replicas = p.Reassignment.From
	p.ISR = isr
	p.Offline = metadata.Without(p.Offline, p.Reassignment.Adding()...)
	p.Reassignment = nil
	d.settle(t, id.Index, p)
	return nil
}

// ElectPending elects the leaders that a change of settings has made possible and, if rebalance is set, preferred ones.
func (p Policy) ElectPending(image *metadata.Image, rebalance bool) Decision {
	d := &decision{Policy: p, image: image}
	var names []string // This runs for every image, and mostly there are none.
	for name, t := range image.Topics {
		if rebalance || hasOffline(t) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	for _, name := range names {
		t := image.Topics[name]
		for i, part := range t.Partitions {
			if preferred := part.Replicas[0]; rebalance && part.Leader != preferred && part.Reassignment == nil && d.successor(part) == preferred {
				part.Leader = preferred
				d.put(t, int32(i), part)
			} else if part.Leader == metadata.NoLeader || len(part.Offline) > 0 {
				d.settle(t, int32(i), part)
			}
		}
	}
	return d.done()
}

// hasOffline reports whether a partition of t, or one of its replicas, is offline.
func hasOffline(t *metadata.Topic) bool {
	for i := range t.Partitions {
		if p := &t.Partitions[i]; p.Leader == metadata.NoLeader || len(p.Offline) > 0 {
			return true
		}
	}
	return false
}

func (d *decision) restoreReplica(c *metadata.RestoreReplica) error {
	if _, err := d.broker(c.Broker, c.BrokerEpoch); err != nil {
		return err
	}
	t, p, err := d.partition(c.PartitionID)
	if err != nil {
		return err
	}
	p.Offline = metadata.Without(p.Offline, c.Broker)
	d.settle(t, c.Index, p)
	return nil
}
