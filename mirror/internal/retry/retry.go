// Package retry spaces repeated attempts.
package retry

import (
	"context"
	"time"
)

// Backoff is the pause after some failures in a row. It doubles from 20 ms up to a second.
func Backoff(failures int) time.Duration {
	return min(time.Second, 20*time.Millisecond<<min(failures, 10))
}

// Wait returns after d, or sooner if wake is ready. It reports false if ctx has ended.
func Wait(ctx context.Context, d time.Duration, wake <-chan struct{}) bool {
	select {
	case <-ctx.Done():
	case <-wake:
	case <-time.After(d):
	}
	return ctx.Err() == nil
}
