// Package monitor shows a node to its operators: Prometheus metrics and health checks over HTTP.
//
// Everything that it serves is read-only, and needs no credentials unless web.config.file says so. It registers nothing globally.
package monitor

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/pprof"
	"regexp"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/prometheus/exporter-toolkit/web"

	"github.com/kmirror/kmirror/broker/internal/node"
)

// maxRequests bounds the pages and scrapes that are worked on at once. Health checks do not count.
const maxRequests = 8

// A Monitor is one node's registry and HTTP server.
type Monitor struct {
	node       *node.Node
	registry   *prometheus.Registry
	registered []prometheus.Collector
	err        error
	requests   *requests // Nil if nobody can see the metrics.

	mux      *http.ServeMux
	busy     chan struct{}
	listener net.Listener
	server   *http.Server
	running  sync.WaitGroup
}

// New returns a monitor that registers with registry or, if that is nil, with one of its own.
func New(n *node.Node, registry *prometheus.Registry) *Monitor {
	m := &Monitor{node: n, registry: registry, mux: http.NewServeMux(), busy: make(chan struct{}, maxRequests)}
	if registry == nil {
		m.registry = prometheus.NewRegistry()
		liveHeap := collectors.GoRuntimeMetricsRule{Matcher: regexp.MustCompile("^/gc/heap/live:bytes$")}
		m.Register(collectors.NewGoCollector(collectors.WithGoCollectorRuntimeMetrics(liveHeap)),
			collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	}
	if registry != nil || n.Config().Metrics.Listener != "" {
		m.requests = newRequests(m)
	}
	m.Register(newHealth(n))
	m.mux.HandleFunc("GET /healthz", check(func() error { return context.Cause(n.Context()) }))
	m.mux.HandleFunc("GET /readyz", check(m.Ready))
	m.mux.Handle("GET /metrics", m.limited(promhttp.HandlerFor(m.registry, promhttp.HandlerOpts{})))
	if n.Config().Metrics.Pprof {
		m.mux.Handle("GET /debug/pprof/", m.limited(http.HandlerFunc(pprof.Index)))
		m.mux.Handle("GET /debug/pprof/profile", m.limited(http.HandlerFunc(pprof.Profile)))
		m.mux.Handle("GET /debug/pprof/trace", m.limited(http.HandlerFunc(pprof.Trace)))
	}
	return m
}

// Register adds collectors until Close. A failure is reported by Start.
func (m *Monitor) Register(all ...prometheus.Collector) {
	for _, c := range all {
		if err := m.registry.Register(c); err != nil {
			m.err = fmt.Errorf("register metrics (a registry serves one broker at a time): %w", err)
		} else {
			m.registered = append(m.registered, c)
		}
	}
}

// Handle serves a page, once the node has started.
func (m *Monitor) Handle(pattern string, page http.Handler) {
	m.mux.Handle(pattern, m.limited(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !started(m.node) {
			w.Header().Set("Refresh", "2") // A browser then comes back by itself.
			http.Error(w, errStarting.Error(), http.StatusServiceUnavailable)
			return
		}
		page.ServeHTTP(w, r)
	})))
}

func (m *Monitor) limited(h http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		select {
		case m.busy <- struct{}{}:
			defer func() { <-m.busy }()
			h.ServeHTTP(w, r)
		case <-r.Context().Done():
		}
	})
}

func started(n *node.Node) bool {
	select {
	case <-n.Ready():
		return true
	default:
		return false
	}
}

var errStarting = errors.New("the broker has not yet joined its cluster")

// Ready returns why the broker cannot do all its work, such as changing the metadata, or nil.
func (m *Monitor) Ready() error {
	switch {
	case !started(m.node):
		return errStarting
	case m.node.MetadataShortage() != nil:
		return m.node.MetadataShortage()
	case m.node.Stale():
		return errors.New("the broker is out of touch with the controller")
	case !m.node.Image().Brokers[m.node.ID()].Serving():
		return errors.New("the broker is fenced")
	}
	return context.Cause(m.node.Context())
}

func check(problem func() error) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		if err := problem(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	}
}

// Start listens on metrics.listener, if that is set.
func (m *Monitor) Start() (err error) {
	address := m.node.Config().Metrics.Listener
	if m.err != nil || address == "" {
		return m.err
	}
	file := m.node.Config().Metrics.WebConfigFile
	if err := web.Validate(file); err != nil {
		return fmt.Errorf("web.config.file %s: %w", file, withoutValues(err))
	}
	m.listener, err = net.Listen("tcp", address)
	if err != nil {
		return fmt.Errorf("metrics.listener: %w", err)
	}
	m.server = &http.Server{
		Handler: m.mux, ReadTimeout: 30 * time.Second, WriteTimeout: 2 * time.Minute, IdleTimeout: 2 * time.Minute, MaxHeaderBytes: 64 << 10,
		ErrorLog: slog.NewLogLogger(m.node.Logger().Handler(), slog.LevelWarn),
	}
	m.running.Go(func() {
		err := web.Serve(m.listener, m.server, &web.FlagConfig{WebConfigFile: &file}, slog.New(toolkitHandler{m.node.Logger().Handler()}))
		if !errors.Is(err, http.ErrServerClosed) {
			_ = m.listener.Close()
			m.node.Logger().Error("metrics.listener has stopped", "error", withoutValues(err))
		}
	})
	m.node.Logger().Info("serving metrics", "address", m.Addr())
	return nil
}

// Addr is where the monitor listens, or "".
func (m *Monitor) Addr() string {
	if m.listener == nil {
		return ""
	}
	return m.listener.Addr().String()
}

// Close stops serving, and leaves the registry as it found it.
func (m *Monitor) Close() {
	if m.server != nil {
		_ = m.server.Close()
		m.running.Wait()
		for range maxRequests { // Their contexts have ended with their connections.
			m.busy <- struct{}{}
		}
	}
	for _, c := range m.registered {
		m.registry.Unregister(c)
	}
}
