package target

// This file appends, writes markers and reads logs' ends. The calls that wait for one connection go in one request.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/batch"
)

const (
	// A request holds at most so many bytes of batches, or so many markers, unless one call has more.
	maxRequestBytes   = 8 << 20
	maxRequestMarkers = 4000
	// maxIdle is how long a connection may rest and still be used. One that the target has closed would put a write in doubt.
	maxIdle = time.Minute
	// lastProduceByName is the last version of Produce that takes names, which every target has. The next one takes ids.
	lastProduceByName = 12
)

var (
	// ErrNotSent is wrapped by the error of a write of which nothing has left this broker.
	ErrNotSent = errors.New("nothing was sent")
	// ErrLeaseEnded means that a write waited for its connection until it was no longer allowed.
	ErrLeaseEnded = fmt.Errorf("the lease has ended, so %w", ErrNotSent)
	// ErrRestamped means that the target has appended a batch, and has replaced its timestamps.
	ErrRestamped = errors.New("the target has given the records its own timestamps")
)

type writeKind int8

const (
	appending writeKind = iota
	marking
	readingEnds
)

// A lane is one connection, which has one request in flight.
type lane struct {
	address string
	kind    writeKind
	number  int
}

type idleConn struct {
	conn  *protocol.Conn
	since time.Time
}

// A write is one call.
type write struct {
	partition remote.Partition
	topicID   protocol.UUID // Of an append; zero if the target has none.
	// lease is the time after which the write may not be sent.
	lease   time.Time
	batch   batch.Batch
	marker  batch.Marker
	markers int
}

// An outcome has a batch's base offset, or else the log's end.
type outcome struct {
	offset int64
	err    error
}

// Append produces a batch with acks=all, unless the lease has ended, and returns its base offset. From Kafka 4.1 on, the target refuses
// it unless the topic has the given id.
func (c *Client) Append(p remote.Partition, topicID protocol.UUID, b batch.Batch, lease time.Time) (int64, error) {
	return c.do("append", appending, write{partition: p, topicID: topicID, batch: b, lease: lease})
}

// Mark writes a marker some times over, unless the lease has ended, and returns the log's end. Only that tells how many were written.
func (c *Client) Mark(p remote.Partition, marker batch.Marker, count int, lease time.Time) (int64, error) {
	return c.do("write markers", marking, write{partition: p, marker: marker, markers: count, lease: lease})
}

// End returns where the log of a partition's leader ends, which may be above its high watermark.
func (c *Client) End(p remote.Partition) (int64, error) {
	return c.do("read the log's end", readingEnds, write{partition: p})
}

// do takes no context, since a caller that gave up could not know when its write had been sent. Timeouts and Close end it.
func (c *Client) do(what string, kind writeKind, w write) (int64, error) {
	l := lane{address: w.partition.Address, kind: kind}
	if kind != readingEnds {
		l.number = int((crc32.ChecksumIEEE([]byte(w.partition.Topic)) + uint32(w.partition.Index)) % uint32(c.lanes))
	}
	o, err := c.writes.Do(context.Background(), l, w)
	return o.offset, failed(what, errors.Join(err, o.err))
}

// sendAll sends a lane's writes in as few requests as the limits allow.
func (c *Client) sendAll(ctx context.Context, l lane, writes []write) ([]outcome, error) {
	outcomes := make([]outcome, len(writes))
	conn, broken := c.take(ctx, l)
	for next := 0; next < len(writes); {
		var r round
		for ; next < len(writes) && r.hasRoomFor(writes[next]); next++ {
			switch w := writes[next]; {
			case broken != nil:
				outcomes[next].err = fmt.Errorf("%w, so %w", broken, ErrNotSent)
			case l.kind != readingEnds && time.Now().After(w.lease):
				outcomes[next].err = ErrLeaseEnded
			default:
				r.add(w, &outcomes[next])
			}
		}
		if len(r.writes) == 0 {
			continue
		}
		if broken = c.send(ctx, conn, l.kind, &r); broken != nil {
			_ = conn.Close()
			for _, o := range r.outcomes {
				o.err = broken
			}
		}
	}
	if broken == nil {
		c.keep(l, conn)
	}
	return outcomes, nil
}

func (c *Client) take(ctx context.Context, l lane) (*protocol.Conn, error) {
	c.mu.Lock()
	idle, found := c.conns[l]
	delete(c.conns, l)
	c.mu.Unlock()
	if found && time.Since(idle.since) < maxIdle {
		return idle.conn, nil
	}
	if found {
		_ = idle.conn.Close()
	}
	return c.remote.Dial(ctx, l.address)
}

func (c *Client) keep(l lane, conn *protocol.Conn) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.conns[l] = idleConn{conn: conn, since: time.Now()}
}

type partitionKey struct {
	topic string
	index int32
}

// A round is the writes of one request, each for another partition.
type round struct {
	writes         []write
	outcomes       map[partitionKey]*outcome
	bytes, markers int
}

var errUnanswered = errors.New("its answer leaves the partition out")

func (r *round) hasRoomFor(w write) bool {
	named := r.outcomes[partitionKey{w.partition.Topic, w.partition.Index}] != nil
	return len(r.writes) == 0 || !named && r.bytes+len(w.batch) <= maxRequestBytes && r.markers+w.markers <= maxRequestMarkers
}

func (r *round) add(w write, o *outcome) {
	if r.outcomes == nil {
		r.outcomes = map[partitionKey]*outcome{}
	}
	o.err = errUnanswered
	r.outcomes[partitionKey{w.partition.Topic, w.partition.Index}] = o
	r.writes = append(r.writes, w)
	r.bytes += len(w.batch)
	r.markers += w.markers
}

