package remote

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"net"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/security"
)

// Probed is what Probe found.
type Probed struct {
	ClusterID string
	Brokers   []string
	CanMirror bool
	// Warnings names the bootstrap addresses that do not answer, when others do.
	Warnings []string
}

type reached struct {
	listing   Listing
	canMirror bool
	err       error
	rejected  bool // The error is a verdict on credentials.
}

// Check refuses a configuration that allows no client. It connects to nothing.
func (cfg Config) Check() error {
	kafka, err := secured(cfg, nil).newKafkaClient()
	if err != nil {
		return protocol.Errorf(kerr.InvalidConfig, "the settings allow no client; check client.id and bootstrap.servers: %w", err)
	}
	kafka.Close()
	return nil
}

// Probe reaches the bootstrap addresses and then every broker that they advertise, and names the step that
// fails. It pins nothing: cfg.ClusterID plays no part.
func Probe(ctx context.Context, cfg Config, dialer protocol.Dialer) (Probed, error) {
	c := secured(cfg, dialer)
	var found Probed
	var first *reached
	var failures []error
	for _, r := range c.reachAll(ctx, strings.Split(cfg.Bootstrap, ",")) {
		switch {
		case r.err != nil:
			failures = append(failures, r.err)
			found.Warnings = append(found.Warnings, r.err.Error())
		case first == nil:
			first = &r
		case r.listing.ClusterID != first.listing.ClusterID:
			return Probed{}, fmt.Errorf("bootstrap.servers leads to two clusters, %s and %s", first.listing.ClusterID, r.listing.ClusterID)
		}
	}
	if first == nil {
		return Probed{}, errors.Join(failures...)
	}
	found.ClusterID = first.listing.ClusterID
	found.CanMirror = first.canMirror
	found.Brokers = slices.Sorted(maps.Values(first.listing.Brokers))
	failures = nil
	for i, r := range c.reachAll(ctx, found.Brokers) {
		if r.err == nil && r.listing.ClusterID != found.ClusterID {
			r.err = fmt.Errorf("%s leads from here to the cluster %s, not to %s", found.Brokers[i], r.listing.ClusterID, found.ClusterID)
		}
		if r.err != nil {
			failures = append(failures, fmt.Errorf("%w; the source advertises that address, so check its advertised.listeners", r.err))
		}
	}
	return found, errors.Join(failures...)
}

func (c *Client) reachAll(ctx context.Context, addresses []string) []reached {
	all := make([]reached, len(addresses))
	var wg sync.WaitGroup
	for i, address := range addresses {
		wg.Go(func() { all[i] = c.reach(ctx, address) })
	}
	wg.Wait()
	return all
}

func (c *Client) reach(ctx context.Context, address string) reached {
	step := "TCP"
	hint := ""
	traced := Client{cfg: c.cfg, security: c.security, dialer: func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := c.dialer(ctx, network, address)
		if errors.As(err, new(*net.DNSError)) {
			step = "DNS"
		} else if err == nil {
			step = "Kafka handshake"
			hint = " (is it a Kafka listener, and is security.protocol right for it?)"
		}
		return conn, err
	}}
	conn, l, err := traced.connect(ctx, address)
	if alert, ok := errors.AsType[*net.OpError](err); ok && alert.Op == "remote error" {
		step = "TLS handshake"
		hint = " (does the source trust our certificate?)" // TLS 1.3 says so only at the first read.
	}
	if errors.Is(err, security.ErrTLS) || errors.Is(err, security.ErrSASL) { // They name their step.
		return reached{err: fmt.Errorf("cannot reach the source at %s: %w", address, err), rejected: isRejection(err)}
	} else if err != nil {
		return reached{err: fmt.Errorf("cannot reach the source at %s: %s failed%s: %w", address, step, hint, err), rejected: isRejection(err)}
	}
	defer conn.Close()
	if v, _ := conn.Version(kmsg.Fetch.Int16(), math.MaxInt16); v < 4 {
		return reached{err: fmt.Errorf("the source at %s is too old: it cannot send record batches of format v2", address)}
	}
	return reached{listing: l, canMirror: canMirror(conn)}
}

// TryLogin returns an error only if no bootstrap address will do, and some broker there has rejected the credentials or is of another
// cluster than clusterID. Any cluster will do if that is empty.
func TryLogin(ctx context.Context, cfg Config, dialer protocol.Dialer, clusterID string) (rejection error) {
	cfg.ClusterID = clusterID
	c := secured(cfg, dialer)
	for _, r := range c.reachAll(ctx, strings.Split(cfg.Bootstrap, ",")) {
		switch {
		case r.rejected:
			rejection = r.err
		case r.err != nil:
		case clusterID == "" || r.listing.ClusterID == clusterID:
			return nil
		default:
			rejection = c.pinned(r.listing)
		}
	}
	return rejection
}

// isRejection tells a login that has failed from one that has only not been answered.
func isRejection(err error) bool {
	alert, isOpError := errors.AsType[*net.OpError](err)
	unanswered := errors.Is(err, context.DeadlineExceeded) || errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, context.Canceled)
	return !unanswered && (IsAuthentication(err) || isOpError && alert.Op == "remote error")
}
