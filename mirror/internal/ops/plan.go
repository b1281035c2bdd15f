package ops

// This file gives each topic of a failover its part of the mirror's plan.

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/mirror/internal/cluster"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/marks"
	"github.com/kmirror/kmirror/mirror/internal/retry"
	"github.com/kmirror/kmirror/mirror/internal/text"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// requestStop records the failover of the topics in results, and fails those for which it cannot. A dry run records nothing, and
// returns their plans.
func (s *Server) requestStop(
	ctx context.Context, req *mirrormsg.RemoveTopicsFromMirrorRequest, results topicResults,
) (plans map[string]*lifecycle.Plan, warnings []string) {
	v := s.intents.View()
	m := v.Mirrors[req.Mirror]
	rollsBack := req.Consistency == mirrormsg.ConsistencyTransactions || req.Consistency == "" && m != nil && m.Settings.RollsBack
	held := slices.DeleteFunc(results.unfailed(), func(name string) bool { return v.Topics[name] == nil || v.Topics[name].Removed() })
	if rollsBack && !req.Promote && v.TakesMarks() && len(held) > 0 {
		answer, err := s.askSyncBroker(ctx, cluster.FailOverQuery{Mirror: req.Mirror, Topics: held, DryRun: req.ValidateOnly, Drill: req.Drill})
		for _, name := range held {
			status := answer.Failures[name]
			results.of(name).Fail(cmp.Or(err, status.Err()))
			results.of(name).Offsets = answer.Offsets[name]
		}
		return answer.Plans, answer.Warnings
	}
	var plan *lifecycle.Plan
	if req.Promote && v.TakesMarks() {
		plan = &lifecycle.Plan{Promoted: true}
	}
	if !req.ValidateOnly {
		s.request(ctx, req.Mirror, results, stopBy(func(*intent.Topic) *lifecycle.Plan { return plan }))
		return nil, nil
	}
	var offsets map[string][]mirrormsg.GroupOffset
	var err error
	if req.Drill {
		offsets, err = s.offsetsAfterFailover(ctx, req.Mirror, held, nil)
	}
	plans = map[string]*lifecycle.Plan{}
	for _, name := range held {
		plans[name] = plan
		results.of(name).Offsets = offsets[name]
		results.of(name).Fail(err)
	}
	return plans, nil
}

func stopBy(planOf func(*intent.Topic) *lifecycle.Plan) intent.Amender {
	return func(t *intent.Topic, entry *intent.TopicEntry) (bool, error) {
		entry.Goal = lifecycle.Stop
		entry.Plan = planOf(t)
		return !t.Removed(), nil
	}
}

// askSyncBroker follows a mirror's sync broker as it moves, until one answers or ctx ends.
func (s *Server) askSyncBroker(ctx context.Context, q cluster.FailOverQuery) (cluster.FailOverAnswer, error) {
	var why error
	for failures := 0; ; failures++ {
		answer, err := s.askWhileSyncBroker(ctx, q)
		if err == nil {
			return answer, nil
		}
		if ctx.Err() == nil || why == nil {
			why = err
		}
		if !sleep.For(ctx, min(retry.Backoff(failures), 200*time.Millisecond)) {
			const format = "the mirror's plan cannot be had: %v; start the brokers that are down, or fail over with --consistency none"
			return answer, protocol.Errorf(kerr.RequestTimedOut, format, why)
		}
	}
}

// askWhileSyncBroker makes one call, which it gives up if another broker takes over.
func (s *Server) askWhileSyncBroker(ctx context.Context, q cluster.FailOverQuery) (cluster.FailOverAnswer, error) {
	v, newer := s.intents.Watch()
	broker := v.SyncBroker(q.Mirror)
	if broker < 0 {
		return cluster.FailOverAnswer{}, protocol.Errorf(kerr.CoordinatorNotAvailable, "its partition of __mirror_state has no leader")
	}
	deadline, _ := ctx.Deadline()
	q.TimeoutMillis = int32(max(1, time.Until(deadline).Milliseconds()))
	ctx, cancel := context.WithCancel(ctx)
	var watching sync.WaitGroup
	defer watching.Wait()
	defer cancel()
	watching.Go(func() {
		defer cancel()
		for v.SyncBroker(q.Mirror) == broker && retry.Wait(ctx, time.Minute, newer) {
			v, newer = s.intents.Watch()
		}
	})
	return s.cluster.FailOver(ctx, broker, q)
}