func (r *round) answer(topic string, index int32, offset int64, err error) {
	if o := r.outcomes[partitionKey{topic, index}]; o != nil {
		*o = outcome{offset: offset, err: err}
	}
}

// send fills in the round's outcomes, unless the connection fails.
func (c *Client) send(ctx context.Context, conn *protocol.Conn, kind writeKind, r *round) error {
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	const slowestBytesPerSecond = 100 << 10
	deadline := time.Now().Add(c.timeout + time.Duration(r.bytes/slowestBytesPerSecond)*time.Second)
	if err := conn.SetDeadline(deadline); err != nil {
		return err
	}
	switch kind {
	case appending:
		return r.produce(conn, c.timeoutMillis())
	case marking:
		return r.mark(conn, deadline)
	}
	req := r.endsRequest()
	if err := sendAt(conn, req, req.MaxVersion()); err != nil {
		return err
	}
	return r.receiveEnds(conn, req)
}

// sendAt sends a request in the newest version, up to limit, that the broker has.
func sendAt(conn *protocol.Conn, req kmsg.Request, limit int16) error {
	version, err := conn.Version(req.Key(), limit)
	if err != nil {
		return err
	}
	req.SetVersion(version)
	return conn.Send(req)
}

func receive[R kmsg.Response](conn *protocol.Conn, req kmsg.Request) (none R, _ error) {
	body, _, err := conn.Receive(req, nil)
	if err != nil {
		return none, err
	}
	resp := req.ResponseKind()
	return resp.(R), resp.ReadFrom(body)
}

func (r *round) produce(conn *protocol.Conn, timeoutMillis int32) error {
	req := &kmsg.ProduceRequest{Acks: -1, TimeoutMillis: timeoutMillis}
	type topicKey struct {
		name string
		id   protocol.UUID
	}
	topics := map[topicKey]int{}
	names := map[protocol.UUID]string{}
	var newestVersion int16 = lastProduceByName + 1
	for _, w := range r.writes {
		key := topicKey{w.partition.Topic, w.topicID}
		i, named := topics[key]
		if !named {
			i = len(req.Topics)
			topics[key] = i
			names[key.id] = key.name
			req.Topics = append(req.Topics, kmsg.ProduceRequestTopic{Topic: key.name, TopicID: key.id})
		}
		if key.id == (protocol.UUID{}) {
			newestVersion = lastProduceByName
		}
		partition := kmsg.ProduceRequestTopicPartition{Partition: w.partition.Index, Records: w.batch}
		req.Topics[i].Partitions = append(req.Topics[i].Partitions, partition)
	}
	if err := sendAt(conn, req, newestVersion); err != nil {
		return err
	}
	resp, err := receive[*kmsg.ProduceResponse](conn, req)
	if err != nil {
		return err
	}
	for _, t := range resp.Topics {
		for _, p := range t.Partitions {
			refusal := protocol.ErrorFor(p.ErrorCode, p.ErrorMessage)
			if refusal == nil && p.LogAppendTime > 0 {
				refusal = ErrRestamped
			}
			r.answer(cmp.Or(t.Topic, names[t.TopicID]), p.Partition, p.BaseOffset, refusal)
		}
	}
	return nil
}

// mark asks for the logs' ends right behind the markers, which saves a round trip. The markers leave within every write's lease.
func (r *round) mark(conn *protocol.Conn, deadline time.Time) error {
	req := kmsg.NewPtrWriteTxnMarkersRequest()
	sendBy := deadline
	for _, w := range r.writes {
		marker := kmsg.WriteTxnMarkersRequestMarker{
			ProducerID:       w.marker.ProducerID,
			ProducerEpoch:    w.marker.ProducerEpoch,
			CoordinatorEpoch: w.marker.CoordinatorEpoch,
			Topics:           []kmsg.WriteTxnMarkersRequestMarkerTopic{{Topic: w.partition.Topic, Partitions: []int32{w.partition.Index}}},
		}
		for range w.markers {
			req.Markers = append(req.Markers, marker)
		}
		if w.lease.Before(sendBy) {
			sendBy = w.lease
		}
	}
	ends := r.endsRequest()
	const lastWithoutTransactionVersion = 1
	if err := errors.Join(conn.SetDeadline(sendBy), sendAt(conn, req, lastWithoutTransactionVersion)); err != nil {
		return err
	}
	if err := errors.Join(conn.SetDeadline(deadline), sendAt(conn, ends, ends.MaxVersion())); err != nil {
		return err
	}
	resp, err := receive[*kmsg.WriteTxnMarkersResponse](conn, req)
	if err != nil {
		return err
	}
	if err := r.receiveEnds(conn, ends); err != nil {
		return err
	}
	for _, m := range resp.Markers {
		for _, t := range m.Topics {
			for _, p := range t.Partitions {
				if p.ErrorCode != 0 {
					r.answer(t.Topic, p.Partition, 0, kerr.ErrorForCode(p.ErrorCode))
				}
			}
		}
	}
	return nil
}

func (r *round) endsRequest() *kmsg.ListOffsetsRequest {
	partitions := make([]remote.Partition, len(r.writes))
	for i, w := range r.writes {
		partitions[i] = w.partition
	}
	return remote.EndsRequest(partitions)
}

func (r *round) receiveEnds(conn *protocol.Conn, req *kmsg.ListOffsetsRequest) error {
	resp, err := receive[*kmsg.ListOffsetsResponse](conn, req)
	if err != nil {
		return err
	}
	for _, t := range resp.Topics {
		for _, p := range t.Partitions {
			r.answer(t.Topic, p.Partition, p.Offset, kerr.ErrorForCode(p.ErrorCode))
		}
	}
	return nil
}
