package main

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/kmirror/kmirror/internal/sleep"
)

const (
	// warmUp is the longest that a contender copies before it is timed. A quick one is timed from a quarter of the way.
	warmUp       = 10 * time.Second
	pollInterval = 25 * time.Millisecond
)

func isJava(contender string) bool {
	return contender != "kmirror" && !strings.HasPrefix(contender, "bare")
}

func (b *bench) backlog(s shape, contenders []string) error {
	return b.alternate(s.topic, s, job{}, contenders)
}

func (b *bench) smallBatches() error {
	return b.backlog(shape{"small-batches", "uncompressed", 1000, 1000, 500, 0.5}, slices.DeleteFunc(slices.Clone(b.contenders), isJava))
}

func (b *bench) tlsBacklog() error {
	if b.kfake {
		b.say("skipping tls, which needs Apache Kafka")
		return nil
	}
	return b.alternate("lz4 over TLS", lz4Backlog(), job{tls: true}, slices.DeleteFunc(slices.Clone(b.contenders), isJava))
}

func (b *bench) replicatedBacklog() error {
	filled, err := b.load(lz4Backlog())
	if err != nil {
		return err
	}
	return b.timeCopy("lz4 to three replicas", "kmirror", job{backlog: filled, nodes: 3}, nil)
}

// alternate runs the contenders in turn, so that a change in the machine's load falls on all of them.
func (b *bench) alternate(name string, s shape, j job, contenders []string) (err error) {
	if j.backlog, err = b.load(s); err != nil {
		return err
	}
	for round := range b.rounds {
		for _, contender := range contenders {
			if isJava(contender) && (b.kfake || round != b.rounds/2) {
				continue
			}
			if err := b.timeCopy(name, contender, j, nil); err != nil {
				return fmt.Errorf("%s: %w", contender, err)
			}
		}
	}
	return nil
}

// timeCopy times one contender on one backlog. Our own copy is run to its end and checked against the source,
// after finished has had the chance to add figures.
func (b *bench) timeCopy(name, contender string, j job, finished func(figures)) error {
	var remove func()
	j.dir, remove = b.scratch(contender)
	defer remove()
	b.source.warm(j.topic)
	c, err := b.start(contender, j)
	defer c.stop()
	if err != nil {
		return err
	}
	reach := func(size int64, limit time.Duration) (at time.Time, copied int64, used usage, err error) {
		copied, err = b.awaitCopied(c, size, limit)
		return time.Now(), copied, usageOf(c.pids...), err
	}
	if _, _, _, err := reach(1, time.Hour); err != nil {
		return err
	}
	from, before, usedBefore, warmErr := reach(j.bytes/4, warmUp)
	if warmErr == nil && strings.HasPrefix(contender, "mm2") && j.target == nil {
		// It warms up for so long that memory touched before its start would be gone by now.
		if err := touchMemory(j); err != nil {
			return err
		}
		from, before, usedBefore, warmErr = reach(before, warmUp)
	}
	if before > j.bytes/2 {
		b.say("%s was half done before it could be timed; a larger --backlog-mb gives a better figure", contender)
	}
	to, after, used, err := reach(j.bytes, b.window)
	if err = errors.Join(warmErr, err); err != nil {
		return err
	}
	f := figures{}
	if size := float64(after - before); size > 0 {
		f[rate] = size / 1e6 / to.Sub(from).Seconds()
		f["CPU s/GB"] = (used.cpuSeconds - usedBefore.cpuSeconds) / (size / 1e9)
	}
	if c.check != nil {
		if _, _, used, err = reach(j.bytes, time.Hour); err != nil {
			return err
		}
		if finished != nil {
			finished(f)
		}
		if err := c.check(); err != nil {
			return fmt.Errorf("the copy is wrong: %w", err)
		}
	}
	f["MB peak resident"] = used.peakMB
	b.record(name, contender, f)
	return nil
}

// awaitCopied returns what has been copied once that is size bytes, or the limit has passed. Looking at many partitions takes CPU from
// the contender, so it sleeps for half of the time that seems to be left.
func (b *bench) awaitCopied(c *runningCopy, size int64, limit time.Duration) (int64, error) {
	began := time.Now()
	first := c.copied()
	copied := first
	for copied < size && time.Since(began) < limit {
		pause := pollInterval
		if copied > first {
			left := float64(time.Since(began)) * float64(size-copied) / float64(copied-first)
			pause = min(max(time.Duration(left/2), pollInterval/5), 10*pollInterval)
		}
		if !sleep.For(b.ctx, pause) || time.Since(began) > maxWait {
			return copied, errors.Join(fmt.Errorf("copied only %d of %d bytes", copied, size), b.ctx.Err())
		}
		copied = c.copied()
	}
	return copied, nil
}

// touchMemory fills and frees as much of the page cache as a copy is about to. A virtual machine gives memory that has been free for
// a few seconds back to its host, and whoever starts slowest would pay for getting it again.
func touchMemory(j job) error {
	f, err := os.CreateTemp(j.dir, "filler")
	if err != nil {
		return err
	}
	chunk := make([]byte, 1<<20)
	for left := j.bytes * int64(max(1, j.nodes)); left > 0 && err == nil; left -= int64(len(chunk)) {
		_, err = f.Write(chunk)
	}
	return errors.Join(err, f.Close(), os.Remove(f.Name()))
}
