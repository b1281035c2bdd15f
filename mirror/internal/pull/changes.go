package pull

// This file sends a failover's changes to the controller. Each new image costs every broker a pass over all topics, so they go in
// few and large batches, and a partition holds no worker while it waits for its own.

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/internal/sleep"
)

const (
	// maxChanges bounds a batch.
	maxChanges = 10_000
	// After a batch of manyChanges or more, the next gathers for pausePerTopic of the cluster's, and at most maxChangePause.
	manyChanges    = 100
	pausePerTopic  = 40 * time.Microsecond
	maxChangePause = time.Second
)

// errChangePending ends a step that has queued a change. The step is taken again once the controller has answered.
var errChangePending = errors.New("the controller is yet to answer")

// A changeState is a partition's dealings with the controller. It is guarded by partition.mu.
type changeState struct {
	pending bool  // A change is queued or on its way. Nothing is due meanwhile.
	failure error // Of the last change, until a step has returned it.
}

type queuedChange struct {
	partition *partition
	change    metadata.Change
}

// A changeQueue holds at most one change of each partition.
type changeQueue struct {
	due chan struct{} // Holds a token while changes may wait.

	mu      sync.Mutex
	waiting []*queuedChange
}

func newChangeQueue() *changeQueue { return &changeQueue{due: make(chan struct{}, 1)} }

func (q *changeQueue) add(p *partition, change metadata.Change) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.waiting = append(q.waiting, &queuedChange{partition: p, change: change})
	select {
	case q.due <- struct{}{}:
	default:
	}
}

func (q *changeQueue) take() []*queuedChange {
	q.mu.Lock()
	defer q.mu.Unlock()
	n := min(len(q.waiting), maxChanges)
	taken := q.waiting[:n]
	q.waiting = append([]*queuedChange(nil), q.waiting[n:]...)
	return taken
}

// run sends the changes until ctx ends.
func (q *changeQueue) run(ctx context.Context, host *broker.Host) {
	for ctx.Err() == nil {
		batch := q.take()
		if len(batch) == 0 {
			select {
			case <-q.due:
			case <-ctx.Done():
			}
			continue
		}
		sendChanges(ctx, host, batch)
		if len(batch) >= manyChanges && len(batch) < maxChanges {
			sleep.For(ctx, min(time.Duration(len(host.Image().Topics))*pausePerTopic, maxChangePause))
		}
	}
}

func sendChanges(ctx context.Context, host *broker.Host, batch []*queuedChange) {
	changes := make([]metadata.Change, len(batch))
	for i, queued := range batch {
		changes[i] = queued.change
	}
	ctx, cancel := context.WithTimeout(ctx, localTimeout)
	defer cancel()
	for i, err := range host.Change(ctx, changes...) {
		batch[i].partition.onChanged(changes[i], err)
	}
}

// change never returns nil. It queues a change, unless the last one has failed and that is yet to be told.
func (p *partition) change(change metadata.Change) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if failure := p.changing.get().failure; failure != nil {
		p.changing = sparse[changeState]{}
		return failure
	}
	p.changing.edit().pending = true
	p.engine.changes.add(p, change)
	return errChangePending
}

// onChanged takes in the outcome of a change, which this broker's metadata has by now.
func (p *partition) onChanged(change metadata.Change, err error) {
	p.mu.Lock()
	*p.changing.edit() = changeState{failure: err}
	p.writable = err == nil && change.MakeWritable != nil
	p.mu.Unlock()
	p.engine.scheduler.wake(p)
}
