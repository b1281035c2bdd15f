package lifecycle

import (
	"reflect"

	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// A Packed is a Record in a sixth of the memory, if it has only what most have. It is for keeping one for each partition.
// The zero Packed holds the zero Record.
type Packed struct {
	addEpoch, revision, sinceMillis, request  int64
	sourceOffset, caughtUpMillis, wholeMillis int64
	partition, leaderEpoch, sourceEpoch       int32
	state                                     mirrormsg.State
	aligned, compacted                        bool

	failover *packedFailover // Nil before the first.
	rest     *Record         // Has all other fields. Nil if they are zero.
}

type packedFailover struct {
	stoppedMillis int64
	receipt       Receipt
	stopEpoch     int32
}

// move returns a field's value, and leaves it zero.
func move[T any](field *T) (value T) {
	value, *field = *field, value
	return value
}

// Pack returns r in its small form, which shares r's slices.
func (r Record) Pack() Packed {
	p := Packed{
		addEpoch:       move(&r.AddEpoch),
		revision:       move(&r.Revision),
		sinceMillis:    move(&r.SinceMillis),
		request:        move(&r.Request),
		sourceOffset:   move(&r.SourceOffset),
		caughtUpMillis: move(&r.CaughtUpMillis),
		wholeMillis:    move(&r.WholeMillis),
		partition:      move(&r.Partition),
		leaderEpoch:    move(&r.LeaderEpoch),
		sourceEpoch:    move(&r.SourceEpoch),
		state:          move(&r.State),
		aligned:        move(&r.Aligned),
		compacted:      move(&r.Compacted),
	}
	if r.StoppedMillis != 0 {
		p.failover = &packedFailover{stoppedMillis: move(&r.StoppedMillis), receipt: move(&r.Receipt), stopEpoch: move(&r.StopEpoch)}
	}
	if r.Receipt == (Receipt{Partition: p.partition}) {
		r.Receipt = Receipt{}
	}
	if r.hasRest() {
		p.rest = new(r)
	}
	return p
}

// hasRest reports whether any field is set that Pack may have left. A new field of Record belongs here.
func (r *Record) hasRest() bool {
	lists := len(r.Causes) + len(r.LostRanges) + len(r.Cuts) + len(r.Groups)
	ofCopy := r.Emptied || r.StartOffset != 0 || r.Rewrites != 0 || r.DoubtMillis != 0 || r.ConfirmedBelow != 0
	ofRepair := r.Replacement != (Replacement{}) || !reflect.ValueOf(&r.Superseded).Elem().IsZero()
	ofFailover := r.Receipt != (Receipt{}) || r.StopEpoch != 0 || !reflect.ValueOf(&r.Rollback).Elem().IsZero()
	return lists > 0 || ofCopy || ofRepair || ofFailover || r.Push != (PushProgress{}) || r.Unknown != ""
}

// Unpack reverses Record.Pack, except that a receipt always names the record's partition.
func (p *Packed) Unpack() (r Record) {
	if p.rest != nil {
		r = *p.rest
	}
	r.AddEpoch = p.addEpoch
	r.Revision = p.revision
	r.SinceMillis = p.sinceMillis
	r.Request = p.request
	r.SourceOffset = p.sourceOffset
	r.CaughtUpMillis = p.caughtUpMillis
	r.WholeMillis = p.wholeMillis
	r.Partition = p.partition
	r.LeaderEpoch = p.leaderEpoch
	r.SourceEpoch = p.sourceEpoch
	r.State = p.state
	r.Aligned = p.aligned
	r.Compacted = p.compacted
	if f := p.failover; f != nil {
		r.StoppedMillis = f.stoppedMillis
		r.Receipt = f.receipt
		r.StopEpoch = f.stopEpoch
	}
	r.Receipt.Partition = p.partition
	return r
}

// State is the record's.
func (p *Packed) State() mirrormsg.State { return p.state }

// Partition is the record's.
func (p *Packed) Partition() int32 { return p.partition }
