package storage

import (
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/kmirror/kmirror/storage/vfs"
)

const (
	baseDigits = 20
	tmpSuffix  = ".tmp"
)

// parseSegmentName recognizes the names of segments and their summaries.
func parseSegmentName(name string) (base int64, suffix string, ok bool) {
	if len(name) <= baseDigits {
		return 0, "", false
	}
	n, err := strconv.ParseUint(name[:baseDigits], 10, 63)
	suffix = name[baseDigits:]
	return int64(n), suffix, err == nil && (suffix == logSuffix || suffix == summarySuffix)
}

// A listing is the files in a log's directory.
type listing struct {
	localID     uint64
	incarnation int64 // 0 if the id file is missing.
	hasState    bool
	hasDamage   bool
	hasGaps     bool
	salvage     bool
	bases       []int64 // Of the segments, rising.
	summaries   []int64
	temporary   []string
	others      []string // The id file, and names that are not ours.
}

func listLog(fs vfs.FS, path string) (ls listing, err error) {
	entries, err := fs.ReadDir(path)
	for _, e := range entries {
		base, suffix, ok := parseSegmentName(e.Name)
		switch {
		case ok && suffix == logSuffix:
			ls.bases = append(ls.bases, base)
		case ok:
			ls.summaries = append(ls.summaries, base)
		case e.Name == stateName:
			ls.hasState = true
		case e.Name == damageName:
			ls.hasDamage = true
		case e.Name == gapsName:
			ls.hasGaps = true
		case e.Name == salvageName:
			ls.salvage = true
		case strings.HasSuffix(e.Name, tmpSuffix):
			ls.temporary = append(ls.temporary, e.Name)
		default:
			ls.others = append(ls.others, e.Name)
			ls.parseID(e.Name)
		}
	}
	return ls, err
}

func (ls *listing) parseID(name string) {
	stem, isID := strings.CutSuffix(name, ".id")
	id, incarnation, _ := strings.Cut(stem, "-")
	a, errA := strconv.ParseUint(id, 16, 64)
	b, errB := strconv.ParseUint(incarnation, 16, 63)
	if isID && errA == nil && errB == nil {
		ls.localID = a
		ls.incarnation = int64(b)
	}
}

// listMarked lists a log's directory. If the name of its id file is one byte away from what the checkpoint says, that
// is damage, since incarnations are random, and the name is put right.
func (d *Dir) listMarked(name string, m mark) (listing, error) {
	ls, err := listLog(d.fs, d.join(name))
	if err != nil || m.incarnation == 0 || ls.incarnation == m.incarnation && ls.localID == m.localID {
		return ls, err
	}
	want := fmt.Sprintf(idFormat, m.localID, m.incarnation)
	i := slices.IndexFunc(ls.others, func(name string) bool { return differsInOneByte(name, want) })
	if i < 0 {
		return ls, nil
	}
	damaged := filepath.Join(d.path, name, ls.others[i])
	d.logger.Warn("correcting the damaged name of an id file", "file", damaged, "name", want)
	ls.localID = m.localID
	ls.incarnation = m.incarnation
	if err := d.fs.Rename(damaged, filepath.Join(d.path, name, want)); !isFull(err) {
		return ls, err
	}
	return ls, nil
}

func differsInOneByte(a, b string) bool {
	if len(a) != len(b) {
		return false
	}
	differences := 0
	for i := range len(a) {
		if a[i] != b[i] {
			differences++
		}
	}
	return differences == 1
}

// leftovers names the files that belong to no segment of the log.
func (l *Log) leftovers(ls listing) []string {
	names := ls.temporary
	for suffix, bases := range map[string][]int64{logSuffix: ls.bases, summarySuffix: ls.summaries} {
		for _, base := range bases {
			if i := holding(l.segments, base); i == len(l.segments) || l.segments[i].base != base {
				names = append(names, segmentName(base, suffix))
			}
		}
	}
	return names
}

func (l *Log) removeLeftovers(ls listing) error {
	names := l.leftovers(ls)
	for _, name := range names {
		if err := l.dir.fs.RemoveAll(l.path(name)); err != nil {
			return err
		}
	}
	if len(names) == 0 {
		return nil
	}
	return l.dir.fs.SyncDir(l.path(""))
}