// stopByPlan serves the call FailOver, on the mirror's sync broker.
func (s *Server) stopByPlan(ctx context.Context, q cluster.FailOverQuery) (answer cluster.FailOverAnswer, _ error) {
	ctx, cancel := within(ctx, q.TimeoutMillis)
	defer cancel()
	if !q.DryRun || q.Drill {
		s.plans.Freshen(ctx, q.Mirror)
	}
	v, err := s.intents.Current(ctx)
	if err != nil {
		return answer, err
	}
	ofGroups := s.warnOfOwnOffsets(ctx, q.Topics)
	var offsetsErr error
	err = s.plans.WithPlan(ctx, q.Mirror, func(plan marks.Plan) {
		answer.Warnings = append(plan.Warnings(v, q.Mirror, q.Topics), ofGroups...)
		if q.DryRun {
			answer.Plans = map[string]*lifecycle.Plan{}
			for _, name := range q.Topics {
				if t := v.Topics[name]; t != nil {
					answer.Plans[name] = plan.Of(t)
				}
			}
			if q.Drill { // While the plan stands, since a later floor would move the offsets beyond it.
				answer.Offsets, offsetsErr = s.offsetsAfterFailover(ctx, q.Mirror, q.Topics, answer.Plans)
			}
			return
		}
		answer.Failures = map[string]mirrormsg.Status{}
		for name, err := range s.intents.Request(ctx, q.Mirror, q.Topics, stopBy(plan.Of)) {
			if err != nil {
				answer.Failures[name] = mirrormsg.StatusOf(err)
			}
		}
	})
	return answer, cmp.Or(err, offsetsErr)
}

// warnOfOwnOffsets names the groups whose offsets in some topics were committed here and not copied, as after a test or a drill.
func (s *Server) warnOfOwnOffsets(ctx context.Context, topics []string) (warnings []string) {
	const byClients = ""
	ctx, cancel := context.WithTimeout(ctx, time.Second) // A failover does not wait for a coordinator that is down.
	defer cancel()
	owned, _ := s.host.OwnedOffsets(ctx, byClients, topics, false)
	groups := map[string]bool{}
	for _, o := range owned {
		groups[o.Group] = true
	}
	if len(groups) == 0 {
		return nil
	}
	const format = "group(s) %s have offsets that were committed here and not copied; " +
		"if they ran on the source, they may skip or repeat input"
	return []string{fmt.Sprintf(format, strings.Join(slices.Sorted(maps.Keys(groups)), ", "))}
}

// accountForShortfalls warns of the partitions in which a plan could not be carried out. If one of them has had transactions, these
// may be partly visible, so no other partition's are sure to be whole. Previewed has the plans of a dry run.
func accountForShortfalls(v *intent.View, previewed map[string]*lifecycle.Plan, results topicResults) (warnings []string) {
	byReason := map[string][]string{}
	torn := false
	for _, r := range results {
		plan := previewed[r.Topic]
		if t := v.Topics[r.Topic]; t != nil && t.Removed() {
			plan = t.Entry.Plan
		}
		for _, receipt := range r.Receipts {
			part, _, _ := plan.For(receipt.Partition)
			if receipt.Shortfall != "" && (part.Transactional || receipt.Guarantee != "") {
				byReason[receipt.Shortfall] = append(byReason[receipt.Shortfall], fmt.Sprint(r.Topic, "-", receipt.Partition))
				torn = torn || receipt.Guarantee == ""
			}
		}
	}
	for _, why := range slices.Sorted(maps.Keys(byReason)) {
		warnings = append(warnings, fmt.Sprintf("the plan falls short in %s: %s", text.Some(byReason[why]), why))
	}
	for _, r := range results {
		for i := range r.Receipts {
			if receipt := &r.Receipts[i]; torn && receipt.Guarantee != "" {
				receipt.Guarantee = mirrormsg.GuaranteeAtLeastOnce
			}
		}
	}
	return warnings
}
