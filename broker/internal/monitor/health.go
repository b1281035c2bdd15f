package monitor

import (
	"errors"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/kmirror/kmirror/broker/internal/node"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/storage"
)

// health looks at the node at each scrape.
type health struct {
	node *node.Node
	all  []*prometheus.Desc

	controller, inTouch, brokers, format                  *prometheus.Desc
	led, underReplicated, offline, unreplicated           *prometheus.Desc
	logBytes, failedLogs, damagedLogs, diskFree, diskSize *prometheus.Desc
	scrubbedBytes, scrubFinished                          *prometheus.Desc
}

func newHealth(n *node.Node) *health {
	h := &health{node: n}
	desc := func(name, help string, labels ...string) *prometheus.Desc {
		d := prometheus.NewDesc("kmirror_"+name, help, labels, nil)
		h.all = append(h.all, d)
		return d
	}
	h.controller = desc("controller_active", "1 on the broker that is the controller.")
	h.inTouch = desc("controller_reachable", "1 if this broker has joined its cluster and hears from the controller.")
	h.brokers = desc("brokers", "The cluster's brokers, by state.", "state")
	h.format = desc("format_version", "The cluster's format version.")
	h.led = desc("leader_partitions", "Partitions that this broker leads.")
	h.underReplicated = desc("under_replicated_partitions", "Partitions that this broker leads and that have a replica out of sync.")
	h.offline = desc("offline_partitions", "The cluster's partitions that have no leader.")
	h.unreplicated = desc("unreplicated_internal_partitions", "Internal partitions with one replica, in a cluster of several brokers.")
	h.logBytes = desc("log_size_bytes", "Size of the logs in a data directory.", "dir")
	h.failedLogs = desc("failed_logs", "Logs in a data directory that are offline after a disk error, for lack of room, or damaged.", "dir")
	h.damagedLogs = desc("damaged_logs", "Logs in a data directory with damage that has not been mended.", "dir")
	h.diskFree = desc("disk_free_bytes", "Space left on a data directory's filesystem.", "dir")
	h.diskSize = desc("disk_size_bytes", "Size of a data directory's filesystem.", "dir")
	h.scrubbedBytes = desc("scrub_bytes_total", "Bytes of a data directory that the scrub has read.", "dir")
	h.scrubFinished = desc("scrub_finished_timestamp_seconds", "When the scrub last finished a data directory, or 0.", "dir")
	return h
}

func (h *health) Describe(out chan<- *prometheus.Desc) {
	for _, d := range h.all {
		out <- d
	}
}

func one(ok bool) int64 {
	if ok {
		return 1
	}
	return 0
}

// A scrape takes the samples of one collection.
type scrape chan<- prometheus.Metric

func (s scrape) add(d *prometheus.Desc, kind prometheus.ValueType, value int64, labels ...string) {
	if m, err := prometheus.NewConstMetric(d, kind, float64(value), labels...); err == nil { // A path need not be UTF-8.
		s <- m
	}
}

func (s scrape) gauge(d *prometheus.Desc, value int64, labels ...string) {
	s.add(d, prometheus.GaugeValue, value, labels...)
}

func (h *health) Collect(out chan<- prometheus.Metric) {
	s := scrape(out)
	s.gauge(h.inTouch, one(started(h.node) && !h.node.Stale()))
	if started(h.node) {
		h.collectCluster(s)
		h.collectDirs(s)
	}
}

func (h *health) collectCluster(s scrape) {
	image := h.node.Image()
	self := h.node.ID()
	s.gauge(h.controller, one(image.Controller == self && !h.node.Stale()))
	s.gauge(h.format, int64(max(image.Format, 1)))
	states := map[metadata.BrokerState]int64{metadata.Active: 0, metadata.Fenced: 0}
	for _, b := range image.Brokers {
		states[b.State]++
	}
	for state, n := range states {
		s.gauge(h.brokers, n, string(state))
	}
	var led, under, offline, unreplicated int64
	for _, t := range image.Topics {
		for _, p := range t.Partitions {
			led += one(p.Leader == self)
			under += one(p.Leader == self && len(p.ISR) < len(p.Replicas))
			offline += one(p.Leader == metadata.NoLeader)
			unreplicated += one(t.Internal && len(p.Replicas) == 1 && len(image.Brokers) > 1)
		}
	}
	s.gauge(h.led, led)
	s.gauge(h.underReplicated, under)
	s.gauge(h.offline, offline)
	s.gauge(h.unreplicated, unreplicated)
}

func (h *health) collectDirs(s scrape) {
	bytes := map[*storage.Dir]int64{}
	failed := map[*storage.Dir]int64{}
	damaged := map[*storage.Dir]int64{}
	for p := range h.node.Replicas().All {
		failed[p.Dir()] += one(p.Failure() != nil)
		log, err := p.Log()
		if err != nil {
			damaged[p.Dir()] += one(errors.Is(err, storage.ErrDamaged))
			continue
		}
		bytes[p.Dir()] += log.Size()
		damaged[p.Dir()] += one(len(log.Damage()) > 0)
	}
	for _, dir := range h.node.Dirs() {
		s.gauge(h.logBytes, bytes[dir], dir.Path())
		s.gauge(h.failedLogs, failed[dir], dir.Path())
		s.gauge(h.damagedLogs, damaged[dir], dir.Path())
		if size, free, err := dir.Space(); err == nil {
			s.gauge(h.diskFree, free, dir.Path())
			s.gauge(h.diskSize, size, dir.Path())
		}
		scrub := h.node.ScrubStatus(dir)
		s.add(h.scrubbedBytes, prometheus.CounterValue, scrub.Bytes, dir.Path())
		s.gauge(h.scrubFinished, max(0, scrub.Finished.Unix()), dir.Path())
	}
}
