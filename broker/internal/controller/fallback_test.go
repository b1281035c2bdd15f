package controller

import (
	"testing"

	"github.com/kmirror/kmirror/broker/metadata"
)

func TestWhoLeadsWhenTheLeaderIsLostJustAfterItReplacedItsLog(t *testing.T) {
	for name, tc := range map[string]struct {
		meanwhile func(*scenario)
		want      int32
	}{
		"a follower with the old log": {func(*scenario) {}, 2},
		"not one that has crashed":    {func(s *scenario) { s.restart(2, crashed) }, 3},
		"nor one whose log failed":    {func(s *scenario) { s.fail(2, false) }, 3},
		"none that has been away, since its log may be very old": {func(s *scenario) {
			s.setState(metadata.Fenced, 2, 3)
			s.restart(2, stoppedCleanly)
		}, metadata.NoLeader},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScenario(t, metadata.NewestFormat, 1, 2, 3)
			s.must(metadata.Change{RaiseEpoch: &metadata.RaiseEpoch{Leadership: s.leadership(), Alone: true}})
			tc.meanwhile(s)
			s.setState(metadata.Fenced, 1)
			if p := s.partition(); p.Leader != tc.want {
				t.Errorf("the partition is %+v, want the leader %d", p, tc.want)
			}
		})
	}
}
