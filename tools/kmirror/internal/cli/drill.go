package cli

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os/signal"
	"strings"
	"syscall"
	"time"
	"unicode"

	"github.com/spf13/pflag"

	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/mirror/drill"
	"github.com/kmirror/kmirror/protocol/mirrormsg/report"
)

const drillUsage = `Rehearse a failover on a throwaway copy, while the standby goes on mirroring.

Usage:
  kmirror drill --bootstrap-server HOST:PORT --mirror NAME [flags] [server.properties]

It starts a cluster of one node that holds what --remove would leave now, prints a report, and
serves test applications until SIGTERM or Ctrl-C. It then removes its data. The file gives the
node its listeners, logins and authorizer, and may be that of a standby's node.

Flags:
%s
Examples:
  kmirror drill --bootstrap-server dr-1:9092 --mirror dr
  kmirror drill --bootstrap-server dr-1:9092 --mirror dr --topic 'orders.*' --since 2h --report-only --json
`

// drillFlags are those that are not simply fields of a drill.Config.
type drillFlags struct {
	commandConfig, since, file string
	overrides                  []string
	json, reportOnly           bool
}

func runDrill(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	var cfg drill.Config
	var f drillFlags
	flags := pflag.NewFlagSet("drill", pflag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.StringVar(&cfg.Bootstrap, "bootstrap-server", "", "brokers of the standby, as `HOST:PORT,...`")
	flags.StringVar(&f.commandConfig, "command-config", "", "a client's `FILE` with the TLS and SASL settings for the standby")
	flags.StringVar(&cfg.Mirror, "mirror", "", "the `NAME` of the mirror")
	flags.StringArrayVar(&cfg.Topics, "topic", nil, "a name or `PATTERN`; may be repeated (default all the mirror's topics)")
	flags.StringVar(&f.since, "since", "", "leave out records from before a `TIME`, as 2026-01-31T08:00:00Z or 2h, but in compacted topics")
	flags.StringVar(&cfg.Listen, "listen", "", "serve at `HOST:PORT` (default the file's listeners, or "+drill.DefaultAddress+")")
	flags.StringVar(&cfg.Dir, "dir", "", "keep the data in a new directory under `DIR` (default the one for temporary files)")
	flags.BoolVar(&f.json, "json", false, "print the report as JSON")
	flags.BoolVar(&f.reportOnly, "report-only", false, "end after the report")
	overrides := overrideFlag(flags)
	err := flags.Parse(args)
	switch {
	case errors.Is(err, pflag.ErrHelp):
		fmt.Fprintf(stdout, drillUsage, flags.FlagUsagesWrapped(100))
		return 0
	case err != nil:
	case cfg.Bootstrap == "" || cfg.Mirror == "":
		err = errors.New("--bootstrap-server and --mirror are needed")
	default:
		err = checkSettingsArgs(flags, *overrides)
	}
	if err == nil && flags.Changed("since") {
		cfg.Since, err = drill.ParseSince(f.since, time.Now())
	}
	if err != nil {
		fmt.Fprintf(stderr, "kmirror drill: %v\nSee kmirror drill --help.\n", err)
		return 2
	}
	f.file = flags.Arg(0)
	f.overrides = *overrides
	if err := serveDrill(ctx, cfg, f, stdout, stderr); err != nil {
		fmt.Fprintf(stderr, "kmirror drill: %s\n", printable(err.Error()))
		return 1
	}
	return 0
}

func serveDrill(ctx context.Context, cfg drill.Config, f drillFlags, stdout, stderr io.Writer) (err error) {
	if cfg.Settings, err = loadSettings(f.file, f.overrides); err != nil {
		return err
	}
	if f.commandConfig != "" {
		if cfg.ClientSettings, err = admin.ReadSettings(f.commandConfig); err != nil {
			return err
		}
	}
	// A closed terminal must not leave the data behind.
	ctx, stop := signal.NotifyContext(ctx, syscall.SIGHUP)
	defer stop()
	signal.Ignore(syscall.SIGPIPE)
	cfg.Logger = slog.New(slog.NewTextHandler(stderr, &slog.HandlerOptions{Level: slog.LevelWarn}))
	cfg.Progress = func(p drill.Progress) {
		fmt.Fprintf(stderr, "Copied %d of %d offsets from the standby, %.1f MB\n", p.Done, p.Total, float64(p.Bytes)/1e6)
	}
	d, err := drill.Start(ctx, cfg)
	if err != nil && ctx.Err() != nil {
		return errors.New("it was stopped before it was ready, and has removed its data")
	}
	if err != nil {
		return err
	}
	if f.json {
		encoder := json.NewEncoder(stdout)
		encoder.SetIndent("", "  ")
		err = encoder.Encode(d.Report)
	} else {
		printDrillReport(stdout, d.Report)
	}
	if err == nil && !f.reportOnly {
		fmt.Fprintf(stderr, "Point test applications at %s. Ctrl-C ends the drill, and removes its data.\n", d.Report.Bootstrap)
		select {
		case <-ctx.Done():
		case <-d.Done():
		}
	}
	return errors.Join(err, d.Close())
}

func printDrillReport(w io.Writer, r drill.Report) {
	span := func(millis int64) string { return report.Span(time.Duration(millis) * time.Millisecond) }
	line := func(label, format string, args ...any) {
		fmt.Fprintf(w, "  %-18s%s\n", label, fmt.Sprintf(format, args...))
	}
	fmt.Fprintf(w, "Drill of mirror %s on cluster %s, %s\n\n", r.Mirror, printable(r.StandbyClusterID), r.Date.Format(time.RFC3339))
	if r.RPOMillis < 0 {
		line("Recovery point", "not known")
	} else {
		line("Recovery point", "%s, an RPO of %s", r.RecoveryPoint.Format(time.RFC3339), span(r.RPOMillis))
	}
	line("Time to writable", "%s, with a copy of %.1f MB", span(r.TimeToWritableMillis), float64(r.CopiedBytes)/1e6)
	line("Guarantee", "%s", r.Guarantee)
	line("Records", "%d known lost, %d rolled back", r.LostRecords, r.RolledBackRecords)
	line("Holds", "%d topic(s), %d partition(s), %d group(s), %d ACL(s)", len(r.Topics), r.Partitions, r.Groups, r.ACLs)
	if !r.Since.IsZero() {
		line("Since", "%s, but for compacted topics", r.Since.Format(time.RFC3339))
	}
	line("Address", "%s", r.Bootstrap)
	fmt.Fprintf(w, "\nFindings: %d\n", len(r.Findings))
	for _, finding := range r.Findings {
		fmt.Fprintf(w, "  - %s\n", printable(finding))
	}
}

// printable keeps a terminal from obeying text that came from elsewhere.
func printable(text string) string {
	return strings.Join(strings.FieldsFunc(text, unicode.IsControl), " ")
}
