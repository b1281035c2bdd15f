// Package ops serves the mirror RPCs, one to a file. A handler checks its request, records the intent, and waits until the
// partitions' leaders have acted on it. Any broker can take any request, and none keeps anything between requests.
package ops

import (
	"context"
	"reflect"
	"strings"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror/internal/cluster"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/marks"
	"github.com/kmirror/kmirror/mirror/internal/meter"
	"github.com/kmirror/kmirror/mirror/internal/pull"
	"github.com/kmirror/kmirror/mirror/internal/push"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/state"
	"github.com/kmirror/kmirror/mirror/internal/syncer"
	"github.com/kmirror/kmirror/protocol"
)

// defaultTimeout bounds a request that names no timeout.
const defaultTimeout = time.Minute

// Config is what a Server uses.
type Config struct {
	Host    *broker.Host
	Intents *intent.Store
	States  *state.Store
	Sources *remote.Sources
	Meters  *meter.Meters
	Engine  *pull.Engine
	Pushes  *push.Engine
	Cluster *cluster.Client
	Syncer  *syncer.Syncer
	Plans   *marks.Keeper
}

// A Server serves the mirror RPCs on one broker.
type Server struct {
	host    *broker.Host
	intents *intent.Store
	states  *state.Store
	sources *remote.Sources
	meters  *meter.Meters
	engine  *pull.Engine
	pushes  *push.Engine
	cluster *cluster.Client
	syncer  *syncer.Syncer
	plans   *marks.Keeper

	// swapping has, as keys, the ids of the swaps that a request on this broker is running.
	swapping sync.Map

	// life bounds the work that must outlast a request's timeout. It ends when Run does.
	life context.Context
	stop context.CancelFunc
}

// New returns a server, whose Run must be called.
func New(cfg Config) *Server {
	life, stop := context.WithCancel(context.Background())
	return &Server{
		host:    cfg.Host,
		intents: cfg.Intents,
		states:  cfg.States,
		sources: cfg.Sources,
		meters:  cfg.Meters,
		engine:  cfg.Engine,
		pushes:  cfg.Pushes,
		cluster: cfg.Cluster,
		syncer:  cfg.Syncer,
		plans:   cfg.Plans,
		life:    life,
		stop:    stop,
	}
}

// APIs returns all that the server serves, each with the right on the cluster that its caller needs.
func (s *Server) APIs() []protocol.API {
	const (
		alter          = kmsg.ACLOperationAlter
		describe       = kmsg.ACLOperationDescribe
		betweenBrokers = kmsg.ACLOperationClusterAction
	)
	return []protocol.API{
		serve(s, alter, s.createMirror),
		serve(s, alter, s.orSwapStep(cluster.OrPreviewCuts(byDirection(s, s.addTopics, s.addPushes), s.previewCuts))),
		serve(s, alter, s.orReverse(byDirection(s, s.removeTopics, s.removePushes))),
		serve(s, alter, byDirection(s, s.pauseTopics, s.pausePushes)),
		serve(s, alter, byDirection(s, s.resumeTopics, s.resumePushes)),
		serve(s, alter, s.deleteMirror),
		serve(s, alter, byDirection(s, s.verifyMirror, s.verifyPushes)),
		serve(s, describe, s.ListMirrors),
		serve(s, describe, cluster.OrBrokerStatus(s.DescribeMirrors, s.BrokerStatus)),
		serve(s, describe, s.lastMirroredOffsets),
		serve(s, betweenBrokers, s.states.ServeRead),
		serve(s, betweenBrokers, s.states.ServeWrite),
		cluster.StatusAPI(s.host, s.serveStatus),
		cluster.MarkAPI(s.host, s.engine.Mark),
		cluster.FailOverAPI(s.host, s.stopByPlan),
		cluster.CutsAPI(s.host, s.previewCuts),
		cluster.AuditAPI(s.host, s.auditCopy),
		cluster.StillAPI(s.host),
	}
}

// A request is a pointer to that of a mirror RPC.
type request[T any] interface {
	*T
	kmsg.Request
}

// A response is that of a mirror RPC.
type response interface {
	kmsg.Response
	Fail(error)
}

// serve makes an API of a handler that fills in its response. The caller needs op on the cluster.
func serve[T any, Req request[T], Resp response](
	s *Server, op kmsg.ACLOperation, handler func(context.Context, Req, Resp) error,
) protocol.API {
	api := protocol.Serve(0, Req(new(T)).MaxVersion(), func(ctx context.Context, who *protocol.Caller, req Req) kmsg.Response {
		resp := req.ResponseKind().(Resp)
		err := s.host.AuthorizeCluster(who, op)
		if err == nil {
			ctx = protocol.WithCaller(ctx, *who)
			err = handler(ctx, req, resp)
			s.recordOutcome(ctx, req, resp)
		}
		resp.Fail(err)
		return resp
	})
	api.Name = strings.TrimSuffix(reflect.TypeFor[T]().Name(), "Request")
	return api
}

// within bounds ctx by a request's timeout, or by defaultTimeout if that is not positive.
func within(ctx context.Context, timeoutMillis int32) (context.Context, context.CancelFunc) {
	if timeoutMillis <= 0 {
		return context.WithTimeout(ctx, defaultTimeout)
	}
	return context.WithTimeout(ctx, time.Duration(timeoutMillis)*time.Millisecond)
}

// openSource returns a new client for m's source, which the caller must close.
func (s *Server) openSource(m *intent.Mirror) *remote.Client {
	return s.sources.Open(m.Name, m.Settings.Connection.Source)
}
