package mirror_test

import (
	"context"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/mirror/internal/rig"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// A side is one of two clusters that each have a mirror "dr" of the other.
type side struct {
	*node
	trap atomic.Pointer[trap]
}

// A trap holds a swap still at one step on the primary: before that is taken, or before it is answered.
type trap struct {
	step             string
	taken            bool
	sprung, released chan struct{}
	release          func()
}

func (s *side) setTrap(step string, taken bool) *trap {
	tr := &trap{step: step, taken: taken, sprung: make(chan struct{}), released: make(chan struct{})}
	tr.release = sync.OnceFunc(func() { close(tr.released) })
	s.t.Cleanup(tr.release)
	s.trap.Store(tr)
	return tr
}

func (s *side) intercept(ctx context.Context, req kmsg.Request, serve func() kmsg.Response) (kmsg.Response, error) {
	add, isAdd := req.(*mirrormsg.AddTopicsToMirrorRequest)
	tr := s.trap.Load()
	if !isAdd || tr == nil || add.Swap.Step != tr.step || !s.trap.CompareAndSwap(tr, nil) {
		return serve(), nil
	}
	var resp kmsg.Response
	if tr.taken {
		resp = serve()
	}
	close(tr.sprung)
	select {
	case <-tr.released:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if !tr.taken {
		resp = serve()
	}
	return resp, nil
}

func startSide(t *testing.T, brokers int, configure func(int32, *broker.Config)) *side {
	s := new(side)
	c := rig.Start(t, rig.Options{Brokers: brokers, Configure: func(id int32, cfg *broker.Config) {
		cfg.Intercept = s.intercept
		if configure != nil {
			configure(id, cfg)
		}
	}})
	s.node = &node{c, connect(t, c.Addrs())}
	return s
}

// startSides starts a primary with the topic "t", and a standby that has caught up.
func startSides(t *testing.T, brokers int, partitions int32) (primary, standby *side) {
	primary = startSide(t, brokers, nil)
	standby = startSide(t, brokers, nil)
	pairUp(t, primary, standby, partitions)
	return primary, standby
}

func pairUp(t *testing.T, primary, standby *side, partitions int32) {
	must(primary.adm.CreateTopic(t.Context(), partitions, primary.Replicas(), nil, "t"))(t)
	primary.write("first")
	for from, to := range map[*side]*side{primary: standby, standby: primary} {
		file := settings("bootstrap.servers="+strings.Join(from.addrs, ","), "mirror.topics.include=t-.*")
		must(to.Admin.Create(t.Context(), "dr", file, admin.CreateOptions{}))(t)
	}
	must(standby.Admin.Add(t.Context(), "dr", topicT, admin.AddOptions{ReplicationFactor: standby.Replicas()}))(t)
	standby.AwaitCaughtUp(t, "t")
}

func (n *node) swap(o admin.ReverseOptions) (admin.Result, error) {
	return n.Admin.Reverse(n.t.Context(), "dr", []string{"t.*"}, o)
}

// swapUntil begins a swap, and returns once that is in a trap. Its outcome arrives later.
func (n *node) swapUntil(ctx context.Context, tr *trap, o admin.ReverseOptions) <-chan error {
	n.t.Helper()
	outcome := make(chan error, 1)
	go func() { outcome <- errOf(n.Admin.Reverse(ctx, "dr", []string{"t.*"}, o)) }()
	select {
	case <-tr.sprung:
	case err := <-outcome:
		n.t.Fatalf("the swap has ended before its step %s: %v", tr.step, err)
	}
	return outcome
}

// tryWrite writes one value to partition 0 of "t", with no retry.
func (e *endpoint) tryWrite(value string) error {
	return e.send(batchOf(batch.Producer{ID: -1, Epoch: -1}, value))
}

// swapCause is what --describe says of an unfinished swap, or "".
func (n *node) swapCause() string {
	n.t.Helper()
	troubles := must(n.Admin.Describe(n.t.Context(), "dr"))(n.t).Troubles()
	for _, trouble := range troubles {
		if trouble.Kind == mirrormsg.CauseSwap {
			return trouble.String()
		}
	}
	return ""
}

func (n *node) wantSwapCause(words string) {
	n.t.Helper()
	if got := n.swapCause(); !strings.Contains(got, words) || words == "" && got != "" {
		n.t.Fatalf("--describe says %q of a swap, want %q", got, words)
	}
}

// lastActions lists those of the newest events in the history.
func (n *node) lastActions(count int) (actions []string) {
	for _, e := range must(n.Admin.History(n.t.Context(), "dr"))(n.t) {
		actions = append(actions, e.Action)
	}
	return actions[max(0, len(actions)-count):]
}

// wantRoles checks that only the primary takes writes, and that the standby copies them.
func wantRoles(t *testing.T, primary, standby *side) {
	t.Helper()
	primary.write("probe")
	refused(t, standby.tryWrite("refused"), "read-only while mirror")
	standby.AwaitCaughtUp(t, "t")
	standby.sameAs(primary.endpoint, "t", 1)
	eventually(t, "the swap to be forgotten", func() bool { return primary.swapCause()+standby.swapCause() == "" })
}
