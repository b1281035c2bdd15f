// Package throttle shares a rate of bytes among fetch connections.
//
// A response's size is known only once it has come, and one batch can exceed any allowance. So a request
// reserves what it is likely to bring, the difference is settled afterwards, and the next request waits until
// no debt is left. Hence:
//
//   - Over time the bytes do not exceed the rate, and a batch of any size gets through.
//   - One request asks for at most a quarter of a second's worth, and idleness saves up a tenth.
//   - Flows that wait are served in proportion to their weights.
package throttle

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/kmirror/kmirror/internal/watch"
)

const (
	requestSeconds = 0.25
	savedSeconds   = 0.1
)

// A Limiter is one rate. The zero Limiter has no limit.
type Limiter struct {
	mu      sync.Mutex
	rate    float64   // Bytes a second; 0 for no limit.
	balance float64   // Bytes that may be spent; negative while there is a debt.
	at      time.Time // When balance was last brought up to date.
	flows   int
	waiting []*Flow // A flow is here once for each of its requests.
	// progress is the service, per unit of weight, of the flow that went last. An idle flow starts from there.
	progress float64
	changed  watch.Signal
}

// SetRate takes effect at once, for waiting requests too. A rate of 0 is no limit.
func (l *Limiter) SetRate(bytesPerSecond int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	rate := float64(bytesPerSecond)
	if rate == l.rate {
		return
	}
	l.refill()
	if rate < l.rate { // A debt made at a high rate must not take long to pay at a low one.
		l.balance *= rate / l.rate
	}
	l.rate = rate
	l.wake()
}

// Rate returns the rate, or 0 if there is no limit.
func (l *Limiter) Rate() int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return int64(l.rate)
}

func (l *Limiter) refill() {
	now := time.Now()
	l.balance = min(l.balance+now.Sub(l.at).Seconds()*l.rate, savedSeconds*l.rate)
	l.at = now
}

func (l *Limiter) wake() {
	l.changed.Notify()
}

// A Flow is one user of a Limiter. It may have several requests at once.
type Flow struct {
	limiter  *Limiter // Its lock guards the other fields.
	progress float64  // The bytes that it has had, per unit of weight.
	last     float64  // The size of its last response.
}

// NewFlow returns a flow, which must be closed.
func (l *Limiter) NewFlow() *Flow {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.flows++
	return &Flow{limiter: l}
}

// Close gives up the flow's share.
func (f *Flow) Close() { f.limiter.dropFlow() }

func (l *Limiter) dropFlow() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.flows--
}

// Wait returns once a request may go, or ctx has ended. It says how many of maxBytes the request may ask for,
// and how long it waited. The size of the response must be passed to spend, which is nil if there is no limit.
func (f *Flow) Wait(ctx context.Context, maxBytes, weight int) (allowed int, waited time.Duration, spend func(bytes int)) {
	return f.limiter.reserve(ctx, f, maxBytes, weight)
}

func (l *Limiter) reserve(ctx context.Context, f *Flow, maxBytes, weight int) (allowed int, waited time.Duration, spend func(bytes int)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.rate > 0 {
		waited = l.awaitTurnLocked(ctx, f)
	}
	if l.rate == 0 { // The limit may also have been lifted meanwhile.
		return maxBytes, waited, nil
	}
	// A flow starts small, since all that were idle may get data at the same moment.
	most := requestSeconds * l.rate
	allowed = max(1, min(maxBytes, int(min(most, max(2*f.last, most/float64(l.flows))))))
	reserved := min(2*f.last, max(f.last, float64(allowed)))
	share := 1 / float64(max(1, weight))
	l.progress = f.progress
	l.balance -= reserved
	f.progress += reserved * share
	rate := l.rate
	return allowed, waited, func(bytes int) {
		l.mu.Lock()
		defer l.mu.Unlock()
		f.last = float64(bytes)
		f.progress += (f.last - reserved) * share
		l.balance -= (f.last - reserved) * min(1, l.rate/rate)
		l.refill()
		l.wake()
	}
}

// awaitTurnLocked returns when there is no debt and no waiting flow has had less than f. It lets go of the lock while it waits.
func (l *Limiter) awaitTurnLocked(ctx context.Context, f *Flow) (waited time.Duration) {
	began := time.Now()
	f.progress = max(f.progress, l.progress)
	l.waiting = append(l.waiting, f)
	for l.refill(); l.rate > 0 && ctx.Err() == nil; l.refill() {
		var paid <-chan time.Time
		if l.balance < 0 {
			paid = time.After(time.Duration(min(-l.balance/l.rate, 3600)*float64(time.Second)) + time.Microsecond)
		} else if slices.MinFunc(l.waiting, func(a, b *Flow) int { return cmp.Compare(a.progress, b.progress) }) == f {
			break
		}
		changed := l.changed.Changed()
		l.mu.Unlock()
		select {
		case <-paid:
		case <-changed:
		case <-ctx.Done():
		}
		l.mu.Lock()
		waited = time.Since(began)
	}
	i := slices.Index(l.waiting, f)
	l.waiting = slices.Delete(l.waiting, i, i+1)
	l.wake()
	return waited
}
