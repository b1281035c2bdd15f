package api

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/internal/replica"
	"github.com/kmirror/kmirror/broker/internal/replication"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/storage"
)

const (
	// debugReplica, as a request's replica id, asks for the log's end rather than its high watermark.
	debugReplica  = -2
	readCommitted = 1
	// rereadBackoffFactor limits the CPU time of a fetch that is below its minimum of bytes. Before it reads its
	// partitions again, it waits this many times as long as the last reading took.
	rereadBackoffFactor = 20
)

// A pendingFetch is one fetch request being served.
type pendingFetch struct {
	*handlers
	who     *protocol.Caller
	req     *kmsg.FetchRequest
	replica int32 // Negative for a consumer.
	full    bool  // Every partition is answered, whether it has changed or not.
	// throttledRoom is what is left, in this pass over the partitions, for those that a replication throttle holds back.
	throttledRoom int
	// heldFor is how long until that throttle lets more through, if this pass has left any records out for it.
	heldFor time.Duration
}

// A fetchResult is one partition's part of a fetch response.
type fetchResult struct {
	*entry
	out     kmsg.FetchResponseTopicPartition
	records storage.Slice
	// starved is set if there are records that did not fit in the response.
	starved    bool
	throttling replica.Throttling
}

// fetch serves Fetch v4-18, from leaders only. Version 7 adds sessions, 12 divergence by epoch, 13 names topics by
// id, and 15 moves the follower's id into ReplicaState.
func (h *handlers) fetch(ctx context.Context, who *protocol.Caller, req *kmsg.FetchRequest) kmsg.Response {
	resp := &fetchResponse{FetchResponse: req.ResponseKind().(*kmsg.FetchResponse)}
	p := pendingFetch{handlers: h, who: who, req: req, replica: req.ReplicaID, full: req.SessionEpoch == 0 || req.SessionEpoch == -1}
	if req.Version >= 15 {
		p.replica = req.ReplicaState.ID
	}
	if p.replica >= 0 && req.ClusterID != nil && *req.ClusterID != h.Image().ClusterID {
		resp.ErrorCode = kerr.InconsistentClusterID.Code
		return resp
	}
	if p.replica >= 0 && h.AuthorizeCluster(who, kmsg.ACLOperationClusterAction) != nil {
		return refuseFollower(req)
	}
	s, err := h.sessions.acquire(who, req, p.replica >= 0)
	resp.ErrorCode = protocol.Code(err)
	if err != nil {
		return resp
	}
	defer h.sessions.release(s)
	s.update(req)
	if h.sessions.keep(s) || !p.full {
		resp.SessionID = s.id
	}

	answers := p.wait(ctx, s)
	// Those that got nothing for lack of room go first next time, and those that were served go last.
	for _, served := range []bool{false, true} {
		for _, a := range answers {
			a.inRound = false
			if served == (a.records.Len() > 0) && (served || a.starved || a.out.ErrorCode != 0) {
				a.Changed()
			}
		}
	}
	for _, a := range answers {
		if p.full || a.hasUpdate() {
			a.highWatermark = a.out.HighWatermark
			a.lastStable = a.out.LastStableOffset
			a.start = a.out.LogStartOffset
			resp.add(a)
		}
	}
	resp.ThrottleMillis = p.charge(answers)
	return resp
}

// charge counts the records against a consumer's quota or the replication throttle, and returns the response's throttle time.
func (p *pendingFetch) charge(answers []fetchResult) int32 {
	bytes := 0
	for _, a := range answers {
		bytes += a.records.Len()
		a.throttling.Count(p.Replicas().LeaderThrottle(), a.records.Len())
	}
	if p.replica >= 0 {
		return 0
	}
	return p.Quotas().Charge(p.Image(), metadata.ConsumerByteRate, p.who, bytes, time.Now())
}

// refuseFollower answers, as Kafka does, a client that may not fetch as a replica. It gets no session.
func refuseFollower(req *kmsg.FetchRequest) kmsg.Response {
	resp := req.ResponseKind().(*kmsg.FetchResponse)
	if req.SessionEpoch > 0 {
		resp.ErrorCode = kerr.FetchSessionIDNotFound.Code
		return resp
	}
	for _, t := range req.Topics {
		out := kmsg.FetchResponseTopic{Topic: t.Topic, TopicID: t.TopicID}
		for _, p := range t.Partitions {
			refused := kmsg.NewFetchResponseTopicPartition()
			refused.Partition = p.Partition
			refused.ErrorCode = kerr.TopicAuthorizationFailed.Code
			refused.HighWatermark = -1
			refused.RecordBatches = []byte{}
			out.Partitions = append(out.Partitions, refused)
		}
		resp.Topics = append(resp.Topics, out)
	}
	return resp
}

