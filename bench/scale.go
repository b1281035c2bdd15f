package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kmirror/kmirror/internal/process"
	"github.com/kmirror/kmirror/internal/rawlog"
)

const (
	topicPartitions = 100
	// maxScaleTurns bounds --rounds, since a turn at 100,000 partitions takes minutes.
	maxScaleTurns = 3
)

// scale mirrors very many small partitions from another kmirror, with few file descriptors.
func (b *bench) scale() error {
	b.closeSource()
	for _, partitions := range b.partitions {
		for range min(b.rounds, maxScaleTurns) {
			if err := b.scaleTurn(max(1, partitions/topicPartitions)); err != nil {
				return fmt.Errorf("%d partitions: %w", partitions, err)
			}
		}
	}
	return nil
}

func (b *bench) scaleTurn(topics int) error {
	dir, remove := b.scratch("scale")
	defer remove()
	name := fmt.Sprint(topics*topicPartitions, " partitions")
	limit, err := makeDirectories(filepath.Join(dir, "limit"), topics*topicPartitions)
	if err != nil {
		return err
	}
	b.record(name, "bare directories", figures{"s to make": limit.Seconds()})
	syscall.Sync()
	f, err := b.scaleTo(dir, topics)
	if err != nil {
		return fmt.Errorf("%w (so far: %s)", err, f)
	}
	for _, step := range []string{"to catch up", "to restart", "to fail over"} {
		f["times the limit "+step] = f["s "+step] / limit.Seconds()
	}
	b.record(name, "kmirror", f)
	return nil
}

// makeDirectories times the case's limit: a directory with one small file for each partition, on one thread and with no sync.
func makeDirectories(parent string, count int) (time.Duration, error) {
	err := os.Mkdir(parent, 0o700)
	contents := make([]byte, 1000)
	began := time.Now()
	for i := 0; i < count && err == nil; i++ {
		dir := filepath.Join(parent, fmt.Sprint("t-", i))
		if err = os.Mkdir(dir, 0o700); err == nil {
			err = os.WriteFile(filepath.Join(dir, "00000000000000000000.log"), contents, 0o600)
		}
	}
	return time.Since(began), err
}

type scaleRun struct {
	*bench
	from, to       *process.Cluster
	source, copied *kgo.Client
	topics         []string
	figures        figures
}

func (b *bench) scaleTo(dir string, topics int) (_ figures, err error) {
	r := &scaleRun{bench: b, figures: figures{}}
	if r.from, err = process.Start(b.ctx, process.Options{Dir: filepath.Join(dir, "source")}); err != nil {
		return nil, err
	}
	defer r.from.Close()
	fewFiles := []string{"sh", "-c", `ulimit -n 4096 && exec "$@"`, "sh"}
	if r.to, err = process.Start(b.ctx, process.Options{Dir: filepath.Join(dir, "copy"), Settings: b.settings, Prefix: fewFiles}); err != nil {
		return nil, err
	}
	defer r.to.Close()
	r.source, r.copied = newClient(r.from.Bootstrap()), newClient(r.to.Bootstrap())
	defer r.source.Close()
	defer r.copied.Close()
	for i := range topics {
		r.topics = append(r.topics, fmt.Sprintf("t-%05d", i))
	}
	for _, step := range []struct {
		timed string // The name of the figure for its duration, or empty for none.
		do    func() error
	}{
		{"", r.prepare},
		{"s to catch up", r.catchUp},
		{"", r.idle},
		{"", func() error { return r.busy(" among them") }},
		{"s --describe", r.describe},
		{"s to restart", r.restart},
		{"", r.check},
		{"s to fail over", r.failOver},
	} {
		start := time.Now()
		if err := step.do(); err != nil {
			return r.figures, err
		}
		if step.timed != "" {
			r.figures[step.timed] = time.Since(start).Seconds()
			b.say("%.1f %s", r.figures[step.timed], step.timed)
		}
		r.figures["MB peak resident"] = max(r.figures["MB peak resident"], usageOf(r.to.Nodes[0].PID()).peakMB)
	}
	return r.figures, nil
}

