package apache

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/magiconair/properties"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol"

	"github.com/kmirror/kmirror/internal/loopback"
)

// startStopTimeout bounds starting and stopping on a loaded machine.
const startStopTimeout = 3 * time.Minute

// Options describes one broker.
type Options struct {
	Java
	// Version is Latest (the default), LastOfOlderFlow, or Oldest, which brings its own ZooKeeper.
	Version string
	// Dir holds the data, settings and output. [StartT] defaults it to a temporary directory.
	Dir string
	// Addr is the host:port of the PLAINTEXT listener. The default is a free loopback port.
	Addr string
	// Listeners adds listeners, each as NAME://host:port.
	Listeners []string
	// Settings override the defaults, which make internal topics small and unreplicated.
	Settings map[string]string
	// ClusterID joins brokers of Latest into one cluster. The default is a new id.
	ClusterID string
	// ZooKeeper is another Broker's, whose cluster a broker of Oldest then joins. Settings must give it its own broker.id.
	ZooKeeper string
}

// A Broker is one Apache Kafka broker, which is also its cluster's controller. Its methods are not concurrent.
type Broker struct {
	Addr      string // For bootstrap.servers.
	DataDir   string // Its log.dirs.
	ZooKeeper string // The address, if it is of Oldest.

	options          Options
	kafka, zookeeper *process // Nil until started. Only Oldest has a zookeeper.
}

// StartT starts a broker that lasts until the test ends.
func StartT(t testing.TB, o Options) *Broker {
	t.Helper()
	if o.Dir == "" {
		dir, err := os.MkdirTemp("", "apache-kafka-") // t.TempDir may have a comma, which would split log.dirs.
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = os.RemoveAll(dir) })
		o.Dir = dir
	}
	b, err := Start(t.Context(), o)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		b.Close()
		if t.Failed() {
			t.Logf("Apache Kafka's last output:\n%s", b.Output())
		}
	})
	return b
}

// Start starts a broker and waits until it serves. The context bounds only that; Close ends the broker.
func Start(ctx context.Context, o Options) (*Broker, error) {
	if o.Dir == "" || strings.Contains(o.Dir, ",") {
		return nil, fmt.Errorf("start Apache Kafka: need a directory with no comma in its path, not %q", o.Dir)
	}
	free, err := loopback.FreeAddrs(2)
	if err != nil {
		return nil, err
	}
	o.Version = cmp.Or(o.Version, Latest)
	b := &Broker{Addr: cmp.Or(o.Addr, free[0]), DataDir: filepath.Join(o.Dir, "data"), options: o}
	if err = b.prepare(ctx, free[1]); err == nil {
		err = b.Restart(ctx)
	}
	if err != nil {
		b.Close()
		return nil, fmt.Errorf("start Apache Kafka %s: %w", o.Version, err)
	}
	return b, nil
}

func (b *Broker) path(name string) string { return filepath.Join(b.options.Dir, name) }

// prepare writes the settings and readies the metadata store, which listens at metadataAddr.
func (b *Broker) prepare(ctx context.Context, metadataAddr string) error {
	o := b.options
	listeners := strings.Join(append([]string{"PLAINTEXT://" + b.Addr}, o.Listeners...), ",")
	s := map[string]string{
		"log.dirs": b.DataDir, "group.initial.rebalance.delay.ms": "0", "log.cleaner.dedupe.buffer.size": "16777216",
		"offsets.topic.replication.factor": "1", "offsets.topic.num.partitions": "4",
	}
	for _, topic := range []string{"transaction.state.log", "share.coordinator.state.topic"} {
		s[topic+".replication.factor"] = "1"
		s[topic+".min.isr"] = "1"
		s[topic+".num.partitions"] = "4"
	}
	if o.Version == Oldest {
		b.ZooKeeper = cmp.Or(o.ZooKeeper, metadataAddr)
		maps.Copy(s, map[string]string{"broker.id": "1", "listeners": listeners, "zookeeper.connect": b.ZooKeeper,
			"zookeeper.connection.timeout.ms": strconv.FormatInt(startStopTimeout.Milliseconds(), 10),
			"zookeeper.session.timeout.ms":    "18000"})
	} else {
		maps.Copy(s, map[string]string{"node.id": "1", "listeners": listeners + ",CONTROLLER://" + metadataAddr,
			"process.roles":             "broker,controller",
			"controller.listener.names": "CONTROLLER", "controller.quorum.voters": "1@" + metadataAddr,
			"listener.security.protocol.map": "CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SSL:SSL,SASL_PLAINTEXT:SASL_PLAINTEXT,SASL_SSL:SASL_SSL"})
	}
	maps.Copy(s, o.Settings)
	if err := writeProperties(b.path("server.properties"), s); err != nil {
		return err
	}
	if o.ZooKeeper != "" {
		return nil
	}
	if o.Version == Oldest {
		return b.startZooKeeper(ctx, metadataAddr)
	}
	format, err := Java{}.command(ctx, o.Version, "kafka.tools.StorageTool", "format", "--ignore-formatted",
		"--config", b.path("server.properties"), "--cluster-id", cmp.Or(o.ClusterID, protocol.NewUUID().String()))
	if err != nil {
		return err
	}
	if output, err := format.CombinedOutput(); err != nil {
		return fmt.Errorf("format its storage: %w\n%s", err, tail(output))
	}
	return nil
}

