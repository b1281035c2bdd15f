package pull

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/kmirror/kmirror/mirror/internal/retry"
)

// maxWorkers bounds the partitions of one queue that are in a step at once. It is large because steps mostly wait, and those that
// wait together share their requests.
const maxWorkers = 1024

// A scheduler has workers take the steps that are due, one worker at a time for each partition. The zero scheduler is ready.
type scheduler struct {
	workers sync.WaitGroup

	mu    sync.Mutex // Guards every workQueue and every schedule.
	local workQueue  // For the steps that need no source.
}

// A workQueue holds partitions that have something due. Steps that need a source go to that mirror's own queue, so that a dead
// source holds up nothing else.
type workQueue struct {
	// waiting may still hold a partition that has moved to another queue. Its schedule says where it belongs.
	waiting []*partition
	workers int // At most maxWorkers, and at least one while a partition waits.
}

// A schedule is one partition's place in the scheduler. At most one of queue, cancel and retry is set.
type schedule struct {
	queue    *workQueue         // Set while it waits for a worker.
	cancel   context.CancelFunc // Set while a worker has it.
	retry    *time.Timer        // Set while it backs off after a failed step.
	failures int                // Steps that have failed in a row.
}

// wake has p's next step taken, if one is due.
func (s *scheduler) wake(p *partition) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.enqueueLocked(p)
}

// interrupt is wake that also ends p's step or backoff, which newer facts have overtaken.
func (s *scheduler) interrupt(p *partition) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if p.schedule.cancel != nil {
		p.schedule.cancel()
	}
	if p.schedule.retry != nil {
		p.schedule.retry.Stop()
		p.schedule.retry = nil
	}
	p.schedule.failures = 0
	s.enqueueLocked(p)
}

// wait returns when no worker is left. Every partition must have been retired.
func (s *scheduler) wait() { s.workers.Wait() }

func (s *scheduler) enqueueLocked(p *partition) {
	if p.schedule.cancel != nil || p.schedule.retry != nil { // Either ends with another call of this.
		return
	}
	q := p.dueIn()
	if q == p.schedule.queue {
		return
	}
	p.schedule.queue = q
	if q == nil {
		return
	}
	q.waiting = append(q.waiting, p)
	if q.workers < maxWorkers {
		q.workers++
		s.workers.Go(func() { s.work(q) })
	}
}

func (s *scheduler) work(q *workQueue) {
	s.mu.Lock()
	defer s.mu.Unlock()
	ctx, cancel := context.WithCancel(context.Background()) // Interrupting or retiring the worker's partition ends it.
	for len(q.waiting) > 0 {
		p := q.waiting[0]
		q.waiting[0] = nil
		q.waiting = q.waiting[1:]
		if p.schedule.queue != q {
			continue
		}
		if ctx.Err() != nil {
			ctx, cancel = context.WithCancel(context.Background())
		}
		p.schedule.queue = nil
		p.schedule.cancel = cancel
		s.mu.Unlock()
		err := p.advance(ctx, q)
		s.mu.Lock()
		p.schedule.cancel = nil
		switch {
		case errors.Is(err, errChangePending): // It is too early to tell.
		case err != nil && ctx.Err() == nil:
			s.backOffLocked(p)
		default:
			p.schedule.failures = 0
		}
		s.enqueueLocked(p)
	}
	cancel()
	q.waiting = nil
	q.workers--
}

func (s *scheduler) backOffLocked(p *partition) {
	var timer *time.Timer
	timer = time.AfterFunc(retry.Backoff(p.schedule.failures), func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if p.schedule.retry == timer {
			p.schedule.retry = nil
			s.enqueueLocked(p)
		}
	})
	p.schedule.retry = timer
	p.schedule.failures++
}
