package txn

import (
	"context"
	"time"

	"github.com/kmirror/kmirror/broker/coord"
)

// These bound what one tick writes. The rest waits for the next.
const (
	maxTickRecords = 10_000
	maxTickBytes   = 4 << 20
)

// A shard is the transactional ids of one partition of [Topic].
type shard struct {
	c     *Coordinator
	index int32
	epoch int32           // The partition's leader epoch, which markers carry as the coordinator epoch.
	ctx   context.Context // Nil while loading.

	transactions map[string]transaction
	// completed has a channel for each transaction whose markers are being written, closed when they all are.
	completed map[string]chan struct{}
}

func (s *shard) get(id string) transaction {
	if t, ok := s.transactions[id]; ok {
		return t
	}
	return unknown()
}

// Replay implements coord.Shard.
func (s *shard) Replay(r coord.Record, _ coord.Origin) error {
	id, t, err := parse(r)
	if err != nil {
		return err
	}
	s.transactions[id] = t
	if !t.exists() {
		delete(s.transactions, id)
	}
	if s.ctx != nil {
		s.ensureFinisher(id, t)
	}
	return nil
}

// Start implements coord.Starter. It takes up the markers that the last coordinator owed.
func (s *shard) Start(ctx context.Context, _ time.Time) {
	s.ctx = ctx
	for id, t := range s.transactions {
		s.ensureFinisher(id, t)
	}
}

// ensureFinisher keeps one marker writer running for each transaction that is ending.
func (s *shard) ensureFinisher(id string, t transaction) {
	done, running := s.completed[id]
	if t.ending() && !running {
		s.completed[id] = make(chan struct{})
		s.c.finishers.Go(func() { s.c.finish(s, id, t) })
	} else if !t.ending() && running {
		close(done)
		delete(s.completed, id)
	}
}

// Tick implements coord.Ticker. It aborts transactions that have timed out, and forgets idle ids.
func (s *shard) Tick(now time.Time) (records []coord.Record) {
	bytes := 0
	for id, t := range s.transactions {
		if len(records) == maxTickRecords || bytes >= maxTickBytes {
			break
		}
		var record coord.Record
		switch {
		case t.timedOut(now):
			s.c.node.Logger().Info("aborting a transaction that has timed out", "transactional_id", id, "timeout_ms", t.timeoutMs)
			record = t.abandon(now).record(id)
		case t.expired(s.c.idExpiry, now):
			record = tombstone(id)
		default:
			continue
		}
		records = append(records, record)
		bytes += record.Size()
	}
	return records
}
