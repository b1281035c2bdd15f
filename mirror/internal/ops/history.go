package ops

// This file puts the requests that have changed something into the history.

import (
	"context"
	"slices"

	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// record notes what the caller of a request has done.
func (s *Server) record(ctx context.Context, e mirrormsg.Event) {
	who := protocol.CallerOf(ctx)
	e.Principal = who.Principal
	e.Host = who.Host
	s.intents.Record(ctx, e)
}

// recordOutcome notes a request on topics that has been served, unless it was a dry run or has left every topic as it was.
func (s *Server) recordOutcome(ctx context.Context, req, resp any) {
	var e mirrormsg.Event
	var outcome mirrormsg.Outcome
	var dryRun bool
	switch req := req.(type) {
	case *mirrormsg.AddTopicsToMirrorRequest:
		e = mirrormsg.Event{Mirror: req.Mirror, Action: mirrormsg.ActionAdd}
		outcome = resp.(*mirrormsg.AddTopicsToMirrorResponse).Outcome
		dryRun = req.ValidateOnly || req.LeadersOnly || req.Swap.Step != "" // The steps of a swap record themselves.
	case *mirrormsg.RemoveTopicsFromMirrorRequest:
		e = mirrormsg.Event{Mirror: req.Mirror, Action: mirrormsg.ActionRemove}
		if req.Promote {
			e.Action = mirrormsg.ActionPromote
		}
		if req.Reverse != "" {
			e.Action = mirrormsg.ActionReverse
		}
		if req.Reverse == mirrormsg.ReverseUndo {
			e.Action = mirrormsg.ActionUndo
		}
		outcome = resp.(*mirrormsg.RemoveTopicsFromMirrorResponse).Outcome
		dryRun = req.ValidateOnly
	case *mirrormsg.PauseMirrorTopicsRequest:
		e = mirrormsg.Event{Mirror: req.Mirror, Action: mirrormsg.ActionPause}
		outcome = resp.(*mirrormsg.PauseMirrorTopicsResponse).Outcome
	case *mirrormsg.ResumeMirrorTopicsRequest:
		e = mirrormsg.Event{Mirror: req.Mirror, Action: mirrormsg.ActionResume}
		outcome = resp.(*mirrormsg.ResumeMirrorTopicsResponse).Outcome
	}
	// A failover that is repeated may bring the first receipts that anyone has seen.
	isOld := func(t mirrormsg.TopicResult) bool { return t.Unchanged && len(t.Receipts) == 0 }
	e.Topics = slices.DeleteFunc(slices.Clone(outcome.Topics), isOld)
	e.Notes = outcome.Warnings
	if len(e.Topics) > 0 && !dryRun {
		s.record(ctx, e)
	}
}
