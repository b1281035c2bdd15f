package ops

// This file ends a swap on the standby, in whichever way the source has decided, and ends those that nobody is running any more.

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/mirror/internal/gather"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/text"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// settleInterval is how often a broker looks for swaps that have been abandoned.
const settleInterval = time.Second

// A swapLink is a swap, and the way to its source.
type swapLink struct {
	server *Server
	mirror *intent.Mirror
	client *remote.Client
	swap   intent.Swap
}

func millisUntil(t time.Time) int32 {
	return int32(min(max(1, time.Until(t).Milliseconds()), math.MaxInt32))
}

func (l swapLink) step(name string) mirrormsg.SwapStep {
	return mirrormsg.SwapStep{Step: name, ClusterID: l.server.host.Image().ClusterID, ID: l.swap.ID, Pause: l.swap.Pause}
}

// ask leaves the source a tenth of the time to send its answer, which then says what was in the way.
func (l swapLink) ask(ctx context.Context, step mirrormsg.SwapStep) (*mirrormsg.AddTopicsToMirrorResponse, error) {
	deadline, _ := ctx.Deadline()
	millis := millisUntil(deadline)
	return l.client.Swap(ctx, step, millis-millis/10)
}

func (l swapLink) insist(ctx context.Context, step mirrormsg.SwapStep) (resp *mirrormsg.AddTopicsToMirrorResponse, _ error) {
	err := persist(ctx, func() (err error) {
		resp, err = l.ask(ctx, step)
		return err
	})
	return resp, err
}

// reopen undoes the swap, or else returns the topics that the source has handed over, for finish.
func (l swapLink) reopen(ctx context.Context) (handedOver []string, _ error) {
	resp, err := l.insist(ctx, l.step(mirrormsg.SwapReopen))
	if err != nil {
		return nil, err
	}
	if len(resp.Swap.HandedOver) > 0 {
		return resp.Swap.HandedOver, nil
	}
	return nil, l.server.intents.DropSwap(ctx, l.mirror.Name, l.swap.ID)
}

// finish fails over the topics that were handed over, and has the source follow. It tells of each in out, and can be repeated.
func (l swapLink) finish(ctx context.Context, names []string, out *mirrormsg.Outcome) {
	results := resultsFor(l.server.intents.View(), names)
	out.Warnings = append(out.Warnings, l.takeWrites(ctx, results)...)
	if len(results.unfailed()) == len(results) {
		out.Warnings = append(out.Warnings, l.haveSourceFollow(ctx, results)...)
	} else {
		for i := range results {
			why := cmp.Or(results[i].ErrorMessage, "it takes writes here, but other topics do not")
			results[i].Fail(protocol.Errorf(kerr.RequestTimedOut, "the source has handed it over, and the swap goes on: %s", why))
		}
	}
	out.Topics = merged(out.Topics, results)
}

func (l swapLink) takeWrites(ctx context.Context, results topicResults) (warnings []string) {
	s := l.server
	stop := stopBy(func(*intent.Topic) *lifecycle.Plan { return &lifecycle.Plan{Promoted: true} })
	s.request(ctx, l.mirror.Name, results, func(t *intent.Topic, entry *intent.TopicEntry) (bool, error) {
		// Another broker may have finished the swap while this one stood still, and a later swap have made us the standby again.
		if !t.Removed() && !s.intents.View().HasSwap(l.mirror.Name, l.swap.ID) {
			return false, protocol.Errorf(kerr.PolicyViolation, "another request has settled the swap meanwhile")
		}
		entry.Swapped = true
		return stop(t, entry)
	})
	stopped := func(_ *intent.Topic, p mirrormsg.DescribedPartition) bool {
		return p.State == mirrormsg.Stopped && len(p.Receipts) > 0
	}
	return s.awaitReceipts(ctx, results, condition{holds: stopped, receipts: true, unmet: "do not yet take writes"})
}

func (l swapLink) haveSourceFollow(ctx context.Context, results topicResults) (warnings []string) {
	const unfollowed = "it takes writes here and is read-only on the old primary, which does not follow it yet, and says: %v"
	failures := map[string]error{}
	err := persist(ctx, func() error {
		resp, err := l.ask(ctx, l.step(mirrormsg.SwapFollow))
		if err != nil {
			return err
		}
		warnings = resp.Warnings
		for _, r := range resp.Topics {
			failures[r.Topic] = r.Err()
			if slices.Contains(resp.Swap.HandedOver, r.Topic) {
				err = cmp.Or(err, r.Err())
			}
		}
		return err
	})
	if err == nil {
		err = l.server.intents.DropSwap(ctx, l.mirror.Name, l.swap.ID)
	}
	var all []*mirrormsg.TopicResult
	for i := range results {
		all = append(all, &results[i])
	}
	gather.Each(all, func(r *mirrormsg.TopicResult) {
		failure, answered := failures[r.Topic]
		switch {
		case answered:
		case err != nil:
			failure = err
		default: // An earlier attempt has added it, or a failover there has opened it.
			r.Fail(l.checkFollowed(ctx, r.Topic))
		}
		if failure != nil {
			r.Fail(protocol.Errorf(kerr.RequestTimedOut, unfollowed, failure))
		}
	})
	return warnings
}

// checkFollowed refuses a topic that has failed over, unless the source mirrors it from us.
func (l swapLink) checkFollowed(ctx context.Context, topic string) error {
	theirs, err := l.client.LastMirrored(ctx, l.server.host.Image().ClusterID, topic)
	if err != nil || theirs.Mirror != "" {
		return err
	}
	const problem = "it has failed over to this cluster, and the source does not mirror it, so both may take writes; " +
		"--add it on the one that is to stand by"
	return protocol.Errorf(kerr.PolicyViolation, problem)
}

