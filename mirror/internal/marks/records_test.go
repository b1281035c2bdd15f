package marks

import (
	"errors"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/mirror/internal/consistency"
	"github.com/kmirror/kmirror/protocol/batch"
)

func commitRecord(keyVersion, valueVersion int16) batch.Record {
	key := kmsg.OffsetCommitKey{Version: keyVersion, Group: "g", Topic: "t", Partition: 3}
	value := kmsg.OffsetCommitValue{Version: valueVersion, Offset: 7, Metadata: "note"}
	return batch.Record{Offset: 100, Key: key.AppendTo(nil), Value: value.AppendTo(nil)}
}

func stateRecord(version int16) batch.Record {
	value := kmsg.TxnMetadataValue{
		Version: version, ProducerID: 5, ProducerEpoch: 2, State: kmsg.TransactionStatePrepareCommit, LastUpdateTimestamp: 1,
		Topics: []kmsg.TxnMetadataValueTopic{{Topic: "t", Partitions: []int32{3}}},
	}
	return batch.Record{Timestamp: 9, Key: (&kmsg.TxnMetadataKey{TransactionalID: "id"}).AppendTo(nil), Value: value.AppendTo(nil)}
}

func TestEveryKnownVersionIsReadAndANewerOneIsNotGuessedAt(t *testing.T) {
	t3 := consistency.Partition{Topic: "t", Index: 3}
	for version := range int16(5) {
		got, isOffset, err := parseCommit(commitRecord(min(version, 1), version))
		want := consistency.Offset{Key: consistency.OffsetKey{Group: "g", Partition: t3}, Offset: 7, Metadata: "note", Position: 100}
		if got != want || !isOffset || err != nil {
			t.Errorf("an offset of version %d gives %+v, %t, %v", version, got, isOffset, err)
		}
	}
	for version := range int16(2) {
		got, _, err := parseState(stateRecord(version))
		want := consistency.State{Producer: 5, Epoch: 2, Phase: consistency.PrepareCommit, Partitions: []consistency.Partition{t3}, Millis: 9}
		if diff := cmp.Diff(want, got); diff != "" || err != nil {
			t.Errorf("a state of version %d gives %v (-want +got):\n%s", version, err, diff)
		}
	}
	if _, isOffset, err := parseCommit(commitRecord(2, 3)); isOffset || err != nil {
		t.Errorf("a group's metadata gives %t, %v", isOffset, err)
	}
	if got, _, _ := parseCommit(batch.Record{Key: commitRecord(1, 3).Key}); got.Offset != consistency.Deleted {
		t.Errorf("a tombstone gives %+v", got)
	}
	if _, _, err := parseCommit(commitRecord(1, 5)); !errors.Is(err, errUnreadable) {
		t.Errorf("a newer offset gives %v", err)
	}
	if _, _, err := parseState(stateRecord(2)); !errors.Is(err, errUnreadable) {
		t.Errorf("a newer state gives %v", err)
	}
}

func FuzzInternalRecords(f *testing.F) {
	for _, r := range []batch.Record{commitRecord(0, 1), commitRecord(1, 4), stateRecord(0), stateRecord(1)} {
		f.Add(r.Key, r.Value)
	}
	f.Fuzz(func(t *testing.T, key, value []byte) {
		r := batch.Record{Key: key, Value: value}
		o, isOffset, err := parseCommit(r)
		if isOffset && (err != nil || o.Offset < consistency.Deleted) || err != nil && !errors.Is(err, errUnreadable) {
			t.Errorf("as an offset: %+v, %t, %v", o, isOffset, err)
		}
		s, isState, err := parseState(r)
		if isState && err != nil || err != nil && !errors.Is(err, errUnreadable) || len(s.Partitions) > len(value) {
			t.Errorf("as a state: %+v, %t, %v", s, isState, err)
		}
	})
}
