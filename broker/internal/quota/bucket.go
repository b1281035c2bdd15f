// Package quota holds clients and replicas to rates of bytes. It does no I/O, and takes the time as an argument.
//
// The size of a request or a response is known only once it is there, so a rate is kept by running into debt, and then
// pausing until that is paid. Hence a batch of any size gets through, and over time the bytes do not exceed the rate.
package quota

import (
	"math"
	"sync"
	"time"
)

const (
	// savedSeconds is how much of its rate an idle user of a Bucket saves up, and portionSeconds how much one fetch may bring.
	// Together they are all by which any stretch of time can exceed the rate, unless one batch is larger.
	savedSeconds   = 1
	portionSeconds = 0.25
	// maxOverdraftSeconds bounds the debt that is left by bytes which could not be held back.
	maxOverdraftSeconds = 10
	// maxPause keeps a tiny rate from silencing a connection for good.
	maxPause = 5 * time.Minute
)

// A Bucket is one rate. The zero Bucket has no limit. It is safe for concurrent use.
type Bucket struct {
	mu      sync.Mutex
	rate    float64   // Bytes a second, or 0 for no limit.
	balance float64   // At most savedSeconds * rate. It is negative while there is a debt.
	at      time.Time // When balance was last brought up to date.
}

// SetRate takes bytes a second, or 0 for no limit. A change forgives any debt.
func (b *Bucket) SetRate(rate float64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if rate != b.rate {
		b.rate = rate
		b.balance = savedSeconds * rate
	}
}

func (b *Bucket) refill(now time.Time) {
	if now.After(b.at) {
		b.balance = min(b.balance+now.Sub(b.at).Seconds()*b.rate, savedSeconds*b.rate)
		b.at = now
	}
}

// Spend counts bytes, and returns how long their sender or receiver must pause.
func (b *Bucket) Spend(bytes int, now time.Time) time.Duration {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.rate == 0 {
		return 0
	}
	b.refill(now)
	b.balance -= float64(bytes)
	return time.Duration(min(max(-b.balance/b.rate, 0), maxPause.Seconds()) * float64(time.Second))
}

// Pause is how long the debt takes to be paid.
func (b *Bucket) Pause(now time.Time) time.Duration { return b.Spend(0, now) }

// Overdraw counts bytes that nobody pauses for.
func (b *Bucket) Overdraw(bytes int, now time.Time) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.refill(now)
	b.balance = max(b.balance-float64(bytes), min(b.balance, -maxOverdraftSeconds*b.rate))
}

// Portion is the most that one fetch should bring.
func (b *Bucket) Portion() int {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.rate == 0 {
		return math.MaxInt32
	}
	return int(min(max(portionSeconds*b.rate, 1), math.MaxInt32))
}

// full reports whether a new Bucket of the same rate would do as well.
func (b *Bucket) full(now time.Time) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.refill(now)
	return b.balance >= savedSeconds*b.rate
}
