package meter

import "github.com/prometheus/client_golang/prometheus"

// MetricPrefix begins the name of each of the mirror's metrics. docs/metrics.md lists them.
const MetricPrefix = "kmirror_mirror_"

// Counters are the metrics that are counted as things happen. The first label of each is the mirror.
type Counters struct {
	Fetches, FetchBytes                                      *prometheus.CounterVec
	ThrottledBytes, ThrottledSeconds                         *prometheus.CounterVec
	LostRecords, CutRecords                                  *prometheus.CounterVec
	ConnectionsOpened, ConnectionsClosed, ConnectionFailures *prometheus.CounterVec
	SentBytes, ReceivedBytes                                 *prometheus.CounterVec
	Authentications                                          *prometheus.CounterVec
	RequestSizes, Reauthentications                          *prometheus.HistogramVec

	all []*prometheus.MetricVec
}

// NewCounters returns counters that are registered nowhere.
func NewCounters() *Counters {
	c := new(Counters)
	c.Fetches = c.counter("fetch_requests_total", "Fetch requests that a source broker answered.", "source")
	c.FetchBytes = c.counter("fetch_bytes_total", "Bytes of those answers.", "source")
	c.ThrottledBytes = c.counter("throttled_bytes_total", "Bytes read from the source under a throttle.")
	c.ThrottledSeconds = c.counter("throttled_seconds_total",
		"Time that connections were held back, by our throttle or by the source's quota.", "limit")
	c.LostRecords = c.counter("lost_records_total", "Offsets that the source deleted before they were copied.")
	c.CutRecords = c.counter("cut_records_total", "Offsets moved to truncated/.")
	c.ConnectionsOpened = c.counter("connections_opened_total", "Connections made to a source broker.", "source")
	c.ConnectionsClosed = c.counter("connections_closed_total", "Connections to a source broker that have ended.", "source")
	c.ConnectionFailures = c.counter("connection_failures_total", "Attempts to connect to a source broker that failed.", "source")
	c.Authentications = c.counter("authentications_total",
		"Fetch connections that passed TLS and SASL, and attempts that failed either.", "result")
	c.Reauthentications = c.histogram("reauthentication_duration_seconds",
		"Time that fetch connections took to log in again.", prometheus.ExponentialBuckets(0.002, 4, 8), "result")
	c.RequestSizes = c.histogram("request_size_bytes", "Requests sent on fetch connections.", prometheus.ExponentialBuckets(128, 4, 9))
	c.SentBytes = c.counter("sent_bytes_total", "Bytes written to a source broker.", "source")
	c.ReceivedBytes = c.counter("received_bytes_total", "Bytes read from a source broker.", "source")
	return c
}

func (c *Counters) counter(name, help string, labels ...string) *prometheus.CounterVec {
	opts := prometheus.CounterOpts{Name: MetricPrefix + name, Help: help}
	counter := prometheus.NewCounterVec(opts, append([]string{"mirror"}, labels...))
	c.all = append(c.all, counter.MetricVec)
	return counter
}

func (c *Counters) histogram(name, help string, buckets []float64, labels ...string) *prometheus.HistogramVec {
	opts := prometheus.HistogramOpts{Name: MetricPrefix + name, Help: help, Buckets: buckets}
	histogram := prometheus.NewHistogramVec(opts, append([]string{"mirror"}, labels...))
	c.all = append(c.all, histogram.MetricVec)
	return histogram
}

// Describe implements prometheus.Collector.
func (c *Counters) Describe(out chan<- *prometheus.Desc) {
	for _, metric := range c.all {
		metric.Describe(out)
	}
}

// Collect implements prometheus.Collector.
func (c *Counters) Collect(out chan<- prometheus.Metric) {
	for _, metric := range c.all {
		metric.Collect(out)
	}
}

func (c *Counters) forget(mirror string) {
	for _, metric := range c.all {
		metric.DeletePartialMatch(prometheus.Labels{"mirror": mirror})
	}
}
