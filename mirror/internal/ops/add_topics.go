package ops

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"golang.org/x/sync/errgroup"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/mirror/internal/gather"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/retry"
	"github.com/kmirror/kmirror/mirror/internal/text"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// An adder serves one AddTopicsToMirror.
type adder struct {
	server  *Server
	req     *mirrormsg.AddTopicsToMirrorRequest
	view    *intent.View // As of the request. Its image says which topics exist here.
	mirror  *intent.Mirror
	client  *remote.Client
	results topicResults
}

// addTopics serves AddTopicsToMirror.
func (s *Server) addTopics(ctx context.Context, req *mirrormsg.AddTopicsToMirrorRequest, resp *mirrormsg.AddTopicsToMirrorResponse) error {
	return s.add(ctx, req, resp, intent.AddOptions{})
}

// add is addTopics with the options that a request cannot give.
func (s *Server) add(
	ctx context.Context, req *mirrormsg.AddTopicsToMirrorRequest, resp *mirrormsg.AddTopicsToMirrorResponse, opts intent.AddOptions,
) error {
	if req.Recreate {
		return protocol.Errorf(kerr.InvalidRequest, "--recreate is only for a mirror with mirror.direction=push")
	}
	ctx, cancel := within(ctx, req.TimeoutMillis)
	defer cancel()
	v, m, err := s.intents.CurrentMirror(ctx, req.Mirror)
	if err != nil {
		return err
	}
	a := &adder{server: s, req: req, view: v, mirror: m, client: s.openSource(m)}
	defer a.client.Close()
	additions, err := a.find(ctx)
	if err != nil {
		return err
	}
	a.check(ctx, additions)
	resp.Topics = a.results

	additions = slices.DeleteFunc(additions, func(addition intent.Addition) bool { return !a.pending(addition.Source.Name) })
	opts.ReplicationFactor = req.ReplicationFactor
	opts.Truncate = req.Truncate
	opts.ValidateOnly = req.ValidateOnly
	failures, skipped := s.intents.AddTopics(ctx, m, additions, opts)
	for name, err := range failures {
		a.results.of(name).Fail(err)
	}
	if len(skipped) > 0 {
		const warning = "these topic settings of the source are unknown here, or their values are, and are not copied: "
		resp.Warnings = []string{warning + strings.Join(skipped, ", ")}
	}
	switch {
	case req.ValidateOnly:
	case m.Settings.Start != nil && !opts.Yielded:
		resp.Warnings = append(resp.Warnings, a.awaitStarts(ctx)...)
	default:
		s.awaitMirroring(ctx, a.results, a.pendingExisting()) // A topic with data is not added until its cut is made.
	}
	return nil
}

// awaitStarts waits until each new partition has chosen its start, so that whatever is written after the answer is copied.
// It returns warnings of what those starts leave out.
func (a *adder) awaitStarts(ctx context.Context) (warnings []string) {
	s := a.server
	names := slices.DeleteFunc(a.results.unfailed(), func(name string) bool { return !a.pending(name) })
	s.awaitMirroring(ctx, a.results, names)
	round, err := s.syncer.NewRound(ctx, a.mirror.Name, a.client, names)
	if err == nil {
		warnings, err = s.startWarnings(ctx, round)
	}
	if err != nil {
		warnings = append(warnings, "the groups that are below the start could not all be named: "+err.Error())
	}
	return warnings
}

// pending reports whether a topic is still to be added: it has been neither refused, nor found to be in the mirror.
func (a *adder) pending(name string) bool {
	r := a.results.of(name)
	return r.ErrorCode == 0 && !r.Unchanged
}

// pendingExisting returns, in order, the pending topics that exist here and so may hold data.
func (a *adder) pendingExisting() []string {
	return slices.DeleteFunc(a.results.unfailed(), func(name string) bool { return !a.pending(name) || a.view.Image.Topics[name] == nil })
}

func (a *adder) refuse(name string, code *kerr.Error, format string, args ...any) {
	a.results.of(name).Fail(protocol.Errorf(code, format, args...))
}

