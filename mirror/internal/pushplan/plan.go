package pushplan

import (
	"math"

	"github.com/kmirror/kmirror/protocol/batch"
)

const (
	// MaxMarkers bounds the markers of one step, which the target appends one by one.
	MaxMarkers = 1000
	// maxRecords bounds the records of a batch that is built here. Filler is so small that its bytes would not.
	maxRecords = 50_000
	// rawBytes is the size from which a batch is worth a request of its own. Smaller ones are merged.
	rawBytes = 32 << 10
	// lastEpoch is the highest producer epoch that Kafka gives out.
	lastEpoch = math.MaxInt16 - 1
)

// A Position is where a writer takes the target's log to end, and what it knows of its producer there.
type Position struct {
	Offset int64
	// Producer is what an append at Offset must carry.
	Producer batch.Producer
	// SpentEpoch is the highest epoch of Producer.ID that this writer has sent, whether or not it arrived.
	SpentEpoch int16
	// Unfenced is set until a step has succeeded, since markers that were sent earlier could still arrive.
	Unfenced bool
}

// Resume returns the position at the end of a target's log. Last is the log's last batch, or nil if that cannot be read. The push
// has had producerID since the log ended at producerFrom. Resume reports false if it needs a new producer id.
func Resume(end int64, last batch.Batch, producerID, producerFrom int64) (Position, bool) {
	p := Position{Offset: end, Producer: batch.Producer{ID: producerID}, Unfenced: true}
	switch {
	case producerID < 0:
		return p, false
	case last == nil || last.EndOffset() != end:
		return p, end == producerFrom
	case last.ProducerID() != producerID:
		return p, end == producerFrom
	}
	p.Producer.Epoch = last.ProducerEpoch()
	if !last.Control() {
		p.Producer.Sequence = (last.LastSequence() + 1) & math.MaxInt32
	}
	return p, true
}

// A Kind is what a Step does.
type Kind int8

// The kinds of Step.
const (
	// Read asks for the chunk at the position to be loaded.
	Read Kind = iota
	// Append produces Step.Batch.
	Append
	// Mark writes an ABORT marker at each of the step's offsets.
	Mark
	// NewProducer asks for a new producer id, since this one has no epoch left.
	NewProducer
)

// A Step fills the target's offsets from Offset up to End, if it is of the kind Append or Mark.
type Step struct {
	Kind        Kind
	Offset, End int64
	Batch       batch.Batch
	// Producer is that of the batch, or of the markers.
	Producer batch.Producer
	// LastRecord is the offset of the last record that is not filler, or None.
	LastRecord int64
}

// Sending returns p as it is from when s is sent, whatever comes of it.
func (p Position) Sending(s Step) Position {
	p.SpentEpoch = max(p.SpentEpoch, s.Producer.Epoch)
	return p
}

// After returns p once s is known to have filled its offsets.
func (p Position) After(s Step) Position {
	p = p.Sending(s)
	p.Offset = s.End
	p.Producer = s.Producer
	if s.Kind == Append {
		p.Producer.Sequence = int32((int64(s.Producer.Sequence) + s.End - s.Offset) & math.MaxInt32)
	} else {
		p.Unfenced = false
	}
	return p
}

// Rules say how a partition's gaps are filled. Every writer of the partition must have the same HeadEnd.
type Rules struct {
	// HeadEnd is where the log here starts, if the target's was empty and ended below that. The offsets below it get empty records,
	// which the driver then deletes.
	HeadEnd int64
	// FillerEnd is the offset below which gaps get tombstones, which the target's cleaner removes. From it on they get markers.
	FillerEnd int64
	// FillerCodec compresses the batches that are all filler.
	FillerCodec batch.Codec
	// MergeBytes is about the most that a batch which is built here holds, before compression.
	MergeBytes int
}

// A Planner turns a log into steps. The zero Planner has nothing loaded. It is for one goroutine.
type Planner struct {
	// batches are the committed data batches of the chunk that has all offsets from start up to end.
	batches    []batch.Batch
	start, end int64
	// decoded holds the records of the batch at decodedBase, since a sparse one takes many steps.
	decoded     []batch.Record
	decodedBase int64
	// head is a full batch of the filler below HeadEnd.
	head batch.Batch
}

