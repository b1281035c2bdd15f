package monitor

import (
	"strconv"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/internal/server"
	"github.com/kmirror/kmirror/protocol"
)

// requests has only labels whose values the broker chooses, so that no client can add series.
type requests struct {
	count, errors, bytes, phases *prometheus.CounterVec
	duration                     *prometheus.HistogramVec
}

func newRequests(m *Monitor) *requests {
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		c := prometheus.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, append([]string{"request"}, labels...))
		m.Register(c)
		return c
	}
	r := &requests{
		count:  counter("kmirror_requests_total", "Requests served.", "version"),
		errors: counter("kmirror_request_errors_total", "Mirror RPCs that failed as a whole.", "error"),
		bytes:  counter("kmirror_request_bytes_total", "Bytes of requests."),
		phases: counter("kmirror_request_phase_seconds_total", "Time that requests spent being received, handled and sent.", "phase"),
		duration: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "kmirror_request_duration_seconds", Help: "Time from a request's first byte to its response's last.",
			Buckets: prometheus.ExponentialBuckets(0.001, 4, 9),
		}, []string{"request"}),
	}
	m.Register(r.duration)
	return r
}

// Observer is for server.Options. It is nil if nobody can see the metrics.
func (m *Monitor) Observer() func(server.Served) {
	if m.requests == nil {
		return nil
	}
	return m.requests.observe
}

func (r *requests) observe(s server.Served) {
	r.count.WithLabelValues(s.API, strconv.Itoa(int(s.Version))).Inc()
	r.bytes.WithLabelValues(s.API).Add(float64(s.Bytes))
	r.phases.WithLabelValues(s.API, "receive").Add(s.Received.Sub(s.Began).Seconds())
	r.phases.WithLabelValues(s.API, "handle").Add(s.Handled.Sub(s.Received).Seconds())
	r.phases.WithLabelValues(s.API, "send").Add(s.Sent.Sub(s.Handled).Seconds())
	r.duration.WithLabelValues(s.API).Observe(s.Sent.Sub(s.Began).Seconds())
	if resp, ok := s.Response.(interface{ Err() error }); ok && resp.Err() != nil {
		r.errors.WithLabelValues(s.API, kerr.TypedErrorForCode(protocol.Code(resp.Err())).Message).Inc()
	}
}