// settleEarlier undoes or finishes the mirror's unfinished swap, if it has one, and returns the topics of one that it has finished.
func (l swapLink) settleEarlier(ctx context.Context, dryRun bool, out *mirrormsg.Outcome) (finished map[string]bool, _ error) {
	v := l.server.intents.View()
	earlier := v.Swaps[l.mirror.Name]
	if earlier == nil {
		return nil, nil
	}
	if dryRun {
		return nil, protocol.Errorf(kerr.PolicyViolation, "a swap is unfinished: %s", describeSwap(v, earlier))
	}
	l.swap = *earlier
	handedOver, err := l.reopen(ctx)
	if err != nil {
		return nil, fmt.Errorf("an earlier swap is unfinished, and only the source can tell how it ends: %w", err)
	}
	finished = map[string]bool{}
	for _, name := range handedOver {
		finished[name] = true
	}
	if len(handedOver) > 0 {
		l.finish(ctx, handedOver, out)
	}
	return finished, nil
}

// SettleSwaps ends the swaps that have been abandoned, on either side, until ctx ends.
func (s *Server) SettleSwaps(ctx context.Context) {
	var wg sync.WaitGroup
	defer wg.Wait()
	for sleep.For(ctx, settleInterval) {
		v := s.intents.View()
		now := time.Now().UnixMilli()
		for name, swap := range v.Swaps {
			m := v.Mirrors[name]
			ours := swap.Broker == s.host.ID() || now > swap.DeadlineMillis && v.SyncBroker(name) == s.host.ID()
			if m == nil || !ours {
				continue
			}
			if _, running := s.swapping.LoadOrStore(swap.ID, true); !running {
				wg.Go(func() { s.settleAbandoned(ctx, m, *swap) })
			}
		}
		for name, yield := range v.Yields {
			if yield.HandedOver || now > yield.ReopenMillis { // Every broker may, so that none which is down keeps the topics closed.
				s.settleYield(ctx, name, yield)
			}
		}
	}
}

func (s *Server) settleAbandoned(ctx context.Context, m *intent.Mirror, swap intent.Swap) {
	defer s.swapping.Delete(swap.ID)
	ctx, cancel := context.WithTimeout(ctx, defaultTimeout)
	defer cancel()
	if v, err := s.intents.Current(ctx); err != nil || !v.HasSwap(m.Name, swap.ID) { // It has just ended.
		return
	}
	link := swapLink{server: s, mirror: m, client: s.openSource(m), swap: swap}
	defer link.client.Close()
	var out mirrormsg.Outcome
	handedOver, err := link.reopen(ctx)
	if len(handedOver) > 0 {
		link.finish(ctx, handedOver, &out)
	}
	if s.intents.View().HasSwap(m.Name, swap.ID) {
		for _, r := range out.Topics {
			err = cmp.Or(err, r.Err())
		}
		s.host.Logger().Warn("a swap is unfinished, and is retried", "mirror", m.Name, "error", err)
		sleep.For(ctx, reopenTime)
		return
	}
	e := mirrormsg.Event{Mirror: m.Name, Action: mirrormsg.ActionReverse, Topics: out.Topics, Notes: out.Warnings}
	if len(handedOver) == 0 && !anyRemoved(s.intents.View(), swap.Topics) {
		e.Action = mirrormsg.ActionUndo
	}
	e.Notes = append(e.Notes, "settled a swap that was interrupted, of: "+text.Some(swap.Topics))
	s.intents.Record(ctx, e)
}

func (s *Server) settleYield(ctx context.Context, mirror string, yield *intent.Yield) {
	ctx, cancel := context.WithTimeout(ctx, reopenTime)
	defer cancel()
	var err error
	if yield.HandedOver {
		err = s.releaseFollowed(ctx, mirror)
	} else {
		err = s.reopenAndRecord(ctx, mirror, yield.ID, "the standby has not finished the swap in time")
	}
	if err != nil {
		s.host.Logger().Warn("topics stay closed for a swap", "mirror", mirror, "error", err)
	}
}

func anyRemoved(v *intent.View, topics []string) bool {
	return slices.ContainsFunc(topics, func(name string) bool { return v.Topics[name] != nil && v.Topics[name].Removed() })
}

// describeSwap says where a swap stands on the standby, and what can be done.
func describeSwap(v *intent.View, swap *intent.Swap) string {
	format := "the source may have closed %s, which take(s) no writes here yet; it is settled by itself, " +
		"or run the swap again to finish it, or --reverse-undo"
	if anyRemoved(v, swap.Topics) {
		format = "this cluster has taken over %s, and the source does not follow yet; it is retried, and running the swap again says why"
	}
	return fmt.Sprintf(format, text.Some(swap.Topics))
}

// withSwap returns a mirror's kinds of sync, with one more whose cause is its unfinished swap, if it has one in v.
func withSwap(v *intent.View, mirror string, syncs []mirrormsg.Sync) []mirrormsg.Sync {
	syncs = slices.DeleteFunc(syncs, func(s mirrormsg.Sync) bool { return s.Kind == mirrormsg.SyncSwap })
	var causes []mirrormsg.Cause
	if swap := v.Swaps[mirror]; swap != nil {
		causes = append(causes, mirrormsg.Cause{Kind: mirrormsg.CauseSwap, Message: describeSwap(v, swap), SinceMillis: swap.SinceMillis})
	}
	if yield := v.Yields[mirror]; yield != nil {
		causes = append(causes, mirrormsg.Cause{Kind: mirrormsg.CauseSwap, Message: yield.Describe(), SinceMillis: yield.SinceMillis})
	}
	if len(causes) == 0 {
		return syncs
	}
	return append(syncs, mirrormsg.Sync{Kind: mirrormsg.SyncSwap, Causes: causes})
}
