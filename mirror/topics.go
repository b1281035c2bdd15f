package mirror

// The RPCs here change the goal of topics that are in a mirror, and wait for the leaders to act on it.

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// resultOf finds a topic among results that are sorted by name.
func resultOf(results []mirrormsg.TopicResult, name string) *mirrormsg.TopicResult {
	i, _ := slices.BinarySearchFunc(results, name, func(r mirrormsg.TopicResult, name string) int { return cmp.Compare(r.Topic, name) })
	return &results[i]
}

// setGoal makes a new request of each topic for which amend reports true. It returns the topics that did not fail.
func (e *Extension) setGoal(ctx context.Context, mirror string, results []mirrormsg.TopicResult, names []string, amend func(*topic, *topicEntry) (bool, error)) []string {
	failures := e.change(ctx, names, func(v *view, name string) (*metadata.Change, error) {
		t := v.topics[name]
		if t == nil || t.Mirror != mirror {
			return nil, protocol.Errorf(kerr.UnknownTopicOrPartition, "it is no longer in mirror %q", mirror)
		}
		entry := t.topicEntry
		entry.Request, entry.Truncate, entry.Recopy = v.nextRequest(), false, false
		if changed, err := amend(t, &entry); !changed || err != nil {
			return nil, err
		}
		c := v.rewrite(name, entry)
		if entry.Goal == stop {
			lifting := *t.Fence
			lifting.Lifting = true
			c.AlterTopic = &metadata.AlterTopic{Name: name, LocalID: t.LocalID, Owner: lifting.Owner, Fence: &lifting}
		}
		return c, nil
	})
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool {
		resultOf(results, name).Fail(failures[name])
		return failures[name] != nil
	})
}

func refuseStopped(t *topic) error {
	if t.Goal == stop {
		return protocol.Errorf(kerr.PolicyViolation, "it has been removed from the mirror; --add mirrors it again")
	}
	return nil
}

// pauseTopics serves PauseMirrorTopics.
func (e *Extension) pauseTopics(ctx context.Context, req *mirrormsg.PauseMirrorTopicsRequest, resp *mirrormsg.PauseMirrorTopicsResponse) (err error) {
	ctx, cancel := within(ctx, req.TimeoutMillis)
	defer cancel()
	var names []string
	if resp.Topics, names, err = e.selectTopics(ctx, req.Selection, true); err != nil {
		return err
	}
	names = e.setGoal(ctx, req.Mirror, resp.Topics, names, func(t *topic, entry *topicEntry) (bool, error) {
		entry.Goal, resultOf(resp.Topics, t.Name).Unchanged = pause, t.Goal == pause
		return t.Goal != pause, refuseStopped(t)
	})
	e.await(ctx, resp.Topics, names, false, answered, "have not yet paused")
	return nil
}

// resumeTopics serves ResumeMirrorTopics. It is a new request even for a topic that is not paused, since some partition may have failed.
func (e *Extension) resumeTopics(ctx context.Context, req *mirrormsg.ResumeMirrorTopicsRequest, resp *mirrormsg.ResumeMirrorTopicsResponse) (err error) {
	ctx, cancel := within(ctx, req.TimeoutMillis)
	defer cancel()
	var names []string
	if resp.Topics, names, err = e.selectTopics(ctx, req.Selection, true); err != nil {
		return err
	}
	names = e.setGoal(ctx, req.Mirror, resp.Topics, names, func(t *topic, entry *topicEntry) (bool, error) {
		entry.Goal, entry.Truncate, entry.Recopy = follow, req.Truncate, req.Recopy
		return true, refuseStopped(t)
	})
	e.awaitAnswers(ctx, resp.Topics, names)
	return nil
}

func answered(t *topic, p mirrormsg.DescribedPartition) bool {
	return p.Request == t.Request || p.State == stopped
}

// awaitAnswers waits until topics mirror, and reports their cuts and the partitions that have failed instead.
func (e *Extension) awaitAnswers(ctx context.Context, results []mirrormsg.TopicResult, names []string) {
	for name, partitions := range e.await(ctx, results, names, false, answered, "are not yet mirroring") {
		r := resultOf(results, name)
		var failures []string
		r.Cuts = nil
		for _, p := range partitions {
			if r.Cuts = append(r.Cuts, p.Cuts...); p.State == failed {
				failures = append(failures, explain(p))
			}
		}
		if r.ErrorCode == 0 && len(failures) > 0 {
			r.Fail(protocol.Errorf(kerr.PolicyViolation, "%d partition(s) have failed: %s", len(failures), some(failures)))
		}
	}
}

