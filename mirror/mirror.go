// Package mirror adds cluster mirroring (KIP-1279) to a broker:
//
//	b, err := broker.Start(cfg, mirror.New())
//
// A mirror copies topics from a source cluster byte for byte, at the same offsets, and keeps them read-only until they fail over.
// Package mirror/admin manages mirrors, and docs/mirroring.md says what they do.
//
// This package only builds the parts under internal/ and hands each what it uses. docs/design.md says what each part does.
//
// [New] is promised to keep working. The methods of [Extension] exist for package broker, and may change.
package mirror

import (
	"errors"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror/internal/cluster"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/marks"
	"github.com/kmirror/kmirror/mirror/internal/meter"
	"github.com/kmirror/kmirror/mirror/internal/ops"
	"github.com/kmirror/kmirror/mirror/internal/pull"
	"github.com/kmirror/kmirror/mirror/internal/push"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/state"
	"github.com/kmirror/kmirror/mirror/internal/status"
	"github.com/kmirror/kmirror/mirror/internal/syncer"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
	"github.com/kmirror/kmirror/protocol/props"
)

// An Extension is mirroring for one start of one broker.
type Extension struct {
	attached bool
}

// New returns an extension to pass to broker.Start. Its settings are among the broker's.
func New() *Extension { return new(Extension) }

// Settings implements broker.Extension.
func (*Extension) Settings() (forBrokers, forTopics []props.Def) {
	return intent.BrokerDefs(), intent.TopicDefs()
}

// Attach implements broker.Extension.
func (e *Extension) Attach(host *broker.Host) error {
	if e.attached {
		return errors.New("a mirror extension serves one start of one broker; call mirror.New again")
	}
	e.attached = true

	settings := intent.ParseBrokerSettings(host.Settings())
	counters := meter.NewCounters()
	meters := meter.New(counters)
	sources := remote.NewSources(host.Dialer(), counters)
	states := state.New(host, settings.StatePartitions, host.InternalReplicas(state.Topic, intent.StateReplicasSetting))
	intents := intent.NewStore(host)
	engine := pull.New(pull.Config{Host: host, Intents: intents, States: states, Sources: sources, Meters: meters, Counters: counters})
	pushes := push.New(push.Config{Host: host, Intents: intents, States: states, Sources: sources, Meters: meters, Counters: counters})
	brokers := cluster.New(host, states)
	plans := marks.New(host, intents, states, brokers)
	syncs := syncer.New(host, intents, brokers, sources, plans, pushes)
	server := ops.New(ops.Config{
		Host:    host,
		Intents: intents,
		States:  states,
		Sources: sources,
		Meters:  meters,
		Engine:  engine,
		Pushes:  pushes,
		Cluster: brokers,
		Syncer:  syncs,
		Plans:   plans,
	})
	metrics := status.NewMetrics(intents, server, counters)

	host.Handle(server.APIs()...)
	host.Handle(pushes.APIs()...)
	host.AddCoordinator(mirrormsg.CoordinatorType, server.Coordinator())
	host.AddConfigResource(mirrormsg.ConfigResourceType, server.ConfigResource())
	host.AddReservation(intents.Awaits)
	host.CompactOnlySettled(engine.Settled)
	host.AddMetrics(metrics)
	host.AddPage("GET /{$}", status.Page(host, server))
	host.Go(metrics.Start)
	host.Go(meters.Run)
	host.Go(states.Run)
	host.Go(intents.SealStored)
	host.Go(engine.Run)
	host.Go(pushes.Run)
	host.Go(server.ReopenAbandoned)
	host.Go(server.SettleSwaps)
	host.Go(syncs.Run)
	host.Go(server.Run)
	return nil
}
