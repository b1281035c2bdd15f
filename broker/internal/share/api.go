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

	"github.com/kmirror/kmirror/protocol"
)

const (
	// maxWait caps a fetch's long poll. It is below idleLimit, so a window outlasts the fetch that waits on it.
	maxWait = 30 * time.Second
	// maxPlaces bounds the partitions of a session.
	maxPlaces = 100_000
	// recordLimitMode is the ShareAcquireMode in which MaxRecords is a strict limit.
	recordLimitMode = 1
)

// An exchange is one ShareFetch or ShareAcknowledge in progress.
type exchange struct {
	*service
	who     *protocol.Caller
	session *session
	rules   rules
	answers map[place]*answer
}

type answer struct {
	delivery
	fetchErr, ackErr error
}

func (x *exchange) answer(at place) *answer {
	if x.answers[at] == nil {
		x.answers[at] = &answer{}
	}
	return x.answers[at]
}

// shareFetch serves ShareFetch v1-2. v2 adds renewing locks and a strict record limit.
func (s *service) shareFetch(ctx context.Context, who *protocol.Caller, req *kmsg.ShareFetchRequest) kmsg.Response {
	if req.IsRenewAck && (req.MaxBytes != 0 || req.MinBytes != 0 || req.MaxRecords != 0 || req.MaxWaitMillis != 0) {
		return refusal(protocol.Errorf(kerr.InvalidRequest, "a request that renews locks must have 0 for MaxBytes, MinBytes, MaxRecords and MaxWaitMs"))
	}
	return s.serve(ctx, who, req)
}

