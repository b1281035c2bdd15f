// Package sleep pauses: for no longer than a context lasts, or between the steps of background work.
package sleep

import (
	"context"
	"iter"
	"time"
)

// For returns after d, or sooner if ctx ends. It reports whether ctx is still alive.
func For(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
	return ctx.Err() == nil
}

// Paced rests for a moment after every few hundred items, so that a pass over every partition never keeps a core
// from requests for long. It adds about half a second for 100,000.
func Paced[T any](items iter.Seq[T]) iter.Seq[T] {
	return func(yield func(T) bool) {
		n := 0
		for item := range items {
			if !yield(item) {
				return
			}
			n++
			if n%256 == 0 {
				time.Sleep(time.Millisecond)
			}
		}
	}
}
