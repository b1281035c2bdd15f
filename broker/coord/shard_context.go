package coord

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/batch"
)

const (
	loadChunkBytes = 1 << 20
	// MaxWriteBytes bounds the batch of one write, well below what a fetch response can carry.
	MaxWriteBytes = 64 << 20
)

// A shardContext is one shard for one leader epoch.
type shardContext[S Shard] struct {
	log    Log
	opts   Options
	logger *slog.Logger
	ctx    context.Context // Ends when the shard is dropped.
	drop   context.CancelCauseFunc
	ready  chan struct{} // Closed when loading has ended, well or badly.

	mu      sync.Mutex
	shard   S
	applied int64 // The end of what the shard reflects, which is the log's end.
}

func newShardContext[S Shard](ctx context.Context, log Log, shard S, opts Options, logger *slog.Logger) *shardContext[S] {
	s := &shardContext[S]{log: log, opts: opts, logger: logger, shard: shard, ready: make(chan struct{})}
	s.ctx, s.drop = context.WithCancelCause(ctx)
	return s
}

// run is the shard's life: load, tick, stop.
func (s *shardContext[S]) run() {
	defer context.AfterFunc(s.log.Context(), func() { s.drop(context.Cause(s.log.Context())) })()
	if err := s.load(); err != nil {
		s.fail(err)
		close(s.ready)
		return
	}
	if starter, ok := any(s.shard).(Starter); ok {
		starter.Start(s.ctx, time.Now())
	}
	close(s.ready)
	if ticker, ok := any(s.shard).(Ticker); ok && s.opts.Tick > 0 {
		s.tick(ticker)
	}
	<-s.ctx.Done()
	s.mu.Lock()
	defer s.mu.Unlock()
	if stopper, ok := any(s.shard).(Stopper); ok {
		stopper.Stop()
	}
}

func (s *shardContext[S]) tick(shard Ticker) {
	ticker := time.NewTicker(s.opts.Tick)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
		case <-s.ctx.Done():
			return
		}
		if s.log.Room(stepBytes) != nil {
			continue // A failed append would drop the shard.
		}
		var err error
		if s.locked(func() { err = s.appendRecords(batch.NoProducer(), shard.Tick(time.Now())) }) == nil && err != nil {
			s.fail(err)
		}
	}
}

// fail drops the shard, and logs why unless it is only that leadership has moved.
func (s *shardContext[S]) fail(err error) {
	if s.ctx.Err() == nil && s.log.Context().Err() == nil {
		s.logger.Error("coordinator shard is out of service", "error", err)
	}
	s.drop(err)
}

// locked runs f with the shard, unless it has been dropped.
func (s *shardContext[S]) locked(f func()) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := errors.Join(context.Cause(s.log.Context()), context.Cause(s.ctx)); err != nil {
		return protocol.Errorf(kerr.NotCoordinator, "this broker has stopped coordinating: %w", err)
	}
	f()
	return nil
}

// load replays the log to its end, above the high watermark too: a leader's records all commit, or it stops leading.
func (s *shardContext[S]) load() error {
	offset, end := s.log.Bounds()
	for offset < end && s.ctx.Err() == nil {
		batches, err := s.log.ReadBatches(offset, loadChunkBytes)
		if err != nil {
			return err
		}
		if len(batches) == 0 {
			break
		}
		for b := range batch.All(batches) {
			if err := b.Check(); err != nil {
				return fmt.Errorf("offset %d: %w", b.BaseOffset(), err)
			}
			if err := s.replay(b); err != nil {
				return err
			}
			offset = b.EndOffset()
		}
	}
	s.applied = end
	return s.ctx.Err()
}

func (s *shardContext[S]) replay(b batch.Batch) error {
	if b.Control() {
		ender, wanted := any(s.shard).(TxnEnder)
		if m, ok := b.Marker(); ok && wanted {
			ender.EndTxn(m.ProducerID, m.Commit, b.BaseOffset())
		}
		return nil
	}
	origin := Origin{ProducerID: -1}
	if b.Transactional() {
		origin.ProducerID = b.ProducerID()
	}
	for rec, err := range b.Records(batch.MaxDecompressed) {
		if err == nil {
			origin.Offset = rec.Offset
			err = s.shard.Replay(Record{bytes.Clone(rec.Key), bytes.Clone(rec.Value)}, origin)
		}
		if err != nil {
			return fmt.Errorf("replay the batch at offset %d: %w", b.BaseOffset(), err)
		}
	}
	return nil
}

func (s *shardContext[S]) appendRecords(p batch.Producer, records []Record) error {
	if len(records) == 0 {
		return nil
	}
	now := time.Now().UnixMilli()
	built := make([]batch.Record, len(records))
	size := 0
	for i, r := range records {
		built[i] = batch.Record{Timestamp: now, Key: r.Key, Value: r.Value}
		size += r.Size()
	}
	if size > MaxWriteBytes {
		return protocol.Errorf(kerr.MessageTooLarge, "one write to %s of %d bytes is above the limit of %d", s.opts.Topic, size, MaxWriteBytes)
	}
	p.Sequence = -1
	return s.append(batch.Build(p, built))
}

func (s *shardContext[S]) append(b batch.Batch) error {
	base, err := s.log.AppendOwn(b)
	if errors.Is(err, kerr.InvalidProducerEpoch) || errors.Is(err, kerr.TransactionCoordinatorFenced) || errors.Is(err, kerr.InvalidTxnState) {
		return err // The producer was refused; the log and the shard are sound.
	}
	if err == nil {
		b.SetBaseOffset(base)
		s.applied = b.EndOffset()
		err = s.replay(b)
	}
	if err != nil {
		s.fail(err)
		return retriable(err)
	}
	return nil
}
