package ops

// This file runs a swap on the standby, up to its decision. A swap is a promotion for which the source is closed, and after which it
// follows us. The source alone decides, when it hands the topics over. Before that we take no writes, and after it the source takes none.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/mirror/internal/cluster"
	"github.com/kmirror/kmirror/mirror/internal/gather"
	"github.com/kmirror/kmirror/mirror/internal/pattern"
	"github.com/kmirror/kmirror/mirror/internal/syncer"
	"github.com/kmirror/kmirror/mirror/internal/text"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// commitGrace is how long an open transaction has to end once its topic is closed.
const commitGrace = 2 * time.Second

// A swapper runs one swap.
type swapper struct {
	link      swapLink
	promotion *promotion

	// targetsAt is when the promotion's sourceEnds were read. The source is closed once all are reached within maxDelayToClose of that.
	// The RPO would not do, since an open transaction raises it.
	targetsAt time.Time
}

// swap has the timeout once to catch up while the source takes writes, once while that is closed, and once for the rest.
func (s *Server) swap(ctx context.Context, req *mirrormsg.RemoveTopicsFromMirrorRequest, out *mirrormsg.Outcome) error {
	catchingUp, cancel := within(ctx, req.TimeoutMillis)
	defer cancel()
	w, err := s.newSwapper(catchingUp, req, out)
	if err != nil {
		return err
	}
	defer w.link.client.Close()
	p := w.promotion
	if len(p.names) == 0 {
		return nil
	}
	if found := w.prepare(catchingUp); len(found) > 0 {
		w.fail(found, "not swapped, and the source is as it was")
		return nil
	}
	if req.ValidateOnly {
		return nil
	}

	closed, cancel := within(ctx, req.TimeoutMillis)
	defer cancel()
	deadline, _ := closed.Deadline()
	w.link.swap = s.intents.NewSwap(req.Reverse == mirrormsg.ReverseAndPause, deadline.Add(reopenTime))
	s.swapping.Store(w.link.swap.ID, true)
	defer s.swapping.Delete(w.link.swap.ID)
	handedOver, found := w.decide(closed)

	finishing, cancel := within(s.life, req.TimeoutMillis) // The client may have gone.
	defer cancel()
	if len(found) > 0 {
		undoing, cancel := context.WithTimeout(s.life, reopenTime)
		defer cancel()
		if handedOver, err = w.link.reopen(undoing); err != nil {
			const format = "the swap is unfinished, and is settled once the source answers; --describe shows it until then (%v)"
			w.fail(found, fmt.Sprintf(format, err))
			return nil
		}
	}
	if len(handedOver) == 0 {
		w.fail(w.withFailovers(found), "not swapped, and the source takes writes again")
		return nil
	}
	w.link.finish(finishing, handedOver, out)
	w.warnOfLatecomers(finishing)
	if warning := syncer.HiddenGroupsWarning(finishing, w.link.mirror, p.client, p.groups); warning != "" {
		out.Warnings = append(out.Warnings, warning)
	}
	return nil
}

