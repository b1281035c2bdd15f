// Package demo is kmirror demo: it mirrors a live source, kills it and fails over, all in one process.
// Both clusters listen on loopback, and keep their data in a temporary directory that is removed at the end.
package demo

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/spf13/pflag"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/mirror"
	"github.com/kmirror/kmirror/mirror/admin"
)

const (
	mirrorName = "dr"
	topic      = "orders"
	partitions = 3
	backlog    = 60_000
	// timeout bounds all the steps, on a machine that may be very busy.
	timeout = 2 * time.Minute
)

// Run runs the demo and returns its exit code.
func Run(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	flags := pflag.NewFlagSet("kmirror demo", pflag.ContinueOnError)
	keep := flags.Bool("keep", false, "afterwards, leave both clusters up until interrupted")
	flags.Usage = func() {
		fmt.Fprint(stdout, "Usage: kmirror demo [--keep]\n\nMirrors an embedded source, kills it and fails over.\n\n", flags.FlagUsages())
	}
	err := flags.Parse(args)
	if err == nil && flags.NArg() > 0 {
		err = fmt.Errorf("unexpected argument %q", flags.Arg(0))
	}
	if errors.Is(err, pflag.ErrHelp) {
		return 0
	}
	if err != nil {
		fmt.Fprintf(stderr, "Error: %v\nRun kmirror demo --help for usage.\n", err)
		return 2
	}
	d := &demo{out: stdout}
	if err = d.runSteps(ctx); err == nil && *keep {
		err = d.keep(ctx)
	}
	if err = errors.Join(err, d.close()); err != nil {
		fmt.Fprintln(stderr, "Error:", err)
		return 1
	}
	return 0
}

type demo struct {
	out         io.Writer
	dir         string
	source      *source
	destination *broker.Broker
	admin       *admin.Client
	client      *kgo.Client // Of the destination.

	cuts [partitions]int64 // The end offset, exclusive, of each partition's copy at the failover.
}

func (d *demo) say(format string, args ...any) { fmt.Fprintf(d.out, "   "+format+"\n", args...) }

// show prints the command that does what the demo is about to.
func (d *demo) show(action string) {
	d.say("$ bin/kafka-mirrors.sh --bootstrap-server %s %s", d.destination.Addr(), action)
}

func (d *demo) runSteps(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	for i, step := range []struct {
		title string
		run   func(context.Context) error
	}{
		{"Start a source with a live producer, and a kmirror destination", d.start},
		{"Mirror the topic", d.mirror},
		{"The copy is read-only", d.checkReadOnly},
		{"The source dies", d.kill},
		{"Fail over", d.failOver},
		{"Write to the destination, and check every offset", d.check},
	} {
		fmt.Fprintf(d.out, "%d. %s\n", i+1, step.title)
		if err := step.run(ctx); err != nil {
			return fmt.Errorf("step %d: %w", i+1, err)
		}
		fmt.Fprintln(d.out)
	}
	fmt.Fprintln(d.out, "The failover worked.")
	return nil
}

func (d *demo) start(ctx context.Context) (err error) {
	if d.dir, err = os.MkdirTemp("", "kmirror-demo-"); err != nil {
		return err
	}
	d.source = &source{dir: filepath.Join(d.dir, "source")}
	if err := d.source.start(ctx, backlog); err != nil {
		return err
	}
	d.destination, err = broker.Start(broker.Config{Settings: map[string]string{
		"listeners": "PLAINTEXT://127.0.0.1:0", "metrics.listener": "127.0.0.1:0", "log.dirs": filepath.Join(d.dir, "destination"),
	}}, mirror.New())
	if err != nil {
		return err
	}
	d.say("source       %s (kfake), with %d records in the %d partitions of %q", d.source.address, backlog, partitions, topic)
	d.say("destination  %s (kmirror)", d.destination.Addr())
	if d.admin, err = admin.New(admin.Config{Bootstrap: d.destination.Addr()}); err != nil {
		return err
	}
	d.client, err = newClient(d.destination.Addr())
	return err
}

