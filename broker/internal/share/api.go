package share

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"maps"
	"net"
	"slices"
	"strconv"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

const (
	// maxWait caps a fetch's long poll. It is below idleLimit, so a partition outlasts the fetch that waits on it.
	maxWait = 30 * time.Second
	// maxSessionPartitions bounds the partitions of a session.
	maxSessionPartitions = 100_000
	// maxIDBytes is the longest id that the group coordinator takes.
	maxIDBytes = 1<<15 - 1
	// recordLimitMode is the ShareAcquireMode in which MaxRecords is a strict limit.
	recordLimitMode = 1
)

// A request is one ShareFetch or ShareAcknowledge in progress.
type request struct {
	*service
	who     *protocol.Caller
	session *session
	config  groupConfig
	answers map[topicIDPartition]*answer // The partitions that the response names.
}

// An answer is what the response says of one partition.
type answer struct {
	delivery
	fetchErr, ackErr error
}

func (x *request) answer(at topicIDPartition) *answer {
	if x.answers[at] == nil {
		x.answers[at] = &answer{}
	}
	return x.answers[at]
}

// shareFetch serves ShareFetch v1-2. v2 adds renewing locks and a strict record limit.
func (s *service) shareFetch(ctx context.Context, who *protocol.Caller, req *kmsg.ShareFetchRequest) kmsg.Response {
	if req.IsRenewAck && (req.MaxBytes != 0 || req.MinBytes != 0 || req.MaxRecords != 0 || req.MaxWaitMillis != 0) {
		return refusal(protocol.Errorf(kerr.InvalidRequest,
			"a request that renews locks must have 0 for MaxBytes, MinBytes, MaxRecords and MaxWaitMs"))
	}
	req.MaxBytes = min(req.MaxBytes, int32(s.node.Quotas().Portion(s.node.Image(), who, time.Now())))
	resp := s.serve(ctx, who, req)
	bytes := 0
	for _, t := range resp.Topics {
		for _, p := range t.Partitions {
			bytes += len(p.Records)
		}
	}
	resp.ThrottleMillis = s.node.Quotas().Charge(s.node.Image(), metadata.ConsumerByteRate, who, bytes, time.Now())
	return resp
}

// shareAcknowledge serves ShareAcknowledge v1-2, as a fetch of nothing that leaves the session's partitions alone.
func (s *service) shareAcknowledge(ctx context.Context, who *protocol.Caller, req *kmsg.ShareAcknowledgeRequest) kmsg.Response {
	acks := map[topicIDPartition][]ackBatch{}
	for _, t := range req.Topics {
		for _, p := range t.Partitions {
			at := topicIDPartition{t.TopicID, p.Partition}
			acks[at] = slices.Grow(acks[at], len(p.AcknowledgementBatches))
			for _, b := range p.AcknowledgementBatches {
				acks[at] = append(acks[at], ackBatch(b))
			}
		}
	}
	var full *kmsg.ShareFetchResponse
	if req.ShareSessionEpoch == openEpoch {
		full = refusal(protocol.Errorf(kerr.InvalidShareSessionEpoch, "only ShareFetch can open a session"))
	} else {
		fetchNothing := func(*request) error { return nil }
		full = s.inSession(ctx, who, req.GroupID, req.MemberID, req.ShareSessionEpoch, acks, req.IsRenewAck, fetchNothing)
	}
	resp := &kmsg.ShareAcknowledgeResponse{
		ErrorCode:                    full.ErrorCode,
		ErrorMessage:                 full.ErrorMessage,
		AcquisitionLockTimeoutMillis: full.AcquisitionLockTimeoutMillis,
	}
	for _, t := range full.Topics {
		topic := kmsg.ShareAcknowledgeResponseTopic{TopicID: t.TopicID}
		for _, p := range t.Partitions {
			topic.Partitions = append(topic.Partitions, kmsg.ShareAcknowledgeResponseTopicPartition{
				Partition: p.Partition, ErrorCode: p.AcknowledgeErrorCode, ErrorMessage: p.AcknowledgeErrorMessage,
				CurrentLeader: kmsg.ShareAcknowledgeResponseTopicPartitionCurrentLeader(p.CurrentLeader),
			})
		}
		resp.Topics = append(resp.Topics, topic)
	}
	for _, node := range full.NodeEndpoints {
		resp.NodeEndpoints = append(resp.NodeEndpoints, kmsg.ShareAcknowledgeResponseNodeEndpoint(node))
	}
	return resp
}

