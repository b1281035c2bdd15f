// Package brokertest runs clusters of brokers inside one process, on loopback, and lets a test break them.
//
// It exists for mirror/mirrortest and for kmirror's own tests, and may change.
package brokertest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/storage/vfs"
)

// readyTimeout bounds the wait for a broker to join, on a machine that may be very busy.
const readyTimeout = time.Minute

// Options describe a cluster. The zero value is one broker, in memory, with no extension.
type Options struct {
	// Brokers are numbered from 1, or from 0 with FromZero. The first three are the voters.
	Brokers  int
	FromZero bool
	// Growable gives a cluster of one a controller listener, so that others can join it.
	Growable bool
	// Dir holds the brokers' data directories. If empty, the data is in memory.
	Dir string
	// Settings override those that the cluster chooses, which favour quick tests.
	Settings   map[string]string
	Extensions func() []broker.Extension
	Logger     *slog.Logger
	// Configure may change a broker's configuration before each start.
	Configure func(id int32, cfg *broker.Config)
}

// A Cluster is safe for concurrent use, but calls about one broker must not overlap.
type Cluster struct {
	opts    Options
	voters  string
	network network

	mu    sync.Mutex
	nodes []*node
}

type node struct {
	id                 int32
	client, controller *port    // A node that cannot vote has no controller port.
	bootstrap          []string // Its controller.quorum.bootstrap.servers, which then stand in for the voters.
	memory             *vfs.Mem
	disk               *vfs.Faulty
	metadata           *broker.MemoryMetadata
	broker             *broker.Broker // Nil while it is down.
}

// start starts a cluster and waits until every broker is ready.
func start(opts Options) (*Cluster, error) {
	c := &Cluster{opts: opts}
	count := max(opts.Brokers, 1)
	var voters []string
	for i := range count {
		n, err := c.addNode((count > 1 || opts.Growable) && i < 3)
		if err != nil {
			return nil, errors.Join(err, c.Close())
		}
		if n.controller != nil {
			voters = append(voters, fmt.Sprintf("%d@%s", n.id, n.controller.addr))
		}
	}
	c.voters = strings.Join(voters, ",")
	if err := c.Restart(c.IDs()...); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

func (c *Cluster) addNode(votes bool) (n *node, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	n = &node{id: c.firstID() + int32(len(c.nodes))}
	c.emptyDisk(n)
	c.nodes = append(c.nodes, n)
	n.client, err = c.network.open(n.id)
	if err == nil && votes {
		n.controller, err = c.network.open(n.id)
	}
	return n, err
}

func (c *Cluster) emptyDisk(n *node) {
	n.disk = vfs.NewFaulty(vfs.OS())
	if c.opts.Dir == "" {
		n.memory = vfs.NewMem()
		n.metadata = new(broker.MemoryMetadata)
		n.disk = vfs.NewFaulty(n.memory)
	}
}

func (c *Cluster) node(id int32) *node {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.nodes[id-c.firstID()]
}

func (c *Cluster) firstID() int32 {
	if c.opts.FromZero {
		return 0
	}
	return 1
}

// IDs lists the brokers, running or not.
func (c *Cluster) IDs() (ids []int32) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, n := range c.nodes {
		ids = append(ids, n.id)
	}
	return ids
}

// Addr is a broker's address for clients. It stays the same across restarts.
func (c *Cluster) Addr(id int32) string { return c.node(id).client.addr }

// MetricsAddr is the address of a running broker's metrics.listener.
func (c *Cluster) MetricsAddr(id int32) string { return c.node(id).broker.MetricsAddr() }

// Addrs lists every broker's Addr.
func (c *Cluster) Addrs() (addrs []string) {
	for _, id := range c.IDs() {
		addrs = append(addrs, c.Addr(id))
	}
	return addrs
}

// DataDir is a broker's data directory, on its Disk.
func (c *Cluster) DataDir(id int32) string {
	return filepath.Join(cmp.Or(c.opts.Dir, "/data"), "node-"+strconv.Itoa(int(id)))
}

// Disk is a broker's filesystem, which can be made to fail.
func (c *Cluster) Disk(id int32) *vfs.Faulty { return c.node(id).disk }

func (c *Cluster) config(n *node) (broker.Config, error) {
	clients, err := n.client.listen()
	if err != nil {
		return broker.Config{}, err
	}
	cfg := broker.Config{
		Settings: map[string]string{
			"node.id": strconv.Itoa(int(n.id)), "log.dirs": c.DataDir(n.id), "listeners": "PLAINTEXT://" + n.client.addr,
			"broker.session.timeout.ms": "3000", "broker.heartbeat.interval.ms": "200", "replica.fetch.backoff.ms": "100",
			"group.initial.rebalance.delay.ms": "0", "offsets.topic.num.partitions": "4", "transaction.state.log.num.partitions": "4",
		},
		Listeners: map[string]net.Listener{"PLAINTEXT": clients},
		Dialer:    c.network.dialer(n.id), FS: n.disk, Metadata: n.metadata, Logger: c.opts.Logger,
	}
	if len(n.bootstrap) > 0 {
		cfg.Settings["controller.quorum.bootstrap.servers"] = strings.Join(n.bootstrap, ",")
		cfg.Settings["controller.listener.names"] = "CONTROLLER"
	} else if c.voters != "" {
		cfg.Settings["controller.quorum.voters"] = c.voters
		cfg.Settings["controller.listener.names"] = "CONTROLLER"
	}
	if n.controller != nil {
		cfg.Settings["listeners"] += ",CONTROLLER://" + n.controller.addr
		cfg.Listeners["CONTROLLER"], err = n.controller.listen()
		if err != nil {
			return cfg, errors.Join(err, clients.Close())
		}
	}
	maps.Copy(cfg.Settings, c.opts.Settings)
	if c.opts.Configure != nil {
		c.opts.Configure(n.id, &cfg)
	}
	return cfg, nil
}

