package ops

// This file takes the steps of a swap that a standby asks of this cluster, its primary.

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/text"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

type addHandler = func(context.Context, *mirrormsg.AddTopicsToMirrorRequest, *mirrormsg.AddTopicsToMirrorResponse) error

// A yielder takes one step.
type yielder struct {
	server *Server
	step   mirrormsg.SwapStep
	view   *intent.View // As of the request.
	// mirror and yield are those of the step's swap. Yield is nil if that has not begun here, or has ended.
	mirror string
	yield  *intent.Yield
	out    *mirrormsg.Outcome
}

// orSwapStep serves the AddTopicsToMirror of a standby, and leaves any other to add.
func (s *Server) orSwapStep(add addHandler) addHandler {
	return func(ctx context.Context, req *mirrormsg.AddTopicsToMirrorRequest, resp *mirrormsg.AddTopicsToMirrorResponse) error {
		if req.Swap.Step == "" {
			return add(ctx, req, resp)
		}
		ctx, cancel := within(ctx, req.TimeoutMillis)
		defer cancel()
		v, err := s.intents.Current(ctx)
		if err != nil {
			return err
		}
		y := &yielder{server: s, step: req.Swap, view: v, out: &resp.Outcome}
		y.mirror, y.yield = findYield(v, req.Swap)
		err = y.take(ctx)
		if _, after := findYield(s.intents.View(), req.Swap); after != nil && after.HandedOver {
			resp.Swap.HandedOver = after.Names()
		}
		return err
	}
}

func findYield(v *intent.View, step mirrormsg.SwapStep) (mirror string, _ *intent.Yield) {
	for mirror, yield := range v.Yields {
		if yield.ID == step.ID && yield.ClusterID == step.ClusterID {
			return mirror, yield
		}
	}
	return "", nil
}

func errReopened() error {
	return protocol.Errorf(kerr.PolicyViolation, "the source has opened the topics again, since the swap was undone or took too long")
}

func (y *yielder) take(ctx context.Context) error {
	switch step := y.step.Step; {
	case step == mirrormsg.SwapCheck:
		return y.check(ctx)
	case step == mirrormsg.SwapClose:
		return y.close(ctx)
	case y.yield == nil && (step == mirrormsg.SwapReopen || step == mirrormsg.SwapFollow):
		return nil
	case y.yield == nil:
		return errReopened()
	case step == mirrormsg.SwapDrain:
		if _, err := y.closedEnds(ctx); err != nil {
			return err
		}
		return y.abortTransactions(ctx, y.server.host.AbortOffsetHolders)
	case step == mirrormsg.SwapAbort:
		return y.abortTransactions(ctx, y.server.host.AbortTransactions)
	case step == mirrormsg.SwapHandOver:
		return y.handOver(ctx)
	case step == mirrormsg.SwapReopen:
		return y.server.reopenAndRecord(ctx, y.mirror, y.step.ID, "the standby has given the swap up")
	case step == mirrormsg.SwapFollow:
		return y.follow(ctx)
	}
	return protocol.Errorf(kerr.InvalidRequest, "a swap has no step %.100q", y.step.Step)
}

func (y *yielder) names() []string {
	names := make([]string, len(y.step.Topics))
	for i, t := range y.step.Topics {
		names[i] = t.Topic
	}
	return names
}

func (y *yielder) close(ctx context.Context) error {
	s := y.server
	if y.yield == nil {
		m, err := y.findMirrorBack()
		if err != nil {
			return err
		}
		y.mirror = m.Name
	}
	return s.intents.AmendYield(ctx, y.mirror, func(v *intent.View, yield *intent.Yield) (bool, error) {
		if err := y.checkTopics(v, y.mirror); err != nil || yield.HandedOver {
			return false, err
		}
		now := time.Now().UnixMilli()
		if len(yield.Topics) == 0 {
			yield.ID = y.step.ID
			yield.ClusterID = y.step.ClusterID
			yield.SinceMillis = now
		}
		yield.ReopenMillis = now + int64(y.step.LeaseMillis)
		for _, name := range y.names() {
			yield.Topics[name] = v.Image.Topics[name].LocalID
		}
		return true, nil
	})
}

// topics returns those that the yield has closed.
func (y *yielder) topics() ([]*metadata.Topic, error) {
	var topics []*metadata.Topic
	for _, name := range y.yield.Names() {
		t := y.view.Image.Topics[name]
		if t == nil || t.LocalID != y.yield.Topics[name] {
			return nil, protocol.Errorf(kerr.PolicyViolation, "%s has been deleted on the source meanwhile", name)
		}
		topics = append(topics, t)
	}
	return topics, nil
}

func (y *yielder) closedEnds(ctx context.Context) (map[string][]int64, error) {
	topics, err := y.topics()
	if err != nil {
		return nil, err
	}
	ends, err := y.server.cluster.ClosedEnds(ctx, topics)
	if err != nil {
		return nil, protocol.Errorf(kerr.OffsetNotAvailable, "on the source, %v", err)
	}
	return ends, nil
}

func (y *yielder) abortTransactions(ctx context.Context, abort func(context.Context, []metadata.PartitionID) ([]string, error)) error {
	topics, err := y.topics()
	if err != nil || y.yield.HandedOver {
		return err
	}
	aborted, err := abort(ctx, partitionsOf(topics))
	if len(aborted) > 0 {
		y.out.Warnings = []string{"these transactions stayed open on the source, and have been aborted: " + text.Some(aborted)}
	}
	return err
}

