package quorum

// This file finds where the voters are. That is in their registrations, and not in Raft's list of nodes, whose addresses
// never change: Raft reads those without a lock while it replicates.

import (
	"bytes"
	"encoding/json"
	"sync"

	"github.com/kmirror/kmirror/broker/metadata"
)

// registrations holds the newest that this node has seen of each broker. One that is unregistered stays, since it may still vote.
type registrations struct {
	mu   sync.Mutex
	byID map[int32]*metadata.Broker
}

func (r *registrations) note(b *metadata.Broker) {
	if b == nil {
		return
	}
	if r.byID == nil {
		r.byID = map[int32]*metadata.Broker{}
	}
	if old := r.byID[b.ID]; old == nil || b.Epoch >= old.Epoch {
		r.byID[b.ID] = b
	}
}

// readLog notes all that a log holds, before r is shared. No entry is applied until there is a leader, and an election needs these.
// What does not parse stops the node when Raft gets to it.
func (r *registrations) readLog(c *contents) {
	const mark = `{"broker":`
	if c.snapshot != nil {
		for line := range bytes.Lines(c.snapshot.state) {
			var record metadata.Record
			if bytes.HasPrefix(line, []byte(mark)) && json.Unmarshal(line, &record) == nil {
				r.note(record.Broker)
			}
		}
	}
	for _, log := range c.logs {
		var e struct {
			Records []struct{ Broker *metadata.Broker }
		}
		if bytes.Contains(log.Data, []byte(mark)) && json.Unmarshal(log.Data, &e) == nil {
			for _, record := range e.Records {
				r.note(record.Broker)
			}
		}
	}
}

// locate fills in the voters' addresses and directories, and returns the same map.
func (r *registrations) locate(voters map[int32]Voter, image *metadata.Image) map[int32]Voter {
	r.mu.Lock()
	defer r.mu.Unlock()
	for id, v := range voters {
		r.note(image.Brokers[id])
		if b := r.byID[id]; b != nil && b.ControllerAddress != "" {
			v.Address = b.ControllerAddress
			if len(b.Dirs) > 0 {
				v.Directory = b.Dirs[0]
			}
			voters[id] = v
		}
	}
	return voters
}

// RegisteredAt returns the broker that last registered this controller listener, or nil.
func (q *Quorum) RegisteredAt(controllerAddress string) (found *metadata.Broker) {
	r := &q.registered
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, b := range q.Image().Brokers {
		r.note(b)
	}
	for _, b := range r.byID {
		if b.ControllerAddress == controllerAddress && (found == nil || b.Epoch > found.Epoch) {
			found = b
		}
	}
	return found
}
