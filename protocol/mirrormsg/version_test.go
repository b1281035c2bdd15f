package mirrormsg

import (
	"context"
	"errors"
	"net"
	"reflect"
	"strings"
	"sync"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol"
)

// laterRequest and laterResponse are DeleteMirror as a later release might have it.
type laterRequest struct {
	Versioned
	Force  bool `wire:"since=1"`
	Mirror string
	Notes  []Setting `wire:"tag=3"`
}

type laterResponse struct {
	Versioned
	Status
	Unchanged bool
	Topics    int32  `wire:"since=1"`
	Hint      string `wire:"tag=0"`
}

func (*laterRequest) Key() int16                    { return KeyDeleteMirror }
func (*laterRequest) MaxVersion() int16             { return 1 }
func (m *laterRequest) AppendTo(b []byte) []byte    { return encode(b, m) }
func (m *laterRequest) ReadFrom(b []byte) error     { return decode(b, m) }
func (m *laterRequest) ResponseKind() kmsg.Response { return &laterResponse{Versioned: m.Versioned} }

func (*laterResponse) Key() int16                  { return KeyDeleteMirror }
func (*laterResponse) MaxVersion() int16           { return 1 }
func (m *laterResponse) AppendTo(b []byte) []byte  { return encode(b, m) }
func (m *laterResponse) ReadFrom(b []byte) error   { return decode(b, m) }
func (m *laterResponse) RequestKind() kmsg.Request { return &laterRequest{Versioned: m.Versioned} }

// dialBroker connects to a broker that serves ApiVersions and one API.
func dialBroker(t *testing.T, api protocol.API) *protocol.Conn {
	table := protocol.Table{}
	versions := protocol.Serve(0, 5, func(context.Context, *protocol.Caller, *kmsg.ApiVersionsRequest) kmsg.Response {
		return &kmsg.ApiVersionsResponse{ApiKeys: table.Versions()}
	})
	if err := table.Add(api, versions); err != nil {
		t.Fatal(err)
	}
	client, server := net.Pipe()
	var serving sync.WaitGroup
	serving.Go(func() {
		defer server.Close()
		for serveOne(t.Context(), server, table) == nil {
		}
	})
	t.Cleanup(func() {
		_ = client.Close()
		serving.Wait()
	})
	dialer := func(context.Context, string, string) (net.Conn, error) { return client, nil }
	conn, err := protocol.Dial(t.Context(), "broker:9092", protocol.ConnOptions{Dialer: dialer})
	if err != nil {
		t.Fatal(err)
	}
	return conn
}

func serveOne(ctx context.Context, conn net.Conn, table protocol.Table) error {
	size, err := protocol.ReadFrameSize(conn, 1<<20)
	if err != nil {
		return err
	}
	frame, err := protocol.ReadFrameBody(conn, size, nil)
	if err != nil {
		return err
	}
	header, rest, err := protocol.ParseHeader(frame)
	if err != nil {
		return err
	}
	req, err := table.Decode(header, rest)
	if err != nil {
		return err
	}
	resp := table[header.Key].Serve(ctx, nil, req)
	resp.SetVersion(header.Version)
	frame = resp.AppendTo(protocol.AppendResponseHeader(nil, header.CorrelationID, resp))
	protocol.SetFrameSize(frame, 0)
	_, err = conn.Write(frame)
	return err
}

func TestOldAndNewEndsTalkBothWays(t *testing.T) {
	heard := make(chan kmsg.Request, 1)
	oldBroker := protocol.Serve(0, 0, func(_ context.Context, _ *protocol.Caller, req *DeleteMirrorRequest) kmsg.Response {
		heard <- req
		return &DeleteMirrorResponse{Unchanged: true}
	})
	newBroker := protocol.Serve(0, 1, func(_ context.Context, _ *protocol.Caller, req *laterRequest) kmsg.Response {
		heard <- req
		return &laterResponse{Unchanged: true, Topics: 7, Hint: "hint"}
	})
	notes := []Setting{{"k", "v"}}
	v1 := Versioned{Version: 1}
	for name, tc := range map[string]struct {
		broker      protocol.API
		sent, heard kmsg.Request
		answer      kmsg.Response
	}{
		"a new client and a new broker": {
			broker: newBroker,
			sent:   &laterRequest{Force: true, Mirror: "dr", Notes: notes},
			heard:  &laterRequest{Versioned: v1, Force: true, Mirror: "dr", Notes: notes},
			answer: &laterResponse{Versioned: v1, Unchanged: true, Topics: 7, Hint: "hint"},
		},
		"a new client and an old broker": {
			broker: oldBroker,
			sent:   &laterRequest{Mirror: "dr", Notes: notes},
			heard:  &DeleteMirrorRequest{Mirror: "dr"},
			answer: &laterResponse{Unchanged: true},
		},
		"an old client and a new broker": {
			broker: newBroker,
			sent:   &DeleteMirrorRequest{Mirror: "dr"},
			heard:  &laterRequest{Mirror: "dr"},
			answer: &DeleteMirrorResponse{Unchanged: true},
		},
	} {
		t.Run(name, func(t *testing.T) {
			answer, err := dialBroker(t, tc.broker).Request(t.Context(), tc.sent)
			if err != nil {
				t.Fatal(err)
			}
			if diff := cmp.Diff([]any{tc.heard, tc.answer}, []any{<-heard, answer}); diff != "" {
				t.Errorf("(-want +got):\n%s", diff)
			}
		})
	}
}

func TestRequestIsNotSentWithoutAFieldThatItSets(t *testing.T) {
	oldBroker := protocol.Serve(0, 0, func(context.Context, *protocol.Caller, *DeleteMirrorRequest) kmsg.Response {
		return new(DeleteMirrorResponse)
	})
	_, err := dialBroker(t, oldBroker).Request(t.Context(), &laterRequest{Force: true})
	if !errors.Is(err, kerr.UnsupportedVersion) || !strings.Contains(err.Error(), "Force") {
		t.Errorf("got %v", err)
	}
}

func TestTaggedFieldThatEndsEarlyIsMalformed(t *testing.T) {
	hintOfFiveBytesInTwo := []byte{0, 0, 1, 0, 1, 0, 2, 6, 'a', 'b', 'c', 'd', 'e'}
	if err := new(laterResponse).ReadFrom(hintOfFiveBytesInTwo); !errors.Is(err, errMalformed) {
		t.Errorf("got %v", err)
	}
}

// newestField returns the version that added the newest field within t.
func newestField(t reflect.Type) int16 {
	var newest int16
	switch t.Kind() {
	case reflect.Pointer, reflect.Slice:
		newest = newestField(t.Elem())
	case reflect.Struct:
		for _, f := range layoutOf(t).ordered {
			newest = max(newest, f.since, newestField(t.FieldByIndex(f.index).Type))
		}
	}
	return newest
}

func TestEachRPCServesTheVersionOfItsNewestField(t *testing.T) {
	for _, req := range Requests() {
		resp := req.ResponseKind()
		newest := max(newestField(reflect.TypeOf(req)), newestField(reflect.TypeOf(resp)))
		if req.MaxVersion() != resp.MaxVersion() || req.MaxVersion() < newest {
			t.Errorf("%T has version %d, its response %d, and their newest field %d", req, req.MaxVersion(), resp.MaxVersion(), newest)
		}
	}
}