// shareAcknowledge serves ShareAcknowledge v1-2, as a fetch of nothing that leaves the session's partitions alone.
func (s *service) shareAcknowledge(ctx context.Context, who *protocol.Caller, req *kmsg.ShareAcknowledgeRequest) kmsg.Response {
	acks := map[place][]ackBatch{}
	for _, t := range req.Topics {
		for _, p := range t.Partitions {
			at := place{t.TopicID, p.Partition}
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
		full = s.exchange(ctx, who, req.GroupID, req.MemberID, req.ShareSessionEpoch, acks, req.IsRenewAck, func(*exchange) error { return nil })
	}
	resp := &kmsg.ShareAcknowledgeResponse{ErrorCode: full.ErrorCode, ErrorMessage: full.ErrorMessage, AcquisitionLockTimeoutMillis: full.AcquisitionLockTimeoutMillis}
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
	acks := map[place][]ackBatch{}
	for _, t := range req.Topics {
		for _, p := range t.Partitions {
			if at := (place{t.TopicID, p.Partition}); len(p.AcknowledgementBatches) > 0 {
				acks[at] = append(acks[at], p.AcknowledgementBatches...)
			}
		}
	}
	if req.ShareSessionEpoch == openEpoch && len(acks) > 0 {
		return refusal(protocol.Errorf(kerr.InvalidRequest, "a request that opens a session cannot acknowledge"))
	}
	return s.exchange(ctx, who, req.GroupID, req.MemberID, req.ShareSessionEpoch, acks, req.IsRenewAck, func(x *exchange) error {
		if err := x.amend(req); err != nil || req.ShareSessionEpoch == closeEpoch || req.IsRenewAck {
			return err
		}
		x.poll(ctx, req)
		return nil
	})
}

// exchange is what both requests do: step the session, acknowledge, do the rest, and close the session if asked.
func (s *service) exchange(ctx context.Context, who *protocol.Caller, groupID, memberID *string, epoch int32,
	acks map[place][]ackBatch, renewing bool, rest func(*exchange) error) *kmsg.ShareFetchResponse {
	if groupID == nil || memberID == nil || *groupID == "" || *memberID == "" {
		return refusal(protocol.Errorf(kerr.InvalidRequest, "the group id and the member id cannot be empty"))
	} else if err := s.node.Access().Authorize(who, kmsg.ACLOperationRead, kmsg.ACLResourceTypeGroup, *groupID); err != nil {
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
	x := &exchange{s, who, current, rulesOf(s.groups.Settings(*groupID)), map[place]*answer{}}
	x.acknowledge(ctx, acks, renewing)
	if err := rest(x); err != nil {
		return refusal(err)
	}
	return x.response()
}

func (x *exchange) acknowledge(ctx context.Context, batches map[place][]ackBatch, renewing bool) {
	var changed []*partition
	var answers []*answer
	for at, wire := range batches {
		a := x.answer(at)
		p, err := x.partition(x.who, x.session.group, at)
		if a.ackErr = err; err != nil || len(wire) == 0 {
			continue
		}
		acks, err := parseAcks(wire, renewing)
		if err == nil {
			err = p.update(func(w *window) error { return w.acknowledge(acks, x.session.member, x.rules, time.Now()) })
		}
		if a.ackErr = err; err == nil {
			changed, answers = append(changed, p), append(answers, a)
		}
	}
	concurrently(ctx, len(changed), func(ctx context.Context, i int) { answers[i].ackErr = changed[i].save(ctx) })
}

// amend adds and forgets the session's partitions. A request that opens a session is answered for all of them.
func (x *exchange) amend(req *kmsg.ShareFetchRequest) error {
	se := x.session
	se.mu.Lock()
	defer se.mu.Unlock()
	for _, t := range req.Topics {
		for _, p := range t.Partitions {
			at := place{t.TopicID, p.Partition}
			if _, known := se.places[at]; known {
				continue
			} else if len(se.places) >= maxPlaces {
				return protocol.Errorf(kerr.InvalidRequest, "a session can have at most %d partitions", maxPlaces)
			}
			se.places[at] = nil
			x.answer(at)
		}
	}
	for _, t := range req.ForgottenTopicsData {
		for _, index := range t.Partitions {
			delete(se.places, place{t.TopicID, index})
		}
	}
	return nil
}

// poll locks records for the member, waiting until there are some, a partition fails, or the time is up.
// It does not wait for MinBytes: a locked record is better in its member's hands.
func (x *exchange) poll(ctx context.Context, req *kmsg.ShareFetchRequest) {
	q := quota{records: int64(req.MaxRecords), bytes: min(int(req.MaxBytes), x.maxBytes), strict: req.ShareAcquireMode == recordLimitMode}
	timeout := time.NewTimer(min(time.Duration(req.MaxWaitMillis)*time.Millisecond, maxWait))
	defer timeout.Stop()
	places, partitions, failed := x.open(ctx)
	wake := make(chan struct{}, 1)
	defer func() {
		for _, p := range partitions {
			p.notify(wake, false)
		}
	}()
	for {
		x.session.mu.Lock()
		for i := 0; i < len(partitions) && !q.spent() && !x.session.isClosed(); i++ {
			partitions[i].notify(wake, true)
			d, err := partitions[i].fetch(x.session.member, &q, x.rules, time.Now())
			if len(d.acquired) > 0 { // An error beside records will come again with the next fetch.
				x.answer(places[i]).delivery = d
			} else if err = cmp.Or(partitions[i].lead.Err(), err); err != nil {
				x.answer(places[i]).fetchErr, failed = err, true
			}
		}
		x.session.mu.Unlock()
		if failed || q.taken || q.spent() || len(partitions) == 0 && len(x.answers) > 0 {
			return
		}
		select {
		case <-wake:
		case <-timeout.C:
			return
		case <-x.session.closed:
			return
		case <-ctx.Done():
			return
		}
	}
}

// open returns the session's partitions that this broker leads, in this fetch's order, and reports whether there are others.
// One whose state cannot be loaded yields nothing for now, since clients take a coordinator's errors here for fatal.
func (x *exchange) open(ctx context.Context) (places []place, partitions []*partition, failed bool) {
	se := x.session
	se.mu.Lock()
	checked := maps.Clone(se.places)
	se.turn++
	turn := se.turn
	se.mu.Unlock()
	all := sortedPlaces(checked)
	var unchecked []int
	for i := range all {
		at := all[(i+turn)%len(all)]
		p, err := x.partition(x.who, se.group, at)
		if err != nil {
			x.answer(at).fetchErr, failed = err, true
			continue
		}
		if checked[at] != p || !p.ready() {
			unchecked = append(unchecked, len(partitions))
		}
		places, partitions = append(places, at), append(partitions, p)
	}
	concurrently(ctx, len(unchecked), func(ctx context.Context, n int) {
		at, p := places[unchecked[n]], partitions[unchecked[n]]
		if err := p.load(ctx); err != nil {
			x.logger.Debug("share state is not available", "group", se.group, "topic", p.lead.ID().Topic, "partition", at.index, "error", err)
			return
		}
		se.mu.Lock()
		defer se.mu.Unlock()
		if _, wanted := se.places[at]; wanted {
			se.places[at] = p
		}
	})
	return places, partitions, failed
}

func sortedPlaces[V any](m map[place]V) []place {
	return slices.SortedFunc(maps.Keys(m), func(a, b place) int {
		return cmp.Or(bytes.Compare(a.topic[:], b.topic[:]), cmp.Compare(a.index, b.index))
	})
}

func (x *exchange) response() *kmsg.ShareFetchResponse {
	resp := &kmsg.ShareFetchResponse{AcquisitionLockTimeoutMillis: int32(x.rules.lock.Milliseconds())}
	for _, at := range sortedPlaces(x.answers) {
		a := x.answers[at]
		p := kmsg.ShareFetchResponseTopicPartition{
			Partition: at.index, Records: a.batches, AcquiredRecords: a.acquired,
			ErrorCode: protocol.Code(a.fetchErr), ErrorMessage: protocol.Message(a.fetchErr),
			AcknowledgeErrorCode: protocol.Code(a.ackErr), AcknowledgeErrorMessage: protocol.Message(a.ackErr),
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
func (x *exchange) redirect(resp *kmsg.ShareFetchResponse, at place, leader *kmsg.ShareFetchResponseTopicPartitionCurrentLeader) {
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
