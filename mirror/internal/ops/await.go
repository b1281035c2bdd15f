package ops

// This file has what the RPCs that change topics share: selecting topics, making a request of them, and waiting for its effect.

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/mirror/internal/cluster"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/text"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// topicResults are those of a response, sorted by topic.
type topicResults []mirrormsg.TopicResult

// of returns the result of a topic, which must have one.
func (rs topicResults) of(name string) *mirrormsg.TopicResult {
	i, _ := slices.BinarySearchFunc(rs, name, func(r mirrormsg.TopicResult, name string) int { return cmp.Compare(r.Topic, name) })
	return &rs[i]
}

// unfailed returns, in order, the topics that have not failed so far.
func (rs topicResults) unfailed() []string {
	var names []string
	for _, r := range rs {
		if r.ErrorCode == 0 {
			names = append(names, r.Topic)
		}
	}
	return names
}

// selectTopics returns a result for each topic that is selected. See intent.View.Select for skipRemoved.
func (s *Server) selectTopics(ctx context.Context, selection mirrormsg.Selection, skipRemoved bool) (topicResults, error) {
	v, _, err := s.intents.CurrentMirror(ctx, selection.Mirror)
	if err != nil {
		return nil, err
	}
	topics, err := v.Select(selection.Mirror, selection.Topics, skipRemoved)
	results := make(topicResults, len(topics))
	for i, t := range topics {
		results[i] = mirrormsg.TopicResult{Topic: t.Name, Partitions: int32(len(t.Partitions)), Unchanged: t.Stopped()}
	}
	return results, err
}

// request makes a new request of the topics in results, and fails those for which it cannot.
func (s *Server) request(ctx context.Context, mirror string, results topicResults, amend intent.Amender) {
	for name, err := range s.intents.Request(ctx, mirror, results.unfailed(), amend) {
		results.of(name).Fail(err)
	}
}

func refuseRemoved(t *intent.Topic) error {
	if t.Removed() {
		return protocol.Errorf(kerr.PolicyViolation, "it has been removed from the mirror; --add mirrors it again")
	}
	return nil
}

// A condition is what a request waits for in each partition.
type condition struct {
	holds    func(*intent.Topic, mirrormsg.DescribedPartition) bool
	receipts bool                       // It needs the partition's receipt.
	plans    map[string]*lifecycle.Plan // See cluster.StatusQuery.
	outlines bool                       // Likewise.
	unmet    string                     // Completes "3 partition(s) ..." for those in which it does not hold in time.
}

// answered reports whether a partition has acted on the last request of its topic.
func answered(t *intent.Topic, p mirrormsg.DescribedPartition) bool {
	return p.Request == t.Entry.Request || p.State == mirrormsg.Stopped
}

// await returns the partitions of the named topics once a condition holds in all of them. If ctx ends first, it fails the results
// of the topics in which it does not.
func (s *Server) await(ctx context.Context, results topicResults, names []string, c condition) map[string][]mirrormsg.DescribedPartition {
	last := map[string][]mirrormsg.DescribedPartition{}
	began := time.Now()
	for len(names) > 0 {
		v := s.intents.View()
		timedOut := ctx.Err() != nil
		askedAt := time.Now()
		var waiting []string
		var toDescribe []*intent.Topic
		for _, name := range names {
			switch t := v.Topics[name]; {
			case t == nil:
				results.of(name).Fail(protocol.Errorf(kerr.UnknownTopicOrPartition, "it has been deleted meanwhile"))
			case t.Removed() && !t.Stopped() && !timedOut: // The metadata will tell, which is cheaper than asking.
				waiting = append(waiting, name)
			default:
				toDescribe = append(toDescribe, t)
			}
		}
		// Not under ctx: after the timeout, one more description must tell what is in the way.
		options := cluster.DescribeOptions{Receipts: c.receipts, Plans: c.plans, Outlines: c.outlines}
		described := s.cluster.Describe(s.life, v, toDescribe, options)
		for _, t := range toDescribe {
			last[t.Name] = described.Partitions[t.Name]
			late := slices.DeleteFunc(slices.Clone(last[t.Name]), func(p mirrormsg.DescribedPartition) bool { return c.holds(t, p) })
			if len(late) > 0 && timedOut {
				results.of(t.Name).Fail(lateError(late, c.unmet))
			} else if len(late) > 0 {
				waiting = append(waiting, t.Name)
			}
		}
		names = waiting
		if len(names) > 0 { // Ask for at most a third of the time, and ever less often.
			pause := max(2*time.Since(askedAt), 2*time.Millisecond+time.Since(began)/16)
			sleep.For(ctx, min(pause, 500*time.Millisecond))
		}
	}
	return last
}

// awaitMirroring waits until the named topics mirror, and reports their cuts and the partitions that have failed instead.
func (s *Server) awaitMirroring(ctx context.Context, results topicResults, names []string) {
	for name, partitions := range s.await(ctx, results, names, condition{holds: answered, unmet: "are not yet mirroring"}) {
		r := results.of(name)
		r.Cuts = nil
		var failures []string
		for _, p := range partitions {
			r.Cuts = append(r.Cuts, p.Cuts...)
			if p.State == mirrormsg.Failed {
				failures = append(failures, explain(p))
			}
		}
		if r.ErrorCode == 0 && len(failures) > 0 {
			r.Fail(protocol.Errorf(kerr.PolicyViolation, "%d partition(s) have failed: %s", len(failures), text.Some(failures)))
		}
	}
}

func lateError(late []mirrormsg.DescribedPartition, unmet string) error {
	var explained []string
	for _, p := range late {
		explained = append(explained, explain(p))
	}
	return protocol.Errorf(kerr.RequestTimedOut, "%d partition(s) %s: %s", len(late), unmet, text.Some(explained))
}

func explain(p mirrormsg.DescribedPartition) string {
	if len(p.Causes) == 0 {
		return fmt.Sprintf("partition %d (%v)", p.Partition, p.State)
	}
	return fmt.Sprintf("partition %d (%v: %s)", p.Partition, p.State, p.Causes[0].Message)
}
