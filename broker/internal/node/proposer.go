package node

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

// maxBatchChanges bounds one entry of the metadata log, so that Raft can send it well within its timeouts.
const maxBatchChanges = 10_000

// weightOf is how many changes one counts as. A topic's creation has its settings, and so is about ten times as large as most.
func weightOf(change metadata.Change) int {
	if change.CreateTopic != nil {
		return 10
	}
	return 1
}

// A proposer sends the changes of all the node's callers to the controller, as many at a time as are waiting.
type proposer struct {
	due chan struct{} // Wakes runProposer when a proposal has been queued.
	// attempts counts the sendings of batches. Only runProposer's goroutine uses it.
	attempts uint64
	editing  editing

	mu sync.Mutex
	// queue is in the order of serial numbers. A batch that was interrupted goes back to its front, so the next
	// one holds every change of it that is still waited for, as the controller's receipts require.
	queue  []*proposal
	serial uint64 // The last one given out.
}

type proposal struct {
	ctx     context.Context
	changes []metadata.Change
	weight  int // Of the changes. At most maxBatchChanges.
	done    chan struct{}
	// Set before done is closed.
	index    uint64
	outcomes []error
}

// Change asks the controller for changes, and returns the outcome of each once this node's image reflects it.
// It keeps trying until ctx ends; a change that then fails with REQUEST_TIMED_OUT may still happen. While this node cannot
// write its metadata log, changes fail with KAFKA_STORAGE_ERROR and metadata.ErrUndecided. So, well before that, do
// the changes that only add to the metadata.
func (c *ControllerClient) Change(ctx context.Context, changes ...metadata.Change) []error {
	changes = c.completed(changes)
	image := c.published.Load()
	var bytes int64
	for _, change := range changes {
		bytes += addedBytes(image, change)
	}
	if bytes == 0 {
		return c.change(ctx, changes)
	}
	refusal := c.RoomToGrow(bytes)
	if refusal == nil {
		return c.change(ctx, changes)
	}
	adds := func(change metadata.Change) bool { return addedBytes(image, change) > 0 }
	others := c.change(ctx, slices.DeleteFunc(slices.Clone(changes), adds))
	outcomes := slices.Repeat([]error{refusal}, len(changes))
	for i, change := range changes {
		if !adds(change) {
			outcomes[i] = others[0]
			others = others[1:]
		}
	}
	return outcomes
}

