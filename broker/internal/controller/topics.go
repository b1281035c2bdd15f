package controller

import (
	"maps"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

// Limits on what the image, which every broker holds in memory, may grow to.
const (
	maxTopicPartitions   = 200_000
	maxClusterPartitions = 2_000_000
)

func (d *decision) createTopic(c *metadata.CreateTopic) error {
	if err := metadata.CheckName(c.Name); err != nil {
		return err
	}
	if old := d.image.Topics[c.Name]; old != nil && old.LocalID == c.LocalID {
		return nil // Our first attempt succeeded.
	} else if old != nil {
		return protocol.Errorf(kerr.TopicAlreadyExists, "Topic '%s' already exists.", c.Name)
	}
	if err := d.checkFreeID(c.ID); err != nil {
		return err
	}
	if err := d.checkCollision(c.Name); err != nil && c.ReadOnly == nil {
		return err
	}
	t := &metadata.Topic{Name: c.Name, ID: c.ID, LocalID: c.LocalID, Internal: c.Internal, Configs: metadata.Edit{}.Applied(c.Configs)}
	count := c.Partitions
	if len(c.Assignment) > 0 {
		count = len(c.Assignment)
	}
	setReadOnly(t, c.ReadOnly)
	replicas := c.ReplicationFactor
	if c.Internal && d.image.Recovery.Count > 0 { // A survivor's settings are for more nodes, and it must fail over with them.
		replicas = min(replicas, len(d.image.Brokers))
	}
	var err error
	t.Partitions, err = d.newPartitions(t, 0, count, replicas, c.Assignment)
	if err == nil {
		d.emit(metadata.Record{Topic: t})
	}
	return err
}

func (d *decision) checkFreeID(id protocol.UUID) error {
	if other := d.image.TopicByID(id); other != nil {
		return protocol.Errorf(kerr.TopicAlreadyExists, "topic %q already has the topic id %s", other.Name, id)
	}
	return nil
}

// checkCollision refuses, as Kafka does, a name that differs from another only by '.' against '_'.
func (d *decision) checkCollision(name string) error {
	if !strings.ContainsAny(name, "._") {
		return nil
	}
	flat := strings.ReplaceAll(name, ".", "_")
	for other := range d.image.Topics {
		if len(other) == len(name) && strings.ReplaceAll(other, ".", "_") == flat {
			return protocol.Errorf(kerr.InvalidTopicException, "topic %q collides with %q: they differ only by '.' and '_'", name, other)
		}
	}
	return nil
}

// newPartitions makes the partitions of t from first up to count.
func (d *decision) newPartitions(t *metadata.Topic, first, count, replicas int, assignment [][]int32) ([]metadata.Partition, error) {
	if count < 1 || count > maxTopicPartitions {
		return nil, protocol.Errorf(kerr.InvalidPartitions, "a topic has 1 to %d partitions, not %d", maxTopicPartitions, count)
	}
	if total := d.image.PartitionCount() + count - first; total > maxClusterPartitions {
		return nil, protocol.Errorf(kerr.PolicyViolation,
			"the cluster would have %d partitions, above its limit of %d", total, maxClusterPartitions)
	}
	var err error
	if len(assignment) == 0 {
		assignment, err = place(d.image, t.LocalID, first, count, replicas)
	} else {
		err = d.checkAssignment(assignment, count-first, replicas)
	}
	if err != nil {
		return nil, err
	}
	partitions := make([]metadata.Partition, len(assignment))
	for i, ids := range assignment {
		isr := slices.DeleteFunc(slices.Clone(ids), func(id int32) bool { return !d.active(id) })
		if len(isr) == 0 {
			return nil, protocol.Errorf(kerr.InvalidReplicaAssignment, "none of the brokers %v is running", ids)
		}
		partitions[i] = metadata.Partition{Replicas: ids, ISR: isr, Leader: isr[0], ReadOnly: t.ReadOnly != nil && !t.ReadOnly.Ending}
	}
	return partitions, nil
}

func (d *decision) checkAssignment(assignment [][]int32, count, replicas int) error {
	if len(assignment) != count {
		return protocol.Errorf(kerr.InvalidReplicaAssignment, "%d partition(s) are added but %d are assigned", count, len(assignment))
	}
	if replicas <= 0 {
		replicas = len(assignment[0])
	}
	for _, ids := range assignment {
		if err := d.checkReplicas(ids); err != nil {
			return err
		}
		if len(ids) != replicas {
			return protocol.Errorf(kerr.InvalidReplicaAssignment, "every partition needs %d replica(s), but one is assigned %v", replicas, ids)
		}
	}
	return nil
}

func (d *decision) checkReplicas(ids []int32) error {
	if len(ids) == 0 {
		return protocol.Errorf(kerr.InvalidReplicaAssignment, "a partition needs at least one replica")
	}
	for i, id := range ids {
		if d.image.Brokers[id] == nil {
			return protocol.Errorf(kerr.InvalidReplicaAssignment, "broker %d is not registered", id)
		}
		if slices.Contains(ids[:i], id) {
			return protocol.Errorf(kerr.InvalidReplicaAssignment, "broker %d is named twice for one partition", id)
		}
	}
	return nil
}

func (d *decision) topic(name string, localID uint64) (*metadata.Topic, error) {
	t := d.image.Topics[name]
	if t == nil || localID != 0 && t.LocalID != localID {
		return nil, metadata.UnknownTopic(name)
	}
	return t, nil
}

func (d *decision) deleteTopic(c *metadata.DeleteTopic) error {
	t, err := d.topic(c.Name, c.LocalID)
	switch {
	case err != nil:
		return err
	case t.ReadOnly != nil:
		return t.ReadOnly.Refusal(t.Name)
	case t.Internal:
		return protocol.Errorf(kerr.InvalidTopicException, "topic %q holds a coordinator's state and cannot be deleted", t.Name)
	}
	d.emit(metadata.Record{RemoveTopic: t.Name})
	return nil
}

func (d *decision) alterTopic(c *metadata.AlterTopic) error {
	t, err := d.topic(c.Name, c.LocalID)
	if err != nil {
		return err
	}
	if err := c.CheckBase(t.Configs); err != nil {
		return err
	}
	next := t.Header()
	next.Configs = c.Applied(t.Configs)
	if t.ReadOnly != nil {
		maps.Copy(next.Configs, t.ReadOnly.Sets)
	}
	if err := checkReadOnly(t, next.Configs, c); err != nil {
		return err
	}
	if metadata.HasID(c.ID) && c.ID != t.ID {
		if err := d.checkFreeID(c.ID); err != nil {
			return err
		}
		next.ID = c.ID
	}
	if c.ReadOnly != nil {
		setReadOnly(next, c.ReadOnly)
	}
	if c.Partitions != 0 {
		next.Partitions, err = d.addedPartitions(t, next, c)
		if err != nil {
			return err
		}
	}
	d.emit(metadata.Record{Topic: next})
	if c.ReadOnly != nil && !c.ReadOnly.Ending {
		for i, p := range t.Partitions {
			if !p.ReadOnly {
				p.ReadOnly = true
				d.put(t, int32(i), p)
			}
		}
	}
	return nil
}

func (d *decision) addedPartitions(t, next *metadata.Topic, c *metadata.AlterTopic) ([]metadata.Partition, error) {
	have := len(t.Partitions)
	switch {
	case t.Internal:
		return nil, protocol.Errorf(kerr.InvalidTopicException,
			"topic %q holds a coordinator's state, whose keys would move with more partitions", t.Name)
	case c.Partitions == have && c.Owner != "":
		return nil, nil
	case c.Partitions <= have:
		return nil, protocol.Errorf(kerr.InvalidPartitions,
			"topic %q already has %d partition(s); %d would not be an increase", t.Name, have, c.Partitions)
	}
	model := t.Partitions[0].Replicas
	if reassignment := t.Partitions[0].Reassignment; reassignment != nil {
		model = reassignment.To
	}
	return d.newPartitions(next, have, c.Partitions, len(model), c.Assignment)
}

// checkReadOnly decides whether c, which would leave t with configs, may change t although it is read-only.
func checkReadOnly(t *metadata.Topic, configs map[string]string, c *metadata.AlterTopic) error {
	switch readOnly := t.ReadOnly; {
	case c.ReadOnly != nil && (c.Owner == "" || c.ReadOnly.Owner != c.Owner), metadata.HasID(c.ID) && c.Owner == "":
		return protocol.Errorf(kerr.InvalidRequest, "only an owner can make a topic read-only or change its id")
	case readOnly == nil && c.Owner != "" && (c.ReadOnly == nil || c.ReadOnly.Ending):
		return protocol.Errorf(metadata.ErrConflict, "topic %q is no longer read-only", t.Name)
	case readOnly == nil && c.Owner != "" && t.Internal:
		return protocol.Errorf(kerr.InvalidTopicException, "topic %q holds a coordinator's state and cannot be read-only", t.Name)
	case readOnly == nil || readOnly.Owner == c.Owner:
		return nil
	case c.Owner != "" || c.Partitions != 0:
		return readOnly.Refusal(t.Name)
	}
	for _, name := range slices.Concat(slices.Sorted(maps.Keys(configs)), slices.Sorted(maps.Keys(t.Configs))) {
		before, had := t.Configs[name]
		if after, has := configs[name]; (before != after || had != has) && !t.ReadOnly.Allows(name) {
			return protocol.Errorf(kerr.PolicyViolation, "%s cannot be changed: %w", name, t.ReadOnly.Refusal(t.Name))
		}
	}
	return nil
}

// setReadOnly replaces t's ReadOnly, and the settings that come and go with it.
func setReadOnly(t *metadata.Topic, readOnly *metadata.ReadOnly) {
	if t.ReadOnly != nil {
		for name := range t.ReadOnly.Sets {
			delete(t.Configs, name)
		}
	}
	t.ReadOnly = readOnly
	if readOnly != nil {
		maps.Copy(t.Configs, readOnly.Sets)
	}
}

func (d *decision) makeWritable(l *metadata.MakeWritable) error {
	t, p, err := d.partitionForLeader(l.Leadership)
	if err != nil || !p.ReadOnly {
		return err
	}
	if !t.ReadOnly.Ending {
		return protocol.Errorf(metadata.ErrConflict, "topic %q is to stay read-only", t.Name)
	}
	p.ReadOnly = false
	p.Grace = l.Grace
	p.Fallback = nil // They lack what producers write from here on.
	d.put(t, l.Index, p)
	for i := len(t.Partitions) - 1; i >= 0; i-- { // From the end, since releases tend to come in order.
		if t.Partitions[i].ReadOnly && int32(i) != l.Index {
			return nil
		}
	}
	next := t.Header()
	setReadOnly(next, nil)
	d.emit(metadata.Record{Topic: next})
	return nil
}
