package storage

import (
	"time"
)

const scrubName = "scrub"

// ScrubProgress is how far the scrub of a directory has got. It is kept so that restarts neither repeat nor put off a pass.
type ScrubProgress struct {
	Began    time.Time // When the latest pass began, or zero if none has.
	Finished time.Time // When the last whole pass ended, or zero if none has.
	Next     LogID     // Where the latest pass goes on. Its Topic is empty if that has ended.
}

// ScrubProgress returns what SaveScrubProgress last saved. If that is missing or damaged, it says that no pass has begun.
func (d *Dir) ScrubProgress() ScrubProgress {
	body, err := loadSection(d.fs, d.join(scrubName), 0, 0)
	dec := decoder{rest: body}
	var p ScrubProgress
	for _, at := range []*time.Time{&p.Began, &p.Finished} {
		if ms := dec.int(); ms > 0 {
			*at = time.UnixMilli(ms)
		}
	}
	p.Next.Topic = string(dec.bytes())
	p.Next.Partition = int32(dec.int())
	if err != nil || dec.finish() != nil {
		return ScrubProgress{}
	}
	return p
}

// SaveScrubProgress durably records p.
func (d *Dir) SaveScrubProgress(p ScrubProgress) error {
	var e encoder
	e.ints(p.Began.UnixMilli(), p.Finished.UnixMilli())
	e.bytes([]byte(p.Next.Topic))
	e.ints(int64(p.Next.Partition))
	return d.replaceFile(d.join(scrubName), appendSection(nil, e, 0))
}

// CheckpointedEnd is how far a log that has not been opened reached at the last checkpoint, or 0 if that is not known.
func (d *Dir) CheckpointedEnd(id LogID) int64 {
	d.mu.Lock()
	defer d.mu.Unlock()
	m := d.unopened[id.key()]
	return max(m.highWatermark, m.synced)
}