func partitionsOf(topics []*metadata.Topic) (partitions []metadata.PartitionID) {
	for _, t := range topics {
		for i := range int32(len(t.Partitions)) {
			partitions = append(partitions, metadata.PartitionID{Topic: t.Name, LocalID: t.LocalID, Index: i})
		}
	}
	return partitions
}

// handOver decides the swap. After an error it may or may not have, and SwapReopen tells.
func (y *yielder) handOver(ctx context.Context) error {
	if y.yield.HandedOver {
		return nil
	}
	ours, err := y.closedEnds(ctx)
	if err != nil {
		return err
	}
	theirs := map[string][]int64{}
	for _, t := range y.step.Topics {
		theirs[t.Topic] = t.Ends
	}
	if !maps.EqualFunc(ours, theirs, slices.Equal) {
		return protocol.Errorf(kerr.OffsetNotAvailable, "the logs here do not end where the source's do")
	}
	err = y.server.intents.AmendYield(ctx, y.mirror, func(_ *intent.View, yield *intent.Yield) (bool, error) {
		// The ends hold only if the topics have been closed ever since they were read.
		if yield.ID != y.step.ID || yield.SinceMillis != y.yield.SinceMillis || !maps.Equal(yield.Topics, y.yield.Topics) {
			return false, errReopened()
		}
		yield.HandedOver = true
		return true, nil
	})
	if err == nil {
		note := fmt.Sprintf("handed over to the cluster %s: %s", y.step.ClusterID, text.Some(y.yield.Names()))
		y.server.record(ctx, mirrormsg.Event{Mirror: y.mirror, Action: mirrormsg.ActionReverse, Notes: []string{note}})
	}
	return err
}

// follow never cuts a record: the standby holds all of ours.
func (y *yielder) follow(ctx context.Context) error {
	s := y.server
	if !y.yield.HandedOver {
		return protocol.Errorf(kerr.PolicyViolation, "the source has not handed the topics over")
	}
	req := &mirrormsg.AddTopicsToMirrorRequest{Selection: mirrormsg.Selection{Mirror: y.mirror, Topics: y.yield.Names()}}
	var resp mirrormsg.AddTopicsToMirrorResponse
	if err := s.add(ctx, req, &resp, intent.AddOptions{Paused: y.step.Pause, Yielded: true}); err != nil {
		return protocol.Errorf(kerr.BrokerNotAvailable, "its mirror %q: %v", y.mirror, err)
	}
	*y.out = resp.Outcome
	added := slices.DeleteFunc(slices.Clone(resp.Topics), func(r mirrormsg.TopicResult) bool { return r.Unchanged || r.ErrorCode != 0 })
	if len(added) > 0 {
		e := mirrormsg.Event{Mirror: y.mirror, Action: mirrormsg.ActionAdd, Topics: added, Notes: []string{"by a swap"}}
		if y.step.Pause {
			e.Notes = []string{"by a swap, as paused"}
		}
		s.record(ctx, e)
	}
	y.warnOfConsumers(ctx)
	return s.releaseFollowed(ctx, y.mirror)
}

func (y *yielder) warnOfConsumers(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second) // A swap does not wait long for a coordinator that is down.
	defer cancel()
	topics, _ := y.topics()
	groups, _ := y.server.host.ConsumingGroups(ctx, partitionsOf(topics))
	if len(groups) > 0 {
		const warning = "these groups still consume on the old primary; what they commit there from now on, they read again here: "
		y.out.Warnings = append(y.out.Warnings, warning+text.Some(groups))
	}
}

// releaseFollowed ends the closure of the topics that were handed over, and that a mirror holds read-only by now or that are gone.
func (s *Server) releaseFollowed(ctx context.Context, mirror string) error {
	return s.intents.AmendYield(ctx, mirror, func(v *intent.View, yield *intent.Yield) (bool, error) {
		before := len(yield.Topics)
		maps.DeleteFunc(yield.Topics, func(name string, localID uint64) bool {
			t := v.Image.Topics[name]
			return yield.HandedOver && (t == nil || t.LocalID != localID || t.ReadOnly != nil)
		})
		return len(yield.Topics) < before, nil
	})
}

// reopenYield undoes a swap unless it has been decided, and returns the topics that it has opened.
func (s *Server) reopenYield(ctx context.Context, mirror string, id int64) (opened []string, _ error) {
	err := s.intents.AmendYield(ctx, mirror, func(_ *intent.View, yield *intent.Yield) (bool, error) {
		opened = nil
		if yield.ID == id && !yield.HandedOver {
			opened = yield.Names()
			clear(yield.Topics)
		}
		return len(opened) > 0, nil
	})
	return opened, err
}

func (s *Server) reopenAndRecord(ctx context.Context, mirror string, id int64, why string) error {
	opened, err := s.reopenYield(ctx, mirror, id)
	if err == nil && len(opened) > 0 {
		note := fmt.Sprintf("%s, so these take writes again: %s", why, text.Some(opened))
		s.record(ctx, mirrormsg.Event{Mirror: mirror, Action: mirrormsg.ActionUndo, Notes: []string{note}})
	}
	return err
}
