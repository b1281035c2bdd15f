// Package broker is a Kafka-compatible broker that runs inside a Go program. It knows nothing of mirroring,
// which is an [Extension]:
//
//	b, err := broker.Start(broker.Config{Settings: map[string]string{"log.dirs": dir}}, mirror.New())
//
// [Start], [Config], [MemoryMetadata] and the methods of [Broker] are promised to keep working. The rest, including
// [Extension] and [Host], exists for kmirror's other packages, and may change.
package broker

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/internal/api"
	"github.com/kmirror/kmirror/broker/internal/descriptors"
	"github.com/kmirror/kmirror/broker/internal/group"
	"github.com/kmirror/kmirror/broker/internal/monitor"
	"github.com/kmirror/kmirror/broker/internal/node"
	"github.com/kmirror/kmirror/broker/internal/quorum"
	"github.com/kmirror/kmirror/broker/internal/server"
	"github.com/kmirror/kmirror/broker/internal/settings"
	"github.com/kmirror/kmirror/broker/internal/share"
	"github.com/kmirror/kmirror/broker/internal/txn"
	"github.com/kmirror/kmirror/protocol/props"
	"github.com/kmirror/kmirror/storage/vfs"
)

// Config describes a broker. The zero value is node 1 of a cluster of one, on 127.0.0.1:9092, with its data in ./kmirror-data.
type Config struct {
	// Settings are those of a server.properties.
	Settings map[string]string
	// Listeners, by name, are used in place of binding the addresses that the listeners setting gives.
	// The broker closes them, even if it fails to start.
	Listeners map[string]net.Listener
	// Dialer opens the connections to other brokers and to mirrors' sources. The default is a net.Dialer's.
	Dialer func(ctx context.Context, network, address string) (net.Conn, error)
	// FS holds the data directories. The default is the real filesystem.
	FS vfs.FS
	// Metadata holds the metadata log when FS is not the real filesystem. Pass the same one to restart a broker.
	Metadata *MemoryMetadata
	// Logger defaults to one that discards.
	Logger *slog.Logger
	// Registry gets the broker's metrics while it runs. The default is one of its own, with Go's and the process's too.
	Registry *prometheus.Registry
	// Intercept sees each Kafka request but SASL's, from clients and from other brokers, before its handler,
	// which it may call as serve. An error closes the connection, and a nil response sends nothing.
	// A request's bytes are valid until Intercept returns.
	Intercept func(ctx context.Context, req kmsg.Request, serve func() kmsg.Response) (kmsg.Response, error)
}

// MemoryMetadata is a node's metadata log in memory. The zero value is empty and ready to use.
type MemoryMetadata struct {
	once  sync.Once
	store *quorum.Store
}

func (m *MemoryMetadata) open() *quorum.Store {
	m.once.Do(func() { m.store = quorum.NewMemoryStore() })
	return m.store
}

// A Broker is a running node.
type Broker struct {
	node      *node.Node
	server    *server.Server
	monitor   *monitor.Monitor
	listeners listeners
	stopped   sync.Once
	stopErr   error
}

// Start starts a broker. A cluster of one is ready when Start returns. Any other node needs a majority of the
// voters, so Start returns at once, and requests wait until it is [Broker.Ready].
func Start(cfg Config, extensions ...Extension) (*Broker, error) {
	b := &Broker{listeners: listeners{given: cfg.Listeners}}
	opts, err := resolve(cfg, extensions)
	if err == nil {
		opts.Endpoints, err = b.listeners.bind(opts.Listeners)
	}
	if err == nil {
		opts.ControllerAddress = b.listeners.withBoundPort(opts.ControllerAddress, opts.ToVoters)
		opts.Callable = b.listeners.hasFixedPort(opts.Listeners, opts.InterBroker)
		b.node, err = node.Open(opts)
	}
	if err != nil {
		b.listeners.close()
		return nil, err
	}
	b.monitor = monitor.New(b.node, cfg.Registry)
	b.server = newServer(b.node, b.monitor, cfg)
	if err = b.attach(extensions); err == nil {
		err = b.listeners.serve(b.server, b.node, opts.Node)
	}
	if err == nil {
		err = b.monitor.Start()
	}
	if err == nil {
		err = b.node.Start()
	}
	if err == nil && b.node.AwaitAlone() {
		err = b.Ready(context.Background())
	}
	if err != nil {
		return nil, errors.Join(err, b.Kill())
	}
	return b, nil
}

