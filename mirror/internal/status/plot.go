package status

// This file draws a mirror's last minutes.

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

const (
	// A plot's coordinates, and the time that it spans.
	plotWidth, plotHeight = 600, 100
	plotSpan              = 5 * time.Minute
	// trendSpan is how far back the lag is followed, to tell the time left.
	trendSpan = 30 * time.Second
)

// A plot has a stretch for each run of samples whose value is known.
type plot struct {
	Title, Now, Top string
	Stretches       []stretch
}

// A stretch's Points are its line, and Area the outline of what lies under that.
type stretch struct{ Points, Area string }

func plotsOf(samples []mirrormsg.Sample, pushes bool, now time.Time) []plot {
	samples = slices.DeleteFunc(slices.Clone(samples), func(s mirrormsg.Sample) bool { return now.Sub(time.UnixMilli(s.Millis)) > plotSpan })
	lagOf := func(s mirrormsg.Sample) int64 {
		if !s.Answered && !pushes {
			return -1
		}
		return s.Lag
	}
	return []plot{
		plotOf("Lag", samples, now, lagOf, func(n int64) string { return count(n) + " records" }),
		plotOf("Throughput", samples, now, func(s mirrormsg.Sample) int64 { return s.BytesPerSecond }, perSecond),
	}
}

// plotOf takes a negative value for one that is unknown.
func plotOf(title string, samples []mirrormsg.Sample, now time.Time, value func(mirrormsg.Sample) int64, format func(int64) string) plot {
	p := plot{Title: title, Now: "no samples yet"}
	top := int64(0)
	for _, s := range samples {
		top = max(top, value(s))
	}
	p.Top = format(top)
	var points []string
	endStretch := func() {
		if len(points) > 0 {
			left, _, _ := strings.Cut(points[0], ",")
			line := strings.Join(points, " ")
			p.Stretches = append(p.Stretches, stretch{Points: line, Area: fmt.Sprintf("M%s V%d H%s Z", line, plotHeight, left)})
		}
		points = nil
	}
	for _, s := range samples {
		if value(s) < 0 {
			p.Now = "unknown"
			endStretch()
			continue
		}
		p.Now = format(value(s))
		x := plotWidth * (1 - now.Sub(time.UnixMilli(s.Millis)).Seconds()/plotSpan.Seconds())
		points = append(points, fmt.Sprintf("%.1f,%.1f", x, plotHeight-2-(plotHeight-4)*float64(value(s))/float64(max(1, top))))
	}
	endStretch()
	return p
}

// timeLeft returns when the lag will be gone if it goes on falling as it has since its recent peak, or -1.
func timeLeft(samples []mirrormsg.Sample) time.Duration {
	if len(samples) == 0 {
		return -1
	}
	last := samples[len(samples)-1]
	peak := last
	for _, s := range samples {
		if last.Millis-s.Millis <= trendSpan.Milliseconds() && s.Lag > peak.Lag {
			peak = s
		}
	}
	if last.Lag == 0 || peak.Lag == last.Lag {
		return -1
	}
	return time.Duration(float64(last.Millis-peak.Millis)*float64(last.Lag)/float64(peak.Lag-last.Lag)) * time.Millisecond
}
