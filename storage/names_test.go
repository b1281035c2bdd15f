package storage

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/storage/vfs"
)

// noticers are the ways in which an open log comes to look at its files.
var noticers = map[string]func(t *testing.T, l *Log) error{
	"scrub":  func(t *testing.T, l *Log) error { return l.Scrub(t.Context(), nil) },
	"check":  func(_ *testing.T, l *Log) error { return l.CheckFiles() },
	"sync":   func(_ *testing.T, l *Log) error { return l.Sync() },
	"syncs":  func(_ *testing.T, l *Log) error { return l.dir.Sync() },
	"upkeep": func(_ *testing.T, l *Log) error { return l.Upkeep(t0.Add(nameCheckInterval)) },
	"close":  func(_ *testing.T, l *Log) error { return l.dir.Close() },
}

// startTrimmed returns a log with a state file and two open segments, and a twin that has one more batch.
func startTrimmed(t *testing.T, fs vfs.FS, path string) (l, twin *Log) {
	cfg := Config{SegmentBytes: 300}
	d, err := OpenDir(fs, path, DirOptions{ReserveBytes: 1 << 16})
	must(t, err)
	l, err = d.Open(testID, cfg)
	must(t, err)
	twin = openLog(t, vfs.NewMem(), cfg)
	for _, log := range []*Log{l, twin} {
		put(t, log, plain("a=1"), plain("b=1"), plain("c=1"), plain("d=1"), plain("e=1"), plain("f=1"))
		must(t, errors.Join(log.AdvanceStart(1), log.Upkeep(t0), log.Sync()))
	}
	put(t, twin, plain("g=1"))
	return l, twin
}

func TestFilesThatLoseTheirNamesWhileOpenAreWrittenBack(t *testing.T) {
	last := segmentName(4, logSuffix)
	for name, spoil := range map[string]func(l *Log) error{
		"a deleted segment":   func(l *Log) error { return os.Remove(l.path(last)) },
		"a deleted directory": func(l *Log) error { return os.RemoveAll(l.path("")) },
		"a renamed directory": func(l *Log) error { return os.Rename(l.path(""), l.dir.join("elsewhere")) },
		"a replaced segment": func(l *Log) error {
			return errors.Join(os.Remove(l.path(last)), os.WriteFile(l.path(last), make([]byte, 999), 0o600))
		},
		"another log's directory": func(l *Log) error {
			id := l.path(fmt.Sprintf(idFormat, 1, 1))
			return errors.Join(os.RemoveAll(l.path("")), os.Mkdir(l.path(""), 0o700), os.WriteFile(id, nil, 0o600))
		},
	} {
		for how, notice := range noticers {
			t.Run(name+", "+how, func(t *testing.T) {
				l, twin := startTrimmed(t, vfs.OS(), t.TempDir())
				defer l.dir.Close()
				must(t, spoil(l))
				put(t, l, plain("g=1"))
				must(t, notice(t, l))
				equal(t, "damage", l.Damage(), nil)
				if how != "close" {
					put(t, l, plain("h=1"))
					put(t, twin, plain("h=1"))
				}

				copied := t.TempDir() // What the death of the process leaves.
				must(t, os.CopyFS(copied, os.DirFS(l.dir.path)))
				d, err := OpenDir(vfs.OS(), copied, DirOptions{ReserveBytes: 1 << 16})
				must(t, err)
				defer d.Close()
				l, err = d.Open(testID, Config{})
				must(t, err)
				checkEqual(t, l, twin)
			})
		}
	}
}

func TestSmallFilesThatGoWhileALogIsOpenAreWrittenAgain(t *testing.T) {
	for _, how := range []string{"scrub", "check", "upkeep", "close"} {
		mem := vfs.NewMem()
		l, twin := startTrimmed(t, mem, dataDir)
		must(t, errors.Join(mem.RemoveAll(l.path(stateName)), mem.RemoveAll(l.path(l.idName()))))
		put(t, l, plain("g=1"))
		must(t, noticers[how](t, l))
		checkEqual(prefixed{t, how}, openLog(t, mem.Clone(), Config{}), twin)
	}

	mem := vfs.NewMem()
	l, _ := startTrimmed(t, mem, dataDir)
	older, err := vfs.ReadFile(mem, l.path(stateName))
	must(t, errors.Join(err, l.AdvanceStart(2), vfs.WriteFile(mem, l.path(stateName), older), l.CheckFiles()))
	equal(t, "start after an older state was put back", openLog(t, mem.Clone(), Config{}).Offsets().Start, 2)
}