// Load takes the chunk that was read at offset, and reports whether it reaches beyond that.
func (pl *Planner) Load(offset int64, c Chunk) bool {
	*pl = Planner{start: offset}
	var committed []batch.Batch
	committed, pl.end = c.Committed()
	for _, b := range committed {
		if holdsRecords(b) {
			pl.batches = append(pl.batches, b)
		}
	}
	return pl.end > offset
}

// Next returns what to send at a position. It fails only if a batch cannot be decoded.
func (pl *Planner) Next(at Position, rules Rules) (Step, error) {
	if at.Offset < rules.HeadEnd {
		return pl.fillHead(at, rules)
	}
	if at.Offset < pl.start || at.Offset >= pl.end {
		return Step{Kind: Read}, nil
	}
	pl.start = at.Offset
	for len(pl.batches) > 0 && pl.batches[0].EndOffset() <= at.Offset {
		pl.batches = pl.batches[1:]
	}
	if pl.goesRaw(0, at.Offset) {
		b := pl.batches[0]
		return appendStep(at, b.Reissue(at.Producer), b.LastOffset()), nil
	}
	next, err := pl.nextRecordOffset(at.Offset)
	switch {
	case err != nil:
		return Step{}, err
	case next == at.Offset || at.Offset < rules.FillerEnd-1:
		return pl.merge(at, rules)
	case at.Offset == rules.FillerEnd-1:
		return lastFiller(at)
	}
	return markStep(at, next), nil
}

func appendStep(at Position, b batch.Batch, lastRecord int64) Step {
	return Step{Kind: Append, Offset: at.Offset, End: at.Offset + int64(b.Count()), Batch: b, Producer: at.Producer, LastRecord: lastRecord}
}

// markStep fills a gap that ends at gapEnd. A first marker goes alone, so that late ones can push as few as possible out of the gap.
func markStep(at Position, gapEnd int64) Step {
	epoch := max(at.Producer.Epoch, at.SpentEpoch)
	if epoch >= lastEpoch {
		return Step{Kind: NewProducer}
	}
	count := min(gapEnd-at.Offset, MaxMarkers)
	if at.Unfenced {
		count = 1
	}
	producer := batch.Producer{ID: at.Producer.ID, Epoch: epoch + 1}
	return Step{Kind: Mark, Offset: at.Offset, End: at.Offset + count, Producer: producer, LastRecord: None}
}

// goesRaw reports whether the i-th batch is sent at offset with its records' bytes as they are.
func (pl *Planner) goesRaw(i int, offset int64) bool {
	if i >= len(pl.batches) {
		return false
	}
	b := pl.batches[i]
	_, hasHorizon := b.DeleteHorizon()
	if b.BaseOffset() != offset || b.Thinned() || b.LogAppendTime() || hasHorizon {
		return false
	}
	alone := i == 0 && (len(pl.batches) == 1 || pl.batches[1].BaseOffset() > b.EndOffset())
	return len(b) >= rawBytes || alone
}

// recordsFrom returns the records of the i-th batch that lie at offset or beyond.
func (pl *Planner) recordsFrom(i int, offset int64) ([]batch.Record, error) {
	b := pl.batches[i]
	if pl.decoded == nil || pl.decodedBase != b.BaseOffset() {
		var err error
		pl.decodedBase = b.BaseOffset()
		if pl.decoded, err = decode(b); err != nil {
			return nil, err
		}
	}
	return pl.decoded[firstAtOrAfter(pl.decoded, offset):], nil
}

// nextRecordOffset returns the offset of the first record at offset or beyond, or the chunk's end.
func (pl *Planner) nextRecordOffset(offset int64) (int64, error) {
	for i, b := range pl.batches {
		if !b.Thinned() {
			return max(offset, b.BaseOffset()), nil
		}
		records, err := pl.recordsFrom(i, offset)
		if err != nil {
			return 0, err
		}
		if len(records) > 0 {
			return records[0].Offset, nil
		}
	}
	return pl.end, nil
}