func (b *Broker) startZooKeeper(ctx context.Context, addr string) error {
	host, port, _ := net.SplitHostPort(addr)
	err := writeProperties(b.path("zoo.cfg"), map[string]string{
		"dataDir": b.path("zookeeper"), "clientPortAddress": host, "clientPort": port, "admin.enableServer": "false"})
	if err == nil {
		b.zookeeper, err = b.launch(ctx, "org.apache.zookeeper.server.ZooKeeperServerMain", b.path("zoo.cfg"))
	}
	return err
}

func writeProperties(path string, settings map[string]string) error {
	p := properties.NewProperties()
	p.DisableExpansion = true
	for key, value := range settings {
		p.MustSet(key, value)
	}
	var text strings.Builder
	if _, err := p.Write(&text, properties.UTF8); err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return os.WriteFile(path, []byte(text.String()), 0o600)
}

// Restart starts the broker on the same address and data, stopping it first if it runs, and waits until it serves.
func (b *Broker) Restart(ctx context.Context) (err error) {
	b.Stop()
	ctx, cancel := context.WithTimeout(ctx, startStopTimeout)
	defer cancel()
	if b.kafka, err = b.launch(ctx, "kafka.Kafka", b.path("server.properties")); err != nil {
		return err
	}
	for {
		if err = b.serves(ctx); err == nil {
			return nil
		}
		select {
		case <-b.kafka.exited:
			return fmt.Errorf("the broker exited:\n%s", b.Output())
		case <-ctx.Done():
			return fmt.Errorf("the broker does not serve at %s: %w\n%s", b.Addr, err, b.Output())
		case <-time.After(100 * time.Millisecond):
		}
	}
}

func (b *Broker) serves(ctx context.Context) error {
	conn, err := protocol.Dial(ctx, b.Addr, protocol.ConnOptions{})
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	resp, err := conn.Request(ctx, &kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{}})
	if err == nil && len(resp.(*kmsg.MetadataResponse).Brokers) == 0 {
		err = errors.New("it has not registered")
	}
	return err
}

// Tool runs a main class of the broker's own version, for what the tools of Latest cannot do with it.
func (b *Broker) Tool(ctx context.Context, class string, args ...string) error {
	cmd, err := b.options.command(ctx, b.options.Version, class, args...)
	if err != nil {
		return err
	}
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", class, err, tail(output))
	}
	return nil
}

// PID is the process id of the running broker.
func (b *Broker) PID() int { return b.kafka.cmd.Process.Pid }

// Stop shuts the broker down cleanly.
func (b *Broker) Stop() { b.kafka.end(syscall.SIGTERM) }

// Kill ends the broker as kill -9 does. Oldest can restart only once its ZooKeeper session has expired.
func (b *Broker) Kill() { b.kafka.end(syscall.SIGKILL) }

// Close kills all of the broker's processes.
func (b *Broker) Close() {
	b.Kill()
	b.zookeeper.end(syscall.SIGKILL)
}

// Output returns the end of what the broker has logged.
func (b *Broker) Output() string {
	output, _ := os.ReadFile(b.path("output.log"))
	return string(tail(output))
}

type process struct {
	cmd    *exec.Cmd
	exited chan struct{}
}

func (b *Broker) launch(ctx context.Context, class, config string) (*process, error) {
	cmd, err := b.options.command(context.WithoutCancel(ctx), b.options.Version, class, config)
	if err != nil {
		return nil, err
	}
	output, err := os.OpenFile(b.path("output.log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	if err != nil {
		return nil, err
	}
	defer func() { _ = output.Close() }()
	cmd.Stdout, cmd.Stderr = output, output
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	p := &process{cmd, make(chan struct{})}
	go func() {
		_ = cmd.Wait() // A signal is how it is meant to end.
		close(p.exited)
	}()
	return p, nil
}

func (p *process) end(signal os.Signal) {
	if p == nil {
		return
	}
	_ = p.cmd.Process.Signal(signal) // It may have exited already.
	select {
	case <-p.exited:
	case <-time.After(startStopTimeout):
		p.end(syscall.SIGKILL)
	}
}
