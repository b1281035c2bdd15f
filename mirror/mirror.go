// Package mirror adds cluster mirroring (KIP-1279) to a broker:
//
//	b, err := broker.Start(cfg, mirror.New())
//
// A mirror copies topics from a source cluster byte for byte, at the same offsets, and keeps them read-only
// until they fail over. Package mirror/admin manages mirrors, and docs/mirroring.md says what they do.
//
// Intent (follow, pause, stop) lives in the cluster's metadata, and progress in the topic __mirror_state.
// The two cannot change together, so:
//
//   - A partition's life cycle is a pure function of both (lifecycle.go), and its leader alone drives it.
//   - Every step can be repeated. A state is recorded only once the work for it is done.
//   - A partition is writable only after its STOPPED record is durable.
//   - Nothing is appended to a log that has not been confirmed against the current source leader's.
//   - A record leaves a log only by following the source's log start, by compaction, or into truncated/.
//   - Nothing that a failover does needs the source.
//
// [New] is promised to keep working. The methods of [Extension] exist for package broker, and may change.
package mirror

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror/internal/throttle"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
	"github.com/kmirror/kmirror/protocol/props"
	"github.com/kmirror/kmirror/protocol/security"
)

// An Extension is mirroring for one start of one broker.
type Extension struct {
	vault   vault
	schema  *props.Schema // Of a mirror's settings.
	host    *broker.Host
	log     *slog.Logger
	store   *store
	engine  *engine
	syncers syncers
	meters  meters
	metrics *metrics
	limiter throttle.Limiter // Of the listed replicas.
	running atomic.Bool
	// life ends when the broker stops.
	life context.Context

	viewMu   sync.Mutex
	lastView *view
}

// New returns an extension to pass to broker.Start. Its settings are among the broker's.
func New() *Extension { return &Extension{schema: mirrorSchema(), lastView: new(view)} }

// Settings implements broker.Extension.
func (*Extension) Settings() (forBrokers, forTopics []props.Def) { return brokerDefs(), topicDefs() }

// Attach implements broker.Extension.
func (e *Extension) Attach(host *broker.Host) error {
	if e.host != nil {
		return errors.New("a mirror extension serves one start of one broker; call mirror.New again")
	}
	e.host, e.log, e.store = host, host.Logger(), newStore(host)
	e.engine, e.vault.sealers = newEngine(e), map[string]*security.Sealer{}
	const alter, describe, betweenBrokers = kmsg.ACLOperationAlter, kmsg.ACLOperationDescribe, kmsg.ACLOperationClusterAction
	host.Handle(
		serve(e, alter, e.createMirror),
		serve(e, alter, e.addTopics),
		serve(e, alter, e.removeTopics),
		serve(e, alter, e.pauseTopics),
		serve(e, alter, e.resumeTopics),
		serve(e, alter, e.deleteMirror),
		serve(e, alter, e.verifyMirror),
		serve(e, describe, e.listMirrors),
		serve(e, describe, e.describeMirrors),
		serve(e, describe, e.lastMirroredOffsets),
		serve(e, betweenBrokers, e.store.serveRead),
		serve(e, betweenBrokers, e.store.serveWrite),
	)
	host.AddCoordinator(mirrormsg.CoordinatorType, broker.Coordinator{Topic: stateTopic, Locate: e.locateCoordinator})
	host.AddConfigResource(mirrormsg.ConfigResourceType, broker.ConfigResource{
		Schema: e.schema, Source: mirrormsg.ConfigSource, Own: e.settingsOfMirror, Alter: e.alterMirror,
		Authorize: func(who *protocol.Caller, op kmsg.ACLOperation, _ string) error {
			if op == kmsg.ACLOperationDescribeConfigs {
				return host.AuthorizeCluster(who, describe)
			}
			return host.AuthorizeCluster(who, alter)
		},
		List: func() []string { return slices.Sorted(maps.Keys(host.Image().Entries(mirrorSpace))) },
	})
	var stop context.CancelFunc
	e.life, stop = context.WithCancel(context.Background())
	host.Go(func(ctx context.Context) {
		defer stop()
		e.running.Store(true)
		e.meters.sample(ctx)
	})
	e.metrics = newMetrics(e)
	host.AddMetrics(e.metrics)
	host.AddPage("GET /{$}", http.HandlerFunc(e.statusPage))
	host.Go(e.store.run)
	host.Go(e.engine.run)
	host.Go(e.runSyncs)
	host.Go(e.forgetDeleted)
	return nil
}

// locateCoordinator serves FindCoordinator, whose key is a topic id in text form or a mirror's name.
func (e *Extension) locateCoordinator(ctx context.Context, who *protocol.Caller, key string) (int32, error) {
	if err := e.host.AuthorizeCluster(who, kmsg.ACLOperationDescribe); err != nil {
		return unknown, err
	}
	_, coordinator, err := e.store.shards.Locate(ctx, key)
	return coordinator, err
}
