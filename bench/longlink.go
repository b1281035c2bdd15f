package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/procfs"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kmirror/kmirror/internal/apache"
)

// The two ends of the long link. The addresses exist only inside the namespaces that we make.
const (
	sourceIP, copyIP = "10.79.0.1", "10.79.0.2"
	linkNetwork      = "10.79.0.0/30"
	linkDevice       = "wan0"
	linkRate         = 50e6 // Bytes a second, each way.
	linkRoundTrip    = 100 * time.Millisecond
)

// longLink makes the link, and runs a copy of this program in the source's namespace, where it can fill the source at full speed.
func (b *bench) longLink() error {
	if b.inside != "" {
		return b.acrossLink()
	}
	if _, err := exec.LookPath("ip"); err != nil || runtime.GOOS != "linux" || os.Geteuid() != 0 || b.kfake {
		b.say("skipping longlink, which needs root on Linux, iproute2 and Apache Kafka")
		return nil
	}
	b.closeSource()
	if _, err := apache.Jars(b.ctx, apache.Latest); err != nil { // The namespaces reach no repository.
		return err
	}
	sourceSpace, copySpace := fmt.Sprint("kmirror-source-", os.Getpid()), fmt.Sprint("kmirror-copy-", os.Getpid())
	closeLink, err := openLink(sourceSpace, copySpace)
	defer closeLink()
	self, selfErr := os.Executable()
	if err = errors.Join(err, selfErr); err != nil {
		return err
	}
	out, remove := b.scratch("longlink")
	defer remove()
	cmd := exec.CommandContext(b.ctx, "ip", "netns", "exec", sourceSpace, self, "--cases", "longlink", "--inside", copySpace, "--out", out,
		"--backlog-mb", fmt.Sprint(b.backlogMB), "--window", b.window.String(), "--rounds", fmt.Sprint(b.rounds))
	cmd.Args = append(cmd.Args, "--link-cases", strings.Join(b.linkCases, ","))
	for name, value := range b.settings {
		cmd.Args = append(cmd.Args, "--settings", name+"="+value)
	}
	cmd.Stderr = b.log
	cmd.Cancel = func() error { return cmd.Process.Signal(os.Interrupt) }
	runErr := cmd.Run()
	var inner report
	text, err := os.ReadFile(filepath.Join(out, "results.json"))
	if err == nil {
		err = json.Unmarshal(text, &inner)
	}
	b.results = append(b.results, inner.Results...)
	return errors.Join(runErr, err)
}

func sentOverLink() float64 {
	self, _ := procfs.Self()
	devices, _ := self.NetDev()
	return float64(devices[linkDevice].TxBytes)
}

func (b *bench) acrossLink() error {
	b.window /= 2
	for _, c := range linkCases() {
		if slices.Contains(b.linkCases, c.name) {
			if err := c.run(b); err != nil {
				return err
			}
		}
	}
	return nil
}

func linkCases() []benchCase {
	return []benchCase{{"backlog", (*bench).backlogAcrossLink}, {"start", (*bench).startAcrossLink}, {"latency", (*bench).latencyAcrossLink}}
}

func (b *bench) backlogAcrossLink() error {
	for _, partitions := range []int{16, 1} {
		name := fmt.Sprintf("long link, %d partition(s)", partitions)
		filled, err := b.load(shape{fmt.Sprint("far", partitions), "lz4", 1000, largeBatches, partitions, 0.5})
		if err != nil {
			return err
		}
		before := sentOverLink()
		// The figure includes the packets' headers, and those that TCP sent again.
		extra := func(f figures) {
			f["% more sent than stored"] = 100 * ((sentOverLink()-before)/float64(filled.bytes) - 1)
		}
		if err := b.timeCopy(name, "kmirror", job{backlog: filled}, extra); err != nil {
			return err
		}
		short := *b
		short.window /= 2 // It is slow and steady.
		err = short.timeCopy(name, "bare", job{backlog: filled}, nil)
		b.results = short.results
		if err != nil {
			return err
		}
	}
	return nil
}

// startAcrossLink times one partition from --add until 100 MB are copied.
func (b *bench) startAcrossLink() error {
	const size = 100e6
	filled, err := b.load(shape{"start", "lz4", 1000, largeBatches, 1, 2 * size / 1e6 / float64(b.backlogMB)})
	for turn := 0; turn < b.rounds && err == nil; turn++ {
		j := job{backlog: filled}
		var remove func()
		j.dir, remove = b.scratch("kmirror")
		var c *runningCopy
		if c, err = b.start("kmirror", j); err == nil {
			f := figures{"s until --add returns": time.Since(c.added).Seconds()}
			err = b.await(pollInterval, func() error {
				copied := c.copied()
				if copied == 0 {
					f["s until the first record"] = time.Since(c.added).Seconds()
				}
				if copied < size {
					return fmt.Errorf("copied only %d bytes", copied)
				}
				return nil
			})
			f["s until 100 MB"] = time.Since(c.added).Seconds()
			f["times the link's 2 s"] = f["s until 100 MB"] / (size / linkRate)
			b.record("long link, start", "kmirror", f)
		}
		c.stop()
		remove()
	}
	return err
}

func (b *bench) latencyAcrossLink() error {
	for range b.rounds {
		if err := b.latencyOf("long link, latency", "kmirror", kgo.Dialer(dialIn(b.inside))); err != nil {
			return err
		}
	}
	return nil
}
