package storage

// This file deals with logs whose directories went while the broker was stopped.

import (
	"fmt"

	"github.com/kmirror/kmirror/storage/vfs"
)

// KeepVanished makes one of the vanished logs count as a log on disk that does not open, so that no new log takes its
// offsets. It stays so, across restarts, until its directory is back, it is salvaged, or it is removed or disowned.
func (d *Dir) KeepVanished(id LogID) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if m, ok := d.vanished[id.key()]; ok && m.localID == id.LocalID {
		d.unopened[id.key()] = m
		delete(d.vanished, id.key())
		if d.kept == nil {
			d.kept = map[logKey]bool{}
		}
		d.kept[id.key()] = true
	}
}

// anyUnopenedOnDisk reports whether a log has files that this run has not recovered. It needs mu.
func (d *Dir) anyUnopenedOnDisk() bool {
	for k := range d.unopened {
		if !d.kept[k] {
			return true
		}
	}
	return false
}

func (r *recovery) vanishedError(m mark) error {
	const format = "%w: the directory %s, which held offsets below %d, is gone; stop the broker and put it back, or give its records up " +
		"by an unclean election or by creating the file %s (docs/storage.md)"
	return fmt.Errorf(format, ErrDamaged, r.path(""), max(m.highWatermark, m.synced), r.path(salvageName))
}

// salvageID gives a directory without an id file the one that the checkpoint knows of, if the operator has asked for that.
func (r *recovery) salvageID(m mark) error {
	cause := fmt.Errorf("%w: %s lacks the .id file for local id %016x", ErrDamaged, r.path(""), r.id.LocalID)
	if r.listing.incarnation != 0 || m.incarnation == 0 {
		return cause
	}
	if !r.listing.salvage {
		return r.cannotOpen(cause)
	}
	r.listing.localID = m.localID
	r.listing.incarnation = m.incarnation
	return vfs.WriteFile(r.dir.fs, r.path(fmt.Sprintf(idFormat, m.localID, m.incarnation)), nil)
}
