package meter

import (
	"context"
	"math"

	"github.com/kmirror/kmirror/broker/fetch"
	"github.com/kmirror/kmirror/mirror/internal/logmatch"
	"github.com/kmirror/kmirror/mirror/internal/throttle"
)

// The settings that give the rates.
const (
	BrokerRateSetting = "mirror.replication.throttled.rate"
	MirrorRateSetting = "mirror.throttled.rate"
)

// A Pacer holds one reader of a source to its mirror's rate and, if it reads throttled replicas, to the broker's.
type Pacer struct {
	counters *Counters
	mirror   string
	limits   []limit
}

type limit struct {
	setting string
	limiter *throttle.Limiter
	flow    *throttle.Flow // The pacer's share of limiter.
}

// NewPacer returns a pacer, which must be closed.
func (m *Meters) NewPacer(mirror string, throttledReplicas bool) *Pacer {
	p := &Pacer{counters: m.counters, mirror: mirror}
	p.add(MirrorRateSetting, &m.Of(mirror).limiter)
	if throttledReplicas {
		p.add(BrokerRateSetting, &m.limiter)
	}
	return p
}

func (p *Pacer) add(setting string, limiter *throttle.Limiter) {
	p.limits = append(p.limits, limit{setting: setting, limiter: limiter, flow: limiter.NewFlow()})
}

// Close gives up the pacer's share of each rate.
func (p *Pacer) Close() {
	for _, l := range p.limits {
		l.flow.Close()
	}
}

// Rate returns the lowest rate that applies, or math.MaxInt64, and the setting that gives it.
func (p *Pacer) Rate() (rate int64, setting string) {
	rate = math.MaxInt64
	setting = MirrorRateSetting
	for _, l := range p.limits {
		if r := l.limiter.Rate(); r > 0 && r < rate {
			rate = r
			setting = l.setting
		}
	}
	return rate, setting
}

// Wait returns once a request for up to maxBytes may go. Pacers that wait share a rate in proportion to their weights.
func (p *Pacer) Wait(ctx context.Context, maxBytes int32, weight int) fetch.Grant {
	grant := fetch.Grant{MaxBytes: maxBytes}
	var spends []func(int)
	for _, l := range p.limits {
		allowed, waited, spend := l.flow.Wait(ctx, int(grant.MaxBytes), weight)
		grant.MaxBytes = int32(allowed)
		grant.Waited += waited
		if spend != nil {
			spends = append(spends, spend)
		}
	}
	if grant.Waited > 0 {
		p.counters.ThrottledSeconds.WithLabelValues(p.mirror, "throttle").Add(grant.Waited.Seconds())
	}
	grant.Spend = func(bytes int) {
		for _, spend := range spends {
			spend(bytes)
		}
		if len(spends) > 0 {
			p.counters.ThrottledBytes.WithLabelValues(p.mirror).Add(float64(bytes))
		}
	}
	return grant
}

// Paced returns log, read at the pacer's rate.
func (p *Pacer) Paced(log logmatch.Log) logmatch.Log {
	read := log.Read
	log.Read = func(ctx context.Context, offset int64, maxBytes int) ([]byte, error) {
		grant := p.Wait(ctx, int32(maxBytes), 1)
		batches, err := read(ctx, offset, int(grant.MaxBytes))
		grant.Spend(len(batches))
		return batches, err
	}
	return log
}
