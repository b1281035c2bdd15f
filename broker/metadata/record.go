package metadata

import (
	"fmt"
	"iter"
	"maps"
	"reflect"
	"slices"

	"github.com/kmirror/kmirror/protocol"
)

// A Record is one step from an image to the next, and has exactly one field set. Records state results
// rather than requests, so replaying them does not depend on the version that decided them.
// Their JSON is the stored format.
type Record struct {
	Cluster      *Cluster         `json:"cluster,omitempty"`
	Broker       *Broker          `json:"broker,omitempty"`
	RemoveBroker *int32           `json:"removeBroker,omitempty"`
	Topic        *Topic           `json:"topic,omitempty"` // Replaces all but the partitions, and appends those it holds.
	RemoveTopic  string           `json:"removeTopic,omitempty"`
	Partition    *PartitionRecord `json:"p,omitempty"`
	Configs      *ConfigsRecord   `json:"configs,omitempty"`
	ACL          *OwnedACL        `json:"acl,omitempty"`
	RemoveACL    *OwnedACL        `json:"removeAcl,omitempty"`
	Entry        *Entry           `json:"entry,omitempty"`
}

// A PartitionRecord replaces one partition, or several of a topic that become alike.
type PartitionRecord struct {
	Topic string `json:"t"`
	Index int32  `json:"n"`
	// Also has the indexes of the others. It needs format version 2.
	Also []int32 `json:"also,omitempty"`
	Partition
}

// A ConfigsRecord replaces all of a resource's dynamic settings.
type ConfigsRecord struct {
	Resource
	Values map[string]string `json:"values,omitempty"`
}

// An OwnedACL is an ACL and who wrote it.
type OwnedACL struct {
	ACL
	Owner string
}

// A Draft is the image in the making. It copies what it changes, once, and leaves its base untouched.
type Draft struct {
	Image
	owned     map[any]bool // The maps and topics that are already the draft's own.
	lastTopic *Topic       // Of the last record that had one.
}

type (
	section    int
	topicName  string
	entrySpace string
)

const (
	brokers section = iota
	topics
	topicIDs
	configs
	acls
	entries
)

// Draft starts the next image. The draft must not be applied to once its Image has been shared.
func (im *Image) Draft() *Draft { return &Draft{Image: *im, owned: map[any]bool{}} }

// own returns a map that the draft may write to, in place of m.
func own[K comparable, V any](d *Draft, name any, m *map[K]V) map[K]V {
	if !d.owned[name] {
		d.owned[name] = true
		*m = maps.Clone(*m)
		if *m == nil {
			*m = map[K]V{}
		}
	}
	return *m
}

// ownTopic returns a topic whose partitions the draft may write to.
func (d *Draft) ownTopic(t *Topic) *Topic {
	if d.owned[topicName(t.Name)] {
		return t
	}
	d.owned[topicName(t.Name)] = true
	next := *t
	next.Partitions = slices.Clone(t.Partitions)
	d.putTopic(&next)
	return &next
}

func (d *Draft) putTopic(t *Topic) {
	own(d, topics, &d.Topics)[t.Name] = t
	own(d, topicIDs, &d.byID)[t.ID] = t
}

// Apply takes one step. It fails only on a record that does not follow from the image.
func (d *Draft) Apply(r Record) error {
	switch {
	case r.Cluster != nil:
		d.Cluster = *r.Cluster
	case r.Broker != nil:
		own(d, brokers, &d.Brokers)[r.Broker.ID] = r.Broker
	case r.RemoveBroker != nil:
		delete(own(d, brokers, &d.Brokers), *r.RemoveBroker)
	case r.Topic != nil:
		d.applyTopic(*r.Topic)
	case r.RemoveTopic != "":
		if t := d.Topics[r.RemoveTopic]; t != nil {
			d.partitions -= len(t.Partitions)
			delete(own(d, topicIDs, &d.byID), t.ID)
			delete(own(d, topics, &d.Topics), t.Name)
		}
	case r.Partition != nil:
		return d.applyPartitions(r.Partition)
	case r.Configs != nil && len(r.Configs.Values) == 0:
		delete(own(d, configs, &d.Configs), r.Configs.Resource)
	case r.Configs != nil:
		own(d, configs, &d.Configs)[r.Configs.Resource] = r.Configs.Values
	case r.ACL != nil:
		own(d, acls, &d.ACLs)[r.ACL.ACL] = r.ACL.Owner
	case r.RemoveACL != nil:
		delete(own(d, acls, &d.ACLs), r.RemoveACL.ACL)
	case r.Entry != nil:
		d.applyEntry(*r.Entry)
	default:
		return fmt.Errorf("a metadata record is of no kind that this version knows")
	}
	return nil
}

func (d *Draft) applyPartitions(r *PartitionRecord) error {
	p := r.clipped()
	for _, indexes := range [][]int32{{r.Index}, r.Also} {
		for _, index := range indexes {
			t, _, err := d.Partition(r.Topic, index)
			if err != nil {
				return err
			}
			d.ownTopic(t).Partitions[index] = p
		}
	}
	return nil
}

func (d *Draft) applyTopic(t Topic) {
	var kept []Partition
	if old := d.Topics[t.Name]; old != nil {
		kept = old.Partitions
		if old.ID != t.ID {
			delete(own(d, topicIDs, &d.byID), old.ID)
		}
	}
	d.partitions += len(t.Partitions)
	t.Partitions = slices.Concat(kept, t.Partitions)
	if last := d.lastTopic; last != nil && maps.Equal(last.Configs, t.Configs) && reflect.DeepEqual(last.ReadOnly, t.ReadOnly) {
		t.ReadOnly = last.ReadOnly // Topics that change together are mostly alike, and these two are most of a small one's memory.
		if len(t.Configs) > 0 {
			t.Configs = last.Configs
		}
	}
	d.lastTopic = &t
	d.owned[topicName(t.Name)] = true
	d.putTopic(&t)
}

func (d *Draft) applyEntry(e Entry) {
	space := d.entries[e.Space]
	own(d, entries, &d.entries)[e.Space] = own(d, entrySpace(e.Space), &space)
	if e.Value == nil {
		delete(space, e.Key)
	} else {
		space[e.Key] = e.Value
	}
}

// Records yields records that build im from nothing. They are a snapshot.
func (im *Image) Records() iter.Seq[Record] {
	all := []Record{{Cluster: &im.Cluster}}
	for _, b := range im.Brokers {
		all = append(all, Record{Broker: b})
	}
	for _, t := range im.Topics {
		all = append(all, Record{Topic: t})
	}
	for resource, values := range im.Configs {
		all = append(all, Record{Configs: &ConfigsRecord{resource, values}})
	}
	for acl, owner := range im.ACLs {
		all = append(all, Record{ACL: &OwnedACL{acl, owner}})
	}
	for space, values := range im.entries {
		for key, value := range values {
			all = append(all, Record{Entry: &Entry{space, key, value}})
		}
	}
	return slices.Values(all)
}

// Header is t without its partitions, for a Record that leaves them as they are.
func (t *Topic) Header() *Topic {
	header := *t
	header.Configs = maps.Clone(t.Configs)
	header.Partitions = nil
	if header.Configs == nil {
		header.Configs = map[string]string{}
	}
	return &header
}

// HasID reports whether id is a real topic id. Brokers before 2.8 have none, and send zeros.
func HasID(id protocol.UUID) bool { return id != protocol.UUID{} }
