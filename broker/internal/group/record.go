package group

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/coord"
)

// A key is a kind, a group id, and for most kinds more. Offsets are in Kafka's own format, so that lag
// monitors can read them. The other kinds have JSON values and numbers that Kafka's tools pass over.
const (
	offsetKind  = 1     // Then topic and partition.
	classicKind = 2     // Also in Kafka's format. It repeats what a classic group's header says, and is never read back.
	headerKind  = 12790 //
	memberKind  = 12791 // Then the member id.
	shareKind   = 12792 // Then topic and partition.
)

// The tagged fields that we add to Kafka's OffsetCommitValue v4.
const (
	localIDTag = 12790 + iota
	ownerTag
	expiresTag
	finalTag
)

// storedHeader is the value of a headerKind record.
type storedHeader struct {
	header
	Members []*classicMember `json:"members,omitempty"`
}

func groupKey(kind int16, group string) []byte {
	return kbin.AppendString(kbin.AppendInt16(nil, kind), group)
}

func partitionKey(kind int16, group string, p partition) []byte {
	return kbin.AppendInt32(kbin.AppendString(groupKey(kind, group), p.topic), p.index)
}

func memberKey(group, member string) []byte {
	return kbin.AppendString(groupKey(memberKind, group), member)
}

func (s *shard) write(key []byte, value any) {
	data, err := json.Marshal(value)
	if err != nil {
		panic(fmt.Sprintf("encode %T: %v", value, err)) // Its fields all have an encoding.
	}
	s.add(coord.Record{Key: key, Value: data})
}

func (s *shard) erase(key []byte) { s.add(coord.Record{Key: key}) }

func (s *shard) add(r coord.Record) {
	s.records = append(s.records, r)
	s.bytes += r.Size()
}

func (s *shard) writeHeader(g *group) {
	g.stored = true
	s.write(groupKey(headerKind, g.id), storedHeader{g.header, g.classic.inOrder()})
	s.publishClassic(g)
}

func (s *shard) writeOffset(group string, p partition, o offset) {
	v := kmsg.OffsetCommitValue{Version: 4, Offset: o.offset, LeaderEpoch: o.leaderEpoch, Metadata: o.metadata, CommitTimestamp: o.time}
	v.UnknownTags.Set(localIDTag, binary.BigEndian.AppendUint64(nil, o.localID))
	if o.owner != "" {
		v.UnknownTags.Set(ownerTag, []byte(o.owner))
	}
	if o.final {
		v.UnknownTags.Set(finalTag, nil)
	}
	if o.expires != 0 {
		v.UnknownTags.Set(expiresTag, kbin.AppendInt64(nil, o.expires))
	}
	s.add(coord.Record{Key: partitionKey(offsetKind, group, p), Value: v.AppendTo(nil)})
}

func readOffset(value []byte) (offset, error) {
	var v kmsg.OffsetCommitValue
	err := v.ReadFrom(value)
	o := offset{offset: v.Offset, leaderEpoch: v.LeaderEpoch, metadata: v.Metadata, time: v.CommitTimestamp}
	v.UnknownTags.Each(func(tag uint32, field []byte) {
		r := kbin.Reader{Src: field}
		switch tag {
		case localIDTag:
			o.localID = uint64(r.Int64())
		case ownerTag:
			o.owner = string(field)
		case finalTag:
			o.final = true
		case expiresTag:
			o.expires = r.Int64()
		}
		err = errors.Join(err, r.Complete())
	})
	return o, err
}

// Replay implements coord.Shard.
func (s *shard) Replay(rec coord.Record, origin coord.Origin) error {
	key := kbin.Reader{Src: rec.Key}
	kind := key.Int16()
	id := key.String()
	var p partition
	var memberID string
	switch kind {
	case offsetKind, shareKind:
		p = partition{key.String(), key.Int32()}
	case memberKind:
		memberID = key.String()
	}
	if err := key.Complete(); err != nil {
		return fmt.Errorf("a record's key: %w", err)
	}
	if s.dropped != nil && (kind == headerKind || kind == memberKind || kind == classicKind) {
		return nil // The step that wrote it has made the change.
	}
	g := s.group(id)
	defer s.reindex(g)
	switch kind {
	case offsetKind:
		return s.replayOffset(g, p, rec.Value, origin)
	case classicKind:
		g.published = rec.Value != nil
		return nil
	case headerKind:
		return g.replayHeader(rec.Value)
	case memberKind:
		return replayEntry(&g.consumerGroup.members, memberID, rec.Value, func(m *member) { m.id = memberID })
	case shareKind:
		return replayEntry(&g.shares, p, rec.Value, func(*shareState) {})
	}
	return fmt.Errorf("a record of kind %d was written by a newer version of kmirror", kind)
}

func (g *group) replayHeader(value []byte) error {
	h := storedHeader{header: header{Type: classicType}}
	g.stored = value != nil
	if g.stored {
		if err := json.Unmarshal(value, &h); err != nil {
			return err
		}
	}
	g.header = h.header
	g.classic = classicGroup{}
	for _, m := range h.Members {
		if m == nil {
			return errors.New("a group's member is null")
		}
		g.classic.add(m)
		g.classic.state = stable
	}
	return nil
}

// replayEntry sets or deletes one entry of a map whose values are stored as JSON.
func replayEntry[K comparable, V any](m *map[K]*V, key K, value []byte, complete func(*V)) error {
	if value == nil {
		delete(*m, key)
		return nil
	}
	v := new(V)
	if err := json.Unmarshal(value, v); err != nil {
		return err
	}
	complete(v)
	put(m, key, v)
	return nil
}

// put stores into a map that may not have been made yet. Most groups use few of theirs.
func put[K comparable, V any](m *map[K]V, key K, value V) {
	if *m == nil {
		*m = map[K]V{}
	}
	(*m)[key] = value
}
