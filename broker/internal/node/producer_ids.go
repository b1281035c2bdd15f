package node

import (
	"context"
	"sync"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

// producerIDBlock is how many ids a broker claims at once.
const producerIDBlock = 1000

type producerIDs struct {
	mu        sync.Mutex
	next, end int64 // The unused ids of the last claimed block; end is exclusive. They are equal when there are none.
}

// NextProducerID returns an id that no producer has had.
func (c *ControllerClient) NextProducerID(ctx context.Context) (int64, error) {
	ctx, cancel := context.WithTimeout(ctx, c.config.Network.RequestTimeout)
	defer cancel()
	ids := &c.ids
	ids.mu.Lock()
	defer ids.mu.Unlock()
	for ids.next == ids.end {
		first := c.published.Load().NextProducerID
		err := c.Change(ctx, metadata.Change{ClaimProducerIDs: &metadata.ClaimProducerIDs{First: first, Count: producerIDBlock}})[0]
		if err == nil {
			ids.next = first
			ids.end = first + producerIDBlock
		} else if protocol.Code(err) != metadata.ErrConflict.Code {
			return -1, err
		}
	}
	ids.next++
	return ids.next - 1, nil
}
