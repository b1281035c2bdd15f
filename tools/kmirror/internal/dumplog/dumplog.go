// Package dumplog is the command kmirror dump-log, which prints segments and
// saved tails. It only reads and takes no lock, so it works beside a running
// broker. Records' bytes reach the output only quoted or encoded.
package dumplog

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/pflag"

	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/storage"
	"github.com/kmirror/kmirror/storage/vfs"
)

const usage = `Print the record batches in segment files and saved tails, and check their CRCs.

Usage:
  kmirror dump-log [flags] PATH...

A PATH is a .log file, or a directory to search for them: a partition's, truncated/,
or a whole data directory. The broker may be running. Apache Kafka's segments work too.

Flags:
%s
Examples:
  kmirror dump-log kmirror-data/orders-0
  kmirror dump-log --records --json kmirror-data/truncated
  kmirror dump-log --records kmirror-data/__mirror_state-*

Exit status: 0 if every batch is sound, 1 if one is damaged or a file cannot be read,
2 for wrong usage. A file that ends inside a batch is damaged, unless it is a
partition's last segment, which a broker may be writing: that gets a note.
`

// damagedSuffix ends the name of a file with bytes that were cut or replaced because they were bad.
const damagedSuffix = ".log.damaged"

// Run runs the command and returns its exit status. Decode, if not nil, renders
// the records of internal topics, and reports false for all others.
func Run(ctx context.Context, args []string, stdout, stderr io.Writer, decode func(topic string, key, value []byte) (string, bool)) int {
	flags := pflag.NewFlagSet("dump-log", pflag.ContinueOnError)
	flags.SetOutput(io.Discard)
	records := flags.Bool("records", false, "also print each record: offset, timestamp, key, value and headers")
	asJSON := flags.Bool("json", false, "print one JSON object per batch and line; bytes that are not UTF-8 become {\"base64\": ...}")
	files := flags.StringSlice("files", nil, "more paths, separated by commas, as kafka-dump-log.sh takes them")
	err := flags.Parse(args)
	paths := slices.Concat(*files, flags.Args())
	if errors.Is(err, pflag.ErrHelp) {
		fmt.Fprintf(stdout, usage, flags.FlagUsagesWrapped(100))
		return 0
	}
	if err == nil && len(paths) == 0 {
		err = errors.New("name a .log file or a directory")
	}
	if err != nil {
		fmt.Fprintf(stderr, "kmirror dump-log: %v; see kmirror dump-log --help\n", err)
		return 2
	}
	d := &dump{out: bufio.NewWriter(stdout), stderr: stderr, records: *records, json: *asJSON, decode: decode}
	for _, path := range paths {
		d.path(ctx, path)
	}
	if !d.json && d.files > 0 {
		fmt.Fprintf(d.out, "Total: files=%d batches=%d records=%d problems=%d\n", d.files, d.batches, d.counted, d.problems)
	}
	if err := errors.Join(d.out.Flush(), ctx.Err()); err != nil {
		d.problem(err)
	}
	return min(d.problems, 1)
}

type dump struct {
	out           *bufio.Writer // Its error is sticky, and reported at the end.
	stderr        io.Writer
	records, json bool // The flags of those names.
	decode        func(topic string, key, value []byte) (string, bool)

	// The totals so far. counted is the number of records, according to the batches' headers.
	files, batches, counted, problems int
}

func (d *dump) note(format string, args ...any) {
	_ = d.out.Flush() // Keeps the two streams in order.
	fmt.Fprintf(d.stderr, "kmirror dump-log: "+format+"\n", args...)
}

func (d *dump) problem(err error) {
	d.problems++
	d.note("%v", err)
}

