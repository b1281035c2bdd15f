// Command kafka-mirrors manages the mirrors of a kmirror cluster. See docs/kafka-mirrors.md.
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"github.com/kmirror/kmirror/tools/kafka-mirrors/internal/cli"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	code := cli.Run(ctx, os.Args[1:], os.Stdout, os.Stderr)
	stop()
	os.Exit(code)
}
