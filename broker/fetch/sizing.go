package fetch

import (
	"runtime"
	"time"
)

const (
	// A connection that brings less than slowRate bytes a second, over gaugeTime of lagging, gets spare connections.
	slowRate  = 50 << 20
	gaugeTime = 300 * time.Millisecond
	// A faster one gets them once it has lagged for longLagBytes, if several partitions do. Its two ends take turns at working, and
	// its partitions at being written, which leaves cores idle.
	longLagBytes = 64 << 20
	// firstBytes is the size of a request until the link is known, and steadyBytes the most for ranges after that.
	firstBytes  = 1 << 20
	steadyBytes = 4 << 20
	// A response that takes saturationTime, and a third of its round, from its first byte to its last has had to wait for
	// the link. It takes saturatedRounds of those in a row to tell steady traffic from a burst.
	saturationTime  = 20 * time.Millisecond
	saturatedRounds = 3

	// From a round trip of farRoundTrip on, a broker's default send buffer limits a connection, to at least assumedWindow bytes
	// in each. A large backlog then gets many connections at once, and loses those that the rate shows to be of no use.
	farRoundTrip  = 20 * time.Millisecond
	assumedWindow = 64 << 10
	maxStartWidth = 64
	// assumedOffsetBytes sizes a backlog of which no batch has come yet.
	assumedOffsetBytes = 500

	firstWidth = 4
	// minGain is the factor by which more connections must raise the rate to be kept. If they do not, the next try
	// is after holdFor.
	minGain = 1.15
	holdFor = 15 * time.Second
	// requestTime is what a request should last once the pool's size is steady. Each leaves its connection idle for a round trip.
	requestTime = 3 * time.Second
)

// A gauge tells whether the session's connection holds the copy back, and keeps its rounds short enough to tell soon.
type gauge struct {
	doublings int // A request asks for firstBytes, doubled so many times.

	// The sample so far: consecutive rounds that were saturated or left data behind.
	rounds int
	bytes  int
	took   time.Duration
}

func (g *gauge) requestBytes(limit int32) int32 {
	return int32(min(int64(limit), firstBytes<<g.doublings))
}

// observe takes in a round, and whether the link held it up or made it leave data behind. It returns the
// connection's rate once that is known to hold the copy back, and otherwise 0.
func (g *gauge) observe(bytes int, took time.Duration, saturated, behind bool) (rate float64) {
	if !saturated && !behind {
		*g = gauge{doublings: g.doublings}
		return 0
	}
	if took < gaugeTime {
		g.doublings = min(g.doublings+2, 11)
	} else if took > 4*gaugeTime {
		g.doublings = min(max(g.doublings-1, 0), 3)
	}
	g.rounds++
	g.bytes += bytes
	g.took += took
	rate = float64(g.bytes) / g.took.Seconds()
	slow := rate < slowRate && g.took >= gaugeTime && (behind || g.rounds >= saturatedRounds)
	if !slow && g.bytes < longLagBytes {
		return 0
	}
	*g = gauge{doublings: g.doublings}
	return rate
}

// startWidth gives each connection that a backlog on a far link starts with two requests' worth of it.
func startWidth(backlogBytes float64) int {
	return int(min(backlogBytes/(2*firstBytes), maxStartWidth))
}

// A poolSizer finds how many spare connections are worth having: it doubles them while that brings more bytes.
type poolSizer struct {
	width int // How many connections the pool may have.
	// cores bounds the width beyond firstWidth while each connection is fast. It is then the machine that limits them, and not the link.
	cores int
	// While trying is set, width has just been raised from lastWidth, which brought lastRate.
	trying    bool
	lastWidth int
	lastRate  float64   // Bytes a second, of all connections together.
	holdUntil time.Time // The width is not raised before this.
	rateEach  float64   // The rate of one connection, as last measured.

	// The sample so far.
	since    time.Time // Requests that began earlier say nothing about this width.
	requests int
	paced    int           // How many of the requests Pace or the broker's throttle limited.
	read     int           // Their bytes.
	busy     time.Duration // The sum of their durations.
}

// newPoolSizer starts from what the session's connection has carried, or 0.
func newPoolSizer(width int, sessionRate float64) poolSizer {
	return poolSizer{width: width, cores: runtime.GOMAXPROCS(0), rateEach: sessionRate}
}

// restart begins a new sample.
func (c *poolSizer) restart(now time.Time) {
	c.since = now
	c.requests = 0
	c.paced = 0
	c.read = 0
	c.busy = 0
}

// hold sets the width, and keeps it from growing for a while.
func (c *poolSizer) hold(width int, now time.Time) {
	c.width = width
	c.trying = false
	c.holdUntil = now.Add(holdFor)
	c.restart(now)
}

// requestBytes is how much a request should ask for. Smaller ones measure sooner, and larger ones waste less.
func (c *poolSizer) requestBytes(connections int, now time.Time) int32 {
	lasting := gaugeTime / 4
	if connections < c.width && !c.trying || now.Before(c.holdUntil) {
		lasting = requestTime
	}
	return int32(min(max(c.rateEach*lasting.Seconds(), firstBytes), steadyBytes))
}

// observe takes in one request of a connection, from its Grant to its last append, while all were busy.
func (c *poolSizer) observe(began, now time.Time, bytes, connections int, paced bool, roundTrip time.Duration) {
	if began.Before(c.since) {
		return
	}
	if paced {
		c.paced++
	}
	c.requests++
	c.read += bytes
	c.busy += now.Sub(began)
	if c.requests < max(2, connections/2) || now.Sub(c.since) < gaugeTime {
		return
	}
	c.rateEach = float64(c.read) / c.busy.Seconds()
	rate := float64(connections) * c.rateEach
	enough := max(firstWidth, int(rate*roundTrip.Seconds()/assumedWindow)+1)
	switch {
	case 2*c.paced > c.requests:
		c.hold(min(c.width, connections)*3/4, now)
	case roundTrip >= farRoundTrip && !c.trying && connections > enough: // The link is full.
		c.hold(enough, now)
	case c.trying && rate < minGain*c.lastRate:
		c.hold(c.lastWidth, now)
	case c.rateEach >= slowRate && c.width >= c.cores:
		c.trying = false
	case connections >= c.width && now.After(c.holdUntil):
		c.trying = true
		c.lastWidth = c.width
		c.lastRate = rate
		c.width = 2 * c.width
	default:
		c.trying = false
	}
	c.restart(now)
}