func (a *fetchResult) hasUpdate() bool {
	return a.records.Len() > 0 || a.out.ErrorCode != 0 || a.out.DivergingEpoch.EndOffset >= 0 ||
		a.out.HighWatermark != a.highWatermark || a.out.LastStableOffset != a.lastStable || a.out.LogStartOffset != a.start
}

// isUrgent reports whether an answer ends the wait, however few bytes there are.
func (p *pendingFetch) isUrgent(a *fetchResult) bool {
	switch a.out.ErrorCode {
	case 0:
		return a.out.DivergingEpoch.EndOffset >= 0 || a.highWatermark >= 0 && a.out.LogStartOffset != a.start
	case kerr.UnknownLeaderEpoch.Code, kerr.UnknownTopicID.Code, kerr.UnknownTopicOrPartition.Code:
		return p.replica < 0 // A follower's metadata is just ahead of ours, so its fetch waits for ours to catch up.
	}
	return true
}

// wait reads the partitions that have changed, repeatedly, until it has enough bytes, an urgent result, or no time left.
func (p *pendingFetch) wait(ctx context.Context, s *session) []fetchResult {
	deadline := time.Now().Add(millis(p.req.MaxWaitMillis))
	timer := time.NewTimer(time.Until(deadline))
	defer timer.Stop()
	maxBytes := min(int(p.req.MaxBytes), p.Config().Network.FetchMaxBytes)
	minBytes := min(int(p.req.MinBytes), max(maxBytes, 1))
	if p.replica < 0 {
		portion := p.Quotas().Portion(p.Image(), p.who, time.Now())
		maxBytes = min(maxBytes, portion)
		minBytes = min(minBytes, max(portion/2, 1)) // Whole batches seldom fill a portion.
	}
	var round []*entry
	var answers []fetchResult
	for last := p.req.MaxWaitMillis <= 0 || len(s.entries) == 0; ; {
		began := time.Now()
		image, newer := p.Watch()
		round = s.takeChanged(round)
		answers = answers[:0]
		size := 0
		room := maxBytes
		urgent := false
		p.throttledRoom = p.Replicas().LeaderThrottle().Portion()
		p.heldFor = 0
		for _, e := range round {
			a := fetchResult{entry: e}
			p.readPartition(image, &a, room, size == 0)
			room -= a.records.Len()
			if a.starved && a.throttling != replica.HeldBack && size > 0 && room < int(e.request.PartitionMaxBytes) {
				room = 0 // Trying what is left on each of 100,000 partitions would read every one's file.
			}
			e.inRound = p.full || a.starved || a.hasUpdate()
			if e.inRound {
				answers = append(answers, a)
				size += a.records.Len()
				urgent = urgent || p.isUrgent(&a)
			}
		}
		if last || urgent || size >= minBytes {
			return answers
		}
		round = slices.DeleteFunc(round, func(e *entry) bool { return !e.inRound })
		for _, a := range answers {
			a.records.Release()
		}
		if size > 0 { // Each pass reads and checks all the records again.
			sleep.For(ctx, min(rereadBackoffFactor*time.Since(began), time.Until(deadline)))
		}
		var released <-chan time.Time
		if p.heldFor > 0 {
			released = time.After(p.heldFor)
		}
		select {
		case <-released:
		case <-s.wake:
		case <-newer:
		case <-timer.C:
			last = true
		case <-ctx.Done():
			last = true
		}
	}
}

// readPartition fills in a. With first set, it returns a batch even if that is larger than room, so that the client can go on.
func (p *pendingFetch) readPartition(image *metadata.Image, a *fetchResult, room int, first bool) {
	a.out.Default()
	a.out.Partition = a.key.index
	a.out.HighWatermark = -1
	lead, err := p.resolve(image, a.entry)
	if err == nil {
		err = p.read(lead, a, room, first)
		if p.replica < 0 && errors.Is(err, kerr.OffsetOutOfRange) && lead.MayReach(a.request.FetchOffset) { // It must not be reset.
			err = kerr.OffsetNotAvailable
		}
		// If the leadership ended during the read, the log may have been truncated or refilled from the new leader.
		err = cmp.Or(lead.Err(), err)
	}
	a.out.ErrorCode = protocol.Code(err)
	if err == nil {
		return
	}
	a.records.Release()
	a.records = storage.Slice{}
	a.starved = false
	a.out.AbortedTransactions = nil
	if a.out.ErrorCode == kerr.UnknownServerError.Code {
		a.out.ErrorCode = kerr.KafkaStorageError.Code
		p.Logger().Error("cannot read a log", "partition", a.watched.ID().String(), "error", err)
	}
	// A follower whose log ends before our start needs to know where that is.
	if p.replica < 0 || !errors.Is(err, kerr.OffsetOutOfRange) {
		a.out.HighWatermark = -1
		a.out.LastStableOffset = -1
		a.out.LogStartOffset = -1
	}
}

