// Package admin manages the mirrors of a kmirror cluster.
//
//	c, err := admin.New(admin.Config{Bootstrap: "dr-1:9092,dr-2:9092"})
//	_, err = c.Create(ctx, "dr", map[string]string{"bootstrap.servers": "prod-1:9092"}, admin.CreateOptions{})
//	_, err = c.Add(ctx, "dr", []string{"orders.*"}, admin.AddOptions{})
//	_, err = c.Remove(ctx, "dr", []string{"orders.*"}, admin.RemoveOptions{}) // Fail over.
//
// Every call can be repeated without harm, and is repeated on another broker if its connection breaks.
// A refusal wraps the kerr.Error of its Kafka code. Wherever topics are asked for, each is a name or a
// pattern in Go's syntax that must match whole names, and one that matches nothing is an error.
//
// The API of this package is promised to keep working.
package admin

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
	"github.com/kmirror/kmirror/protocol/props"
	"github.com/kmirror/kmirror/protocol/security"
)

const (
	// DefaultTimeout is how long a broker waits for a change to take effect, unless told otherwise.
	DefaultTimeout = time.Minute
	// DefaultQuietPeriod is how long Promote wants the source to have stood still.
	DefaultQuietPeriod = 5 * time.Second

	connectTimeout = 10 * time.Second
	// answerMargin is how long a broker has to answer beyond the time that it was told to wait.
	answerMargin = time.Minute
	maxAttempts  = 3
)

// Config says how to reach the destination cluster.
type Config struct {
	// Bootstrap lists brokers as bootstrap.servers does.
	Bootstrap string
	// Settings are Kafka client settings, as in a --command-config file. Those for TLS and SASL count, and may name files.
	Settings map[string]string
	// Dialer replaces net.Dialer.DialContext.
	Dialer func(ctx context.Context, network, address string) (net.Conn, error)
}

// A Client is safe for concurrent use. It holds a connection only during a call, so it needs no closing.
type Client struct {
	options protocol.ConnOptions

	mu        sync.Mutex
	addresses []string // The one that answered last comes first.
	learned   bool
}

// New checks cfg. It does not connect.
func New(cfg Config) (*Client, error) {
	addresses, err := props.HostPorts(cfg.Bootstrap)
	if err != nil {
		return nil, fmt.Errorf("bootstrap servers: %w", err)
	}
	settings, err := ResolveSettings(cfg.Settings)
	if err != nil {
		return nil, err
	}
	settings["bootstrap.servers"] = cfg.Bootstrap
	protection, err := security.NewClient(settings, cfg.Dialer)
	if err != nil {
		return nil, err
	}
	options := protection.Protect(protocol.ConnOptions{Dialer: cfg.Dialer, ClientID: "kafka-mirrors"})
	return &Client{addresses: addresses, options: options}, nil
}

// ReadSettings reads a .properties file and resolves it, for Create, Replace or Config.Settings.
func ReadSettings(path string) (map[string]string, error) {
	settings, err := props.Load(path)
	if err != nil {
		return nil, err
	} else if settings, err = ResolveSettings(settings); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return settings, nil
}

// ResolveSettings reads the stores, keytabs and ${...} references that settings name, and returns settings that hold
// their contents instead. A broker reads none of those for a mirror.
func ResolveSettings(settings map[string]string) (map[string]string, error) {
	given := maps.Clone(settings)
	maps.DeleteFunc(given, func(_, value string) bool { return strings.TrimSpace(value) == StoredSecret })
	resolved, err := security.Inline(given)
	if err != nil {
		return nil, err
	}
	for name := range settings {
		_, isGiven := given[name]
		_, isResolved := resolved[name]
		if !isGiven && !isResolved {
			resolved[name] = StoredSecret
		}
	}
	return resolved, nil
}

// connect returns a connection to the first broker that answers.
func (c *Client) connect(ctx context.Context) (*protocol.Conn, error) {
	c.mu.Lock()
	addresses := slices.Clone(c.addresses)
	c.mu.Unlock()
	var failures []error
	for _, address := range addresses {
		dialCtx, cancel := context.WithTimeout(ctx, connectTimeout)
		conn, err := protocol.Dial(dialCtx, address, c.options)
		if err == nil {
			c.remember(dialCtx, conn, address)
		}
		cancel()
		if err != nil {
			failures = append(failures, err)
			continue
		}
		if _, err := conn.Version(mirrormsg.KeyListMirrors, 0); err != nil {
			_ = conn.Close()
			const format = "the broker at %s does not serve the mirror RPCs: " +
				"give the address of the destination, a kmirror cluster, not that of the source"
			return nil, fmt.Errorf(format, address)
		}
		return conn, nil
	}
	return nil, fmt.Errorf("no broker of the destination answers: %w", errors.Join(failures...))
}

// remember moves an address to the front and, the first time, learns the other brokers in case this one dies.
func (c *Client) remember(ctx context.Context, conn *protocol.Conn, address string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.addresses = slices.Insert(slices.DeleteFunc(c.addresses, func(a string) bool { return a == address }), 0, address)
	if _, err := conn.Version(mirrormsg.KeyListMirrors, 0); err != nil || c.learned {
		return
	}
	resp, err := conn.Request(ctx, &kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{}})
	if err != nil {
		return
	}
	c.learned = true
	for _, b := range resp.(*kmsg.MetadataResponse).Brokers {
		if a := net.JoinHostPort(b.Host, strconv.Itoa(int(b.Port))); !slices.Contains(c.addresses, a) {
			c.addresses = append(c.addresses, a)
		}
	}
}

// send returns the response to a request on which the broker may sit for wait.
func send[R kmsg.Response](ctx context.Context, c *Client, req kmsg.Request, wait time.Duration) (none R, err error) {
	ctx, cancel := context.WithTimeout(ctx, wait+answerMargin)
	defer cancel()
	for range maxAttempts {
		conn, dialErr := c.connect(ctx)
		if dialErr != nil {
			return none, errors.Join(err, dialErr)
		}
		var resp kmsg.Response
		resp, err = conn.Request(ctx, req)
		_ = conn.Close()
		if errors.Is(err, kerr.UnsupportedVersion) { // The broker is too old to understand the request in full.
			return none, err
		}
		if err == nil {
			return resp.(R), nil
		} else if ctx.Err() != nil {
			break
		}
	}
	return none, err
}

// call is send for a mirror RPC, whose response has a status.
func call[R interface {
	kmsg.Response
	Err() error
}](ctx context.Context, c *Client, req kmsg.Request, wait time.Duration) (R, error) {
	resp, err := send[R](ctx, c, req, wait)
	if err == nil {
		err = resp.Err()
	}
	return resp, err
}
