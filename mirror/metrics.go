package mirror

// Each broker reports on the partitions that it leads and the mirrors that it syncs. docs/metrics.md lists every name.

import (
	"cmp"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

const metricPrefix = "kmirror_mirror_"

// metrics are counted as things happen, or read from the partitions at each scrape.
type metrics struct {
	e       *Extension
	counted []*prometheus.MetricVec
	descs   []*prometheus.Desc

	fetches, fetchBytes, throttledBytes, throttledTime, lost, cut *prometheus.CounterVec
	opened, closed, unreached, sent, received, authentications    *prometheus.CounterVec
	requestSizes, reauthentications                               *prometheus.HistogramVec

	partitions, unhealthy, lag, maxLag, rpo, partitionLag, partitionRPO, syncErrors, syncAge *prometheus.Desc
}

func newMetrics(e *Extension) *metrics {
	m := &metrics{e: e}
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		c := prometheus.NewCounterVec(prometheus.CounterOpts{Name: metricPrefix + name, Help: help}, append([]string{"mirror"}, labels...))
		m.counted = append(m.counted, c.MetricVec)
		return c
	}
	histogram := func(name, help string, buckets []float64, labels ...string) *prometheus.HistogramVec {
		h := prometheus.NewHistogramVec(prometheus.HistogramOpts{Name: metricPrefix + name, Help: help, Buckets: buckets}, append([]string{"mirror"}, labels...))
		m.counted = append(m.counted, h.MetricVec)
		return h
	}
	desc := func(name, help string, labels ...string) *prometheus.Desc {
		d := prometheus.NewDesc(metricPrefix+name, help, append([]string{"mirror"}, labels...), nil)
		m.descs = append(m.descs, d)
		return d
	}
	m.fetches = counter("fetch_requests_total", "Fetch requests that a source broker answered.", "source")
	m.fetchBytes = counter("fetch_bytes_total", "Bytes of those answers.", "source")
	m.throttledBytes = counter("throttled_bytes_total", "Bytes read from the source under a throttle.")
	m.throttledTime = counter("throttled_seconds_total", "Time that connections were held back, by our throttle or by the source's quota.", "limit")
	m.lost = counter("lost_records_total", "Offsets that the source deleted before they were copied.")
	m.cut = counter("cut_records_total", "Offsets moved to truncated/.")
	m.opened = counter("connections_opened_total", "Connections made to a source broker.", "source")
	m.closed = counter("connections_closed_total", "Connections to a source broker that have ended.", "source")
	m.unreached = counter("connection_failures_total", "Attempts to connect to a source broker that failed.", "source")
	m.authentications = counter("authentications_total", "Fetch connections that passed TLS and SASL, and attempts that failed either.", "result")
	m.reauthentications = histogram("reauthentication_duration_seconds", "Time that fetch connections took to log in again.", prometheus.ExponentialBuckets(0.002, 4, 8), "result")
	m.requestSizes = histogram("request_size_bytes", "Requests sent on fetch connections.", prometheus.ExponentialBuckets(128, 4, 9))
	m.sent = counter("sent_bytes_total", "Bytes written to a source broker.", "source")
	m.received = counter("received_bytes_total", "Bytes read from a source broker.", "source")
	m.partitions = desc("partitions", "Partitions, by state.", "state")
	m.unhealthy = desc("unhealthy_partitions", "Partitions that have a cause of some kind.", "cause")
	m.lag = desc("lag_records", "The sum of the partitions' lags, where they are known.")
	m.maxLag = desc("max_lag_records", "The largest of them.")
	m.rpo = desc("rpo_seconds", "The worst RPO of a partition that has not stopped.")
	m.partitionLag = desc("partition_lag_records", "The lag of one of the worst partitions.", "topic", "partition")
	m.partitionRPO = desc("partition_rpo_seconds", "The RPO of one of the worst partitions.", "topic", "partition")
	m.syncErrors = desc("sync_errors_total", "Rounds of sync that failed.", "kind")
	m.syncAge = desc("sync_age_seconds", "Time since a kind of sync last succeeded or, if it never has, first failed.", "kind")
	return m
}

func (m *metrics) forget(mirror string) {
	for _, c := range m.counted {
		c.DeletePartialMatch(prometheus.Labels{"mirror": mirror})
	}
}