func (p *pendingFetch) resolve(image *metadata.Image, e *entry) (*replica.Lead, error) {
	who := p.who
	if p.replica >= 0 {
		who = &protocol.Caller{Self: true} // The request as a whole has been authorized.
	}
	var t *metadata.Topic
	var err error
	if p.req.Version >= 13 {
		t, err = p.TopicWithID(image, who, kmsg.ACLOperationRead, e.key.id)
	} else {
		t, err = p.topicNamed(image, who, kmsg.ACLOperationRead, e.key.topic)
	}
	if err != nil {
		return nil, err
	}
	partition, err := p.Replicas().Partition(t.Name, e.key.index)
	e.watch(partition)
	if err != nil { // Before reading, so that no change is missed.
		return nil, err
	}
	if partition.ID().LocalID != t.LocalID {
		return nil, metadata.UnknownTopic(t.Name)
	}
	return partition.Lead(e.request.CurrentLeaderEpoch)
}

func (p *pendingFetch) read(lead *replica.Lead, a *fetchResult, room int, first bool) (err error) {
	log := lead.Log()
	want := a.request
	var d replication.Divergence
	var diverges bool
	if p.replica >= 0 {
		d, diverges = lead.Fetched(replication.Fetch{
			Replica: p.replica, BrokerEpoch: p.req.ReplicaState.Epoch, Start: want.LogStartOffset, End: want.FetchOffset,
			LastEpoch: want.LastFetchedEpoch,
		})
	} else if want.LastFetchedEpoch >= 0 {
		d, diverges = replication.Diverges(log, want.FetchOffset, want.LastFetchedEpoch)
	}
	o := log.Offsets()
	a.out.HighWatermark = o.HighWatermark
	a.out.LastStableOffset = o.LastStable
	a.out.LogStartOffset = o.Start
	if diverges && want.FetchOffset >= o.Start {
		a.out.DivergingEpoch.Epoch, a.out.DivergingEpoch.EndOffset = d.Epoch, d.End
		return nil
	}
	limit := o.HighWatermark
	committed := false
	if p.replica >= 0 || p.replica == debugReplica {
		limit = o.End
	} else if p.req.IsolationLevel == readCommitted {
		limit = o.LastStable
		committed = true
		a.out.AbortedTransactions = []kmsg.FetchResponseTopicPartitionAbortedTransaction{}
	}
	if p.replica >= 0 {
		a.throttling = lead.Throttling(p.replica)
	}
	if a.throttling == replica.HeldBack && want.FetchOffset < limit {
		room, first = p.throttle(room, first)
		defer func() { p.throttledRoom -= a.records.Len() }()
	}
	if room <= 0 && !first && want.FetchOffset >= o.Start && want.FetchOffset <= o.End {
		a.starved = want.FetchOffset < limit
		return nil
	}
	a.records, err = log.Read(want.FetchOffset, limit, max(0, min(room, int(want.PartitionMaxBytes))), first)
	if err != nil {
		return err
	}
	a.starved = a.records.Len() == 0 && want.FetchOffset < limit
	if !committed || a.records.Len() == 0 {
		return nil
	}
	aborted, err := log.Aborted(want.FetchOffset, a.records.EndOffset())
	for _, txn := range aborted {
		a.out.AbortedTransactions = append(a.out.AbortedTransactions,
			kmsg.FetchResponseTopicPartitionAbortedTransaction{ProducerID: txn.ProducerID, FirstOffset: txn.FirstOffset})
	}
	return err
}

// throttle narrows what a partition may bring to what leader.replication.throttled.rate allows now.
func (p *pendingFetch) throttle(room int, first bool) (int, bool) {
	if pause := p.Replicas().LeaderThrottle().Pause(time.Now()); pause > 0 {
		p.heldFor = pause
		return 0, false
	}
	return min(room, p.throttledRoom), first
}
