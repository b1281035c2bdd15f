package broker

import (
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
)

// AddMetrics registers collectors for as long as the broker runs. They may be asked before it is ready.
func (h *Host) AddMetrics(collectors ...prometheus.Collector) { h.monitor.Register(collectors...) }

// AddPage serves a pattern of http.ServeMux on metrics.listener, once the broker is ready.
func (h *Host) AddPage(pattern string, page http.Handler) { h.monitor.Handle(pattern, page) }

// MetricsAddr is the host:port that metrics.listener is bound to, or "" if that is not set.
func (b *Broker) MetricsAddr() string { return b.monitor.Addr() }

// LogFailure returns the disk error, lack of room or damage that has taken this broker's replica of a partition offline, if any.
func (h *Host) LogFailure(topic string, partition int32) error {
	p, err := h.node.Replicas().Partition(topic, partition)
	if err != nil {
		return nil
	}
	return p.Failure()
}