// Describe implements prometheus.Collector.
func (m *metrics) Describe(out chan<- *prometheus.Desc) {
	for _, c := range m.counted {
		c.Describe(out)
	}
	for _, d := range m.descs {
		out <- d
	}
}

// A series is a partition that may get metrics of its own.
type series struct {
	mirror, topic string
	partition     int32
	causes        int
	lag           int64
	rpo           float64
}

// Collect implements prometheus.Collector.
func (m *metrics) Collect(out chan<- prometheus.Metric) {
	if !m.e.running.Load() {
		return
	}
	v, _ := m.e.view()
	described := map[string]mirrormsg.DescribedMirror{}
	for _, d := range m.e.describeHere(&mirrormsg.DescribeMirrorsRequest{Selection: mirrormsg.Selection{Topics: slices.Collect(maps.Keys(v.topics))}}) {
		described[d.Mirror] = d
	}
	var all []series
	for name := range v.mirrors {
		m.lost.WithLabelValues(name) // A counter that is born above zero shows no increase.
		m.cut.WithLabelValues(name)
		all = append(all, m.collectMirror(out, name, described[name])...)
	}
	if most := m.e.host.Settings().Int("mirror.metrics.max.partitions"); len(all) > most {
		slices.SortFunc(all, func(a, b series) int { // Whole seconds, so that healthy partitions do not take turns.
			return cmp.Or(cmp.Compare(b.causes, a.causes), cmp.Compare(int(b.rpo/5), int(a.rpo/5)), cmp.Compare(b.lag, a.lag),
				cmp.Compare(a.topic, b.topic), cmp.Compare(a.partition, b.partition))
		})
		all = all[:most]
	}
	for _, s := range all {
		labels := []string{s.mirror, s.topic, strconv.Itoa(int(s.partition))}
		if out <- prometheus.MustNewConstMetric(m.partitionRPO, prometheus.GaugeValue, s.rpo, labels...); s.lag != unknown {
			out <- prometheus.MustNewConstMetric(m.partitionLag, prometheus.GaugeValue, float64(s.lag), labels...)
		}
	}
	for _, c := range m.counted {
		c.Collect(out)
	}
}

// collectMirror reports one mirror's totals, and returns its partitions that have not stopped.
func (m *metrics) collectMirror(out chan<- prometheus.Metric, name string, d mirrormsg.DescribedMirror) (active []series) {
	gauge := func(desc *prometheus.Desc, value float64, labels ...string) {
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, append([]string{name}, labels...)...)
	}
	secondsSince := func(millis int64) float64 { return max(0, time.Since(time.UnixMilli(millis)).Seconds()) }
	states, causes := map[mirrormsg.State]float64{}, map[string]float64{}
	var lag, maxLag, rpo float64
	for _, t := range d.Topics {
		for _, p := range t.Partitions {
			states[p.State]++
			for _, c := range p.Causes {
				causes[c.Kind]++
			}
			if p.State == stopped || p.State == mirrormsg.Unknown {
				continue
			}
			s := series{name, t.Topic, p.Partition, len(p.Causes), unknown, float64(p.RPOMillis) / 1000}
			if p.RPOMillis == unknown { // It has been behind at least since it came to its state, and an alert must see that.
				s.rpo = secondsSince(cmp.Or(p.SinceMillis, time.Now().UnixMilli()))
			}
			if p.SourceOffset != unknown {
				s.lag = max(0, p.SourceOffset-p.DestinationOffset)
			}
			lag, maxLag, rpo, active = lag+float64(max(0, s.lag)), max(maxLag, float64(s.lag)), max(rpo, s.rpo), append(active, s)
		}
	}
	for state := preparing; state <= stopped; state++ {
		gauge(m.partitions, states[state], state.String())
	}
	for kind, n := range causes {
		gauge(m.unhealthy, n, kind)
	}
	gauge(m.lag, lag)
	gauge(m.maxLag, maxLag)
	gauge(m.rpo, rpo)
	for _, s := range d.Syncs {
		out <- prometheus.MustNewConstMetric(m.syncErrors, prometheus.CounterValue, float64(s.Errors), name, s.Kind)
		if s.LastSuccessMillis == 0 && len(s.Causes) > 0 {
			s.LastSuccessMillis = s.Causes[0].SinceMillis
		}
		gauge(m.syncAge, secondsSince(s.LastSuccessMillis), s.Kind)
	}
	return active
}
