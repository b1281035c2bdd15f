// Package budget bounds the memory that a broker's clients can make it use at once: for their requests, for
// decompressing their batches, and for the answers to them.
//
// Work is done for a request that already holds memory, so requests may take only half of the budget, and work never
// waits for them. Whoever holds memory for work, or a turn, asks for nothing more until it has given that back.
//
// A nil Budget has no limit.
package budget

import (
	"context"
	"runtime"

	"golang.org/x/sync/semaphore"
)

// A Budget is safe for concurrent use. Those who wait are served in order. A claim that is larger than its whole
// share waits until it is alone.
type Budget struct {
	all, requests        *semaphore.Weighted
	maxRequests, maxWork int64
	turns                chan struct{}
}

// New returns a budget of totalBytes, or more if half of that would not hold the largest request. It returns nil
// unless totalBytes is positive.
func New(totalBytes, maxRequestBytes int64) *Budget {
	if totalBytes <= 0 {
		return nil
	}
	b := &Budget{maxRequests: max(totalBytes/2, maxRequestBytes), maxWork: max(totalBytes/2, 1)}
	b.all = semaphore.NewWeighted(b.maxRequests + b.maxWork)
	b.requests = semaphore.NewWeighted(b.maxRequests)
	b.turns = make(chan struct{}, 2*runtime.GOMAXPROCS(0))
	return b
}

// Release gives back what was claimed. It must be called once.
type Release func()

// Nothing is the Release of an empty claim.
func Nothing() {}

// Request waits for the memory to hold a request.
func (b *Budget) Request(ctx context.Context, bytes int) (Release, error) {
	if b == nil {
		return Nothing, nil
	}
	n := min(int64(bytes), b.maxRequests)
	if err := b.requests.Acquire(ctx, n); err != nil {
		return Nothing, err
	}
	if err := b.all.Acquire(ctx, n); err != nil {
		b.requests.Release(n)
		return Nothing, err
	}
	return func() {
		b.all.Release(n)
		b.requests.Release(n)
	}, nil
}

// Work waits for the memory to decompress a batch or to hold an answer. The wait ends because all such work does.
func (b *Budget) Work(bytes int) Release {
	if b == nil {
		return Nothing
	}
	n := min(int64(bytes), b.maxWork)
	_ = b.all.Acquire(context.Background(), n) // It fails only with its context.
	return func() { b.all.Release(n) }
}

// TryWork is Work that reports false instead of waiting.
func (b *Budget) TryWork(bytes int) (Release, bool) {
	if b == nil {
		return Nothing, true
	}
	n := min(int64(bytes), b.maxWork)
	if !b.all.TryAcquire(n) {
		return Nothing, false
	}
	return func() { b.all.Release(n) }, true
}

// Turn waits for a turn at work that only computes, in a few megabytes. There are two turns for each core, so
// ordinary batches never wait behind an answer that a slow client is reading.
func (b *Budget) Turn() Release {
	if b == nil {
		return Nothing
	}
	b.turns <- struct{}{}
	return func() { <-b.turns }
}
