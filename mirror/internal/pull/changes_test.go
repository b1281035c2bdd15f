package pull

import (
	"errors"
	"testing"

	"github.com/kmirror/kmirror/broker/metadata"
)

// changingPartition is retired, so that the scheduler takes no step of it.
func changingPartition() *partition {
	return &partition{engine: &Engine{changes: newChangeQueue()}, retired: true}
}

func TestAFailedChangeIsToldOnceAndThenSentAgain(t *testing.T) {
	p := changingPartition()
	change := metadata.Change{MakeWritable: &metadata.MakeWritable{}}
	refusal := errors.New("no controller answers")
	for _, outcome := range []error{refusal, nil} {
		if err := p.change(change); !errors.Is(err, errChangePending) || len(p.engine.changes.take()) != 1 {
			t.Fatalf("the change was not queued: %v", err)
		}
		p.onChanged(change, outcome)
		if p.writable != (outcome == nil) || p.changing.get().pending {
			t.Fatalf("after the outcome %v: writable is %v, and the state %+v", outcome, p.writable, p.changing.get())
		}
		if outcome == nil {
			break
		}
		if err := p.change(change); !errors.Is(err, refusal) || len(p.engine.changes.take()) != 0 {
			t.Fatalf("the next step got %v, want the refusal and no new change", err)
		}
	}
}

func TestARaisedEpochMakesNothingWritable(t *testing.T) {
	p := changingPartition()
	p.onChanged(metadata.Change{RaiseEpoch: &metadata.RaiseEpoch{}}, nil)
	if p.writable {
		t.Error("the partition counts as writable")
	}
}

func TestChangesGoInBoundedBatchesAndInOrder(t *testing.T) {
	q := newChangeQueue()
	for serial := range uint64(maxChanges + 1) {
		q.add(nil, metadata.Change{Serial: serial})
	}
	first, second := q.take(), q.take()
	if len(first) != maxChanges || len(second) != 1 || second[0].change.Serial != maxChanges {
		t.Errorf("batches of %d and %d changes", len(first), len(second))
	}
}