// newSwapper settles an earlier swap of the mirror, and gives out a result for each selected topic.
func (s *Server) newSwapper(ctx context.Context, req *mirrormsg.RemoveTopicsFromMirrorRequest, out *mirrormsg.Outcome) (*swapper, error) {
	v, m, err := s.intents.CurrentMirror(ctx, req.Mirror)
	switch {
	case err != nil:
		return nil, err
	case m.Pushes():
		return nil, protocol.Errorf(kerr.PolicyViolation, "mirror %q pushes, and a swap needs one that pulls; --promote moves its topics", m.Name)
	case !v.TakesMarks():
		return nil, protocol.Errorf(kerr.UnsupportedVersion, "this cluster can swap once all its nodes are upgraded")
	case v.Yields[m.Name] != nil && !req.ValidateOnly:
		if err := s.releaseFollowed(ctx, m.Name); err != nil {
			return nil, err
		}
	}
	if yield := s.intents.View().Yields[m.Name]; yield != nil {
		return nil, protocol.Errorf(kerr.PolicyViolation, "this cluster is the primary of an unfinished swap: %s", yield.Describe())
	}
	results, err := s.selectTopics(ctx, req.Selection, false)
	if err != nil {
		return nil, fmt.Errorf("%w; a swap is run on the standby", err)
	}
	out.Topics = results
	link := swapLink{server: s, mirror: m, client: s.openSource(m)}
	finished, err := link.settleEarlier(ctx, req.ValidateOnly, out)
	if err != nil {
		link.client.Close()
		out.Topics = nil
		return nil, err
	}
	p := &promotion{
		server:     s,
		mirror:     m.Name,
		client:     link.client,
		patterns:   req.Topics,
		out:        out,
		dryRun:     req.ValidateOnly,
		swaps:      true,
		sourceEnds: map[cluster.PartitionName]*sourceEndOffset{},
	}
	v = s.intents.View()
	results = out.Topics
	var stopped []*mirrormsg.TopicResult
	for _, name := range results.unfailed() {
		switch t := v.Topics[name]; {
		case t == nil || finished[name]:
		case t.Removed():
			stopped = append(stopped, results.of(name))
		default:
			p.names = append(p.names, name)
		}
	}
	gather.Each(stopped, func(r *mirrormsg.TopicResult) { r.Fail(link.checkFollowed(ctx, r.Topic)) })
	return &swapper{link: link, promotion: p}, nil
}

func (w *swapper) fail(found obstacles, outcome string) {
	results := topicResults(w.promotion.out.Topics)
	for _, name := range w.promotion.names {
		why := cmp.Or(text.Some(found[name]), text.Some(found[allTopics]), "it is ready, but other topics are not")
		results.of(name).Fail(protocol.Errorf(kerr.PolicyViolation, "%s: %s", outcome, why))
	}
}

// withFailovers gives each topic that another request has removed that as its obstacle, since it then takes writes on both sides.
func (w *swapper) withFailovers(found obstacles) obstacles {
	v := w.link.server.intents.View()
	for _, name := range w.promotion.names {
		if t := v.Topics[name]; t != nil && t.Removed() && !t.Entry.Swapped {
			found[name] = []string{"it has failed over to this cluster meanwhile, so both take writes; --add it on the one that is to stand by"}
		}
	}
	return found
}

// warnOfLatecomers names the topics that the swap would have taken along, had they been there before the hand-over.
// If the source does not answer, its own mirror still has a cause for them.
func (w *swapper) warnOfLatecomers(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, sourcePatience)
	defer cancel()
	patterns, _ := pattern.Parse(w.promotion.patterns...) // They have selected the swap's topics.
	listing, _ := w.link.client.List(ctx, nil)
	v := w.link.server.intents.View()
	late := slices.DeleteFunc(syncer.DiffTopics(v, w.link.mirror, listing), func(name string) bool {
		return !patterns.Match(name) || v.Image.Topics[name] != nil
	})
	if len(late) > 0 {
		const format = "%d topic(s) came too late for the swap, and take writes on the old primary; --add them here and swap them: %s"
		w.warn([]string{fmt.Sprintf(format, len(late), text.First(maxNamed, late))})
	}
}

// step returns a step that names the swap's topics, with their ends if those are given.
func (w *swapper) step(name string, ends map[string][]int64) mirrormsg.SwapStep {
	step := w.link.step(name)
	v := w.link.server.intents.View()
	for _, topic := range w.promotion.names {
		if t := v.Topics[topic]; t != nil {
			step.Topics = append(step.Topics, mirrormsg.SwapTopic{Topic: topic, TopicID: t.Entry.SourceTopicID, Ends: ends[topic]})
		}
	}
	return step
}

func (w *swapper) warn(warnings []string) {
	out := w.promotion.out
	for _, warning := range warnings {
		if !slices.Contains(out.Warnings, warning) {
			out.Warnings = append(out.Warnings, warning)
		}
	}
}