// Launch starts brokers that are down, and does not wait for them.
func (c *Cluster) Launch(ids ...int32) error {
	for _, id := range ids {
		n := c.node(id)
		if n.broker != nil {
			return fmt.Errorf("broker %d is running", id)
		}
		cfg, err := c.config(n)
		if err == nil {
			n.broker, err = broker.Start(cfg, c.extensions()...)
		}
		if err != nil {
			return fmt.Errorf("start broker %d: %w", id, err)
		}
	}
	return nil
}

func (c *Cluster) extensions() []broker.Extension {
	if c.opts.Extensions == nil {
		return nil
	}
	return c.opts.Extensions()
}

// Restart starts brokers that are down, and waits until they are ready, which takes a majority of the voters.
func (c *Cluster) Restart(ids ...int32) error {
	if err := c.Launch(ids...); err != nil {
		return err
	}
	return c.AwaitReady(ids...)
}

// AwaitReady waits for brokers that have been launched. One that fails is killed.
func (c *Cluster) AwaitReady(ids ...int32) error {
	ctx, cancel := context.WithTimeout(context.Background(), readyTimeout)
	defer cancel()
	for _, id := range ids {
		if err := c.node(id).broker.Ready(ctx); err != nil {
			return errors.Join(fmt.Errorf("broker %d is not ready: %w", id, err), c.Kill(id))
		}
	}
	return c.awaitKnown(ctx, ids)
}

// Add starts one more broker, which is no voter, in a cluster that began with several.
func (c *Cluster) Add() (int32, error) {
	if c.voters == "" {
		return 0, errors.New("a cluster of one has no controller listener for others to join")
	}
	n, err := c.addNode(false)
	if err != nil {
		return 0, err
	}
	return n.id, c.Restart(n.id)
}

// AddCandidate starts one more broker, which can be made a voter. Its bootstrap servers are all the controller listeners so far.
func (c *Cluster) AddCandidate() (int32, error) {
	var bootstrap []string
	for _, id := range c.IDs() {
		if port := c.node(id).controller; port != nil {
			bootstrap = append(bootstrap, port.addr)
		}
	}
	if len(bootstrap) == 0 {
		return 0, errors.New("a cluster of one that is not Growable has no controller listener for others to join")
	}
	n, err := c.addNode(true)
	if err != nil {
		return 0, err
	}
	n.bootstrap = bootstrap
	return n.id, c.Restart(n.id)
}

// ControllerAddr is the address of a broker's controller listener.
func (c *Cluster) ControllerAddr(id int32) string { return c.node(id).controller.addr }

// Recover is broker.Recover for a broker that is down.
func (c *Cluster) Recover(ctx context.Context, id int32, force bool) (*broker.Survey, error) {
	cfg, err := c.config(c.node(id))
	if err != nil {
		return nil, err
	}
	for _, l := range cfg.Listeners {
		_ = l.Close()
	}
	return broker.Recover(ctx, cfg, force, c.extensions()...)
}

func (c *Cluster) end(id int32, how func(*broker.Broker) error) error {
	n := c.node(id)
	b := n.broker
	n.broker = nil
	if b == nil {
		return nil
	}
	return errors.Join(b.Err(), how(b))
}

// Stop shuts a broker down in good order.
func (c *Cluster) Stop(id int32) error { return c.end(id, (*broker.Broker).Close) }

// Kill stops a broker as if its process had died: it tells nobody, but what it has written stays.
func (c *Cluster) Kill(id int32) error { return c.end(id, (*broker.Broker).Kill) }

// CutPower kills a broker of a cluster in memory, and keeps of its unsynced writes only those that seed picks.
func (c *Cluster) CutPower(id int32, seed uint64) error {
	n := c.node(id)
	if n.memory == nil {
		return errors.New("only a cluster in memory can lose power")
	}
	// Nothing that the broker does after the instant of the copy may reach anyone.
	c.Isolate(id)
	defer c.Rejoin(id)
	n.client.hangUp()
	left := n.memory.CrashClone(seed)
	err := c.Kill(id)
	n.memory = left
	n.disk = vfs.NewFaulty(left)
	return err
}

// ReplaceDisk gives a broker that is down an empty disk.
func (c *Cluster) ReplaceDisk(id int32) error {
	n := c.node(id)
	c.emptyDisk(n)
	if n.memory != nil {
		return nil
	}
	return n.disk.RemoveAll(c.DataDir(id))
}

// Isolate cuts a broker off from the other brokers until Rejoin. Clients, and mirrors' sources, still reach it.
func (c *Cluster) Isolate(id int32) { c.network.isolate(id, true) }

// Rejoin undoes Isolate.
func (c *Cluster) Rejoin(id int32) { c.network.isolate(id, false) }

// Close kills every broker and frees the ports. It reports any broker that had failed.
func (c *Cluster) Close() (err error) {
	for _, id := range c.IDs() {
		err = errors.Join(err, c.Kill(id))
	}
	c.network.close()
	return err
}
