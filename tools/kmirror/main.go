// Command kmirror runs a Kafka-compatible broker with cluster mirroring. See README.md.
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"github.com/kmirror/kmirror/tools/kmirror/internal/cli"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // A second signal ends the process at once.
	os.Exit(cli.Run(ctx, os.Args[1:], os.Stdout, os.Stderr))
}
