package logmatch

// This file compares compacted logs. Their cleaners run at different times, so either may hold records that the other has dropped.
// That is harmless if each such record is a tombstone, was aborted, or has a later committed record of its key in either log.

import (
	"cmp"
	"context"
	"errors"
	"hash/maphash"
	"iter"
	"slices"

	"github.com/kmirror/kmirror/protocol/batch"
)

// maxLooks bounds how often CompareTables reads on, since a record that was dropped meanwhile has its successor beyond the logs' ends.
const maxLooks = 4

// A Stray is a record that one log holds and the other lacks, although no cleaner may have dropped it.
type Stray struct {
	Offset int64
	// Here is set if the local log holds it.
	Here bool
}

// Problem puts s in words.
func (s Stray) Problem() string {
	if s.Here {
		return "the source no longer has this record, and the tombstone or marker that removed it is not here"
	}
	return "the source has a record that is missing here, and no later record replaces it"
}

// Opener returns both logs as they are now.
type Opener func(ctx context.Context) (local, source Log, err error)

var errTooManyKeys = errors.New("too many keys")

// CompareTables returns a stray record, or nil if a consumer gets the same table from both logs once it has caught up. It keeps
// at most maxRecords in memory, and for more reads the logs several times, each for a share of the keys.
func CompareTables(ctx context.Context, open Opener, maxRecords int) (*Stray, error) {
	seed := maphash.MakeSeed()
	for shares, share := uint64(1), uint64(0); share < shares; {
		t := &tables{seed: seed, shares: shares, share: share, room: maxRecords, strays: map[uint64][]Stray{}, open: map[int64]*transaction{}}
		stray, err := t.compare(ctx, open)
		switch {
		case errors.Is(err, errTooManyKeys) && shares < 1<<10:
			shares *= 4
			share = 0
		case stray != nil || err != nil:
			return stray, err
		default:
			share++
		}
	}
	return nil, nil
}

// An entry is what matters of one record.
type entry struct {
	offset int64
	key    uint64 // A hash.
	// producer is that of its transaction, or None.
	producer  int64
	tombstone bool
	// marker is set if it ends that transaction, and commits if it does so with COMMIT.
	marker, commits bool
	// onlyHere and onlyThere say which log holds it, unless both do or one has not got that far.
	onlyHere, onlyThere bool
}

// A transaction is open in both logs, as far as they have been read.
type transaction struct {
	// entries are those that are strays, or that would end one.
	entries []entry
}

// tables is one pass over the keys whose hash is share, modulo shares.
type tables struct {
	seed          maphash.Seed
	shares, share uint64
	room          int // How many more strays and entries it may keep.

	strays map[uint64][]Stray // By key: the records that nothing has explained so far.
	open   map[int64]*transaction
}

func (t *tables) compare(ctx context.Context, open Opener) (*Stray, error) {
	local, source, err := open(ctx)
	from := max(local.Start, source.Start)
	shared := min(local.End, source.End)
	for look := 0; err == nil && look < maxLooks && from < max(local.End, source.End); look++ {
		if err := t.read(ctx, local, source, from, shared); err != nil {
			return nil, err
		}
		if len(t.suspects()) == 0 {
			return nil, nil
		}
		from = max(local.End, source.End)
		local, source, err = open(ctx)
	}
	if err != nil {
		return nil, err
	}
	for _, s := range t.suspects() { // A cleaner may have dropped one since, and then its tombstone before we got there.
		holder := source
		if s.Here {
			holder = local
		}
		if s.Offset < max(local.Start, source.Start) {
			continue
		}
		for e, err := range t.entries(ctx, holder, s.Offset) {
			if err != nil || e.offset == s.Offset {
				return &s, err
			}
			break
		}
	}
	return nil, nil
}

// suspects returns the strays so far, in order. A transaction that one cleaner has acted on has ended, so its marker is missing.
func (t *tables) suspects() (all []Stray) {
	for _, strays := range t.strays {
		all = append(all, strays...)
	}
	for _, txn := range t.open {
		if i := slices.IndexFunc(txn.entries, func(e entry) bool { return e.onlyHere }); i >= 0 {
			all = append(all, Stray{Offset: txn.entries[i].offset, Here: true})
		}
	}
	slices.SortFunc(all, func(a, b Stray) int { return cmp.Compare(a.Offset, b.Offset) })
	return all
}

