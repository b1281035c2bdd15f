package storage

import (
	"cmp"
	"maps"
	"math"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/batch"
)

// rememberedBatches is how many requests an idempotent producer may have in flight.
const rememberedBatches = 5

// ProducerState is what a log knows of an idempotent or transactional producer.
type ProducerState struct {
	ID               int64
	Epoch            int16
	CoordinatorEpoch int32 // Of its last marker, or -1.
	LastSequence     int32 // -1 if it has written no data in this epoch.
	LastTimestamp    int64
	TxnFirstOffset   int64 // -1 if no transaction is open.
}

type producer struct {
	ProducerState
	seenMs int64       // When it last wrote, by our clock where that is known.
	recent []sentBatch // Its last data batches in this epoch, oldest first.
}

type sentBatch struct {
	baseSequence, lastSequence int32
	baseOffset, endOffset      int64
}

// producers is a pure function of the batches applied, expiry aside.
type producers struct {
	byID map[int64]*producer
	open []int64 // The first offsets of open transactions, rising.
}

// admit judges a batch by Kafka's rules. For a retry it returns the original.
func (ps *producers) admit(b batch.Batch) (original *sentBatch, err error) {
	p := ps.byID[b.ProducerID()]
	if p == nil {
		// Its state may have expired, so Kafka takes any sequence from a stranger.
		return nil, nil
	}
	if b.ProducerEpoch() < p.Epoch {
		return nil, protocol.Errorf(kerr.InvalidProducerEpoch,
			"producer %d wrote with epoch %d, but has reached epoch %d", p.ID, b.ProducerEpoch(), p.Epoch)
	}
	if b.Control() {
		if m, ok := b.Marker(); ok && m.CoordinatorEpoch < p.CoordinatorEpoch {
			return nil, protocol.Errorf(kerr.TransactionCoordinatorFenced,
				"the marker for producer %d has coordinator epoch %d, after one with %d", p.ID, m.CoordinatorEpoch, p.CoordinatorEpoch)
		}
		return nil, nil
	}
	if b.Transactional() && b.BaseSequence() == -1 {
		return nil, nil
	}
	var want int32
	if b.ProducerEpoch() == p.Epoch {
		for i, sent := range p.recent {
			if sent.baseSequence == b.BaseSequence() && sent.lastSequence == b.LastSequence() {
				return &p.recent[i], nil
			}
		}
		want = (p.LastSequence + 1) & math.MaxInt32
	}
	if b.BaseSequence() != want {
		return nil, protocol.Errorf(kerr.OutOfOrderSequenceNumber,
			"producer %d, epoch %d, sent sequence number %d where %d is next", p.ID, b.ProducerEpoch(), b.BaseSequence(), want)
	}
	if p.TxnFirstOffset >= 0 && !b.Transactional() {
		return nil, protocol.Errorf(kerr.InvalidTxnState, "producer %d wrote outside its open transaction", p.ID)
	}
	return nil, nil
}

// touch returns b's producer, brought to b's epoch.
func (ps *producers) touch(b batch.Batch, nowMs int64) *producer {
	p := ps.byID[b.ProducerID()]
	if p == nil {
		p = &producer{ProducerState: ProducerState{ID: b.ProducerID(), CoordinatorEpoch: -1, LastSequence: -1, TxnFirstOffset: -1}}
		ps.add(p)
	}
	if p.Epoch != b.ProducerEpoch() {
		p.Epoch = b.ProducerEpoch()
		p.LastSequence = -1
		p.recent = p.recent[:0]
	}
	p.LastTimestamp = b.MaxTimestamp()
	p.seenMs = nowMs
	return p
}

func (ps *producers) add(p *producer) {
	if ps.byID == nil {
		ps.byID = map[int64]*producer{}
	}
	ps.byID[p.ID] = p
}