// resolve checks the settings, and fills in what cfg leaves out.
func resolve(cfg Config, extensions []Extension) (opts node.Options, err error) {
	cfg.Settings, err = props.Expand(cfg.Settings)
	if err != nil {
		return opts, err
	}
	var brokerDefs, topicDefs []props.Def
	for _, e := range extensions {
		forBrokers, forTopics := e.Settings()
		brokerDefs = append(brokerDefs, forBrokers...)
		topicDefs = append(topicDefs, forTopics...)
	}
	opts = node.Options{
		Given: cfg.Settings, BrokerSchema: settings.Broker(brokerDefs...), TopicSchema: settings.Topic(topicDefs...),
		FS: cfg.FS, Dialer: cfg.Dialer,
	}
	opts.Node, err = settings.Resolve(opts.BrokerSchema, cfg.Settings)
	if err != nil {
		return opts, err
	}
	opts.Logger = cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler)).With("node", opts.ID)
	if len(opts.Ignored) > 0 {
		opts.Logger.Warn("these settings have no meaning in kmirror and are ignored", "settings", opts.Ignored)
	}
	if opts.Dialer == nil {
		opts.Dialer = new(net.Dialer).DialContext
	}
	if opts.FS == nil {
		opts.FS = vfs.OS()
	}
	if cfg.Metadata != nil || !vfs.IsOS(opts.FS) {
		opts.Store = cmp.Or(cfg.Metadata, new(MemoryMetadata)).open()
	}
	return opts, nil
}

// attach gives the node its handlers, coordinators and extensions.
func (b *Broker) attach(extensions []Extension) error {
	host := &Host{node: b.node, monitor: b.monitor, groups: group.Attach(b.node), listeners: &b.listeners}
	host.txns = txn.Attach(b.node, host.groups)
	api.Attach(b.node, host.txns, &host.reservations)
	share.Attach(b.node, host.groups)
	for _, e := range extensions {
		if err := e.Attach(host); err != nil {
			return err
		}
	}
	return nil
}

func newServer(n *node.Node, m *monitor.Monitor, cfg Config) *server.Server {
	v := n.Config()
	return server.New(server.Options{
		MaxRequestBytes: v.Network.MaxRequestBytes, Memory: n.Memory(), MaxDescriptors: descriptors.ForClients(),
		MaxConnections: v.Network.MaxConnections, IdleTimeout: v.Network.IdleTimeout,
		SendBufferBytes: v.Network.SendBufferBytes, ReceiveBufferBytes: v.Network.ReceiveBufferBytes,
		MaxPerHost: v.Network.MaxPerHost(), HandshakeTimeout: v.Network.HandshakeTimeout,
		Intercept: cfg.Intercept, Observe: m.Observer(), Logger: n.Logger(),
	})
}

// ID is the broker's node.id.
func (b *Broker) ID() int32 { return b.node.ID() }

// Addr is the advertised host:port of the first listener for clients.
func (b *Broker) Addr() string { return b.listeners.first }

// Ready returns once the broker has joined its cluster and serves clients, or with the reason why it never will.
func (b *Broker) Ready(ctx context.Context) error {
	select {
	case <-b.node.Ready():
		return nil
	case <-b.Done():
		return context.Cause(b.node.Context())
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Done is closed when the broker has been stopped, or cannot go on. It must be closed in either case.
func (b *Broker) Done() <-chan struct{} { return b.node.Context().Done() }

// Err says why the broker cannot go on. It is nil while the broker runs, and after it has been stopped.
func (b *Broker) Err() error {
	if err := context.Cause(b.node.Context()); !errors.Is(err, node.ErrStopped) {
		return err
	}
	return nil
}

// Close hands the broker's partitions to others, stops it, and leaves all its data on disk. It may be called again.
func (b *Broker) Close() error { return b.stop(true) }

// Kill stops the broker as a crash would look to the rest of its cluster: with no handover, and with its next
// start counted as an unclean one. It is for tests.
func (b *Broker) Kill() error { return b.stop(false) }

func (b *Broker) stop(clean bool) error {
	b.stopped.Do(func() {
		if clean {
			b.node.HandOver()
			if len(b.node.Image().Brokers) > 1 {
				b.server.Drain()
			}
		}
		// Handlers and the node's goroutines may wait for each other, so both are told before either is waited for.
		// The server is first: a closed connection sends a client to another broker, as an error would not.
		b.server.Close()
		err := b.node.Halt()
		b.server.Wait()
		b.listeners.close()
		b.monitor.Close()
		b.stopErr = errors.Join(err, b.node.Close(clean))
		b.node.Logger().Info("broker has stopped")
	})
	return b.stopErr
}