// read takes in the records of both logs from an offset on. Only below shared does it matter which holds one.
func (t *tables) read(ctx context.Context, local, source Log, from, shared int64) error {
	nextOurs, stopOurs := iter.Pull2(t.entries(ctx, local, from))
	defer stopOurs()
	nextTheirs, stopTheirs := iter.Pull2(t.entries(ctx, source, from))
	defer stopTheirs()
	ours, errOurs, haveOurs := nextOurs()
	theirs, errTheirs, haveTheirs := nextTheirs()
	for haveOurs || haveTheirs {
		if err := cmp.Or(errOurs, errTheirs); err != nil {
			return err
		}
		here := haveOurs && (!haveTheirs || ours.offset <= theirs.offset)
		there := haveTheirs && (!haveOurs || theirs.offset <= ours.offset)
		var e entry
		if here {
			e = ours
			ours, errOurs, haveOurs = nextOurs()
		}
		if there {
			e = theirs
			theirs, errTheirs, haveTheirs = nextTheirs()
		}
		e.onlyHere = !there && e.offset < shared
		e.onlyThere = !here && e.offset < shared
		t.take(e)
		if t.room < 0 {
			return errTooManyKeys
		}
	}
	return nil
}

// entries yields a log's markers, and its records whose keys are in t's share. A cleaner drops a record without a key.
func (t *tables) entries(ctx context.Context, log Log, from int64) iter.Seq2[entry, error] {
	return func(yield func(entry, error) bool) {
		c := cursor{log: log, offset: max(from, log.Start)}
		for {
			b, err := c.peek(ctx)
			if err == nil && (b == nil || b.BaseOffset() >= log.End) {
				return
			}
			if err == nil {
				err = b.Check()
			}
			if err != nil {
				yield(entry{}, err)
				return
			}
			for r, err := range b.Records(batch.MaxDecompressed) {
				e, matters := t.entryOf(b, r)
				if (err != nil || matters && r.Offset >= c.offset) && !yield(e, err) {
					return
				}
			}
			c.offset = b.EndOffset()
		}
	}
}

func (t *tables) entryOf(b batch.Batch, r batch.Record) (e entry, matters bool) {
	e = entry{offset: r.Offset, key: maphash.Bytes(t.seed, r.Key), producer: None, tombstone: r.Value == nil}
	if b.Transactional() {
		e.producer = b.ProducerID()
	}
	if b.Control() {
		marker, isMarker := b.Marker()
		e.marker = true
		e.commits = marker.Commit
		return e, isMarker
	}
	return e, r.Key != nil && e.key%t.shares == t.share
}

func (t *tables) take(e entry) {
	if e.marker {
		t.end(e)
		return
	}
	oneSided := e.onlyHere || e.onlyThere
	if e.producer == None {
		t.supersede(e)
	} else if oneSided || len(t.strays[e.key]) > 0 {
		if t.open[e.producer] == nil {
			t.open[e.producer] = new(transaction)
		}
		t.open[e.producer].entries = append(t.open[e.producer].entries, e)
		t.room--
	}
	if oneSided && !e.tombstone {
		t.strays[e.key] = append(t.strays[e.key], Stray{Offset: e.offset, Here: e.onlyHere})
		t.room--
	}
}

// end takes in a marker.
func (t *tables) end(marker entry) {
	txn := t.open[marker.producer]
	if txn == nil {
		return
	}
	delete(t.open, marker.producer)
	t.room += len(txn.entries)
	for _, e := range txn.entries {
		if marker.commits {
			t.supersede(e)
		} else {
			t.explain(e.key, func(s Stray) bool { return s.Offset == e.offset })
		}
	}
}

// supersede takes in a committed record. A tombstone that this log lacks deletes nothing here.
func (t *tables) supersede(e entry) {
	missedHere := e.onlyThere && e.tombstone
	t.explain(e.key, func(s Stray) bool { return s.Offset < e.offset && (!s.Here || !missedHere) })
}

func (t *tables) explain(key uint64, explained func(Stray) bool) {
	before := len(t.strays[key])
	if before == 0 {
		return
	}
	left := slices.DeleteFunc(t.strays[key], explained)
	t.room += before - len(left)
	t.strays[key] = left
	if len(left) == 0 {
		delete(t.strays, key)
	}
}
