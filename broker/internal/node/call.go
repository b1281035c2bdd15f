package node

import (
	"bytes"
	"context"
	"encoding"
	"encoding/json"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol"
)

// A Call is a request that only kmirror's brokers send each other, for which Kafka has no message. It is an
// ordinary Kafka frame, of version 0, whose body is the JSON of a Q; the answer is an A or a coded error.
// Its key is one of package protocol's Call constants.
//
// An answer that is too large for JSON can have a form of its own: if *A is a binaryAnswer, those bytes follow the JSON, after a newline.
type Call[Q, A any] struct {
	Key  int16
	Name string
	// Shared lets a broker that calls itself skip the encoding, so that both sides have the same Q and A. Neither may then change
	// what the other keeps.
	Shared bool
}

type binaryAnswer interface {
	encoding.BinaryAppender
	encoding.BinaryUnmarshaler
}

// message is a call's request or response.
type message[Q, A any] struct {
	key     int16
	shared  bool
	Request *Q       `json:",omitempty"`
	Answer  *A       `json:",omitempty"`
	Failure *Failure `json:",omitempty"`
}

// A Failure is a coded error inside a call's JSON. A nil one is no error.
type Failure struct {
	Code    int16
	Message *string
}

// FailureOf encodes an error.
func FailureOf(err error) *Failure {
	if err == nil {
		return nil
	}
	return &Failure{protocol.Code(err), protocol.Message(err)}
}

// Err decodes the error.
func (f *Failure) Err() error {
	if f == nil {
		return nil
	}
	return protocol.ErrorFor(f.Code, f.Message)
}

// isShared reports whether the message is of a call that is Shared.
func (m *message[Q, A]) isShared() bool { return m.shared }

func (m *message[Q, A]) Key() int16                  { return m.key }
func (*message[Q, A]) MaxVersion() int16             { return 0 }
func (*message[Q, A]) SetVersion(int16)              {}
func (*message[Q, A]) GetVersion() int16             { return 0 }
func (*message[Q, A]) IsFlexible() bool              { return false }
func (m *message[Q, A]) ResponseKind() kmsg.Response { return &message[Q, A]{key: m.key} }
func (m *message[Q, A]) RequestKind() kmsg.Request   { return &message[Q, A]{key: m.key} }

func (m *message[Q, A]) ReadFrom(src []byte) error {
	answer := new(A)
	if binary, ok := any(answer).(binaryAnswer); ok {
		if text, rest, found := bytes.Cut(src, []byte("\n")); found {
			if err := binary.UnmarshalBinary(rest); err != nil {
				return err
			}
			m.Answer = answer
			src = text
		}
	}
	return json.Unmarshal(src, m)
}

func (m *message[Q, A]) AppendTo(dst []byte) []byte {
	inJSON := *m
	binary, isBinary := any(m.Answer).(binaryAnswer)
	if isBinary {
		inJSON.Answer = nil
	}
	text, err := json.Marshal(&inJSON)
	dst = append(dst, text...)
	if err == nil && isBinary && m.Answer != nil {
		dst, err = binary.AppendBinary(append(dst, '\n'))
	}
	if err != nil {
		panic(err) // Q and A are plain data of our own.
	}
	return dst
}

// API serves the call to those who have CLUSTER_ACTION.
func (c Call[Q, A]) API(n *Node, serve func(context.Context, Q) (A, error)) protocol.API {
	return protocol.API{
		Key: c.Key, Name: c.Name, Unlisted: true,
		New: func() kmsg.Request { return &message[Q, A]{key: c.Key} },
		Serve: func(ctx context.Context, who *protocol.Caller, req kmsg.Request) kmsg.Response {
			var answer A
			err := n.access.AuthorizeCluster(who, kmsg.ACLOperationClusterAction)
			if err == nil {
				answer, err = serve(ctx, orZero(req.(*message[Q, A]).Request))
			}
			return &message[Q, A]{key: c.Key, Answer: &answer, Failure: FailureOf(err)}
		},
	}
}

// Send makes the call on a broker, which may be this one.
func (c Call[Q, A]) Send(ctx context.Context, n *Node, broker int32, request Q) (A, error) {
	return c.answer(n.Send(ctx, broker, c.request(request)))
}

func (c Call[Q, A]) request(q Q) kmsg.Request {
	return &message[Q, A]{key: c.Key, shared: c.Shared, Request: &q}
}

func (c Call[Q, A]) answer(resp kmsg.Response, err error) (A, error) {
	if err != nil {
		return *new(A), err
	}
	m := resp.(*message[Q, A])
	return orZero(m.Answer), m.Failure.Err()
}

func orZero[T any](p *T) (value T) {
	if p != nil {
		value = *p
	}
	return value
}