func (r *scaleRun) act(action, topic string) error {
	_, err := r.to.Mirrors(r.ctx, action, "--mirror", "bench", "--topic", topic, "--timeout", "10m")
	return err
}

func (r *scaleRun) prepare() error {
	if err := r.createTopic(r.source, "busy", 1, nil); err != nil {
		return err
	}
	if _, err := r.to.CreateMirror(r.ctx, "bench", map[string]string{"bootstrap.servers": r.from.Bootstrap()}); err != nil {
		return err
	}
	if err := errors.Join(r.act("--add", "busy"), r.busy(" alone")); err != nil {
		return err
	}
	r.say("filling %d topics of %d partitions", len(r.topics), topicPartitions)
	return r.fillEach(r.from.Bootstrap(), r.topics, topicPartitions, 1)
}

func (r *scaleRun) busy(where string) error {
	f, err := r.timeRecords(r.from.Bootstrap(), r.to.Bootstrap(), "busy", r.window/2)
	for name, value := range f {
		r.figures[name+" of a busy partition"+where] = value
	}
	return err
}

func (r *scaleRun) catchUp() error {
	err := r.act("--add", "t-.*")
	for _, topic := range r.topics {
		if err != nil {
			break
		}
		err = r.await(100*time.Millisecond, func() error {
			if n, err := records(r.ctx, r.copied, topic); n < topicPartitions {
				return errors.Join(err, fmt.Errorf("%s has %d records", topic, n))
			}
			return nil
		})
	}
	return err
}

// idle lasts for one default refresh interval, so that a round of sync is in it.
func (r *scaleRun) idle() error {
	time.Sleep(r.window / 4)
	period := r.window * 3 / 2
	before := usageOf(r.to.Nodes[0].PID())
	time.Sleep(period)
	r.figures["% of a core when idle"] = 100 * (usageOf(r.to.Nodes[0].PID()).cpuSeconds - before.cpuSeconds) / period.Seconds()
	return r.ctx.Err()
}

func (r *scaleRun) describe() error {
	out, err := r.to.Mirrors(r.ctx, "--describe")
	if n := strings.Count(out, " MIRRORING "); err == nil && n <= len(r.topics)*topicPartitions {
		return fmt.Errorf("only %d partitions are mirroring", n)
	}
	return err
}

// restart lasts from SIGTERM until every partition is mirroring again with no lag.
func (r *scaleRun) restart() error {
	start := time.Now()
	if err := errors.Join(r.to.Nodes[0].Stop(), r.to.Nodes[0].Start(r.ctx)); err != nil {
		return err
	}
	r.figures["s of it until it serves"] = time.Since(start).Seconds()
	for i := 0; i < len(r.topics); i += 50 { // A sample first, since describing them all over and over would take a core.
		if err := r.awaitNoLag(r.topics[i], topicPartitions); err != nil {
			return err
		}
	}
	return r.awaitNoLag("t-.*", len(r.topics)*topicPartitions)
}

func (r *scaleRun) awaitNoLag(topics string, partitions int) error {
	return r.await(250*time.Millisecond, func() error {
		out, err := r.to.Mirrors(r.ctx, "--describe", "--topic", topics)
		caughtUp := 0
		for line := range strings.Lines(out) {
			if f := strings.Fields(line); len(f) > 6 && f[5] == "0" && f[6] == "MIRRORING" {
				caughtUp++
			}
		}
		if err == nil && caughtUp < partitions {
			return fmt.Errorf("only %d partitions of %s are mirroring with no lag", caughtUp, topics)
		}
		return err
	})
}

func (r *scaleRun) check() (err error) {
	for _, topic := range r.topics {
		for p := int32(0); p < topicPartitions && err == nil; p++ {
			var size int64
			size, err = rawlog.Compare(rawlog.Files(r.from.Nodes[0].DataDir, topic, p), rawlog.Files(r.to.Nodes[0].DataDir, topic, p))
			if size == 0 {
				err = errors.Join(err, fmt.Errorf("%s-%d has nothing in common with the source", topic, p))
			}
		}
	}
	return err
}

func (r *scaleRun) failOver() error { return r.act("--remove", "t-.*") }