// change numbers and sends changes that have been through completed and the check for disk space.
func (c *ControllerClient) change(ctx context.Context, changes []metadata.Change) []error {
	writable := c.quorum.Writable()
	if writable.Err() != nil {
		return slices.Repeat([]error{errShort("the change was not made", writable)}, len(changes))
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(c.ctx, cancel)()
	defer context.AfterFunc(writable, cancel)()
	var proposals []*proposal
	for rest := changes; len(rest) > 0; {
		p := &proposal{ctx: ctx, done: make(chan struct{})}
		count := 0
		for ; count < len(rest) && p.weight+weightOf(rest[count]) <= maxBatchChanges; count++ {
			p.weight += weightOf(rest[count])
		}
		p.changes = rest[:count]
		rest = rest[count:]
		proposals = append(proposals, p)
	}
	c.proposer.push(proposals)
	outcomes := make([]error, 0, len(changes))
	for _, p := range proposals {
		var err error
		select {
		case <-p.done:
			_, err = awaitIndex(ctx, c.published.Watch, p.index)
		case <-ctx.Done():
			err = ctx.Err()
		}
		if err == nil {
			outcomes = append(outcomes, p.outcomes...)
			continue
		}
		if cause := c.lastError.Load(); cause != nil {
			err = cause
		}
		err = protocol.Errorf(kerr.RequestTimedOut, "the controller did not confirm the change in time, and it may still happen: %w", err)
		if writable.Err() != nil {
			err = errShort("the change may still happen", writable)
		}
		outcomes = append(outcomes, slices.Repeat([]error{err}, len(p.changes))...)
	}
	return outcomes
}

func errShort(outcome string, writable context.Context) error {
	return protocol.Errorf(kerr.KafkaStorageError, "%w, and %s: %w", metadata.ErrUndecided, outcome, context.Cause(writable))
}

// completed returns a copy of changes in which the broker has filled in what each CreateTopic left unset.
func (c *ControllerClient) completed(changes []metadata.Change) []metadata.Change {
	changes = slices.Clone(changes)
	for i, change := range changes {
		if change.CreateTopic == nil {
			continue
		}
		topic := *change.CreateTopic
		if !metadata.HasID(topic.ID) {
			topic.ID = protocol.NewUUID()
		}
		if topic.LocalID == 0 {
			topic.LocalID = 1 + rand.Uint64N(1<<63-1)
		}
		if topic.Partitions == -1 && len(topic.Assignment) == 0 {
			topic.Partitions = c.config.Topics.Partitions
		}
		if topic.ReplicationFactor == -1 && topic.Internal {
			topic.ReplicationFactor = min(internalReplicas, len(c.quorum.Voters()))
		}
		if topic.ReplicationFactor == -1 && len(topic.Assignment) == 0 {
			topic.ReplicationFactor = c.config.Topics.ReplicationFactor
		}
		changes[i].CreateTopic = &topic
	}
	return changes
}

func (q *proposer) push(proposals []*proposal) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, p := range proposals {
		for i := range p.changes {
			q.serial++
			p.changes[i].Serial = q.serial
		}
	}
	q.queue = append(q.queue, proposals...)
	select {
	case q.due <- struct{}{}:
	default:
	}
}

// take removes the next batch from the queue, leaving out callers that have given up.
func (q *proposer) take() (batch []*proposal, changes []metadata.Change) {
	q.mu.Lock()
	defer q.mu.Unlock()
	weight := 0
	for len(q.queue) > 0 && weight+q.queue[0].weight <= maxBatchChanges {
		if p := q.queue[0]; p.ctx.Err() == nil {
			batch = append(batch, p)
			weight += p.weight
			changes = append(changes, p.changes...)
		}
		q.queue[0] = nil
		q.queue = q.queue[1:]
	}
	return batch, changes
}

func (c *ControllerClient) runProposer() {
	for c.ctx.Err() == nil {
		batch, changes := c.proposer.take()
		if len(batch) == 0 {
			select {
			case <-c.proposer.due:
			case <-c.ctx.Done():
			}
			continue
		}
		// A round ends early when one of its callers gives up, so that nothing is sent long after it has failed.
		ctx, cancel := context.WithCancel(c.ctx)
		for _, p := range batch {
			stop := context.AfterFunc(p.ctx, cancel)
			context.AfterFunc(ctx, func() { stop() })
		}
		index, outcomes, err := c.propose(ctx, changes)
		interrupted := err != nil && ctx.Err() != nil
		cancel()
		if interrupted {
			c.proposer.mu.Lock()
			c.proposer.queue = append(batch, c.proposer.queue...)
			c.proposer.mu.Unlock()
			continue
		}
		if err != nil {
			outcomes = slices.Repeat([]error{fmt.Errorf("%w: %w", metadata.ErrUndecided, err)}, len(changes))
		}
		for _, p := range batch {
			p.index = index
			p.outcomes = outcomes[:len(p.changes)]
			outcomes = outcomes[len(p.changes):]
			close(p.done)
		}
	}
}

// CatchUp returns once the image holds every change that had been made, through any broker, before the call.
func (c *ControllerClient) CatchUp(ctx context.Context) error {
	// This change does nothing: it only requires the absence of an entry that nobody writes. Change still waits for its image.
	return c.Change(ctx, metadata.Change{Require: []metadata.Entry{{}}})[0]
}
