package main

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/prometheus/procfs"
)

// usage is what some processes have used so far. It is zero where there is no /proc.
type usage struct {
	cpuSeconds float64
	peakMB     float64
	openFiles  int
}

func usageOf(pids ...int) (u usage) {
	for _, pid := range pids {
		if p, err := procfs.NewProc(pid); err == nil {
			stat, _ := p.Stat()
			status, _ := p.NewStatus()
			files, _ := p.FileDescriptorsLen()
			u.cpuSeconds += stat.CPUTime()
			u.peakMB += float64(status.VmHWM) / 1e6
			u.openFiles += files
		}
	}
	return u
}

// bytesIn is the size of the files under the paths that match a pattern, counting those whose names end in suffix.
// Files come and go while it looks, so it passes over errors.
func bytesIn(pattern, suffix string) (size int64) {
	roots, _ := filepath.Glob(pattern)
	for _, root := range roots {
		_ = filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && !entry.IsDir() && strings.HasSuffix(path, suffix) {
				if info, err := entry.Info(); err == nil {
					size += info.Size()
				}
			}
			return nil
		})
	}
	return size
}

// watchSegments returns what tells the size of a topic's segments. That lists their directories only now and then, since listing
// hundreds at every call would take from the contender a good part of a core.
func watchSegments(dataDir, topic string, partitions int) func() int64 {
	var names []string
	var listed time.Time
	return func() (size int64) {
		if len(names) < partitions || time.Since(listed) > time.Second {
			names, _ = filepath.Glob(filepath.Join(dataDir, topic+"-*", "*.log"))
			listed = time.Now()
		}
		for _, name := range names {
			if info, err := os.Stat(name); err == nil {
				size += info.Size()
			}
		}
		return size
	}
}