func TestBytesThatGoWhileALogIsOpenAreDamage(t *testing.T) {
	for how, notice := range noticers {
		for _, loss := range []string{"shortened", "deleted while closed"} {
			c := prefixed{t, loss + ", " + how}
			mem := vfs.NewMem()
			l, twin := startTrimmed(t, mem, dataDir)
			if loss == "shortened" {
				must(c, shorten(mem, l.segments[1].file.path, 130))
			} else {
				l.segments[0].file.reopen()
				must(c, mem.RemoveAll(l.path("")))
			}
			put(c, l, plain("g=1"))
			must(c, notice(t, l))
			equal(c, "ranges", len(l.Damage()), 1)
			l = restart(c, l)
			mendAll(c, l, twin)
			checkEqual(c, restart(c, l), twin)
		}
	}
}

func TestASyncFailsForRecordsThatWentWithTheirFile(t *testing.T) {
	mem := vfs.NewMem()
	l, twin := startTrimmed(t, mem, dataDir)
	must(t, mem.RemoveAll(l.segments[1].file.path))
	put(t, l, plain("g=1"))
	l.dir.files.closeIdle()
	errorIs(t, l.Sync(), ErrDamaged)
	equal(t, "synced", l.Synced(), 6)
	must(t, l.Revive())
	mendAll(t, l, twin)
	checkEqual(t, restart(t, l), twin)
}

func TestARescueThatFailsAcknowledgesNothingAndIsRepeated(t *testing.T) {
	for _, cause := range []error{syscall.ENOSPC, syscall.EIO} {
		for n, failed := 0, true; failed; n++ {
			c := prefixed{t, fmt.Sprintf("%q from operation %d on", cause, n)}
			mem := vfs.NewMem()
			fs := vfs.NewFaulty(mem)
			l, twin := startTrimmed(t, fs, dataDir)
			must(c, mem.RemoveAll(l.path("")))
			put(c, l, plain("g=1"))
			spared := n
			fs.Inject(func(op vfs.Op, _ string) error {
				if op != vfs.OpRead {
					spared--
				}
				if op != vfs.OpRead && spared < 0 {
					return cause
				}
				return nil
			})
			failed = l.Sync() != nil
			fs.Inject(nil)
			equal(c, "synced", l.Synced() == 7, !failed)
			l.dir.files.closeIdle()
			must(c, l.Revive())
			checkEqual(c, openLog(c, mem.CrashClone(uint64(n)), Config{}), twin)
		}
	}
}

func TestAVanishedLogThatIsKeptOpensOnlyOnceItIsBackOrGivenUp(t *testing.T) {
	sound, segment := threeSegments(t)
	dir := filepath.Dir(segment(0))
	must(t, sound.Rename(dir, "/elsewhere"))
	open := func(fs vfs.FS) (*Dir, *Log, error) {
		d := openDir(t, fs)
		d.KeepVanished(testID)
		d.ForgetVanished()
		l, err := d.Open(testID, Config{})
		return d, l, err
	}
	equal(t, "clean", openDir(t, sound.Clone()).WasClean(), true)
	for range 2 {
		d, _, err := open(sound)
		errorIs(t, err, ErrDamaged, kerr.KafkaStorageError)
		errorHolds(t, err, dir, "below 6", salvageName)
		must(t, d.Close())
	}

	back := sound.Clone()
	must(t, back.Rename("/elsewhere", dir))
	_, l, err := open(back)
	must(t, err)
	equal(t, "put back", len(readAll(t, l)), 6)

	salvaged := sound.Clone()
	must(t, errors.Join(salvaged.Mkdir(dir), vfs.WriteFile(salvaged, filepath.Join(dir, salvageName), nil)))
	_, l, err = open(salvaged)
	must(t, err)
	put(t, l, plain("g=1"))
	must(t, l.Upkeep(t0.Add(time.Hour)))
	equal(t, "salvaged", contents(t, restart(t, l)), "6:g=1")

	for _, giveUp := range []func(*Dir) error{
		func(d *Dir) error { return d.Remove(testID) },
		func(d *Dir) error { return d.Disown(testID, "a test") },
	} {
		fs := sound.Clone()
		d, _, _ := open(fs)
		must(t, errors.Join(giveUp(d), d.Close()))
		_, l, err = open(fs)
		must(t, err)
		equal(t, "end once given up", l.Offsets().End, 0)
	}
}
