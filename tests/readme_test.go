package tests

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/mirror/mirrortest"
	"github.com/kmirror/kmirror/tests/loopback"
	"github.com/kmirror/kmirror/tests/process"
	"github.com/kmirror/kmirror/tests/rawlog"
)

// TestReadmeCommands runs the README's blocks of commands, with kfake as $KAFKA. It departs from them twice:
// make's targets are only rehearsed, and the broker gets a free port, since 9092 may be a developer's own Kafka.
func TestReadmeCommands(t *testing.T) {
	t.Parallel()
	source, dir := mirrortest.StartSource(t, kfake.SeedTopics(1, "orders")), t.TempDir()
	order := func(addrs ...string) int64 {
		r, err := brokertest.NewClient(t, addrs).ProduceSync(t.Context(), &kgo.Record{Topic: "orders"}).First()
		must(t, err)
		return r.Offset
	}
	order(source.ListenAddrs()...)
	bin, err := process.Bin()
	must(t, err)
	must(t, os.Symlink(bin, filepath.Join(dir, "bin")))
	addrs, err := loopback.FreeAddrs(1)
	must(t, err)
	adapt := strings.NewReplacer("make ", `make -n -C "$CHECKOUT" `, "127.0.0.1:9092", addrs[0],
		"kmirror serve", "kmirror serve --override listeners=PLAINTEXT://"+addrs[0])
	checkout, err := process.Root()
	must(t, err)
	shell := process.NewShell(t, dir, "KAFKA="+source.ListenAddrs()[0], "CHECKOUT="+checkout)

	for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(read(t, "../README.md"), -1) {
		if strings.Contains(block[1], "--remove") { // A reader takes longer over the page than the copy takes.
			brokertest.Eventually(t, func() error {
				_, err := rawlog.CompareTopic(t.Context(), mirrortest.NewClient(t, source), brokertest.NewClient(t, addrs), "orders")
				return err
			})
		}
		output := shell.Run(adapt.Replace(block[1]))
		if strings.Contains(block[1], "kmirror serve") {
			brokertest.Eventually(t, func() error {
				if log := output(); !strings.Contains(log, "broker is ready") {
					return fmt.Errorf("the broker has said only %q", log)
				}
				return nil
			})
		}
	}
	if offset := order(addrs...); offset != 1 {
		t.Errorf("after the failover a write got offset %d, want 1", offset)
	}
	if _, err := os.Stat(filepath.Join(dir, "kmirror-data", "orders-0")); err != nil {
		t.Error(err)
	}
}

func TestInstallPutsDownThreeProgramsThatKnowTheirVersion(t *testing.T) {
	t.Parallel()
	root := filepath.Join(t.TempDir(), "a root")
	run := func(name string, args ...string) string {
		out, err := exec.Command(name, args...).CombinedOutput()
		if err != nil {
			t.Fatalf("%s: %v\n%s", name, err, out)
		}
		return string(out)
	}
	run("make", "-C", "..", "install", "DESTDIR="+root, "PREFIX=/opt", "VERSION=v9.8.7", "BIN="+t.TempDir())
	bin := filepath.Join(root, "opt", "bin")
	if got := run("ls", bin); got != "kafka-mirrors\nkafka-mirrors.sh\nkmirror\n" {
		t.Errorf("installed:\n%s", got)
	}
	if got := run(filepath.Join(bin, "kmirror"), "version"); !strings.HasPrefix(got, "kmirror v9.8.7 ") {
		t.Errorf("kmirror version printed %q", got)
	}
	run(filepath.Join(bin, "kafka-mirrors.sh"), "--help")
	run("make", "-C", "..", "uninstall", "DESTDIR="+root, "PREFIX=/opt")
	if got := run("ls", bin); got != "" {
		t.Errorf("left after uninstall:\n%s", got)
	}
}
