package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"time"

	"github.com/prometheus/procfs"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kmirror/kmirror/internal/apache"
)

// The two ends of the long link. The addresses exist only inside the namespaces that we make.
const (
	sourceIP, copyIP = "10.79.0.1", "10.79.0.2"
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
		"--backlog-mb", fmt.Sprint(b.backlogMB), "--window", b.window.String())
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
	for _, partitions := range []int{16, 1} {
		name := fmt.Sprintf("long link, %d partition(s)", partitions)
		filled, err := b.load(shape{fmt.Sprint("far", partitions), "lz4", 1000, partitions, 0.5})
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
		short.window /= 4 // It is slow and steady.
		err = short.timeCopy(name, "bare", job{backlog: filled}, nil)
		b.results = short.results
		if err != nil {
			return err
		}
	}
	b.window /= 2
	return b.latencyOf("long link, latency", "kmirror", kgo.Dialer(dialIn(b.inside)))
}
