package status

// Each broker reports on the partitions that it leads and the mirrors that it syncs. docs/metrics.md lists every name.

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/kmirror/kmirror/mirror/internal/cluster"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/meter"
	"github.com/kmirror/kmirror/mirror/internal/ops"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// Metrics is a prometheus.Collector of the counters, and of gauges that it reads from the partitions at each scrape.
type Metrics struct {
	intents  *intent.Store
	server   *ops.Server
	counters *meter.Counters
	started  atomic.Bool // The broker has metadata. Until then a scrape gives nothing.

	all                        []*prometheus.Desc
	partitions, unhealthy      *prometheus.Desc
	lag, maxLag, rpo           *prometheus.Desc
	partitionLag, partitionRPO *prometheus.Desc
	syncErrors, syncAge        *prometheus.Desc
}

// NewMetrics returns a collector that collects nothing until Start.
func NewMetrics(intents *intent.Store, server *ops.Server, counters *meter.Counters) *Metrics {
	m := &Metrics{intents: intents, server: server, counters: counters}
	m.partitions = m.define("partitions", "Partitions, by state.", "state")
	m.unhealthy = m.define("unhealthy_partitions", "Partitions that have a cause of some kind.", "cause")
	m.lag = m.define("lag_records", "The sum of the partitions' lags, where they are known.")
	m.maxLag = m.define("max_lag_records", "The largest of them.")
	m.rpo = m.define("rpo_seconds", "The worst RPO of a partition that has not stopped.")
	m.partitionLag = m.define("partition_lag_records", "The lag of one of the worst partitions.", "topic", "partition")
	m.partitionRPO = m.define("partition_rpo_seconds", "The RPO of one of the worst partitions.", "topic", "partition")
	m.syncErrors = m.define("sync_errors_total", "Rounds of sync that failed.", "kind")
	m.syncAge = m.define("sync_age_seconds", "Time since a kind of sync last succeeded or, if it never has, first failed.", "kind")
	return m
}

func (m *Metrics) define(name, help string, labels ...string) *prometheus.Desc {
	desc := prometheus.NewDesc(meter.MetricPrefix+name, help, append([]string{"mirror"}, labels...), nil)
	m.all = append(m.all, desc)
	return desc
}

// Start is to be called once the broker is ready.
func (m *Metrics) Start(context.Context) { m.started.Store(true) }

// Describe implements prometheus.Collector.
func (m *Metrics) Describe(out chan<- *prometheus.Desc) {
	m.counters.Describe(out)
	for _, desc := range m.all {
		out <- desc
	}
}

// A partitionSeries is a partition that may get metrics of its own.
type partitionSeries struct {
	mirror, topic string
	partition     int32
	causes        int
	lag           int64 // Or NotKnown.
	rpoSeconds    float64
}

func seriesOf(mirror, topic string, p mirrormsg.DescribedPartition) partitionSeries {
	s := partitionSeries{
		mirror:     mirror,
		topic:      topic,
		partition:  p.Partition,
		causes:     len(p.Causes),
		lag:        lifecycle.NotKnown,
		rpoSeconds: float64(p.RPOMillis) / 1000,
	}
	if p.RPOMillis == lifecycle.NotKnown { // It has been behind at least since it came to its state, and an alert must see that.
		s.rpoSeconds = secondsSince(cmp.Or(p.SinceMillis, time.Now().UnixMilli()))
	}
	if p.SourceOffset != lifecycle.NotKnown {
		s.lag = max(0, p.SourceOffset-p.DestinationOffset)
	}
	return s
}

// worstFirst compares RPOs in steps of five seconds, so that healthy partitions do not take turns.
func worstFirst(a, b partitionSeries) int {
	return cmp.Or(
		cmp.Compare(b.causes, a.causes),
		cmp.Compare(int(b.rpoSeconds/5), int(a.rpoSeconds/5)),
		cmp.Compare(b.lag, a.lag),
		cmp.Compare(a.topic, b.topic),
		cmp.Compare(a.partition, b.partition),
	)
}

