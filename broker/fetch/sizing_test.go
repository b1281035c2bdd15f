package fetch

import (
	"testing"
	"time"
)

// steadyWidth returns the width at which a link settles whose connections each bring perConnection, and all together at most total.
func steadyWidth(perConnection, total float64, most int, paced bool) int {
	return steadyWidthFrom(firstWidth, 0, perConnection, total, most, paced)
}

func steadyWidthFrom(width int, roundTrip time.Duration, perConnection, total float64, most int, paced bool) int {
	c := poolSizer{width: width}
	now := time.Time{}
	for now.Sub(time.Time{}) < 12*time.Second && c.width > 1 {
		n := min(c.width, most)
		took := time.Duration(float64(firstBytes) / min(perConnection, total/float64(n)) * float64(time.Second))
		began := now
		now = now.Add(took)
		for range n {
			c.observe(began, now, firstBytes, n, paced, roundTrip)
		}
	}
	return min(c.width, most)
}

func TestConnectionsGrowOnlyWhileTheyBringMoreBytes(t *testing.T) {
	for name, tc := range map[string]struct{ got, want int }{
		"a long link takes all that are allowed": {steadyWidth(1.7e6, 50e6, 31, false), 31},
		"a narrow link takes what fills it":      {steadyWidth(1.7e6, 12e6, 31, false), 8},
		"a full link takes no more":              {steadyWidth(30e6, 30e6, 31, false), firstWidth},
		"a throttle closes them":                 {steadyWidth(1.7e6, 50e6, 31, true), 1},
	} {
		if tc.got != tc.want {
			t.Errorf("%s: %d connections, want %d", name, tc.got, tc.want)
		}
	}
}

func TestABacklogOnAFarLinkStartsWideAndKeepsWhatTheLinkCanUse(t *testing.T) {
	for total, want := range map[float64]int{60e6: 39, 6e6: 10} {
		if got := steadyWidthFrom(startWidth(1e9), 100*time.Millisecond, 1.4e6, total, 39, false); got != want {
			t.Errorf("at %.0f bytes a second: %d connections, want %d", total, got, want)
		}
	}
}

func TestFastConnectionsDoNotOutnumberTheCores(t *testing.T) {
	if got := steadyWidth(300e6, 100e9, 39, false); got != firstWidth {
		t.Errorf("%d connections, want %d", got, firstWidth)
	}
}

func TestAFastSessionIsReportedOnlyAfterALongLag(t *testing.T) {
	const bytes = longLagBytes / 4
	var g gauge
	for round, behind := range []bool{true, true, true, false, true, true, true, true} {
		if rate := g.observe(bytes, 10*time.Millisecond, false, behind); (rate > slowRate) != (round == 7) {
			t.Errorf("round %d gave the rate %v", round, rate)
		}
	}
}
