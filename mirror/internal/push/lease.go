package push

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror/internal/gather"
)

const (
	// leaseTime is how long a broker may send after the controller last confirmed what it leads. Brokers of two releases must agree on it.
	leaseTime = 2 * time.Second
	// settleTime is how long the target's log must stand still before a request that got no answer is taken to be over.
	settleTime = time.Second
	// confirmTimeout bounds one confirmation.
	confirmTimeout = 10 * time.Second
)

// A lease lets this broker send for the partitions that it leads. It compares no clocks: each broker measures a span on its own.
type lease struct {
	host     *broker.Host
	confirms *gather.Group[struct{}, struct{}, time.Time]
	// confirmed is when the last confirmation began. A Lead that has not ended was the partition's then.
	confirmed atomic.Pointer[time.Time]
}

func newLease(host *broker.Host) *lease {
	l := &lease{host: host}
	l.confirmed.Store(new(time.Time))
	l.confirms = gather.New(l.confirm)
	return l
}

func (l *lease) close() { l.confirms.Close() }

func (l *lease) confirm(ctx context.Context, _ struct{}, calls []struct{}) ([]time.Time, error) {
	ctx, cancel := context.WithTimeout(ctx, confirmTimeout)
	defer cancel()
	began := time.Now()
	if err := l.host.CatchUp(ctx); err != nil {
		return nil, fmt.Errorf("have the controller confirm that this broker still leads: %w", err)
	}
	l.confirmed.Store(&began)
	return slices.Repeat([]time.Time{began}, len(calls)), nil
}

// until returns the time up to which lead may send. It rests on a confirmation that began after notBefore.
func (l *lease) until(ctx context.Context, lead *broker.Lead, notBefore time.Time) (time.Time, error) {
	confirmed := *l.confirmed.Load()
	if time.Since(confirmed) > leaseTime/2 || confirmed.Before(notBefore) {
		var err error
		if confirmed, err = l.confirms.Do(ctx, struct{}{}, struct{}{}); err != nil {
			return time.Time{}, err
		}
	}
	return confirmed.Add(leaseTime), lead.Err()
}