func (ps *producers) applyData(b batch.Batch, nowMs int64) {
	p := ps.touch(b, nowMs)
	if len(p.recent) == rememberedBatches {
		p.recent = slices.Delete(p.recent, 0, 1)
	}
	p.LastSequence = b.LastSequence()
	p.recent = append(p.recent, sentBatch{b.BaseSequence(), p.LastSequence, b.BaseOffset(), b.EndOffset()})
	if b.Transactional() && p.TxnFirstOffset < 0 {
		p.TxnFirstOffset = b.BaseOffset()
		ps.open = append(ps.open, p.TxnFirstOffset)
	}
}

// applyMarker returns the first offset of the transaction that ends, or -1.
func (ps *producers) applyMarker(b batch.Batch, m batch.Marker, nowMs int64) (firstOffset int64) {
	p := ps.touch(b, nowMs)
	firstOffset = p.TxnFirstOffset
	p.TxnFirstOffset = -1
	p.CoordinatorEpoch = m.CoordinatorEpoch
	if i, ok := slices.BinarySearch(ps.open, firstOffset); ok {
		ps.open = slices.Delete(ps.open, i, i+1)
	}
	return firstOffset
}

// firstOpen is the first offset of the oldest open transaction, if that is below limit.
func (ps *producers) firstOpen(limit int64) int64 {
	if len(ps.open) > 0 {
		return min(limit, ps.open[0])
	}
	return limit
}

// expire forgets producers that have been idle since cutoffMs, outside a transaction.
func (ps *producers) expire(cutoffMs int64) {
	maps.DeleteFunc(ps.byID, func(_ int64, p *producer) bool { return p.TxnFirstOffset < 0 && p.seenMs <= cutoffMs })
	if len(ps.byID) == 0 {
		*ps = producers{}
	}
}

func (ps *producers) encode() []byte {
	var e encoder
	e.ints(int64(len(ps.byID)))
	for _, p := range ps.byID {
		e.ints(p.ID, int64(p.Epoch), int64(p.CoordinatorEpoch), int64(p.LastSequence), p.LastTimestamp, p.TxnFirstOffset)
		e.ints(p.seenMs, int64(len(p.recent)))
		for _, s := range p.recent {
			e.ints(int64(s.baseSequence), int64(s.lastSequence), s.baseOffset, s.endOffset)
		}
	}
	return e
}

// decodeProducers takes no bytes for no producers.
func decodeProducers(body []byte) (ps producers, err error) {
	if len(body) == 0 {
		return ps, nil
	}
	d := decoder{rest: body}
	for range d.count() {
		p := &producer{ProducerState: ProducerState{d.int(), int16(d.int()), int32(d.int()), int32(d.int()), d.int(), d.int()}}
		p.seenMs = d.int()
		for range d.count() {
			p.recent = append(p.recent, sentBatch{int32(d.int()), int32(d.int()), d.int(), d.int()})
		}
		ps.add(p)
		if p.TxnFirstOffset >= 0 {
			ps.open = append(ps.open, p.TxnFirstOffset)
		}
	}
	slices.Sort(ps.open)
	return ps, d.finish()
}

// Producers returns every producer that the log remembers, by id.
func (l *Log) Producers() []ProducerState {
	return l.producersWhere(func(*producer) bool { return true })
}

// TransactionalProducers returns, by id, those that have a transaction open or have ended one.
func (l *Log) TransactionalProducers() []ProducerState {
	return l.producersWhere(func(p *producer) bool { return p.TxnFirstOffset >= 0 || p.CoordinatorEpoch >= 0 })
}

func (l *Log) producersWhere(wanted func(*producer) bool) []ProducerState {
	all := []ProducerState{}
	l.mu.Lock()
	for _, p := range l.producers.byID {
		if wanted(p) {
			all = append(all, p.ProducerState)
		}
	}
	l.mu.Unlock()
	slices.SortFunc(all, func(a, b ProducerState) int { return cmp.Compare(a.ID, b.ID) })
	return all
}

// HasOpenTxns reports whether any producer is in a transaction.
func (l *Log) HasOpenTxns() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.producers.open) > 0
}

// Producer returns one producer, if the log remembers it.
func (l *Log) Producer(id int64) (ProducerState, bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if p := l.producers.byID[id]; p != nil {
		return p.ProducerState, true
	}
	return ProducerState{}, false
}
