package ops

// This file is the part of VerifyMirror for a partition in which one cluster lacks records of the other's. Whether compaction explains
// that takes more memory than a cursor has, so the partition's leader decides. It also starts the repair.

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/mirror/internal/cluster"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// maxAuditRetries bounds the questions in a row that a partition's leader may fail while it changes.
const maxAuditRetries = 20

// auditCopy serves the call AuditCopy.
func (s *Server) auditCopy(_ context.Context, q cluster.AuditQuery) (lifecycle.AuditAnswer, error) {
	t := s.intents.View().Topics[q.Topic]
	if t == nil {
		return lifecycle.AuditAnswer{}, protocol.Errorf(kerr.UnknownTopicOrPartition, "it is in no mirror")
	}
	return s.engine.Audit(t, q.Partition, q.Ticket)
}

// awaitAudit waits for the audit of the cursor's partition, if it needs one, until the slice is spent.
func (x *verification) awaitAudit(ctx context.Context, t *intent.Topic) (done bool, err error) {
	at := &x.cursor
	if !at.OneSided || t.Removed() { // One that has failed over is cleaned by its own writes.
		return true, nil
	}
	failures := 0
	for pause := 2 * time.Millisecond; ; pause = min(2*pause, 200*time.Millisecond) {
		answer, err := x.server.cluster.Audit(ctx, cluster.AuditQuery{Topic: t.Name, Partition: at.Partition, Ticket: at.Ticket})
		switch {
		case errors.Is(err, kerr.NotLeaderForPartition) && failures < maxAuditRetries:
			failures++
		case err != nil:
			at.Ticket = lifecycle.AuditTicket{}
			return false, err
		case answer.Done:
			x.reportAudit(answer)
			return true, nil
		default:
			at.Ticket = answer.Ticket
			if time.Now().After(x.deadline) {
				return false, nil
			}
		}
		if !sleep.For(ctx, pause) {
			return false, ctx.Err()
		}
	}
}

// reportAudit reports a problem, unless the partition has a difference already.
func (x *verification) reportAudit(answer lifecycle.AuditAnswer) {
	at := &x.cursor
	same := func(d mirrormsg.Difference) bool {
		return d.Kind == "records" && d.Topic == at.Topic && d.Partition == at.Partition
	}
	if answer.Problem != "" && !at.Reported && !slices.ContainsFunc(x.resp.Differences, same) {
		x.differ("records", at.Topic, at.Partition, answer.Offset, "%s", answer.Problem)
	}
}