func (d *dump) path(ctx context.Context, path string) {
	info, err := os.Stat(path)
	if err != nil {
		d.problem(err)
		return
	}
	if !info.IsDir() {
		if err := d.file(ctx, path); err != nil {
			d.problem(err)
		}
		return
	}
	before := d.files
	// The separator makes WalkDir follow path itself if it is a link.
	_ = filepath.WalkDir(path+string(filepath.Separator), func(name string, e fs.DirEntry, err error) error {
		if err == nil && !e.IsDir() && strings.HasSuffix(name, ".log") {
			err = d.file(ctx, name)
		} else if err == nil && strings.HasSuffix(name, damagedSuffix) {
			d.note("%s holds damaged bytes that the broker saved; name it to see what can be read", name)
		}
		if errors.Is(err, fs.ErrNotExist) {
			d.note("%s was deleted before it could be read", name)
		} else if err != nil {
			d.problem(err)
		}
		return ctx.Err() // Run reports it.
	})
	if d.files == before {
		d.note("%s holds no .log file", path)
	}
}

// An origin is what a file's path says about it.
type origin struct {
	path    string
	topic   string
	start   int64 // The log's start offset: records below it are deleted.
	growing bool  // It is a partition's last segment.
	// cutAt is the offset that a saved tail is named for. The file may be a whole segment, whose batches before that
	// offset were not cut.
	cutAt int64
}

// originOf knows topic-partition/x.log and truncated/topic-partition/time/x.log.
func originOf(path string) (o origin, err error) {
	o.path = path
	abs, err := filepath.Abs(path)
	if err != nil {
		return o, err
	}
	dir := filepath.Dir(abs)
	id, live := storage.ParseLogName(filepath.Base(dir))
	if !live {
		id, saved := storage.ParseLogName(filepath.Base(filepath.Dir(dir)))
		o.topic = id.Topic
		if saved {
			o.cutAt, _ = strconv.ParseInt(strings.TrimSuffix(filepath.Base(abs), ".log"), 10, 64) // 0 for any other name.
		}
		return o, nil
	}
	o.topic = id.Topic
	entries, err := os.ReadDir(dir)
	if err != nil {
		return o, err
	}
	o.growing = !slices.ContainsFunc(entries, func(e fs.DirEntry) bool {
		return strings.HasSuffix(e.Name(), ".log") && e.Name() > filepath.Base(abs)
	})
	o.start, err = storage.ReadStart(vfs.OS(), dir)
	return o, err
}

func (d *dump) file(ctx context.Context, path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return err
	}
	o, err := originOf(path)
	if err != nil {
		d.problem(err) // The batches matter all the more.
	}
	d.files++
	d.printFile(o, info.Size())
	r := bufio.NewReader(f)
	var b batch.Batch
	for pos := int64(0); pos < info.Size() && ctx.Err() == nil; pos += int64(len(b)) {
		b, err = readBatch(r, b, info.Size()-pos)
		switch {
		case errors.Is(err, batch.ErrPartial) && o.growing:
			d.note("%s ends inside the batch at byte %d, which is being written or was torn by a crash", path, pos)
			return nil
		case err != nil && !strings.HasSuffix(path, ".log") && !strings.HasSuffix(path, damagedSuffix):
			return fmt.Errorf("%s is not a segment (those end in .log); at byte %d: %w", path, pos, err)
		case err != nil:
			return fmt.Errorf("%s cannot be read from byte %d on: %w", path, pos, err)
		}
		if o.cutAt > 0 && b.EndOffset() <= o.cutAt {
			continue
		}
		o.cutAt = 0 // A later batch with such offsets is damaged, and is shown.
		d.batches++
		d.counted += int(max(0, b.Count()))
		if err := d.printBatch(o, pos, b); err != nil {
			d.problem(fmt.Errorf("%s at byte %d, offset %d: %w", path, pos, b.BaseOffset(), err))
		}
	}
	return nil
}

// readBatch reads the next batch into buf, from a file that has left bytes more.
func readBatch(r *bufio.Reader, buf []byte, left int64) (batch.Batch, error) {
	header, err := r.Peek(int(min(batch.HeaderSize, left)))
	if err != nil {
		return nil, err
	}
	size, err := batch.Peek(header)
	if err != nil {
		return nil, err
	}
	if int64(size) > left {
		return nil, batch.ErrPartial
	}
	buf = slices.Grow(buf[:0], size)[:size]
	_, err = io.ReadFull(r, buf)
	return buf, err
}