// find returns the source's topics that the request selects, by name.
func (a *adder) find(ctx context.Context) ([]intent.Addition, error) {
	listing, names, err := a.expandPatterns(ctx)
	if err != nil {
		return nil, err
	}
	var asking errgroup.Group // Each takes several round trips.
	asking.Go(func() error { return a.server.syncer.CheckExposure(ctx, a.mirror, a.client, listing) })
	settings, err := a.mirror.SourceSettings(ctx, a.client, names)
	if err = cmp.Or(asking.Wait(), err); err != nil {
		return nil, err
	}
	additions := make([]intent.Addition, len(names))
	for i, name := range names {
		additions[i] = intent.Addition{Source: listing.Topics[name], Settings: settings[name], Local: a.view.Image.Topics[name]}
	}
	return additions, nil
}

// expandPatterns tries a few times, since a topic that was created a moment ago has not yet reached every broker of the source.
func (a *adder) expandPatterns(ctx context.Context) (remote.Listing, []string, error) {
	const maxAttempts = 4
	for attempt := 1; ; attempt++ {
		listing, err := a.list(ctx)
		if err != nil {
			return listing, nil, protocol.Errorf(kerr.BrokerNotAvailable, "%w", err)
		}
		byNameOnly := func(name string) bool {
			return listing.Topics[name].Internal || a.mirror.Settings.Topics.Exclude.Match(name)
		}
		names, err := intent.Pick(a.req.Topics, slices.Collect(maps.Keys(listing.Topics)), byNameOnly, "that the source shows")
		if !errors.Is(err, kerr.UnknownTopicOrPartition) || attempt == maxAttempts || !sleep.For(ctx, 200*time.Millisecond) {
			return listing, names, err
		}
	}
}

// list returns a listing that has all that the request selects. For topics that are named, that need not be the whole source.
func (a *adder) list(ctx context.Context) (remote.Listing, error) {
	names := slices.Collect(maps.Keys(intent.Named(a.req.Topics)))
	unfit := func(name string) bool { // Before Kafka 2.8, to ask for an internal topic by name creates it.
		return intent.IsCoordinatorTopic(name) || metadata.CheckName(name) != nil
	}
	if len(names) == 0 || !intent.OnlyNames(a.req.Topics) || slices.ContainsFunc(names, unfit) {
		return a.client.List(ctx, nil)
	}
	listing, err := a.client.List(ctx, names)
	if err == nil && slices.ContainsFunc(names, func(name string) bool { return listing.Topics[name].Err != nil }) {
		return a.client.List(ctx, nil) // It leaves out what is missing or hidden.
	}
	return listing, err
}

// check gives each addition a result, and refuses those that may not be made. It changes nothing.
func (a *adder) check(ctx context.Context, additions []intent.Addition) {
	named := intent.Named(a.req.Topics)
	for _, addition := range additions {
		alreadyIn, err := a.view.CheckAddition(a.mirror, addition)
		if err == nil && !named[addition.Source.Name] {
			err = a.view.CheckNotDeleted(a.mirror, addition.Source)
		}
		a.results = append(a.results, mirrormsg.TopicResult{
			Topic:      addition.Source.Name,
			Status:     mirrormsg.StatusOf(err),
			Unchanged:  alreadyIn,
			Partitions: int32(len(addition.Source.Partitions)),
		})
	}
	byName := map[string]intent.Addition{}
	for _, addition := range additions {
		byName[addition.Source.Name] = addition
	}
	a.eachPending(a.results.unfailed(), func(r *mirrormsg.TopicResult) { r.Fail(a.checkDirection(ctx, byName[r.Topic])) })
	existing := a.pendingExisting()
	a.previewCuts(ctx, existing)
	for _, name := range existing {
		r := a.results.of(name)
		r.Cuts = slices.DeleteFunc(r.Cuts, func(c mirrormsg.Cut) bool { return c.Records == 0 })
	}
	a.eachPending(existing, func(r *mirrormsg.TopicResult) { r.Fail(a.checkCuts(ctx, r)) })
}

