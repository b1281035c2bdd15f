package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"

	"github.com/spf13/pflag"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror"
)

const serveUsage = `Run a broker until SIGTERM or Ctrl-C, at which it hands over its partitions and stops.

Usage:
  kmirror serve [server.properties] [flags]

Settings have Apache Kafka's names and defaults. With no file the broker is node 1 of a cluster
of one, at PLAINTEXT://127.0.0.1:9092, with its data in ./kmirror-data. There is no format step.

Flags:
%s
Examples:
  kmirror serve
  kmirror serve --override listeners=PLAINTEXT://127.0.0.1:19092 --override log.dirs=/var/lib/kmirror
  kmirror serve examples/cluster/node-1.properties
`

func serve(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	flags := pflag.NewFlagSet("serve", pflag.ContinueOnError)
	flags.SetOutput(io.Discard)
	overrides := overrideFlag(flags)
	format := flags.String("log-format", "text", "`text` or json; the log goes to standard error")
	var level slog.Level
	flags.TextVar(&level, "log-level", slog.LevelInfo, "the least `level` that is logged: debug, info, warn or error")
	err := flags.Parse(args)
	switch {
	case errors.Is(err, pflag.ErrHelp):
		fmt.Fprintf(stdout, serveUsage, flags.FlagUsagesWrapped(100))
		return 0
	case err != nil:
	case *format != "text" && *format != "json":
		err = fmt.Errorf("--log-format is %q, and must be text or json", *format)
	default:
		err = checkSettingsArgs(flags, *overrides)
	}
	if err != nil {
		fmt.Fprintf(stderr, "kmirror serve: %v\nSee kmirror serve --help.\n", err)
		return 2
	}
	var handler slog.Handler = slog.NewTextHandler(stderr, &slog.HandlerOptions{Level: level})
	if *format == "json" {
		handler = slog.NewJSONHandler(stderr, &slog.HandlerOptions{Level: level})
	}
	if err := runBroker(ctx, flags.Arg(0), *overrides, slog.New(handler)); err != nil {
		fmt.Fprintf(stderr, "kmirror serve: %v\n", err)
		return 1
	}
	return 0
}

func runBroker(ctx context.Context, file string, overrides []string, logger *slog.Logger) error {
	settings, err := loadSettings(file, overrides)
	if err != nil {
		return err
	}
	logger.Info("starting kmirror", "version", version())
	go paceCollector(ctx)
	b, err := broker.Start(broker.Config{Settings: settings, Logger: logger}, mirror.New())
	if err != nil {
		return err
	}
	select {
	case <-ctx.Done():
		logger.Info("stopping; a second signal ends the process at once")
	case <-b.Done():
	}
	return errors.Join(b.Err(), b.Close())
}
