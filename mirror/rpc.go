package mirror

// What the mirror RPCs have in common, for the broker that serves one and the broker that sends one.

import (
	"context"
	"reflect"
	"strings"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/protocol"
)

// A response is that of a mirror RPC.
type response interface {
	kmsg.Response
	Err() error
	Fail(error)
}

// serve makes an API of a handler that fills in its response. The caller needs op on the cluster.
func serve[T any, Req interface {
	*T
	kmsg.Request
}, Resp response](e *Extension, op kmsg.ACLOperation, handler func(context.Context, Req, Resp) error) protocol.API {
	api := protocol.Serve(0, 0, func(ctx context.Context, who *protocol.Caller, req Req) kmsg.Response {
		resp := req.ResponseKind().(Resp)
		err := e.host.AuthorizeCluster(who, op)
		if err == nil {
			err = handler(ctx, req, resp)
		}
		resp.Fail(err)
		return resp
	})
	api.Name = strings.TrimSuffix(reflect.TypeFor[T]().Name(), "Request")
	return api
}

// ask sends a mirror RPC to a broker of ours, which may be this one.
func ask[Resp response](ctx context.Context, host *broker.Host, to int32, req kmsg.Request) (none Resp, err error) {
	resp, err := host.Send(ctx, to, req)
	if err != nil {
		return none, err
	}
	return resp.(Resp), resp.(Resp).Err()
}

// askAll sends a request to some brokers at once, and calls each with every outcome in turn.
func askAll[Resp response](ctx context.Context, host *broker.Host, brokers map[int32]bool, req func() kmsg.Request, each func(broker int32, resp Resp, err error)) {
	var mu sync.Mutex
	var wg sync.WaitGroup
	for id := range brokers {
		wg.Go(func() {
			resp, err := ask[Resp](ctx, host, id, req())
			mu.Lock()
			defer mu.Unlock()
			each(id, resp, err)
		})
	}
	wg.Wait()
}

// leadersOf returns the brokers that lead some partition of topics.
func leadersOf(topics []*topic) map[int32]bool {
	leaders := map[int32]bool{}
	for _, t := range topics {
		for _, p := range t.Partitions {
			if p.Leader >= 0 {
				leaders[p.Leader] = true
			}
		}
	}
	return leaders
}

// defaultTimeout bounds a request that names no timeout.
const defaultTimeout = time.Minute

// within bounds ctx by a request's timeout.
func within(ctx context.Context, millis int32) (context.Context, context.CancelFunc) {
	if millis <= 0 {
		return context.WithTimeout(ctx, defaultTimeout)
	}
	return context.WithTimeout(ctx, time.Duration(millis)*time.Millisecond)
}
