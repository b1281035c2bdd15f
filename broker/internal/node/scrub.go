package node

import (
	"cmp"
	"context"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/storage"
)

const (
	// scrubPause is the longest time between checks of whether a scrub is due, and between saves of its progress.
	scrubPause = time.Minute
	// bytesPerLog is what opening a log's files counts for, so that many small logs are throttled too.
	bytesPerLog = 64 << 10
)

// ScrubStatus says how the scrub of a data directory is getting on.
type ScrubStatus struct {
	Bytes    int64     // Read since the broker started.
	Finished time.Time // When the last whole pass ended, or zero if none has.
}

type scrubs struct {
	mu     sync.Mutex
	status map[*storage.Dir]ScrubStatus
}

func (s *scrubs) update(dir *storage.Dir, change func(*ScrubStatus)) ScrubStatus {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.status == nil {
		s.status = map[*storage.Dir]ScrubStatus{}
	}
	status := s.status[dir]
	change(&status)
	s.status[dir] = status
	return status
}

// ScrubStatus reports on one of the node's directories.
func (n *Node) ScrubStatus(dir *storage.Dir) ScrubStatus {
	return n.scrubs.update(dir, func(*ScrubStatus) {})
}

// A scrubber reads every file of one data directory, again and again, to find damage before a reader does.
type scrubber struct {
	node     *Node
	dir      *storage.Dir
	limiter  *rate.Limiter
	progress storage.ScrubProgress
}

func (n *Node) runScrubs(ctx context.Context) {
	bytesPerSecond := n.config.Log.ScrubBytesPerSecond
	var wg sync.WaitGroup
	for _, dir := range n.dirs {
		s := scrubber{node: n, dir: dir, limiter: rate.NewLimiter(rate.Limit(bytesPerSecond), bytesPerLog), progress: dir.ScrubProgress()}
		wg.Go(func() { s.run(ctx, n.config.Log.ScrubInterval) })
	}
	wg.Wait()
}

func (s *scrubber) run(ctx context.Context, interval time.Duration) {
	for {
		s.node.scrubs.update(s.dir, func(status *ScrubStatus) { status.Finished = s.progress.Finished })
		if !sleep.For(ctx, min(interval, scrubPause)) {
			return
		}
		// A pass that seems to have begun in the future did so before the clock was set back.
		since := time.Since(s.progress.Began)
		if s.progress.Next.Topic != "" || since >= interval || since < 0 {
			s.pass(ctx)
		}
	}
}

func compareLogIDs(a, b storage.LogID) int {
	return cmp.Or(cmp.Compare(a.Topic, b.Topic), cmp.Compare(a.Partition, b.Partition))
}

// pass begins a pass, or goes on with one that a restart interrupted.
func (s *scrubber) pass(ctx context.Context) {
	if s.progress.Next.Topic == "" {
		s.progress.Began = time.Now()
	}
	defer s.save()
	saved := time.Now()
	pace := func(bytes int) error {
		s.node.scrubs.update(s.dir, func(status *ScrubStatus) { status.Bytes += int64(bytes) })
		return s.wait(ctx, bytes)
	}
	for _, id := range s.dir.List() {
		if compareLogIDs(id, s.progress.Next) < 0 {
			continue
		}
		s.progress.Next = id
		if time.Since(saved) > scrubPause {
			s.save()
			saved = time.Now()
		}
		if p, err := s.node.replicas.Partition(id.Topic, id.Partition); err == nil {
			p.Scrub(ctx, pace)
		}
		if s.wait(ctx, bytesPerLog) != nil {
			return
		}
	}
	if err := s.dir.Scrub(); err != nil {
		s.node.opts.Logger.Error("cannot scrub a data directory's own files", "dir", s.dir.Path(), "error", err)
	}
	if s.dir == s.node.dirs[0] {
		if err := s.node.quorum.Scrub(); err != nil {
			s.node.opts.Logger.Error("cannot scrub the metadata log", "error", err)
		}
	}
	s.progress.Next = storage.LogID{}
	s.progress.Finished = time.Now()
}

func (s *scrubber) wait(ctx context.Context, bytes int) error {
	for ; bytes > 0; bytes -= bytesPerLog {
		if err := s.limiter.WaitN(ctx, min(bytes, bytesPerLog)); err != nil {
			return err
		}
	}
	return nil
}

func (s *scrubber) save() {
	if err := s.dir.SaveScrubProgress(s.progress); err != nil {
		s.node.opts.Logger.Warn("cannot save how far the scrub has got", "dir", s.dir.Path(), "error", err)
	}
}
