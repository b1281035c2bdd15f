package replica

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/kmirror/kmirror/broker/metadata"
)

// resendPause spaces the attempts to send changes that did not reach a decision.
const resendPause = time.Second

// An outbox sends changes to the controller for callers that cannot wait. A partition has at most a few in it.
type outbox struct {
	due     chan struct{}
	mu      sync.Mutex
	changes []metadata.Change
	answers []func(error)
}

// send queues a change. If answer is not nil, it is called once the controller has decided.
func (o *outbox) send(c metadata.Change, answer func(error)) {
	o.mu.Lock()
	o.changes = append(o.changes, c)
	o.answers = append(o.answers, answer)
	o.mu.Unlock()
	select {
	case o.due <- struct{}{}:
	default:
	}
}

// run ignores refusals: each means that the partition has changed, and the new image says what is due then.
// A change that was not decided is sent again, since nothing else would ask for it.
func (o *outbox) run(ctx context.Context, change func(context.Context, ...metadata.Change) []error) {
	for {
		select {
		case <-o.due:
		case <-ctx.Done():
			return
		}
		o.mu.Lock()
		changes := o.changes
		answers := o.answers
		o.changes = nil
		o.answers = nil
		o.mu.Unlock()
		var pause <-chan time.Time
		for i, err := range change(ctx, changes...) {
			if errors.Is(err, metadata.ErrUndecided) {
				o.send(changes[i], answers[i])
				pause = time.After(resendPause)
			} else if answers[i] != nil {
				answers[i](err)
			}
		}
		if pause != nil {
			select {
			case <-pause:
			case <-ctx.Done():
			}
		}
	}
}
