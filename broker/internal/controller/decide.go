// Package controller decides every change to the cluster's metadata.
//
// Policy.Decide is pure: it turns a Change into records, given an image. Controller drives it on the Raft
// leader, and fences brokers whose heartbeats stop. Heartbeats never enter the log.
//
// Invariants:
//
//   - A leader comes from the ISR, unless an unclean election was allowed.
//   - The ISR's last member stays in it, whatever happens to its broker, unless its data is known to be gone.
//   - A broker that may have lost data leaves every ISR of which it is not the last member.
package controller

import (
	"bytes"
	"fmt"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

// Policy is what the controller takes from its settings.
type Policy struct {
	// Unclean reports whether a topic may elect a leader from outside the ISR.
	Unclean func(*metadata.Image, *metadata.Topic) bool
	// InternalReplicas gives the replicas that an internal topic should have, once there are as many voters.
	InternalReplicas func(topic string) int
}

// A Decision is what follows from a change.
type Decision struct {
	Records []metadata.Record
	// Risks describes the ways in which the decision may have lost data, for the log.
	Risks []string
}

// decision is a Decision in the making.
type decision struct {
	Decision
	Policy
	image *metadata.Image
	// unclean caches whether the policy allows unclean elections for uncleanTopic, which is nil until the first lookup.
	uncleanTopic *metadata.Topic
	unclean      bool
}

// maxRisks keeps one decision about 100,000 partitions from flooding the log. The last line counts the rest.
const maxRisks = 20

// Decide works out a change. The records are to be applied even if there is an error, since a refusal can have some.
func (p Policy) Decide(image *metadata.Image, c metadata.Change) (Decision, error) {
	for _, e := range c.Require {
		if have := image.Entries(e.Space)[e.Key]; !bytes.Equal(have, e.Value) || (have == nil) != (e.Value == nil) {
			return Decision{}, protocol.Errorf(metadata.ErrConflict, "%s %q was changed at the same time; try again", e.Space, e.Key)
		}
	}
	d := &decision{Policy: p, image: image}
	err := d.operate(c)
	if c.ValidateOnly {
		return Decision{}, err
	}
	if err == nil {
		for _, e := range c.Put {
			d.emit(metadata.Record{Entry: &e})
		}
	}
	return d.done(), err
}

func (d *decision) done() Decision {
	if more := len(d.Risks) - maxRisks; more > 0 {
		d.Risks = append(d.Risks[:maxRisks], fmt.Sprintf("and likewise for %d more partitions", more))
	}
	return d.Decision
}

func (d *decision) emit(r metadata.Record) { d.Records = append(d.Records, r) }

func (d *decision) operate(c metadata.Change) error {
	switch {
	case c.CreateTopic != nil:
		return d.createTopic(c.CreateTopic)
	case c.AlterTopic != nil:
		return d.alterTopic(c.AlterTopic)
	case c.DeleteTopic != nil:
		return d.deleteTopic(c.DeleteTopic)
	case c.SetConfigs != nil:
		return d.setConfigs(c.SetConfigs)
	case c.CreateACL != nil:
		if owner, exists := d.image.ACLs[c.CreateACL.ACL]; !exists || owner != "" && c.CreateACL.Owner == "" {
			d.emit(metadata.Record{ACL: c.CreateACL})
		}
	case c.DeleteACL != nil:
		return d.deleteACL(c.DeleteACL, c.MustExist)
	case c.Elect != nil:
		return d.elect(c.Elect)
	case c.Reassign != nil:
		return d.reassign(c.Reassign)
	case c.Register != nil:
		d.register(c.Register)
	case c.SetBrokerState != nil:
		return d.setBrokerState(c.SetBrokerState)
	case c.Unregister != nil:
		return d.unregister(*c.Unregister)
	case c.ClaimProducerIDs != nil:
		return d.claimProducerIDs(c.ClaimProducerIDs)
	case c.AlterPartition != nil:
		return d.alterPartition(c.AlterPartition)
	case c.LeaveISR != nil:
		return d.leaveISR(c.LeaveISR)
	case c.RestoreReplica != nil:
		return d.restoreReplica(c.RestoreReplica)
	case c.ElectByLogs != nil:
		return d.electByLogs(c.ElectByLogs)
	case c.RaiseEpoch != nil:
		return d.raiseEpoch(c.RaiseEpoch)
	case c.MakeWritable != nil:
		return d.makeWritable(c.MakeWritable)
	case len(c.Put)+len(c.Require) == 0:
		return protocol.Errorf(kerr.InvalidRequest, "the change is of no kind that this controller knows")
	}
	return nil
}

func (d *decision) setConfigs(c *metadata.SetConfigs) error {
	current := d.image.Configs[c.Resource]
	if err := c.CheckBase(current); err != nil {
		return err
	}
	d.emit(metadata.Record{Configs: &metadata.ConfigsRecord{Resource: c.Resource, Values: c.Applied(current)}})
	return nil
}

func (d *decision) deleteACL(c *metadata.OwnedACL, mustExist bool) error {
	owner, exists := d.image.ACLs[c.ACL]
	if exists && (c.Owner == "" || c.Owner == owner) {
		d.emit(metadata.Record{RemoveACL: c})
	} else if mustExist {
		return protocol.Errorf(kerr.ResourceNotFound, "there is no ACL %s", c.ACL)
	}
	return nil
}

func (d *decision) claimProducerIDs(c *metadata.ClaimProducerIDs) error {
	if c.First != d.image.NextProducerID || c.Count <= 0 {
		return protocol.Errorf(metadata.ErrConflict, "producer id %d is not the next one", c.First)
	}
	cluster := d.image.Cluster
	cluster.NextProducerID += c.Count
	d.emit(metadata.Record{Cluster: &cluster})
	return nil
}
