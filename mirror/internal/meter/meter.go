// Package meter measures and limits what flows from the sources into one broker: counters, each mirror's last minutes of lag and
// throughput, and the throttles.
package meter

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/mirror/internal/throttle"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// The status page plots historySamples samples, five minutes' worth.
const (
	sampleEvery    = 2 * time.Second
	historySamples = 150
)

// A Meter is one mirror's flow on this broker. It outlives the mirror's fetchers.
type Meter struct {
	Lag   atomic.Int64 // The sum over the partitions that are with a fetcher.
	Bytes atomic.Int64 // Fetched since the last sample.
	// Answered says that the source has answered a fetch since then.
	Answered atomic.Bool

	limiter throttle.Limiter
}

// Meters holds a Meter for each mirror.
type Meters struct {
	counters *Counters
	limiter  throttle.Limiter // The broker's, which all throttled replicas share.

	mu      sync.Mutex
	meters  map[string]*Meter
	history map[string][]mirrormsg.Sample // Oldest first.
}

// New returns meters with no limits.
func New(counters *Counters) *Meters {
	return &Meters{counters: counters, meters: map[string]*Meter{}, history: map[string][]mirrormsg.Sample{}}
}

// Of returns a mirror's meter, which it makes if there is none.
func (m *Meters) Of(mirror string) *Meter {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.meters[mirror] == nil {
		m.meters[mirror] = new(Meter)
	}
	return m.meters[mirror]
}

// SetRates applies the broker's throttle and each mirror's, in bytes a second, where 0 is no limit. It forgets all about the
// mirrors that mirrorRates lacks.
func (m *Meters) SetRates(brokerRate int64, mirrorRates map[string]int64) {
	m.limiter.SetRate(brokerRate)
	for name, rate := range mirrorRates {
		m.Of(name).limiter.SetRate(rate)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for name := range m.meters {
		if _, exists := mirrorRates[name]; !exists {
			delete(m.meters, name)
			delete(m.history, name)
			m.counters.forget(name)
		}
	}
}

// Run takes samples until ctx ends. It does so at whole multiples of sampleEvery, so that the samples of several brokers add up.
func (m *Meters) Run(ctx context.Context) {
	for {
		at := time.Now().Truncate(sampleEvery).Add(sampleEvery)
		if !sleep.For(ctx, time.Until(at)) {
			return
		}
		m.sample(at)
	}
}

func (m *Meters) sample(at time.Time) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for name, meter := range m.meters {
		kept := m.history[name][max(0, len(m.history[name])+1-historySamples):]
		kept = append(kept, mirrormsg.Sample{
			Millis:         at.UnixMilli(),
			Lag:            meter.Lag.Load(),
			BytesPerSecond: meter.Bytes.Swap(0) / int64(sampleEvery/time.Second),
			Answered:       meter.Answered.Swap(false),
		})
		m.history[name] = kept
	}
}

// Histories returns each mirror's samples, oldest first.
func (m *Meters) Histories() map[string][]mirrormsg.Sample {
	m.mu.Lock()
	defer m.mu.Unlock()
	histories := map[string][]mirrormsg.Sample{}
	for name := range m.meters {
		histories[name] = slices.Clone(m.history[name])
	}
	return histories
}
