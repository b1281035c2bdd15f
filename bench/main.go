// Command bench measures kmirror beside its peers, on this machine and in one run. docs/performance.md has the
// method and the figures. Every server that it uses is one that it starts, on loopback or in a network namespace of its own.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/pflag"
)

// options are the flags, which parse describes.
type options struct {
	cases, contenders []string
	linkCases         []string
	out               string
	backlogMB         int
	rounds            int
	startOffset       int64
	window            time.Duration
	partitions        []int
	duration          time.Duration
	kfake             bool
	settings          map[string]string
	inside            string // The network namespace across the link, in the copy of us that runs beside the source.
}

// A bench is one run.
type bench struct {
	options
	ctx     context.Context
	dir     string
	log     io.Writer
	started time.Time
	source  *source // Started at first use.
	results []result
}

type benchCase struct {
	name string
	run  func(*bench) error
}

func cases() []benchCase {
	return []benchCase{
		{"lz4", func(b *bench) error { return b.backlog(lz4Backlog(), b.contenders) }},
		{"uncompressed", func(b *bench) error {
			return b.backlog(shape{"uncompressed", "uncompressed", 1000, largeBatches, 16, 1}, b.contenders)
		}},
		{"small", func(b *bench) error {
			return b.backlog(shape{"small", "zstd", 100, largeBatches, 16, 0.25}, b.contenders)
		}},
		{"small-batches", (*bench).smallBatches},
		{"tls", (*bench).tlsBacklog},
		{"replicas", (*bench).replicatedBacklog},
		{"latency", (*bench).latency},
		{"recovery", (*bench).recovery},
		{"rollback", (*bench).rollback},
		withKafka("broker", func(b *bench) error { return b.ordinaryBrokers("ordinary broker", 1) }),
		withKafka("three-brokers", func(b *bench) error { return b.ordinaryBrokers("three replicas at acks=all", 3) }),
		withKafka("push", (*bench).pushBacklog),
		withKafka("push-transactions", (*bench).pushTransactions),
		withKafka("push-start", (*bench).pushFromHighOffset),
		{"scale", (*bench).scale},
		{"longlink", (*bench).longLink},
		{"soak", (*bench).soak},
	}
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, os.Args[1:], os.Stdout, os.Stderr)
	stop()
	if err != nil && !errors.Is(err, pflag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func parse(args []string, stderr io.Writer) (o options, err error) {
	var names []string
	for _, c := range cases() {
		names = append(names, c.name)
	}
	f := pflag.NewFlagSet("bench", pflag.ContinueOnError)
	f.SetOutput(stderr)
	f.StringSliceVar(&o.cases, "cases", names[:len(names)-1], "what to measure; soak is one more")
	var linkNames []string
	for _, c := range linkCases() {
		linkNames = append(linkNames, c.name)
	}
	f.StringSliceVar(&o.linkCases, "link-cases", linkNames, "what longlink measures")
	f.StringSliceVar(&o.contenders, "contenders", contenderNames(), "who copies the backlogs")
	f.StringVar(&o.out, "out", "bench-results", "the directory for results.json and chart.svg")
	f.IntVar(&o.backlogMB, "backlog-mb", 2000, "the stored size of a backlog; the small-record one is a quarter, and some are half")
	f.IntVar(&o.rounds, "rounds", 5, "how often kmirror and the bare copies take turns; Java contenders take one, and scale at most three")
	f.Int64Var(&o.startOffset, "start-offset", 1e9, "where the log of the push-start case begins")
	f.DurationVar(&o.window, "window", 20*time.Second, "the longest that a rate or a latency is measured for")
	f.IntSliceVar(&o.partitions, "partitions", []int{100_000}, "the sizes of the scale case, in topics of 100 partitions")
	f.DurationVar(&o.duration, "duration", 7*24*time.Hour, "how long the soak runs; giving it alone picks that case")
	f.BoolVar(&o.kfake, "kfake", false, "use kfake as the source, and no Java; implied if there is no java on the PATH")
	f.StringToStringVar(&o.settings, "settings", nil,
		"settings for the kmirror that copies, such as metrics.pprof.enable=true; the default is none")
	f.StringVar(&o.inside, "inside", "", "")
	_ = f.MarkHidden("inside")
	// Go's own tools spell a flag with one dash, and so do their users.
	args = slices.Clone(args)
	for i, arg := range args {
		if name, _, _ := strings.Cut(strings.TrimPrefix(arg, "-"), "="); strings.HasPrefix(arg, "-") && f.Lookup(name) != nil {
			args[i] = "-" + arg
		}
	}
	if err := f.Parse(args); err != nil {
		return o, err
	}
	if f.Changed("duration") && !f.Changed("cases") {
		o.cases = []string{"soak"}
	}
	if _, err := exec.LookPath("java"); err != nil {
		o.kfake = true
	}
	for _, list := range [][2][]string{{o.cases, names}, {o.linkCases, linkNames}, {o.contenders, contenderNames()}} {
		if i := slices.IndexFunc(list[0], func(name string) bool { return !slices.Contains(list[1], name) }); i >= 0 {
			return o, fmt.Errorf("%q is not one of %s", list[0][i], strings.Join(list[1], ", "))
		}
	}
	if f.NArg() > 0 || o.backlogMB < 1 || o.rounds < 1 || o.window <= 0 {
		return o, errors.New("there are no arguments, and sizes, rounds and times must be positive; see --help")
	}
	return o, nil
}

func run(ctx context.Context, args []string, stdout, stderr io.Writer) error {
	if job := os.Getenv(bareJobVariable); job != "" {
		return bareCopy(ctx, job)
	}
	o, err := parse(args, stderr)
	if err != nil {
		return err
	}
	b := &bench{options: o, ctx: ctx, log: stderr, started: time.Now()}
	if b.dir, err = os.MkdirTemp("", "kmirror-bench-"); err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(b.dir) }()
	defer b.closeSource()
	if o.kfake {
		b.say("without Java: the source is kfake, and the only peer is the bare copy")
	}
	var failures error
	for _, c := range cases() {
		if slices.Contains(o.cases, c.name) && ctx.Err() == nil {
			if err := c.run(b); err != nil {
				b.say("%s failed: %v", c.name, err)
				failures = errors.Join(failures, fmt.Errorf("%s: %w", c.name, err))
			}
		}
	}
	return errors.Join(failures, b.report(stdout))
}

func (b *bench) say(format string, args ...any) {
	fmt.Fprintf(b.log, "%6.0fs  %s\n", time.Since(b.started).Seconds(), fmt.Sprintf(format, args...))
}

// scratch returns an empty directory, and what removes it and writes out the page cache for whoever is next.
func (b *bench) scratch(name string) (string, func()) {
	dir := filepath.Join(b.dir, name)
	_ = os.MkdirAll(dir, 0o700) // Whoever writes in it finds out.
	return dir, func() {
		_ = os.RemoveAll(dir)
		syscall.Sync()
	}
}

// maxWait bounds each wait for a contender.
const maxWait = 10 * time.Minute

// await calls check at intervals until it returns nil.
func (b *bench) await(interval time.Duration, check func() error) error {
	for deadline := time.Now().Add(maxWait); ; time.Sleep(interval) {
		if err := check(); err == nil || b.ctx.Err() != nil || time.Now().After(deadline) {
			return errors.Join(err, b.ctx.Err())
		}
	}
}