// decide closes the source and has it hand the topics over. After an obstacle it may or may not have done either.
func (w *swapper) decide(ctx context.Context) (handedOver []string, found obstacles) {
	p := w.promotion
	for len(w.link.swap.Topics) < len(p.names) { // The promotion takes in the topics that are discovered meanwhile.
		if err := w.closeSource(ctx); err != nil {
			return nil, obstacleOf(err)
		}
		if found := p.awaitQuiet(ctx); len(found) > 0 {
			return nil, found
		}
	}
	err := persist(ctx, func() error {
		var err error
		handedOver, err = w.askForHandOver(ctx)
		return err
	})
	return handedOver, obstacleOf(err)
}

// closeSource returns once the source's logs stand still.
func (w *swapper) closeSource(ctx context.Context) error {
	s := w.link.server
	p := w.promotion
	w.link.swap.Topics = slices.Clone(p.names)
	if err := s.intents.PutSwap(ctx, p.mirror, w.link.swap); err != nil {
		return err
	}
	closing := w.step(mirrormsg.SwapClose, nil)
	closing.LeaseMillis = millisUntil(time.UnixMilli(w.link.swap.DeadlineMillis))
	if _, err := w.link.insist(ctx, closing); err != nil {
		return err
	}
	abortAt := time.Now().Add(commitGrace)
	err := persist(ctx, func() error {
		if time.Now().After(abortAt) {
			resp, err := w.link.ask(ctx, w.link.step(mirrormsg.SwapAbort))
			if err != nil {
				return err
			}
			w.warn(resp.Warnings)
		}
		resp, err := w.link.ask(ctx, w.link.step(mirrormsg.SwapDrain))
		if err == nil {
			w.warn(resp.Warnings)
		}
		return err
	})
	if err != nil {
		return err
	}
	return persist(ctx, func() error {
		round, err := s.syncer.NewRound(ctx, p.mirror, p.client, p.names)
		if err != nil {
			return err
		}
		return round.AdoptBehind(ctx)
	})
}

func (w *swapper) askForHandOver(ctx context.Context) ([]string, error) {
	s := w.link.server
	v, err := s.intents.Current(ctx)
	if err != nil {
		return nil, err
	}
	topics, gone := w.topics(v)
	if len(gone) > 0 || !v.HasSwap(w.link.mirror.Name, w.link.swap.ID) {
		return nil, protocol.Errorf(kerr.PolicyViolation, "another request has undone the swap, or has paused or removed a topic")
	}
	locals := make([]*metadata.Topic, len(topics))
	for i, t := range topics {
		locals[i] = t.Topic
	}
	ends, err := s.cluster.DurableEnds(ctx, locals)
	if err != nil {
		return nil, err
	}
	resp, err := w.link.ask(ctx, w.step(mirrormsg.SwapHandOver, ends))
	if err != nil {
		return nil, err
	}
	if len(resp.Swap.HandedOver) == 0 {
		return nil, errReopened()
	}
	return resp.Swap.HandedOver, nil
}

// persist repeats try until it succeeds or is refused, ctx ends, or the client has gone. It returns the last error that tells why.
func persist(ctx context.Context, try func() error) (last error) {
	for began := time.Now(); ; {
		err := try()
		if deadline, _ := ctx.Deadline(); err != nil && last != nil && !time.Now().Before(deadline) {
			return last
		}
		refusals := []error{kerr.PolicyViolation, kerr.ClusterAuthorizationFailed, kerr.UnsupportedVersion, kerr.InvalidRequest}
		if err == nil || slices.ContainsFunc(refusals, func(refusal error) bool { return errors.Is(err, refusal) }) {
			return err
		}
		last = err
		if hungUp(ctx) || !sleep.For(ctx, min(10*time.Millisecond+time.Since(began)/8, 500*time.Millisecond)) {
			return last
		}
	}
}
