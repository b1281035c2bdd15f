package mirror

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

// A meter is one mirror's flow on this broker. It outlives the mirror's fetchers.
type meter struct {
	limiter    throttle.Limiter
	lag, bytes atomic.Int64       // The bytes are those since the last sample.
	history    []mirrormsg.Sample // Guarded by meters.mu.
}

type meters struct {
	mu  sync.Mutex
	all map[string]*meter
}

func (m *meters) of(mirror string) *meter {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.all == nil {
		m.all = map[string]*meter{}
	}
	if m.all[mirror] == nil {
		m.all[mirror] = new(meter)
	}
	return m.all[mirror]
}

// setRates applies the throttles of v, and forgets the mirrors that it lacks.
func (e *Extension) setRates(v *view) {
	e.limiter.SetRate(rateOf(e.host.Settings(), brokerRateSetting))
	for name, m := range v.mirrors {
		e.meters.of(name).limiter.SetRate(rateOf(m.settings, mirrorRateSetting))
	}
	e.meters.mu.Lock()
	defer e.meters.mu.Unlock()
	for name := range e.meters.all {
		if v.mirrors[name] == nil {
			delete(e.meters.all, name)
			e.metrics.forget(name)
		}
	}
}

// sample runs at whole multiples of sampleEvery, so that the samples of several brokers add up.
func (m *meters) sample(ctx context.Context) {
	for {
		at := time.Now().Truncate(sampleEvery).Add(sampleEvery)
		if !sleep.For(ctx, time.Until(at)) {
			return
		}
		m.mu.Lock()
		for _, meter := range m.all {
			meter.history = append(meter.history[max(0, len(meter.history)+1-historySamples):], mirrormsg.Sample{
				Millis: at.UnixMilli(), Lag: meter.lag.Load(), BytesPerSecond: meter.bytes.Swap(0) / int64(sampleEvery/time.Second),
			})
		}
		m.mu.Unlock()
	}
}

func (m *meters) histories() map[string][]mirrormsg.Sample {
	m.mu.Lock()
	defer m.mu.Unlock()
	all := map[string][]mirrormsg.Sample{}
	for name, meter := range m.all {
		all[name] = slices.Clone(meter.history)
	}
	return all
}
