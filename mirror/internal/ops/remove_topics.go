package ops

import (
	"context"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/mirror/internal/cluster"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// removeTopics serves RemoveTopicsFromMirror: a failover or, with Promote, a planned cutover.
func (s *Server) removeTopics(
	ctx context.Context, req *mirrormsg.RemoveTopicsFromMirrorRequest, resp *mirrormsg.RemoveTopicsFromMirrorResponse,
) error {
	if c := req.Consistency; c != "" && c != mirrormsg.ConsistencyTransactions && c != mirrormsg.ConsistencyNone {
		return protocol.Errorf(kerr.InvalidRequest, "the consistency must be transactions or none, not %.100q", c)
	}
	if req.Drill && (req.Promote || !req.ValidateOnly) {
		return protocol.Errorf(kerr.InvalidRequest, "a drill is a dry run of a failover, so it needs ValidateOnly and no Promote")
	}
	bounded, cancel := within(ctx, req.TimeoutMillis)
	defer cancel()
	results, err := s.selectTopics(bounded, req.Selection, false)
	if err != nil {
		return err
	}
	resp.Topics = results
	if req.ValidateOnly {
		resp.Addresses = s.advertisedAddresses()
	}
	if !req.Promote && !req.ValidateOnly || req.Drill { // A failover asks the source nothing.
		ofSwap := swapWarnings(s.intents.View(), req.Mirror, results)
		resp.Warnings = append(s.failOver(bounded, req, results), ofSwap...)
		return nil
	}
	findings := s.readiness(ctx, req.Mirror, results.unfailed())
	if req.Promote { // It has the timeout once for waiting, and once more for the failover.
		err = s.promote(ctx, req, &resp.Outcome)
	} else {
		previewing, cancel := within(ctx, req.TimeoutMillis)
		defer cancel()
		resp.Warnings = s.failOver(previewing, req, results)
	}
	resp.Warnings = append(resp.Warnings, findings...)
	return err
}

// failOver stops topics, waits until they take writes, and fills in their receipts. A dry run fills in what those would be now.
func (s *Server) failOver(ctx context.Context, req *mirrormsg.RemoveTopicsFromMirrorRequest, results topicResults) (warnings []string) {
	plans, warnings := s.requestStop(ctx, req, results)
	if req.ValidateOnly {
		ctx, cancel := context.WithTimeout(ctx, cluster.DescribeTimeout)
		defer cancel()
		hasReceipt := func(_ *intent.Topic, p mirrormsg.DescribedPartition) bool { return len(p.Receipts) > 0 }
		previewed := condition{holds: hasReceipt, receipts: true, plans: plans, outlines: req.Drill, unmet: "could not fail over now"}
		return append(warnings, s.awaitReceipts(ctx, results, previewed)...)
	}
	stopped := func(_ *intent.Topic, p mirrormsg.DescribedPartition) bool {
		return p.State == mirrormsg.Stopped && len(p.Receipts) > 0
	}
	const unmet = "do not yet take writes, and their failover goes on"
	warnings = append(warnings, s.awaitReceipts(ctx, results, condition{holds: stopped, receipts: true, unmet: unmet})...)
	for _, r := range results {
		if !r.Unchanged && r.ErrorCode == 0 {
			s.host.Logger().Info("topic has failed over", "mirror", req.Mirror, "topic", r.Topic, "partitions", r.Partitions)
		}
	}
	return warnings
}

// awaitReceipts waits for a condition, and gives results the receipt of each partition in which it holds.
func (s *Server) awaitReceipts(ctx context.Context, results topicResults, c condition) (warnings []string) {
	v := s.intents.View()
	described := s.await(ctx, results, results.unfailed(), c)
	for name, partitions := range described {
		r := results.of(name)
		for _, p := range partitions {
			if c.holds(v.Topics[name], p) {
				r.Receipts = append(r.Receipts, p.Receipts...)
				r.Outlines = append(r.Outlines, p.Outlines...)
			}
		}
	}
	return append(failoverWarnings(described), accountForShortfalls(s.intents.View(), c.plans, results)...)
}
