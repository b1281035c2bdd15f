package cluster

import (
	"context"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/protocol"
)

var auditCall = broker.Call[AuditQuery, lifecycle.AuditAnswer]{Key: protocol.CallAuditCopy, Name: "AuditCopy"}

// An AuditQuery asks a partition's leader to compare its log in full with the source's.
type AuditQuery struct {
	Topic     string
	Partition int32
	Ticket    lifecycle.AuditTicket
}

// AuditAPI serves the call AuditCopy.
func AuditAPI(host *broker.Host, serve func(context.Context, AuditQuery) (lifecycle.AuditAnswer, error)) protocol.API {
	return auditCall.API(host, serve)
}

// Audit asks the partition's leader, and does not wait for the audit.
func (c *Client) Audit(ctx context.Context, q AuditQuery) (lifecycle.AuditAnswer, error) {
	if c.mayHaveOldBrokers() {
		const problem = "one side lacks records of the other's; whether compaction explains that is checked once every node is upgraded"
		return lifecycle.AuditAnswer{Done: true, Offset: lifecycle.NotKnown, Problem: problem}, nil
	}
	_, p, err := c.host.Image().Partition(q.Topic, q.Partition)
	if err != nil {
		return lifecycle.AuditAnswer{}, err
	}
	return auditCall.Send(ctx, c.host, p.Leader, q)
}
