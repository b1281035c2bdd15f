package fetch

import "time"

const (
	// A connection that brings less than slowRate bytes a second, over gaugeTime of lagging, is worth helping.
	slowRate  = 50 << 20
	gaugeTime = 300 * time.Millisecond
	// firstBytes is the size of a request until the link is known.
	firstBytes = 1 << 20
	// A response that takes strainTime, and a third of its round, from its first byte to its last has had to wait for
	// the link. It takes strainedRounds of those in a row to tell steady traffic from a burst.
	strainTime     = 20 * time.Millisecond
	strainedRounds = 3

	firstWidth = 4
	// minGain is what more connections must bring to be kept, and holdFor how long until more are tried again if they did not.
	minGain = 1.15
	holdFor = 15 * time.Second
	// requestTime is what a request should last once the width is settled. Each leaves its connection idle for a round trip.
	requestTime = 3 * time.Second
)

// A gauge tells whether the session's connection is slow, and keeps its rounds short enough to tell soon.
type gauge struct {
	doublings int
	rounds    int
	bytes     int
	took      time.Duration
}

func (g *gauge) size(limit int32) int32 { return int32(min(int64(limit), firstBytes<<g.doublings)) }

// observe takes in a round, and whether the link held it up or made it leave data behind. It returns the
// connection's rate once that is known to be slow, and otherwise 0.
func (g *gauge) observe(bytes int, took time.Duration, strained, behind bool) (slow float64) {
	if !strained && !behind {
		*g = gauge{doublings: g.doublings}
		return 0
	}
	if took < gaugeTime {
		g.doublings = min(g.doublings+2, 11)
	} else if took > 4*gaugeTime {
		g.doublings = min(max(g.doublings-1, 0), 3)
	}
	if g.rounds, g.bytes, g.took = g.rounds+1, g.bytes+bytes, g.took+took; g.took < gaugeTime || !behind && g.rounds < strainedRounds {
		return 0
	}
	rate := float64(g.bytes) / g.took.Seconds()
	if *g = (gauge{doublings: g.doublings}); rate >= slowRate {
		return 0
	}
	return rate
}

// A climber finds how many spare connections are worth having: it doubles them while that brings more bytes.
type climber struct {
	width int
	// While trying is set, width has just been raised from lastWidth, which brought lastRate.
	trying    bool
	lastWidth int
	lastRate  float64
	holdUntil time.Time
	each      float64 // The rate of one connection, as last measured.

	since                 time.Time // Requests that began earlier say nothing about this width.
	requests, paced, read int
	busy                  time.Duration
}

func (c *climber) restart(now time.Time) {
	c.since, c.requests, c.paced, c.read, c.busy = now, 0, 0, 0, 0
}

// settle keeps the width at most where it is for a while.
func (c *climber) settle(width int, now time.Time) {
	c.width, c.trying, c.holdUntil = width, false, now.Add(holdFor)
	c.restart(now)
}

// size is that of a request. Smaller ones measure sooner, and larger ones waste less.
func (c *climber) size(connections int, now time.Time) int32 {
	if connections < c.width && !c.trying || now.Before(c.holdUntil) {
		return int32(min(max(c.each*requestTime.Seconds(), firstBytes), 4*firstBytes))
	}
	return firstBytes
}

// observe takes in one request of a connection, from its Grant to its last append, while all were busy.
func (c *climber) observe(began, now time.Time, bytes, connections int, paced bool) {
	if began.Before(c.since) {
		return
	} else if paced {
		c.paced++
	}
	c.requests, c.read, c.busy = c.requests+1, c.read+bytes, c.busy+now.Sub(began)
	if c.requests < max(2, connections/2) || now.Sub(c.since) < gaugeTime {
		return
	}
	c.each = float64(c.read) / c.busy.Seconds()
	switch rate := float64(connections) * c.each; {
	case 2*c.paced > c.requests:
		c.settle(min(c.width, connections)*3/4, now)
	case c.trying && rate < minGain*c.lastRate:
		c.settle(c.lastWidth, now)
	case connections >= c.width && now.After(c.holdUntil):
		c.trying, c.lastWidth, c.lastRate, c.width = true, c.width, rate, 2*c.width
	default:
		c.trying = false
	}
	c.restart(now)
}
