package drill

// This file asks the standby what a failover would do.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/text"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
	"github.com/kmirror/kmirror/protocol/props"
)

const (
	connectTimeout = 10 * time.Second
	requestTimeout = time.Minute
)

// A standby is the cluster whose failover is rehearsed.
type standby struct {
	admin     *admin.Client
	client    *remote.Client
	selection mirrormsg.Selection
	clusterID string
	addresses []string // Those that it advertises on the listener by which it is reached.
	secured   bool     // It is reached by TLS or SASL.
}

// openStandby returns one whose client the caller must close.
func openStandby(ctx context.Context, cfg Config) (*standby, error) {
	s := &standby{selection: mirrormsg.Selection{Mirror: cfg.Mirror, Topics: cfg.Topics}}
	if len(cfg.Topics) == 0 {
		s.selection.Topics = []string{".*"}
	}
	var err error
	s.admin, err = admin.New(admin.Config{Bootstrap: cfg.Bootstrap, Settings: cfg.ClientSettings})
	if err != nil {
		return nil, err
	}
	if err := s.checkMirror(ctx); err != nil {
		return nil, err
	}
	settings, err := admin.ResolveSettings(cfg.ClientSettings)
	if err != nil {
		return nil, err
	}
	seeds, _ := props.HostPorts(cfg.Bootstrap) // The admin client has accepted them.
	settings["bootstrap.servers"] = strings.Join(seeds, ",")
	s.secured = !strings.EqualFold(cmp.Or(strings.TrimSpace(settings["security.protocol"]), "PLAINTEXT"), "PLAINTEXT")
	connection := remote.Config{
		Bootstrap:      settings["bootstrap.servers"],
		ClientID:       "kmirror-drill",
		RequestTimeout: requestTimeout,
		ConnectTimeout: connectTimeout,
		Security:       remote.SecurityOf(settings),
	}
	dial := new(net.Dialer).DialContext
	probed, err := remote.Probe(ctx, connection, dial)
	if err != nil {
		return nil, fmt.Errorf("reach the standby, which is this drill's source: %w", err)
	}
	s.clusterID = probed.ClusterID
	s.addresses = probed.Brokers
	connection.ClusterID = probed.ClusterID
	s.client = remote.New(connection, dial)
	return s, nil
}

func (s *standby) checkMirror(ctx context.Context) error {
	mirrors, err := s.admin.List(ctx)
	if err != nil {
		return err
	}
	i := slices.IndexFunc(mirrors, func(m admin.Mirror) bool { return m.Mirror == s.selection.Mirror })
	switch {
	case i < 0:
		return fmt.Errorf("mirror %q does not exist", s.selection.Mirror)
	case mirrors[i].Pushes:
		return fmt.Errorf("mirror %q pushes to another cluster, so there is no failover to rehearse", s.selection.Mirror)
	}
	return nil
}

// survey returns the findings of a dry run on what would break for applications, and the addresses of all the standby's listeners.
func (s *standby) survey(ctx context.Context) (readiness, addresses []string, _ error) {
	resp, err := s.dryRun(ctx, false)
	if err != nil {
		return nil, nil, fmt.Errorf("the standby's dry run of the failover fails: %w", err)
	}
	readiness = slices.DeleteFunc(resp.Warnings, func(w string) bool { return !strings.HasPrefix(w, mirrormsg.ReadinessPrefix) })
	return readiness, slices.Concat(s.addresses, resp.Addresses), nil
}

// A cut is what a failover would have left at one moment.
type cut struct {
	at time.Time
	// topics each have an outline for every partition, in order.
	topics   []mirrormsg.TopicResult
	warnings []string
}

// takeCut asks for what a failover would leave now.
func (s *standby) takeCut(ctx context.Context) (cut, error) {
	resp, err := s.dryRun(ctx, true)
	if err != nil {
		return cut{}, fmt.Errorf("ask the standby what a failover would leave: %w", err)
	}
	c := cut{at: time.Now(), warnings: resp.Warnings}
	var stopped []string
	for _, t := range resp.Topics {
		switch {
		case t.Err() != nil:
			return c, fmt.Errorf("the standby's dry run of the failover fails: %s: %w", t.Topic, t.Err())
		case t.Unchanged:
			stopped = append(stopped, t.Topic)
		case len(t.Outlines) < int(t.Partitions):
			return c, fmt.Errorf("%s is failing over just now, or the standby's brokers are too old for a drill", t.Topic)
		default:
			c.topics = append(c.topics, t)
		}
	}
	if len(c.topics) == 0 {
		return c, fmt.Errorf("there is nothing to rehearse, since these topics have failed over already: %s", text.Some(stopped))
	}
	if len(stopped) > 0 {
		c.warnings = append(c.warnings, "these topics have failed over already, and are not in the drill: "+text.Some(stopped))
	}
	return c, nil
}

// dryRun asks each broker in turn, until one answers. It gives either a cut or the findings on readiness.
func (s *standby) dryRun(ctx context.Context, forCut bool) (*mirrormsg.RemoveTopicsFromMirrorResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, 2*requestTimeout)
	defer cancel()
	var failures []error
	for _, address := range s.addresses {
		conn, err := s.client.Dial(ctx, address)
		if err != nil {
			failures = append(failures, err)
			continue
		}
		answer, err := conn.Request(ctx, &mirrormsg.RemoveTopicsFromMirrorRequest{Selection: s.selection, ValidateOnly: true, Drill: forCut})
		_ = conn.Close()
		if err == nil {
			resp := answer.(*mirrormsg.RemoveTopicsFromMirrorResponse)
			return resp, resp.Err()
		}
		failures = append(failures, err)
	}
	return nil, errors.Join(failures...)
}

// troubles returns what is wrong with the mirror now.
func (s *standby) troubles(ctx context.Context) (troubles []string) {
	d, err := s.admin.Describe(ctx, s.selection.Mirror, s.selection.Topics...)
	if err != nil {
		return []string{"the standby's health is not known: " + err.Error()}
	}
	for _, t := range d.Troubles() {
		troubles = append(troubles, t.String())
	}
	return troubles
}
