package pushplan

import (
	"context"
	"fmt"
	"hash/fnv"

	"github.com/kmirror/kmirror/protocol/batch"
)

// This file decides whether a push can go on from what a target holds already.

const (
	// enoughCommon is how many records in a row both logs must hold before their history below those is taken to be the same.
	enoughCommon = 16
	// maxKeys bounds the keys of a compacted partition that are looked for here, at about 40 bytes each.
	maxKeys = 20_000_000
)

// A Prefix says how a target's log stands to ours.
type Prefix struct {
	// Conflict is why a push cannot go on from the target's end, or "" if it can.
	Conflict string
	// From is the offset from which the target's log is not known to be ours, and Lacking counts its records that we lack. They are
	// set only with Conflict.
	From, Lacking int64
	// LastCommon is the offset of the last record that both hold, or None.
	LastCommon int64
}

// FindPrefix compares the end of the target's log with ours, as far back as it takes. Below trusted, the logs are known by an earlier
// mirror's account to have had the same history.
func FindPrefix(ctx context.Context, ours, theirs Log, compacted bool, trusted int64) (Prefix, error) {
	conflict := func(from, lacking int64, format string, args ...any) (Prefix, error) {
		return Prefix{Conflict: fmt.Sprintf(format, args...), From: from, Lacking: lacking, LastCommon: None}, nil
	}
	switch {
	case theirs.Start == theirs.End && theirs.End > ours.Start:
		return conflict(theirs.End, 0, "the target's log is empty and starts at offset %d, above ours at %d", theirs.End, ours.Start)
	case theirs.Start == theirs.End:
		return Prefix{LastCommon: None}, nil
	case theirs.End < ours.Start:
		const format = "the target's log ends at offset %d, below our start at %d"
		return conflict(theirs.Start, theirs.End-theirs.Start, format, theirs.End, ours.Start)
	}
	c, err := compareEnds(ctx, ours, theirs, CompareOptions{Compacted: compacted, Trusted: trusted, Count: true})
	switch {
	case err != nil:
		return Prefix{}, err
	case c.Differs != None:
		return conflict(c.Differs, c.Lacking, "at offset %d: %s", c.Differs, c.Problem)
	case theirs.End > ours.End:
		return conflict(ours.End, 0, "the target's log goes on to offset %d, beyond our end at %d", theirs.End, ours.End)
	case c.Common == 0 && theirs.Start < ours.Start && trusted < ours.Start:
		return conflict(theirs.Start, ours.Start-theirs.Start, "the logs have no record in common, so nothing shows that they agree")
	case c.Common == 0 && theirs.Start > ours.Start && trusted < theirs.Start:
		return conflict(theirs.Start, 0, "the target's log has no record, and starts at offset %d, above ours at %d", theirs.Start, ours.Start)
	}
	return Prefix{LastCommon: c.LastCommon}, nil
}

// compareEnds compares ever more of the logs, until that begins with enough records in common or nothing is left.
func compareEnds(ctx context.Context, ours, theirs Log, options CompareOptions) (Comparison, error) {
	lowest := max(ours.Start, theirs.Start)
	for back := int64(4 * enoughCommon); ; back *= 8 {
		from, err := ours.Rewind(ctx, max(lowest, min(ours.End, theirs.End)-back))
		if err != nil {
			return Comparison{}, err
		}
		from = max(lowest, from)
		c, err := Compare(ctx, ours, theirs, from, options)
		if err != nil || from == lowest || c.Common >= enoughCommon {
			return c, err
		}
	}
}

// FindDeletedKeys is FindPrefix for the keys of a compacted partition. It finds those that have a value on the target and no record
// here: their tombstones have been dropped here, so no push would delete them there. It reads both logs whole.
func FindDeletedKeys(ctx context.Context, ours, theirs Log) (Prefix, error) {
	hash := func(key []byte) (sum [16]byte) {
		h := fnv.New128a()
		_, _ = h.Write(key) // A hash takes every write.
		h.Sum(sum[:0])
		return sum
	}
	live := map[[16]byte]bool{}
	err := theirs.Records(ctx, ours.Start, func(r batch.Record) bool {
		if r.Value == nil {
			delete(live, hash(r.Key))
		} else {
			live[hash(r.Key)] = true
		}
		return len(live) <= maxKeys
	})
	if len(live) > maxKeys {
		const format = "tombstones may have been dropped here, and the target has over %d keys to look for"
		return Prefix{Conflict: fmt.Sprintf(format, maxKeys), From: theirs.Start}, nil
	}
	if err == nil && len(live) > 0 {
		err = ours.Records(ctx, ours.Start, func(r batch.Record) bool {
			delete(live, hash(r.Key))
			return len(live) > 0
		})
	}
	if err != nil || len(live) == 0 {
		return Prefix{}, err
	}
	const conflict = "the target has keys that have been deleted here, and compaction has dropped their tombstones"
	return Prefix{Conflict: conflict, From: theirs.Start, Lacking: int64(len(live))}, nil
}

// EndsAgree reports whether two logs that were once known to be the same up to the end of theirs still end in the same records.
func EndsAgree(ctx context.Context, ours, theirs Log, compacted bool) (bool, error) {
	c, err := compareEnds(ctx, ours, theirs, CompareOptions{Compacted: compacted, Trusted: theirs.End})
	return c.Differs == None, err
}
