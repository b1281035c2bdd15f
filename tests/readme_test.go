package tests

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/internal/loopback"
	"github.com/kmirror/kmirror/internal/process"
	"github.com/kmirror/kmirror/internal/rawlog"
	"github.com/kmirror/kmirror/mirror/mirrortest"
)

// TestReadmeCommands takes the checkout's programs, and only rehearses make's targets.
func TestReadmeCommands(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	bin, err := process.Bin()
	must(t, err)
	must(t, os.Symlink(bin, filepath.Join(dir, "bin")))
	checkout, err := process.Root()
	must(t, err)
	must(t, os.Symlink(filepath.Join(checkout, "README.md"), filepath.Join(dir, "README.md")))
	followReadme(t, dir, []string{"CHECKOUT=" + checkout}, "make ", `make -n -C "$CHECKOUT" `)
}

var fresh = flag.Bool("fresh", false, "build the last commit with empty Go caches, which takes minutes and a module proxy")

func TestAFreshCloneAndItsArchiveDoAsTheReadmeSays(t *testing.T) {
	if !*fresh {
		t.Skip("needs -fresh")
	}
	checkout, err := process.Root()
	must(t, err)
	dir := t.TempDir()
	platform := runtime.GOOS + "-" + runtime.GOARCH
	env := []string{
		"CHECKOUT=" + checkout,
		"PLATFORMS=" + platform,
		"VERSION=v0",
		"GOCACHE=" + t.TempDir(),
		"GOMODCACHE=" + t.TempDir(),
		"GOFLAGS=-modcacherw",
	}
	shell := process.NewShell(t, dir, env...)
	shell.Run(`git clone -q "file://$CHECKOUT" clone`)
	followReadme(t, filepath.Join(dir, "clone"), env, "make test", "make -n test")
	shell.Run(`
		make -C clone dist
		(cd clone/dist && shasum -a 256 --check SHA256SUMS)
		tar -xzf clone/dist/*.tar.gz
		rm -rf clone`)
	followReadme(t, filepath.Join(dir, "kmirror-v0-"+platform), nil, "make demo", "bin/kmirror demo", "make ", ": ")
}

// followReadme runs the blocks of commands of the README in dir, with kfake as $KAFKA and with pairs of old and new words
// replaced. The broker gets a free port, since 9092 may be a developer's own Kafka.
func followReadme(t *testing.T, dir string, env []string, replacements ...string) {
	source := mirrortest.StartSource(t, kfake.SeedTopics(1, "orders"))
	order := func(addrs ...string) int64 {
		r, err := brokertest.NewClient(t, addrs).ProduceSync(t.Context(), &kgo.Record{Topic: "orders"}).First()
		must(t, err)
		return r.Offset
	}
	order(source.ListenAddrs()...)
	addrs, err := loopback.FreeAddrs(1)
	must(t, err)
	adapt := strings.NewReplacer(append(replacements, "127.0.0.1:9092", addrs[0],
		"kmirror serve", "kmirror serve --override listeners=PLAINTEXT://"+addrs[0])...)
	shell := process.NewShell(t, dir, append(env, "KAFKA="+source.ListenAddrs()[0])...)

	for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(read(t, filepath.Join(dir, "README.md")), -1) {
		if strings.Contains(block[1], "--remove") { // A reader takes longer over the page than the copy takes.
			brokertest.Eventually(t, func() error {
				_, err := rawlog.CompareTopic(t.Context(), mirrortest.NewClient(t, source), brokertest.NewClient(t, addrs), "orders")
				return err
			})
		}
		if strings.Contains(block[1], "mirror.direction=push") {
			if offset := order(addrs...); offset != 1 {
				t.Errorf("after the failover a write got offset %d, want 1", offset)
			}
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
	if offset := order(source.ListenAddrs()...); offset != 2 {
		t.Errorf("at home a write got offset %d, want 2", offset)
	}
	if _, err := os.Stat(filepath.Join(dir, "kmirror-data", "orders-0")); err != nil {
		t.Error(err)
	}
}

func TestInstallPutsDownProgramsThatKnowTheirVersion(t *testing.T) {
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
	if got := run("ls", bin); got != "kafka-cluster-mirrors.sh\nkafka-mirrors\nkafka-mirrors.sh\nkmirror\n" {
		t.Errorf("installed:\n%s", got)
	}
	if got := run(filepath.Join(bin, "kmirror"), "version"); !strings.HasPrefix(got, "kmirror v9.8.7 ") {
		t.Errorf("kmirror version printed %q", got)
	}
	run(filepath.Join(bin, "kafka-mirrors.sh"), "--help")
	run(filepath.Join(bin, "kafka-cluster-mirrors.sh"), "--help")
	run("make", "-C", "..", "uninstall", "DESTDIR="+root, "PREFIX=/opt")
	if got := run("ls", bin); got != "" {
		t.Errorf("left after uninstall:\n%s", got)
	}
}
