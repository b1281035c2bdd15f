package remote

// This file spreads the requests for metadata over the source's brokers, so that neither a silent one nor one that is cut off from
// its controller decides what we know.

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"
)

// askNextAfter is how long a broker may take over metadata before the next is asked as well, unless answers have been that slow.
const askNextAfter = 500 * time.Millisecond

// anyBroker stands for whichever broker or bootstrap address kgo chooses.
const anyBroker = -1

// knownBrokers are those of the last listing. The zero value knows none.
type knownBrokers struct {
	mu        sync.Mutex
	addresses map[int32]string // Replaced, and never changed.
	last      int32            // The broker that gave the last listing.
	took      time.Duration    // How long that took.
	large     bool             // Some listing has had more than fewPartitions.
}

// address returns "" for a broker that is not known.
func (k *knownBrokers) address(id int32) string {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.addresses[id]
}

func (k *knownBrokers) isLarge() bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.large
}

// inTurn returns whom to ask, in order, and how long to wait for each. It begins after the broker that answered last.
func (k *knownBrokers) inTurn() (ids []int32, patience time.Duration) {
	k.mu.Lock()
	defer k.mu.Unlock()
	patience = max(askNextAfter, 2*k.took)
	if len(k.addresses) < 2 {
		return []int32{anyBroker}, patience
	}
	ids = slices.Sorted(maps.Keys(k.addresses))
	next, _ := slices.BinarySearch(ids, k.last+1)
	return slices.Concat(ids[next:], ids[:next], []int32{anyBroker}), patience
}

// learn reports whether the brokers or their addresses have changed.
func (k *knownBrokers) learn(l Listing, took time.Duration) (changed bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	changed = k.addresses != nil && !maps.Equal(k.addresses, l.Brokers)
	k.addresses = l.Brokers
	k.last = l.From
	k.took = took
	partitions := 0
	for _, t := range l.Topics {
		partitions += len(t.Partitions)
	}
	k.large = k.large || partitions > fewPartitions
	return changed
}

// listFromAny returns the first listing that a broker of the pinned cluster gives. If none does, it returns what the last resort gave.
func (c *Client) listFromAny(ctx context.Context, names []string) (Listing, error) {
	type outcome struct {
		listing Listing
		took    time.Duration
		err     error
	}
	ids, patience := c.brokers.inTurn()
	outcomes := make(chan outcome, len(ids))
	var asking sync.WaitGroup
	defer asking.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var lastResort outcome
	for asked, ended := 0, 0; ended < len(ids); {
		var impatient <-chan time.Time
		if asked < len(ids) {
			id := ids[asked]
			asked++
			impatient = time.After(patience)
			asking.Go(func() {
				began := time.Now()
				l, err := list(ctx, c.metadataFrom(id, names), names)
				l.From = id
				outcomes <- outcome{listing: l, took: time.Since(began), err: err}
			})
		}
		select {
		case <-impatient:
		case o := <-outcomes:
			ended++
			if o.err == nil && c.pinned(o.listing) == nil {
				if c.brokers.learn(o.listing, o.took) {
					c.kafka.ForceMetadataRefresh()
				}
				return o.listing, nil
			}
			if o.listing.From == anyBroker {
				lastResort = o
			}
		}
	}
	return lastResort.listing, lastResort.err
}

func (c *Client) metadataFrom(id int32, names []string) kmsg.Requestor {
	switch {
	case id != anyBroker:
		return c.kafka.Broker(int(id))
	case names == nil || len(names) > fewTopics || len(names) > 0 && c.brokers.isLarge():
		return uncached{c.kafka}
	}
	return c.kafka
}

// Preferred returns p as read from another of the source's brokers, or unchanged if that one is not known.
func (c *Client) Preferred(p Partition, replica int32) Partition {
	p.Address = cmp.Or(c.brokers.address(replica), p.Address)
	return p
}
