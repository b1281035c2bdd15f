// Package cli is the kmirror command.
package cli

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"runtime"
	"runtime/debug"
	"strings"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/tools/kmirror/internal/demo"
	"github.com/kmirror/kmirror/tools/kmirror/internal/dumplog"
)

const usage = `kmirror is a Kafka-compatible broker that mirrors other Kafka clusters.

Usage:
  kmirror serve [server.properties] [--override key=value]...     run a broker
  kmirror recover [server.properties] [--override key=value]...   go on from one node, when most voters are lost
  kmirror drill --bootstrap-server HOST:PORT --mirror NAME        rehearse a failover on a throwaway copy
  kmirror demo [--keep]                                           mirror an embedded source and fail over
  kmirror dump-log PATH...                                        print segments and saved tails
  kmirror version                                                 print the version

Each command has --help. Mirrors are managed with kafka-mirrors.sh.
`

// Run runs the command and returns its exit status: 0, 1 for a failure, or 2 for wrong usage.
func Run(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	if len(args) == 0 {
		fmt.Fprint(stderr, usage)
		return 2
	}
	switch args[0] {
	case "serve":
		return serve(ctx, args[1:], stdout, stderr)
	case "recover":
		return recoverNode(ctx, args[1:], stdout, stderr)
	case "drill":
		return runDrill(ctx, args[1:], stdout, stderr)
	case "demo":
		return demo.Run(ctx, args[1:], stdout, stderr)
	case "dump-log":
		return dumplog.Run(ctx, args[1:], stdout, stderr, decodeState)
	case "version", "--version":
		fmt.Fprintf(stdout, "kmirror %s (%s, %s/%s)\n", version(), runtime.Version(), runtime.GOOS, runtime.GOARCH)
	case "help", "--help", "-h":
		fmt.Fprint(stdout, usage)
	default:
		fmt.Fprintf(stderr, "kmirror: there is no command %q\n\n%s", args[0], usage)
		return 2
	}
	return 0
}

// stamp is set by the Makefile, through the linker.
var stamp string

// version is the Makefile's or, after go install, the one that the toolchain takes from the module or the checkout.
func version() string {
	if stamp != "" {
		return stamp
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return strings.Trim(info.Main.Version, "()")
	}
	return "devel"
}

// decodeState renders a coordinator's record, whose key and value are JSON unless it is a transaction's.
func decodeState(topic string, key, value []byte) (string, bool) {
	if text, ok := broker.DescribeTransaction(topic, key, value); ok {
		return text, true
	}
	if value == nil {
		value = []byte("null")
	}
	// Encoding it again checks it, and leaves no raw control character.
	text, err := json.Marshal(map[string]json.RawMessage{"key": key, "value": value})
	return string(text), err == nil && strings.HasPrefix(topic, "__")
}