// eachPending calls check at once for those of the named topics that are pending. A call may touch only the result that it is given,
// since looking one up reads the others.
func (a *adder) eachPending(names []string, check func(*mirrormsg.TopicResult)) {
	var results []*mirrormsg.TopicResult
	for _, name := range names {
		if a.pending(name) {
			results = append(results, a.results.of(name))
		}
	}
	gather.Each(results, check)
}

// checkDirection refuses a topic that the source is copying from us, even if we have deleted it since.
func (a *adder) checkDirection(ctx context.Context, addition intent.Addition) error {
	theirs, err := addition.LastMirrored(ctx, a.client, a.view.Image.ClusterID)
	switch {
	case errors.Is(err, kerr.ClusterAuthorizationFailed) && addition.Local == nil:
		return nil // It is some cluster's copy, as in a chain. The operator has asked for it, and nothing here is at risk.
	case theirs.Mirror != "":
		const format = "the source is still mirroring it from this cluster, in its mirror %q; --remove it there first"
		return protocol.Errorf(kerr.PolicyViolation, format, theirs.Mirror)
	}
	return err
}

// previewCuts gives the results of the named topics the cut of each partition, from its leader. It tries again while leaders move.
func (a *adder) previewCuts(ctx context.Context, names []string) {
	const maxAttempts = 8
	for attempt := 1; len(names) > 0; attempt++ {
		a.previewCutsOnce(ctx, names)
		names = slices.DeleteFunc(slices.Clone(names), func(name string) bool {
			return a.pending(name) || errors.Is(a.results.of(name).Err(), kerr.InconsistentTopicID)
		})
		if attempt == maxAttempts || len(names) > 0 && !sleep.For(ctx, retry.Backoff(attempt)) {
			return
		}
	}
}

func (a *adder) previewCutsOnce(ctx context.Context, names []string) {
	var topics []*metadata.Topic
	for _, name := range names {
		r := a.results.of(name)
		r.Cuts = nil
		r.Fail(nil)
		topics = append(topics, cmp.Or(a.server.host.Image().Topics[name], a.view.Image.Topics[name]))
	}
	answers, failures := a.server.cluster.PreviewCuts(ctx, a.mirror.Name, topics, a.req.TimeoutMillis)
	for _, answer := range answers {
		r := a.results.of(answer.Topic)
		if answer.ErrorCode != 0 {
			r.Status = answer.Status
		} else {
			r.Cuts = append(r.Cuts, answer.Cuts...)
		}
	}
	incomplete := errors.Join(append(failures, errors.New("not every partition here has a leader that answers"))...)
	for _, name := range names {
		r := a.results.of(name)
		slices.SortFunc(r.Cuts, func(a, b mirrormsg.Cut) int { return cmp.Compare(a.Partition, b.Partition) })
		if a.pending(name) && len(r.Cuts) != len(a.view.Image.Topics[name].Partitions) {
			a.refuse(name, kerr.LeaderNotAvailable, "%w", incomplete)
		}
	}
}

// checkCuts refuses a topic whose cuts may not be made. Each partition's leader decides again when it cuts, so this is for the
// operator's sake, and is not what protects the records.
func (a *adder) checkCuts(ctx context.Context, r *mirrormsg.TopicResult) error {
	name := r.Topic
	var records int64
	var partitions []metadata.PartitionID
	for _, cut := range r.Cuts {
		records += cut.Records
		partitions = append(partitions, metadata.PartitionID{Topic: name, LocalID: a.view.Image.Topics[name].LocalID, Index: cut.Partition})
	}
	if records == 0 {
		return nil
	}
	if !a.req.Truncate {
		const format = "%d record(s) here would be cut, in %d partition(s); --truncate allows that, and saves them under truncated/"
		return protocol.Errorf(kerr.PolicyViolation, format, records, len(partitions))
	}
	groups, err := a.server.host.SubscribedGroups(ctx, partitions)
	if len(groups) > 0 {
		const format = "records would be cut from under the consumers of these groups, which must stop first: %s"
		return protocol.Errorf(kerr.PolicyViolation, format, text.Some(groups))
	}
	return err
}
