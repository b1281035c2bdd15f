package process

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kmirror/kmirror/internal/loopback"
)

// Options describe a cluster. Settings that they do not name keep kmirror's defaults.
type Options struct {
	// Nodes have the ids 1 to Nodes, and are all voters. The default is one.
	Nodes int
	// Dir holds each node's settings, output and data. [StartT] defaults it to a temporary directory.
	Dir      string
	Settings map[string]string
	// Configure may change a node's settings before they are written.
	Configure func(n *Node, settings map[string]string)
	// Prefix is a command that executes kmirror, such as "prlimit --nofile=4096".
	Prefix []string
	// Cuttable sends the traffic between nodes through proxies, for [Cluster.Cut].
	Cuttable bool
}

// A Cluster is some kmirror processes. Its methods are not concurrent.
type Cluster struct {
	Nodes []*Node
	dir   string
	links *links
}

// Start starts a cluster and waits until every node serves. The context bounds only that; Close ends the cluster.
func Start(ctx context.Context, o Options) (*Cluster, error) {
	c := &Cluster{dir: o.Dir, links: newLinks()}
	err := c.prepare(o)
	if err == nil {
		var group errgroup.Group
		for _, n := range c.Nodes {
			group.Go(func() error { return n.Start(ctx) })
		}
		err = group.Wait()
	}
	if err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

// StartT starts a cluster that lasts until the test ends. If the test fails, it shows what the nodes logged.
func StartT(t testing.TB, o Options) *Cluster {
	t.Helper()
	if o.Dir == "" {
		o.Dir = t.TempDir()
	}
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	defer cancel()
	c, err := Start(ctx, o)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		c.Close()
		for _, n := range c.Nodes {
			if t.Failed() {
				t.Logf("node %d logged:\n%s", n.ID, n.Output())
			}
		}
	})
	return c
}

func (c *Cluster) prepare(o Options) error {
	count := max(o.Nodes, 1)
	// Each node has three addresses in a row: for clients, for the quorum, and for other brokers.
	addrs, err := loopback.FreeAddrs(3 * count)
	if err != nil {
		return err
	}
	// What the other nodes dial to reach each address.
	reached := slices.Clone(addrs)
	var voters []string
	for i := range count {
		for j := 3*i + 1; o.Cuttable && j < 3*i+3 && err == nil; j++ {
			reached[j], err = c.links.proxy(int32(i+1), addrs[j])
		}
		voters = append(voters, fmt.Sprintf("%d@%s", i+1, reached[3*i+1]))
	}
	for i := range count {
		dir := filepath.Join(o.Dir, fmt.Sprint("node-", i+1))
		n := &Node{ID: int32(i + 1), Addr: addrs[3*i], DataDir: filepath.Join(dir, "data"), dir: dir, prefix: o.Prefix}
		settings := map[string]string{"node.id": fmt.Sprint(n.ID), "log.dirs": n.DataDir, "listeners": "PLAINTEXT://" + n.Addr}
		if count > 1 {
			maps.Copy(settings, map[string]string{
				"listeners":                      fmt.Sprintf("PLAINTEXT://%s,CONTROLLER://%s,INTERNAL://%s", n.Addr, addrs[3*i+1], addrs[3*i+2]),
				"advertised.listeners":           "INTERNAL://" + reached[3*i+2],
				"inter.broker.listener.name":     "INTERNAL",
				"listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,INTERNAL:PLAINTEXT",
				"controller.listener.names":      "CONTROLLER",
				"controller.quorum.voters":       strings.Join(voters, ","),
			})
		}
		maps.Copy(settings, o.Settings)
		if o.Configure != nil {
			o.Configure(n, settings)
		}
		c.Nodes = append(c.Nodes, n)
		err = errors.Join(err, os.MkdirAll(dir, 0o700), WriteProperties(n.SettingsFile(), settings))
	}
	return err
}

// Add starts one more node, whose settings must give it a listener at addr and say how to find the others.
func (c *Cluster) Add(ctx context.Context, id int32, addr string, settings map[string]string) (*Node, error) {
	dir := filepath.Join(c.dir, fmt.Sprint("node-", id))
	n := &Node{ID: id, Addr: addr, DataDir: filepath.Join(dir, "data"), dir: dir}
	own := map[string]string{"node.id": fmt.Sprint(id), "log.dirs": n.DataDir}
	maps.Copy(own, settings)
	if err := errors.Join(os.MkdirAll(dir, 0o700), WriteProperties(n.SettingsFile(), own)); err != nil {
		return nil, err
	}
	c.Nodes = append(c.Nodes, n)
	return n, n.Start(ctx)
}

// WriteProperties writes a .properties file.
func WriteProperties(path string, settings map[string]string) error {
	var text strings.Builder
	for _, name := range slices.Sorted(maps.Keys(settings)) {
		fmt.Fprintf(&text, "%s=%s\n", name, strings.NewReplacer(`\`, `\\`, "\n", `\n`).Replace(settings[name]))
	}
	return os.WriteFile(path, []byte(text.String()), 0o600)
}

// Addrs lists the nodes' addresses for clients.
func (c *Cluster) Addrs() (addrs []string) {
	for _, n := range c.Nodes {
		addrs = append(addrs, n.Addr)
	}
	return addrs
}

// Bootstrap is Addrs as bootstrap.servers has them.
func (c *Cluster) Bootstrap() string { return strings.Join(c.Addrs(), ",") }

// Mirrors runs kafka-mirrors.sh against the cluster, as [Run] does.
func (c *Cluster) Mirrors(ctx context.Context, args ...string) (string, error) {
	return Run(ctx, "kafka-mirrors.sh", append([]string{"--bootstrap-server", c.Bootstrap()}, args...)...)
}

// CreateMirror runs kafka-mirrors.sh --create with a file of these settings.
func (c *Cluster) CreateMirror(ctx context.Context, name string, settings map[string]string) (string, error) {
	file := filepath.Join(c.dir, name+".properties")
	if err := WriteProperties(file, settings); err != nil {
		return "", err
	}
	return c.Mirrors(ctx, "--create", "--mirror", name, "--mirror-config", file)
}

// Cut makes the connections that one node opens to another go silent, until Heal.
func (c *Cluster) Cut(from, to int32) { c.links.cut(from, to) }

// Heal undoes every Cut.
func (c *Cluster) Heal() { c.links.heal() }

// Close kills every node.
func (c *Cluster) Close() {
	for _, n := range c.Nodes {
		n.Kill()
	}
	c.links.close()
}
