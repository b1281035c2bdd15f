package consistency

import (
	"slices"

	"github.com/kmirror/kmirror/protocol/batch"
)

// A Piece is one producer's transactional batches in one partition, up to their marker.
type Piece struct {
	Producer int64
	Epoch    int16
	// First <= Last are the base offsets of its first and last data batch.
	First, Last int64
	Marker      *Marker `json:",omitempty"` // Nil while the piece is open.
	// Offsets are what a piece of __consumer_offsets commits, in order.
	Offsets []Offset `json:",omitempty"`
}

// A Marker ends a Piece.
type Marker struct {
	Offset int64
	Epoch  int16
	Commit bool
	Millis int64 // By the clock of the source's leader.
}

// Commits reports whether the piece ends in a COMMIT.
func (p Piece) Commits() bool { return p.Marker != nil && p.Marker.Commit }

// Pieces gathers those of one partition from its batches. The zero value is ready.
type Pieces struct {
	open  map[int64]*Piece // By producer.
	ended []Piece          // Since the last Take, in order of their markers.
}

// Reopen notes a piece that was open before the first batch that is shown.
func (ps *Pieces) Reopen(producer int64, epoch int16, first int64) {
	if ps.open == nil {
		ps.open = map[int64]*Piece{}
	}
	ps.open[producer] = &Piece{Producer: producer, Epoch: epoch, First: first, Last: first}
}

// Note takes in the partition's next batch, which must be transactional. It returns the piece that the batch belongs to, which is
// valid until the next call. A marker that is repeated, or has no data, belongs to none.
func (ps *Pieces) Note(b batch.Batch) *Piece {
	producer := b.ProducerID()
	if !b.Control() {
		if ps.open[producer] == nil {
			ps.Reopen(producer, b.ProducerEpoch(), b.BaseOffset())
		}
		ps.open[producer].Last = b.BaseOffset()
		return ps.open[producer]
	}
	piece := ps.open[producer]
	marker, isMarker := b.Marker()
	if piece == nil || !isMarker {
		return nil
	}
	delete(ps.open, producer)
	piece.Marker = &Marker{Offset: b.BaseOffset(), Epoch: marker.ProducerEpoch, Commit: marker.Commit, Millis: b.MaxTimestamp()}
	ps.ended = append(ps.ended, *piece)
	return piece
}

// Ended counts the pieces that have ended since the last Take.
func (ps *Pieces) Ended() int { return len(ps.ended) }

// Forget drops the pieces that have ended.
func (ps *Pieces) Forget() { ps.ended = nil }

// Take returns the pieces that have ended since the last call, and then all that are open.
func (ps *Pieces) Take() []Piece {
	taken := ps.ended
	ps.ended = nil
	for _, open := range ps.open {
		piece := *open
		piece.Offsets = slices.Clip(piece.Offsets)
		taken = append(taken, piece)
	}
	return taken
}
