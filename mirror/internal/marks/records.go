package marks

// This file reads the records of the source's two internal topics.

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/mirror/internal/consistency"
	"github.com/kmirror/kmirror/protocol/batch"
)

const (
	commitsTopic = "__consumer_offsets"
	statesTopic  = "__transaction_state"

	// The newest versions of their keys and values that are known. Kafka adds to these only by tagged fields.
	maxCommitKeyVersion   = 1
	maxCommitValueVersion = 4
	maxStateValueVersion  = 1

	// maxRecordsBytes bounds what one of their batches may expand to.
	maxRecordsBytes = 100 << 20
)

// errUnreadable means that an internal topic has a record in a format that is not known.
var errUnreadable = errors.New("it has a record that this release cannot read")

func unreadable(r batch.Record, why error) error {
	return fmt.Errorf("%w, at offset %d: %w", errUnreadable, r.Offset, why)
}

// versionOf returns the version with which a key or a value begins, or -1.
func versionOf(field []byte) int16 {
	if len(field) < 2 {
		return -1
	}
	return int16(binary.BigEndian.Uint16(field))
}

func checkValueVersion(r batch.Record, newest int16) error {
	if version := versionOf(r.Value); version < 0 || version > newest {
		return unreadable(r, fmt.Errorf("its value has version %d", version))
	}
	return nil
}

// parseCommit reports false for a record of __consumer_offsets that is not an offset.
func parseCommit(r batch.Record) (o consistency.Offset, isOffset bool, _ error) {
	if version := versionOf(r.Key); version < 0 || version > maxCommitKeyVersion {
		return o, false, nil
	}
	var key kmsg.OffsetCommitKey
	if err := key.ReadFrom(r.Key); err != nil {
		return o, false, unreadable(r, err)
	}
	o.Key.Group = key.Group
	o.Key.Partition = consistency.Partition{Topic: key.Topic, Index: key.Partition}
	o.Position = r.Offset
	o.Offset = consistency.Deleted
	if r.Value == nil {
		return o, true, nil
	}
	if err := checkValueVersion(r, maxCommitValueVersion); err != nil {
		return o, false, err
	}
	var value kmsg.OffsetCommitValue
	if err := value.ReadFrom(r.Value); err != nil {
		return o, false, unreadable(r, err)
	}
	o.Offset = max(value.Offset, consistency.Deleted) // A group at a negative offset has none.
	o.Metadata = value.Metadata
	return o, true, nil
}

// parseState reports false for a record of __transaction_state that says nothing of a producer.
func parseState(r batch.Record) (s consistency.State, isState bool, _ error) {
	if versionOf(r.Key) != 0 || r.Value == nil {
		return s, false, nil
	}
	if err := checkValueVersion(r, maxStateValueVersion); err != nil {
		return s, false, err
	}
	var value kmsg.TxnMetadataValue
	if err := value.ReadFrom(r.Value); err != nil {
		return s, false, unreadable(r, err)
	}
	s.Producer = value.ProducerID
	s.Epoch = value.ProducerEpoch
	// The value's own time is when the change was decided. For CompleteCommit that is before the markers were sent.
	s.Millis = r.Timestamp
	switch value.State {
	case kmsg.TransactionStateOngoing:
		s.Phase = consistency.Ongoing
	case kmsg.TransactionStateCompleteCommit:
		s.Phase = consistency.CompleteCommit
	case kmsg.TransactionStatePrepareCommit:
		s.Phase = consistency.PrepareCommit
		for _, t := range value.Topics {
			for _, index := range t.Partitions {
				s.Partitions = append(s.Partitions, consistency.Partition{Topic: t.Topic, Index: index})
			}
		}
	default:
		s.Phase = consistency.Idle
	}
	return s, true, nil
}

// parseAll returns what parse makes of a batch's records.
func parseAll[T any](b batch.Batch, parse func(batch.Record) (T, bool, error)) (all []T, _ error) {
	if b.Control() {
		return nil, nil
	}
	for r, err := range b.Records(maxRecordsBytes) {
		if err != nil {
			return nil, unreadable(batch.Record{Offset: b.BaseOffset()}, err)
		}
		parsed, wanted, err := parse(r)
		if err != nil {
			return nil, err
		}
		if wanted {
			all = append(all, parsed)
		}
	}
	return all, nil
}