func secondsSince(millis int64) float64 { return max(0, time.Since(time.UnixMilli(millis)).Seconds()) }

func gauge(desc *prometheus.Desc, value float64, labels ...string) prometheus.Metric {
	return prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, labels...)
}

// Collect implements prometheus.Collector.
func (m *Metrics) Collect(out chan<- prometheus.Metric) {
	if !m.started.Load() {
		return
	}
	v := m.intents.View()
	described := map[string]mirrormsg.DescribedMirror{}
	for _, d := range m.server.BrokerStatus(cluster.StatusQuery{Topics: slices.Collect(maps.Keys(v.Topics))}) {
		described[d.Mirror] = d
	}
	var series []partitionSeries
	for name := range v.Mirrors {
		m.counters.LostRecords.WithLabelValues(name) // A counter that is born above zero shows no increase.
		m.counters.CutRecords.WithLabelValues(name)
		series = append(series, m.collectPartitions(out, name, slices.Concat(described[name].Topics, m.server.PushStatus(v, name)))...)
		m.collectSyncs(out, name, described[name].Syncs)
	}
	if most := v.Broker.MaxMetricsPartitions; len(series) > most {
		slices.SortFunc(series, worstFirst)
		series = series[:most]
	}
	for _, s := range series {
		labels := []string{s.mirror, s.topic, strconv.Itoa(int(s.partition))}
		out <- gauge(m.partitionRPO, s.rpoSeconds, labels...)
		if s.lag != lifecycle.NotKnown {
			out <- gauge(m.partitionLag, float64(s.lag), labels...)
		}
	}
	m.counters.Collect(out)
}

// collectPartitions reports one mirror's totals, and returns its partitions that have not stopped.
func (m *Metrics) collectPartitions(out chan<- prometheus.Metric, mirror string, topics []mirrormsg.DescribedTopic) []partitionSeries {
	var active []partitionSeries
	states := map[mirrormsg.State]float64{}
	causes := map[string]float64{}
	for _, t := range topics {
		for _, p := range t.Partitions {
			states[p.State]++
			for _, cause := range p.Causes {
				causes[cause.Kind]++
			}
			gone := slices.ContainsFunc(p.Causes, func(c mirrormsg.Cause) bool { return mirrormsg.SourceIsGone(c.Kind) })
			if p.State != mirrormsg.Stopped && p.State != mirrormsg.Unknown && !gone {
				active = append(active, seriesOf(mirror, t.Topic, p))
			}
		}
	}
	var lag, maxLag, rpo float64
	for _, s := range active {
		lag += float64(max(0, s.lag))
		maxLag = max(maxLag, float64(s.lag))
		rpo = max(rpo, s.rpoSeconds)
	}
	for state := mirrormsg.Preparing; state <= mirrormsg.Stopped; state++ {
		out <- gauge(m.partitions, states[state], mirror, state.String())
	}
	for kind, n := range causes {
		out <- gauge(m.unhealthy, n, mirror, kind)
	}
	out <- gauge(m.lag, lag, mirror)
	out <- gauge(m.maxLag, maxLag, mirror)
	out <- gauge(m.rpo, rpo, mirror)
	return active
}

func (m *Metrics) collectSyncs(out chan<- prometheus.Metric, mirror string, syncs []mirrormsg.Sync) {
	for _, s := range syncs {
		out <- prometheus.MustNewConstMetric(m.syncErrors, prometheus.CounterValue, float64(s.Errors), mirror, s.Kind)
		since := s.LastSuccessMillis
		if since == 0 && len(s.Causes) > 0 {
			since = s.Causes[0].SinceMillis
		}
		if since > 0 {
			out <- gauge(m.syncAge, secondsSince(since), mirror, s.Kind)
		}
	}
}
