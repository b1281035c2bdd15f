package consistency

import (
	"testing"
	"time"
)

// A script takes marks a second apart over the topics "a" and "b", each of one partition.
type script struct {
	*Window
	now time.Time
}

func newScript() *script {
	s := &script{Window: NewWindow(nil)}
	s.SetTopics([]Topic{{Name: "a", Partitions: 1}, {Name: "b", Partitions: 1}})
	s.mark(Report{Partition: Partition{Topic: "a"}, Transactional: true}, Report{Partition: Partition{Topic: "b"}, Transactional: true})
	for range 4 {
		s.mark()
	}
	return s
}

func (s *script) mark(reports ...Report) Summary {
	s.now = s.now.Add(time.Second)
	s.Add(Mark{Began: s.now, Reports: reports})
	summary, _ := s.Plan()
	return summary
}

func reportOf(topic string, end int64, pieces ...Piece) Report {
	return Report{Partition: Partition{Topic: topic}, End: end, Transactional: true, Pieces: pieces}
}

func TestATransactionThatStaysOpenHoldsTheFloorOnlyForTheLongestDelayOfAMarker(t *testing.T) {
	s := newScript()
	s.mark(reportOf("a", 1, Piece{Producer: 1}))
	opened := s.Newest()
	for s.now.Sub(s.Began(opened)) < MaxMarkerDelay {
		if s.Floor() >= opened {
			t.Fatalf("the floor has passed it after %v", s.now.Sub(s.Began(opened)))
		}
		s.mark()
	}
	for range 20 {
		s.mark()
	}
	if age := s.now.Sub(s.Began(s.Floor())); age > MaxMarkerDelay+3*time.Second {
		t.Errorf("the floor is %v old", age)
	}
}

func TestNothingIsCutAroundAProducerThatIsUnproven(t *testing.T) {
	s := newScript()
	var end int64
	// Producer 1 keeps to the older flow, and commits in both topics at every mark.
	busy := func() []Piece {
		end += 2
		return []Piece{{Producer: 1, First: end - 2, Last: end - 2, Marker: &Marker{Offset: end - 1, Commit: true}}}
	}
	for range 2 * quietPatience {
		pieces := busy()
		s.mark(reportOf("a", end, pieces...), reportOf("b", end, pieces...))
	}
	// The last commit of producer 2 would be dropped, since no later mark shows it whole.
	pieces := busy()
	young := Piece{Producer: 2, First: end, Last: end, Marker: &Marker{Offset: end + 1, Epoch: 1, Commit: true}}
	summary := s.mark(reportOf("a", end+2, pieces[0], young), reportOf("b", end, pieces...))
	plan := s.TakeChanges(true)["a"].Of(0)
	if len(summary.UnprovenProducers) != 1 || !plan.Unproven || plan.CutBack != 0 || s.Kept() != s.Newest() {
		t.Errorf("%+v, and in the shared partition %+v", summary, plan)
	}
}