func (d *demo) mirror(ctx context.Context) error {
	d.say("$ echo bootstrap.servers=%s > dr.properties", d.source.address)
	d.show("--create --mirror dr --mirror-config dr.properties")
	if _, err := d.admin.Create(ctx, mirrorName, map[string]string{"bootstrap.servers": d.source.address}, admin.CreateOptions{}); err != nil {
		return err
	}
	d.show("--add --mirror dr --topic orders")
	if _, err := d.admin.Add(ctx, mirrorName, []string{topic}, admin.AddOptions{}); err != nil {
		return err
	}
	d.show("--describe")
	for caughtUp := 0; caughtUp < 4; {
		description, err := d.admin.Describe(ctx, mirrorName)
		if err != nil {
			return err
		}
		var copied, lag int64
		var rpo time.Duration
		for _, p := range description.Partitions {
			copied += max(0, p.DestinationOffset)
			lag += max(0, p.Lag())
			rpo = max(rpo, p.RPO)
		}
		state := description.Partitions[0].State
		if copied < backlog {
			d.say("%-9v  %6d records copied", state, copied)
		} else {
			d.say("%-9v  %6d records copied, lag %d, RPO %v", state, copied, lag, rpo)
			caughtUp++
		}
		if !sleep.For(ctx, 300*time.Millisecond) {
			return ctx.Err()
		}
	}
	return nil
}

func (d *demo) checkReadOnly(ctx context.Context) error {
	err := d.client.ProduceSync(ctx, &kgo.Record{Topic: topic, Value: []byte("too early")}).FirstErr()
	if !errors.Is(err, kerr.PolicyViolation) {
		return errors.Join(errors.New("a write to the mirrored topic was not refused with POLICY_VIOLATION"), err)
	}
	d.say("A write is refused: %v", err)
	return nil
}

func (d *demo) kill(ctx context.Context) error {
	d.source.kill()
	for {
		description, err := d.admin.Describe(ctx, mirrorName)
		if err != nil {
			return err
		}
		if causes := description.Partitions[0].Causes; len(causes) > 0 {
			d.say("--describe now says: %s", causes[0].Message)
			return nil
		}
		if !sleep.For(ctx, 50*time.Millisecond) {
			return ctx.Err()
		}
	}
}

func (d *demo) failOver(ctx context.Context) error {
	d.show("--remove --mirror dr --topic orders")
	began := time.Now()
	result, err := d.admin.Remove(ctx, mirrorName, []string{topic}, admin.RemoveOptions{})
	if err != nil {
		return err
	}
	d.say("Writable after %v", time.Since(began).Round(time.Millisecond))
	for _, r := range result.Topics[0].Receipts {
		d.cuts[r.Partition] = r.LastMirroredOffset + 1
	}
	return nil
}

// check relies on the source's producer having put each record's own offset in its value.
func (d *demo) check(ctx context.Context) error {
	client, err := newClient(d.destination.Addr(), kgo.ConsumeTopics(topic))
	if err != nil {
		return err
	}
	defer client.Close()
	for p, cut := range d.cuts {
		r, err := client.ProduceSync(ctx, order(int32(p), cut)).First()
		if err != nil {
			return err
		}
		d.say("%s-%d: the last mirrored offset is %d, and the first new write got offset %d", topic, p, cut-1, r.Offset)
	}
	var next [partitions]int64
	total := 0
	for done := 0; done < partitions; {
		fetches := client.PollFetches(ctx)
		if err := fetches.Err(); err != nil {
			return err
		}
		for r := range fetches.RecordsAll() {
			if want := order(r.Partition, next[r.Partition]); r.Offset != next[r.Partition] || string(r.Value) != string(want.Value) {
				return fmt.Errorf("offset %d of partition %d holds %s, where %s is due", r.Offset, r.Partition, r.Value, want.Value)
			}
			next[r.Partition] = r.Offset + 1
			total++
			if r.Offset == d.cuts[r.Partition] {
				done++
			}
		}
	}
	d.say("Read %d records back: each is at the offset that it was written for, with no gap or duplicate", total)
	return nil
}

// keep brings the source back, and waits for an interrupt.
func (d *demo) keep(ctx context.Context) error {
	if err := d.source.start(ctx, 0); err != nil {
		return err
	}
	fmt.Fprintf(d.out, "\nThe source is back at %s, with its producer. To mirror it again, cutting what was written here:\n", d.source.address)
	d.show("--add --mirror dr --topic orders --truncate")
	d.show("--describe --watch")
	fmt.Fprintf(d.out, "The status page is at http://%s/\n", d.destination.MetricsAddr())
	fmt.Fprintln(d.out, "Press Ctrl-C to stop both clusters and delete their data.")
	<-ctx.Done()
	return nil
}

func (d *demo) close() (err error) {
	if d.client != nil {
		d.client.Close()
	}
	if d.destination != nil {
		err = d.destination.Close()
	}
	if d.source != nil {
		d.source.kill()
	}
	return errors.Join(err, os.RemoveAll(d.dir))
}