// removeTopics serves RemoveTopicsFromMirror.
func (e *Extension) removeTopics(ctx context.Context, req *mirrormsg.RemoveTopicsFromMirrorRequest, resp *mirrormsg.RemoveTopicsFromMirrorResponse) (err error) {
	bounded, cancel := within(ctx, req.TimeoutMillis)
	defer cancel()
	var names []string
	if resp.Topics, names, err = e.selectTopics(bounded, req.Selection, false); err != nil {
		return err
	} else if req.Promote {
		return e.promote(ctx, req, &resp.Outcome, names)
	}
	e.failOver(bounded, req, resp.Topics, names)
	return nil
}

// failOver stops topics, waits until they take writes, and fills in their receipts.
func (e *Extension) failOver(ctx context.Context, req *mirrormsg.RemoveTopicsFromMirrorRequest, results []mirrormsg.TopicResult, names []string) {
	done := func(_ *topic, p mirrormsg.DescribedPartition) bool { return p.State == stopped && len(p.Receipts) > 0 }
	what := "do not yet take writes, and their failover goes on"
	if req.ValidateOnly {
		done, what = func(_ *topic, p mirrormsg.DescribedPartition) bool { return len(p.Receipts) > 0 }, "could not fail over now"
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, describeTimeout)
		defer cancel()
	} else {
		names = e.setGoal(ctx, req.Mirror, results, names, func(t *topic, entry *topicEntry) (bool, error) {
			entry.Goal = stop
			return t.Goal != stop, nil
		})
	}
	v, _ := e.view()
	for name, partitions := range e.await(ctx, results, names, true, done, what) {
		r := resultOf(results, name)
		for _, p := range partitions {
			if done(v.topics[name], p) {
				r.Receipts = append(r.Receipts, p.Receipts...)
			}
		}
		if !req.ValidateOnly && !r.Unchanged && r.ErrorCode == 0 {
			e.log.Info("topic has failed over", "mirror", req.Mirror, "topic", name, "partitions", r.Partitions)
		}
	}
}

// await returns each topic's partitions once done holds for all of them. If ctx ends first, it fails the topics
// for which it does not, with a message that ends in what.
func (e *Extension) await(ctx context.Context, results []mirrormsg.TopicResult, names []string, receipts bool,
	done func(*topic, mirrormsg.DescribedPartition) bool, what string) map[string][]mirrormsg.DescribedPartition {
	last := map[string][]mirrormsg.DescribedPartition{}
	for began := time.Now(); len(names) > 0; {
		v, _ := e.view()
		timedOut, asked, waiting := ctx.Err() != nil, time.Now(), names
		var topics []*topic
		names = nil
		for _, name := range waiting {
			switch t := v.topics[name]; {
			case t == nil:
				resultOf(results, name).Fail(protocol.Errorf(kerr.UnknownTopicOrPartition, "it has been deleted meanwhile"))
			case t.Goal == stop && !t.stopped() && !timedOut: // The metadata will tell, which is cheaper than asking.
				names = append(names, name)
			default:
				topics = append(topics, t)
			}
		}
		described := e.describeTopics(e.life, v, topics, receipts) // Not ctx: the last look must tell what is in the way.
		for _, t := range topics {
			last[t.Name] = described.partitions[t.Name]
			late := slices.DeleteFunc(slices.Clone(last[t.Name]), func(p mirrormsg.DescribedPartition) bool { return done(t, p) })
			if len(late) > 0 && timedOut {
				resultOf(results, t.Name).Fail(lateError(late, what))
			} else if len(late) > 0 {
				names = append(names, t.Name)
			}
		}
		if len(names) > 0 {
			sleep.For(ctx, min(max(2*time.Since(asked), 2*time.Millisecond+time.Since(began)/16), 500*time.Millisecond))
		}
	}
	return last
}

func lateError(late []mirrormsg.DescribedPartition, what string) error {
	var explained []string
	for _, p := range late {
		explained = append(explained, explain(p))
	}
	return protocol.Errorf(kerr.RequestTimedOut, "%d partition(s) %s: %s", len(late), what, some(explained))
}

func explain(p mirrormsg.DescribedPartition) string {
	if len(p.Causes) == 0 {
		return fmt.Sprintf("partition %d (%v)", p.Partition, p.State)
	}
	return fmt.Sprintf("partition %d (%v: %s)", p.Partition, p.State, p.Causes[0].Message)
}
