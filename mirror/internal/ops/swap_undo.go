package ops

// This file has the requests of an operator that begin a swap or cut one short.

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/pattern"
	"github.com/kmirror/kmirror/mirror/internal/text"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

type removeHandler = func(context.Context, *mirrormsg.RemoveTopicsFromMirrorRequest, *mirrormsg.RemoveTopicsFromMirrorResponse) error

// orReverse serves a RemoveTopicsFromMirror that concerns a swap, and leaves any other to remove.
func (s *Server) orReverse(remove removeHandler) removeHandler {
	return func(ctx context.Context, req *mirrormsg.RemoveTopicsFromMirrorRequest, resp *mirrormsg.RemoveTopicsFromMirrorResponse) error {
		switch req.Reverse {
		case mirrormsg.ReverseAndStart, mirrormsg.ReverseAndPause:
			return s.swap(ctx, req, &resp.Outcome)
		case mirrormsg.ReverseUndo:
			return s.undoSwap(ctx, req, &resp.Outcome)
		case "":
			return s.removeBesideYield(ctx, req, resp, remove)
		}
		return protocol.Errorf(kerr.InvalidRequest, "Reverse must be start, pause or undo, not %.100q", req.Reverse)
	}
}

// undoSwap opens the primary's topics again, on whichever side it is asked, unless they have been handed over.
func (s *Server) undoSwap(ctx context.Context, req *mirrormsg.RemoveTopicsFromMirrorRequest, out *mirrormsg.Outcome) error {
	if req.ValidateOnly {
		return protocol.Errorf(kerr.InvalidRequest, "undoing a swap has no dry run")
	}
	ctx, cancel := within(ctx, req.TimeoutMillis)
	defer cancel()
	v, m, err := s.intents.CurrentMirror(ctx, req.Mirror)
	if err != nil {
		return err
	}
	var opened []string
	if yield := v.Yields[m.Name]; yield != nil {
		if opened, err = s.reopenYield(ctx, m.Name, yield.ID); err != nil {
			return err
		}
		if left := s.intents.View().Yields[m.Name]; left != nil && left.HandedOver {
			return protocol.Errorf(kerr.PolicyViolation, "it is too late to undo the swap: %s", left.Describe())
		}
	} else if swap := v.Swaps[m.Name]; swap != nil {
		link := swapLink{server: s, mirror: m, client: s.openSource(m), swap: *swap}
		defer link.client.Close()
		handedOver, err := link.reopen(ctx)
		if err != nil {
			return fmt.Errorf("only the source can undo the swap; run --reverse-undo there: %w", err)
		}
		if len(handedOver) > 0 {
			const problem = "it is too late to undo the swap, since the source has handed the topics over; " +
				"run the swap again to finish it, and then swap back"
			return protocol.Errorf(kerr.PolicyViolation, problem)
		}
		if anyRemoved(s.intents.View(), swap.Topics) {
			return protocol.Errorf(kerr.PolicyViolation, "it is too late to undo the swap, since its topics have failed over to this cluster")
		}
		opened = swap.Topics
	}
	out.Topics = resultsFor(v, opened)
	return nil
}

// resultsFor returns a result for each of names.
func resultsFor(v *intent.View, names []string) topicResults {
	results := make(topicResults, len(names))
	for i, name := range names {
		results[i].Topic = name
		if t := v.Image.Topics[name]; t != nil {
			results[i].Partitions = int32(len(t.Partitions))
		}
	}
	return results
}

// merged returns results with newer ones, which take the place of those for the same topics.
func merged(results, newer topicResults) topicResults {
	all := slices.Concat(newer, results)
	slices.SortStableFunc(all, func(a, b mirrormsg.TopicResult) int { return cmp.Compare(a.Topic, b.Topic) })
	return slices.CompactFunc(all, func(a, b mirrormsg.TopicResult) bool { return a.Topic == b.Topic })
}

// swapWarnings are for a failover, on the standby, of topics that are in a swap. That cannot keep the source closed.
func swapWarnings(v *intent.View, mirror string, results topicResults) []string {
	swap := v.Swaps[mirror]
	if swap == nil {
		return nil
	}
	names := slices.DeleteFunc(results.unfailed(), func(name string) bool {
		_, inSwap := slices.BinarySearch(swap.Topics, name)
		return !inSwap || v.Topics[name] == nil || v.Topics[name].Removed()
	})
	if len(names) == 0 {
		return nil
	}
	const format = "a swap of %s is unfinished, and the source takes writes again unless it has handed them over; keep clients from it"
	return []string{fmt.Sprintf(format, text.Some(names))}
}

// removeBesideYield lets a failover open the topics that a swap has closed here, as when the standby is lost in the middle of it.
func (s *Server) removeBesideYield(
	ctx context.Context, req *mirrormsg.RemoveTopicsFromMirrorRequest, resp *mirrormsg.RemoveTopicsFromMirrorResponse, remove removeHandler,
) error {
	v := s.intents.Recent(ctx)
	yield := v.Yields[req.Mirror]
	patterns, err := pattern.Parse(req.Topics...)
	if yield == nil || req.Promote || err != nil || !slices.ContainsFunc(yield.Names(), patterns.Match) {
		return remove(ctx, req, resp)
	}
	held := intent.Names(v.TopicsOf(req.Mirror))
	selected, err := intent.Pick(req.Topics, slices.Concat(held, yield.Names()), nil, fmt.Sprintf("in mirror %q", req.Mirror))
	if err != nil {
		return err
	}
	bounded, cancel := within(ctx, req.TimeoutMillis)
	defer cancel()
	var opened, warnings []string
	err = s.intents.AmendYield(bounded, req.Mirror, func(v *intent.View, yield *intent.Yield) (bool, error) {
		before := yield.Names()
		// A swap that has not been decided is undone as a whole.
		maps.DeleteFunc(yield.Topics, func(name string, _ uint64) bool { return !yield.HandedOver || patterns.Match(name) })
		opened = slices.DeleteFunc(before, func(name string) bool {
			_, stays := yield.Topics[name]
			return stays || v.Image.Topics[name] == nil || v.Image.Topics[name].ReadOnly != nil
		})
		warnings = nil
		if yield.HandedOver && len(opened) > 0 {
			const format = "a swap had handed %s over to the cluster %s, which may have taken writes since; keep clients from reaching it"
			warnings = []string{fmt.Sprintf(format, text.Some(opened), yield.ClusterID)}
		}
		return !req.ValidateOnly, nil
	})
	if err != nil {
		return err
	}
	rest := *req
	rest.Topics = slices.DeleteFunc(selected, func(name string) bool {
		_, isOpened := slices.BinarySearch(opened, name)
		return isOpened || s.intents.View().Topics[name] == nil
	})
	if len(rest.Topics) > 0 {
		err = remove(ctx, &rest, resp)
	}
	resp.Topics = merged(resp.Topics, resultsFor(v, opened))
	resp.Warnings = append(resp.Warnings, warnings...)
	return err
}
