// Package sleep waits no longer than a context lasts.
package sleep

import (
	"context"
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
