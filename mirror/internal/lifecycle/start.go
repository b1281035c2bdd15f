package lifecycle

// This file decides where a copy starts when the operator does not want all of the source's log.

import "github.com/kmirror/kmirror/mirror/internal/stored"

// Latest, in the place of a time, starts a copy at the source's end.
const Latest = -1

// A Start is mirror.start.offset.spec as it was when a topic was added. Nil stands for earliest.
type Start struct {
	Millis int64 `json:"millis"` // Or Latest.
	// Partitions is how many the topic had then. Any later one is copied whole, since all its records are new.
	Partitions int32          `json:"partitions"`
	Unknown    stored.Unknown `json:"-"`
}

// MustChooseStart reports whether a partition's Record.StartOffset is still to be chosen.
func (f Facts) MustChooseStart(partition int32) bool {
	start := f.Intent.Start
	return start != nil && partition < start.Partitions && !f.Record.Aligned && f.Record.StartOffset == 0
}

// WantedStart returns the offset from which a log of the source is to be copied. Source ends at its high watermark.
func (r Record) WantedStart(source Span) int64 {
	return max(source.Start, min(r.StartOffset, source.End))
}