func refusal(err error) *kmsg.ShareFetchResponse {
	return &kmsg.ShareFetchResponse{ErrorCode: protocol.Code(err), ErrorMessage: protocol.Message(err)}
}

func (s *service) serve(ctx context.Context, who *protocol.Caller, req *kmsg.ShareFetchRequest) *kmsg.ShareFetchResponse {
	acks := map[topicIDPartition][]ackBatch{}
	for _, t := range req.Topics {
		for _, p := range t.Partitions {
			if len(p.AcknowledgementBatches) > 0 {
				at := topicIDPartition{t.TopicID, p.Partition}
				acks[at] = append(acks[at], p.AcknowledgementBatches...)
			}
		}
	}
	if req.ShareSessionEpoch == openEpoch && len(acks) > 0 {
		return refusal(protocol.Errorf(kerr.InvalidRequest, "a request that opens a session cannot acknowledge"))
	}
	return s.inSession(ctx, who, req.GroupID, req.MemberID, req.ShareSessionEpoch, acks, req.IsRenewAck, func(x *request) error {
		if err := x.updateSession(req); err != nil || req.ShareSessionEpoch == closeEpoch || req.IsRenewAck {
			return err
		}
		x.poll(ctx, req)
		return nil
	})
}

// inSession is what both requests do: advance the session's epoch, acknowledge, call fetch, and close the session if asked.
func (s *service) inSession(ctx context.Context, who *protocol.Caller, groupID, memberID *string, epoch int32,
	acks map[topicIDPartition][]ackBatch, renewing bool, fetch func(*request) error) *kmsg.ShareFetchResponse {
	if groupID == nil || memberID == nil || *groupID == "" || *memberID == "" {
		return refusal(protocol.Errorf(kerr.InvalidRequest, "the group id and the member id cannot be empty"))
	}
	if max(len(*groupID), len(*memberID)) > maxIDBytes {
		return refusal(protocol.Errorf(kerr.InvalidRequest, "the group id or the member id is longer than %d bytes", maxIDBytes))
	}
	if err := s.node.Access().Authorize(who, kmsg.ACLOperationRead, kmsg.ACLResourceTypeGroup, *groupID); err != nil {
		return refusal(err)
	}
	current, err := s.enter(sessionKey{*groupID, *memberID}, epoch)
	if err != nil {
		return refusal(err)
	}
	defer s.leave(current)
	if epoch == closeEpoch {
		defer s.close(current)
	}
	config := configOf(s.groups.Settings(*groupID))
	x := &request{service: s, who: who, session: current, config: config, answers: map[topicIDPartition]*answer{}}
	x.acknowledge(ctx, acks, renewing)
	if err := fetch(x); err != nil {
		return refusal(err)
	}
	return x.response()
}

func (x *request) acknowledge(ctx context.Context, batches map[topicIDPartition][]ackBatch, renewing bool) {
	var changed []*partition
	var answers []*answer
	for at, wire := range batches {
		a := x.answer(at)
		p, err := x.partition(x.who, x.session.group, at)
		a.ackErr = err
		if err != nil || len(wire) == 0 {
			continue
		}
		acks, err := parseAcks(wire, renewing)
		if err == nil {
			err = p.update(func(records *inFlight) error {
				return records.acknowledge(acks, x.session.member, x.config, time.Now())
			})
		}
		a.ackErr = err
		if err == nil {
			changed = append(changed, p)
			answers = append(answers, a)
		}
	}
	concurrently(ctx, len(changed), func(ctx context.Context, i int) { answers[i].ackErr = changed[i].save(ctx) })
}

