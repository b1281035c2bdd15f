package group

// This file writes a classic group's members in Kafka's format, from which lag monitors learn who reads each partition.

import (
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/coord"
	"github.com/kmirror/kmirror/broker/metadata"
)

// publishClassic follows each header. A group that has had no generation, or is classic no longer, has no such record.
func (s *shard) publishClassic(g *group) {
	if g.Type != classicType || g.Epoch == 0 || s.image.Format < metadata.FormatGroupMetadata {
		s.withdrawClassic(g)
		return
	}
	v := kmsg.GroupMetadataValue{
		Version: 3, ProtocolType: g.ProtocolType, Generation: g.Epoch, Protocol: orNil(g.Protocol), Leader: orNil(g.Leader),
		CurrentStateTimestamp: s.now.UnixMilli(),
	}
	for _, m := range g.classic.inOrder() {
		chosen, _ := m.protocolNamed(g.Protocol)
		v.Members = append(v.Members, kmsg.GroupMetadataValueMember{
			MemberID: m.ID, InstanceID: orNil(m.Instance), ClientID: m.ClientID, ClientHost: m.Host,
			RebalanceTimeoutMillis: int32(m.RebalanceTimeout.Milliseconds()), SessionTimeoutMillis: int32(m.SessionTimeout.Milliseconds()),
			Subscription: chosen.Metadata, Assignment: m.Assignment,
		})
	}
	record := coord.Record{Key: groupKey(classicKind, g.id), Value: v.AppendTo(nil)}
	if s.bytes+record.Size() > coord.MaxWriteBytes/2 { // It must never be why a generation cannot be stored.
		s.withdrawClassic(g)
		return
	}
	s.add(record)
	g.published = true
}

func (s *shard) withdrawClassic(g *group) {
	if g.published {
		s.erase(groupKey(classicKind, g.id))
	}
	g.published = false
}
