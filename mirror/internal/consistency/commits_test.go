package consistency

import (
	"testing"
	"time"
)

func TestOffsetsAboveTheFloorDoNotReachATopicThatIsAddedAgain(t *testing.T) {
	w := NewWindow(nil)
	w.SetTopics([]Topic{{Name: "t", AddEpoch: 1, Partitions: 1}})
	w.FollowCommits(true)
	offsetOf := func(group string) []Offset {
		return []Offset{{Key: OffsetKey{Group: group, Partition: Partition{Topic: "t"}}, Offset: 7}}
	}
	committed := Piece{Marker: &Marker{Offset: 1, Epoch: 1, Commit: true}, Offsets: offsetOf("transactional")}
	w.Add(Mark{Commits: []CommitsReport{{Plain: offsetOf("plain"), Pieces: []Piece{committed}}}})
	w.SetTopics([]Topic{{Name: "t", AddEpoch: 2, Partitions: 1}})
	for range 5 {
		w.Add(Mark{Began: time.Unix(w.Newest(), 0)})
		w.Plan()
	}
	if settled := w.Settled(true); w.Floor() == 0 || len(settled) > 0 {
		t.Errorf("at floor %d the groups are to get %+v", w.Floor(), settled)
	}
}