// updateSession adds and forgets the session's partitions. A request that opens a session is answered for all of them.
func (x *request) updateSession(req *kmsg.ShareFetchRequest) error {
	se := x.session
	se.mu.Lock()
	defer se.mu.Unlock()
	for _, t := range req.Topics {
		for _, p := range t.Partitions {
			at := topicIDPartition{t.TopicID, p.Partition}
			if _, known := se.partitions[at]; known {
				continue
			}
			if len(se.partitions) >= maxSessionPartitions {
				return protocol.Errorf(kerr.InvalidRequest, "a session can have at most %d partitions", maxSessionPartitions)
			}
			se.partitions[at] = nil
			x.answer(at)
		}
	}
	for _, t := range req.ForgottenTopicsData {
		for _, index := range t.Partitions {
			delete(se.partitions, topicIDPartition{t.TopicID, index})
		}
	}
	return nil
}

func sortedIDs[V any](m map[topicIDPartition]V) []topicIDPartition {
	return slices.SortedFunc(maps.Keys(m), func(a, b topicIDPartition) int {
		return cmp.Or(bytes.Compare(a.topic[:], b.topic[:]), cmp.Compare(a.index, b.index))
	})
}

func (x *request) response() *kmsg.ShareFetchResponse {
	resp := &kmsg.ShareFetchResponse{AcquisitionLockTimeoutMillis: int32(x.config.lock.Milliseconds())}
	for _, at := range sortedIDs(x.answers) {
		a := x.answers[at]
		p := kmsg.ShareFetchResponseTopicPartition{
			Partition:               at.index,
			Records:                 a.batches,
			AcquiredRecords:         a.acquired,
			ErrorCode:               protocol.Code(a.fetchErr),
			ErrorMessage:            protocol.Message(a.fetchErr),
			AcknowledgeErrorCode:    protocol.Code(a.ackErr),
			AcknowledgeErrorMessage: protocol.Message(a.ackErr),
		}
		if p.Records == nil {
			p.Records = []byte{} // The field is not nullable from v1 on.
		}
		if errors.Is(errors.Join(a.fetchErr, a.ackErr), kerr.NotLeaderForPartition) {
			x.redirect(resp, at, &p.CurrentLeader)
		}
		if n := len(resp.Topics); n == 0 || resp.Topics[n-1].TopicID != at.topic {
			resp.Topics = append(resp.Topics, kmsg.ShareFetchResponseTopic{TopicID: at.topic})
		}
		topic := &resp.Topics[len(resp.Topics)-1]
		topic.Partitions = append(topic.Partitions, p)
	}
	return resp
}

// redirect tells the client which other broker leads a partition, if one is known to, and where that broker is.
func (x *request) redirect(resp *kmsg.ShareFetchResponse, at topicIDPartition, leader *kmsg.ShareFetchResponseTopicPartitionCurrentLeader) {
	leader.LeaderID, leader.LeaderEpoch = -1, -1
	image := x.node.Image()
	t := image.TopicByID(at.topic)
	if t == nil {
		return
	}
	_, p, err := image.Partition(t.Name, at.index)
	b := image.Brokers[p.Leader]
	if err != nil || !b.Serving() || b.ID == x.node.ID() {
		return
	}
	host, portText, _ := net.SplitHostPort(b.Endpoints[x.who.Listener])
	port, err := strconv.ParseUint(portText, 10, 16)
	if err != nil {
		return
	}
	leader.LeaderID, leader.LeaderEpoch = p.Leader, p.LeaderEpoch
	if !slices.ContainsFunc(resp.NodeEndpoints, func(n kmsg.ShareFetchResponseNodeEndpoint) bool { return n.NodeID == b.ID }) {
		node := kmsg.ShareFetchResponseNodeEndpoint{NodeID: b.ID, Host: host, Port: int32(port)}
		if b.Rack != "" {
			node.Rack = new(b.Rack)
		}
		resp.NodeEndpoints = append(resp.NodeEndpoints, node)
	}
}
