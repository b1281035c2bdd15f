// Package marks takes a mirror's marks on its sync broker, and keeps the plan that they give in __mirror_state. Package consistency
// makes the decisions.
//
// Invariants:
//
//   - A floor has no effect, on offsets, a log's start or compaction, until its plan is stored.
//   - No plan is stored between a failover's reading one and recording it with the topics.
//   - While the source does not answer, no covered partition is given up, so the last plan stands.
package marks

import (
	"context"
	"fmt"
	"maps"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror/internal/cluster"
	"github.com/kmirror/kmirror/mirror/internal/consistency"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/state"
	"github.com/kmirror/kmirror/mirror/internal/stored"
)

// headerPart names the part of a stored plan that is no topic's. The others are named after their topics.
const headerPart = ""

// A header is what a stored plan says of the whole mirror.
type header struct {
	Summary consistency.Summary `json:"summary"`
	// Serial changes whenever what a failover would keep does.
	Serial int64 `json:"serial,omitzero"`
	// Unmirrored are topics that transactions have written to along with the mirror's, as far as __transaction_state has shown.
	Unmirrored []string `json:"unmirrored,omitempty"`
	// KeptMillis is as in consistency.Call.
	KeptMillis int64          `json:"keptMillis,omitzero"`
	Unknown    stored.Unknown `json:"-"`
}

// A Plan is a mirror's as it is stored.
type Plan struct {
	header header
	topics map[string]consistency.TopicPlan
	parted map[string]bool // See parted.
}

// Summary is what the plan says of the whole mirror.
func (p Plan) Summary() consistency.Summary { return p.header.Summary }

// Of returns a topic's part, or nil if it has none.
func (p Plan) Of(t *intent.Topic) *lifecycle.Plan {
	part, planned := p.topics[t.Name]
	if !planned || part.AddEpoch != t.Entry.AddEpoch {
		return nil
	}
	plan := &lifecycle.Plan{Serial: p.header.Serial, Topic: part}
	if !p.parted[t.Name] {
		plan.Guarantee = p.header.Summary.Proven()
	}
	return plan
}

// Transactional reports whether any partition of the plan has shown transactional batches.
func (p Plan) Transactional() bool {
	for _, t := range p.topics {
		for _, partition := range t.Partitions {
			if partition.Transactional {
				return true
			}
		}
	}
	return false
}

// A Keeper has the plans of the mirrors that this broker syncs.
type Keeper struct {
	host    *broker.Host
	intents *intent.Store
	states  *state.Store
	cluster *cluster.Client

	mu     sync.Mutex
	gates  map[string]*semaphore.Weighted // By mirror. Held to store its plan, or to use it.
	takers map[string]*Taker              // By mirror: the last to have started, while it runs.
}

// New returns a keeper that takes no marks until a Taker runs.
func New(host *broker.Host, intents *intent.Store, states *state.Store, cluster *cluster.Client) *Keeper {
	return &Keeper{
		host:    host,
		intents: intents,
		states:  states,
		cluster: cluster,
		gates:   map[string]*semaphore.Weighted{},
		takers:  map[string]*Taker{},
	}
}

// underGate runs do while no one else stores or uses a mirror's plan.
func (k *Keeper) underGate(ctx context.Context, mirror string, do func() error) error {
	k.mu.Lock()
	if k.gates[mirror] == nil {
		k.gates[mirror] = semaphore.NewWeighted(1)
	}
	gate := k.gates[mirror]
	k.mu.Unlock()
	if err := gate.Acquire(ctx, 1); err != nil {
		return err
	}
	defer gate.Release(1)
	return do()
}

// WithPlan calls use with a mirror's stored plan, which stands until use returns. It fails unless this broker syncs the mirror.
func (k *Keeper) WithPlan(ctx context.Context, mirror string, use func(Plan)) error {
	return k.underGate(ctx, mirror, func() error {
		plan, err := k.read(ctx, mirror)
		if err == nil {
			use(plan)
		}
		return err
	})
}

func (k *Keeper) read(ctx context.Context, mirror string) (Plan, error) {
	parts, err := k.states.ReadPlan(ctx, mirror)
	if err != nil {
		return Plan{}, fmt.Errorf("read the plan: %w", err)
	}
	plan := Plan{topics: map[string]consistency.TopicPlan{}}
	for name, encoded := range parts {
		if name == headerPart {
			err = stored.Decode(encoded, &plan.header)
		} else {
			var part consistency.TopicPlan
			err = stored.Decode(encoded, &part)
			plan.topics[name] = part
		}
		if err != nil {
			return Plan{}, fmt.Errorf("part %q of the plan does not parse: %w", name, err)
		}
	}
	plan.parted = parted(k.intents.View(), mirror, plan.header)
	return plan, nil
}

// Freshen waits briefly for a plan that keeps what the source has committed by now. It returns at once if marks stand still.
func (k *Keeper) Freshen(ctx context.Context, mirror string) {
	k.mu.Lock()
	t := k.takers[mirror]
	k.mu.Unlock()
	if t != nil {
		t.freshen(ctx)
	}
}

func (k *Keeper) register(t *Taker) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.takers[t.mirror] = t
}

func (k *Keeper) unregister(t *Taker) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.takers[t.mirror] == t {
		delete(k.takers, t.mirror)
	}
}

// ForgetDeleted drops the plans of mirrors that have been deleted.
func (k *Keeper) ForgetDeleted(ctx context.Context) error {
	v := k.intents.View()
	k.mu.Lock()
	maps.DeleteFunc(k.gates, func(mirror string, _ *semaphore.Weighted) bool { return v.Mirrors[mirror] == nil })
	k.mu.Unlock()
	return k.states.ForgetPlans(ctx, func(mirror string) bool { return k.intents.View().Mirrors[mirror] != nil })
}
