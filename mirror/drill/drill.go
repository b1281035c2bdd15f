// Package drill rehearses a failover: it starts a throwaway cluster of one node that holds what --remove would leave on a standby now.
// It exists for kmirror drill, and may change.
//
// Invariants:
//
//   - It only reads from the standby, as a consumer does, and asks it for dry runs. It learns nothing of the source's credentials.
//   - Its node joins no cluster, advertises no address of the standby's, and writes only in a directory of its own.
//   - Its topics are read-only until all of them hold the same cut.
package drill

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/protocol/props"
)

// Config describes a drill.
type Config struct {
	// Bootstrap lists brokers of the standby, and ClientSettings are as in a --command-config file.
	Bootstrap      string
	ClientSettings map[string]string
	Mirror         string
	// Topics are names or patterns. With none, the drill has all that are in the mirror.
	Topics []string
	// Since, unless it is zero, leaves out older records of the topics that are not compacted.
	Since time.Time

	// Settings are those of a server.properties, which may be a standby node's own.
	Settings map[string]string
	// Listen is the host:port of the first listener for clients, in the place of what Settings say.
	Listen string
	// Dir gets a directory for the drill's data. The default is the system's for temporary files.
	Dir string

	Logger *slog.Logger
	// Progress, if set, is called about once a second while records are copied.
	Progress func(Progress)
}

// Progress counts offsets, and the bytes that have been copied.
type Progress struct{ Done, Total, Bytes int64 }

// A Drill is a running one.
type Drill struct {
	Report Report
	node   *broker.Broker
	dir    *directory
}

// hostKeeper is the extension through which a drill reaches its node.
type hostKeeper struct{ host *broker.Host }

func (*hostKeeper) Settings() (forBrokers, forTopics []props.Def) { return nil, nil }

func (k *hostKeeper) Attach(host *broker.Host) error {
	k.host = host
	return nil
}

// Start returns once the drill's topics take writes. After an error it has left nothing behind.
func Start(ctx context.Context, cfg Config) (_ *Drill, err error) {
	began := time.Now()
	from, err := openStandby(ctx, cfg)
	if err != nil {
		return nil, err
	}
	defer from.client.Close()
	readiness, taken, err := from.survey(ctx)
	if err != nil {
		return nil, err
	}
	d := new(Drill)
	defer func() {
		if err != nil {
			err = errors.Join(err, d.Close())
		}
	}()
	host, err := d.startNode(cfg, taken)
	if err != nil {
		return nil, err
	}
	c := newCopier(host, from, cfg)
	if err := c.copyAccess(ctx); err != nil {
		return nil, err
	}
	cut, err := c.copyUntilCut(ctx)
	if err != nil {
		return nil, err
	}
	if err := c.failOver(ctx, cut); err != nil {
		return nil, err
	}
	d.Report = c.report(ctx, cut, began, readiness)
	d.Report.Bootstrap = d.node.Addr()
	return d, nil
}

func (d *Drill) startNode(cfg Config, taken []string) (_ *broker.Host, err error) {
	settings, err := nodeSettings(cfg, taken)
	if err != nil {
		return nil, err
	}
	d.dir, err = makeDirectory(cfg.Dir)
	if err != nil {
		return nil, err
	}
	settings["log.dirs"] = d.dir.data()
	keeper := new(hostKeeper)
	d.node, err = broker.Start(broker.Config{Settings: settings, Logger: cfg.Logger}, mirror.New(), keeper)
	if err != nil {
		return nil, fmt.Errorf("start the drill's node: %w", err)
	}
	return keeper.host, nil
}

// Done is closed if the drill's node cannot go on.
func (d *Drill) Done() <-chan struct{} { return d.node.Done() }

// Close stops the drill, and removes its data.
func (d *Drill) Close() (err error) {
	if d.node != nil {
		err = d.node.Err()
		_ = d.node.Kill() // What it fails to write is about to be removed.
	}
	if d.dir != nil {
		err = errors.Join(err, d.dir.remove())
	}
	return err
}

// ParseSince reads an ISO 8601 time, or a duration that counts back from now.
func ParseSince(text string, now time.Time) (time.Time, error) {
	if back, err := time.ParseDuration(text); err == nil && back >= 0 {
		return now.Add(-back), nil
	}
	since, err := intent.ParseTime(text)
	if err != nil {
		return since, fmt.Errorf("%q is neither a duration, such as 90m, nor a time; %w", text, err)
	}
	return since, nil
}
