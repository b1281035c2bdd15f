package monitor

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/kmirror/kmirror/broker/internal/node"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/storage"
)

// health looks at the node at each scrape.
type health struct {
	node *node.Node

	controller, inTouch, brokers, led, underReplicated, offline *prometheus.Desc
	logBytes, failedLogs, diskFree, diskSize                    *prometheus.Desc
}

func newHealth(n *node.Node) *health {
	desc := func(name, help string, labels ...string) *prometheus.Desc {
		return prometheus.NewDesc("kmirror_"+name, help, labels, nil)
	}
	return &health{
		node:            n,
		controller:      desc("controller_active", "1 on the broker that is the controller."),
		inTouch:         desc("controller_reachable", "1 if this broker has joined its cluster and hears from the controller."),
		brokers:         desc("brokers", "The cluster's brokers, by state.", "state"),
		led:             desc("leader_partitions", "Partitions that this broker leads."),
		underReplicated: desc("under_replicated_partitions", "Partitions that this broker leads and that have a replica out of sync."),
		offline:         desc("offline_partitions", "The cluster's partitions that have no leader."),
		logBytes:        desc("log_size_bytes", "Size of the logs in a data directory.", "dir"),
		failedLogs:      desc("failed_logs", "Logs in a data directory that are offline after a disk error.", "dir"),
		diskFree:        desc("disk_free_bytes", "Space left on a data directory's filesystem.", "dir"),
		diskSize:        desc("disk_size_bytes", "Size of a data directory's filesystem.", "dir"),
	}
}

func (h *health) Describe(out chan<- *prometheus.Desc) {
	for _, d := range []*prometheus.Desc{h.controller, h.inTouch, h.brokers, h.led, h.underReplicated, h.offline, h.logBytes, h.failedLogs, h.diskFree, h.diskSize} {
		out <- d
	}
}

func one(ok bool) int64 {
	if ok {
		return 1
	}
	return 0
}

func (h *health) Collect(out chan<- prometheus.Metric) {
	gauge := func(d *prometheus.Desc, value int64, labels ...string) {
		if m, err := prometheus.NewConstMetric(d, prometheus.GaugeValue, float64(value), labels...); err == nil { // A path need not be UTF-8.
			out <- m
		}
	}
	if gauge(h.inTouch, one(started(h.node) && !h.node.Stale())); !started(h.node) {
		return
	}
	image, self := h.node.Image(), h.node.ID()
	gauge(h.controller, one(image.Controller == self && !h.node.Stale()))
	states := map[metadata.BrokerState]int64{metadata.Active: 0, metadata.Fenced: 0}
	for _, b := range image.Brokers {
		states[b.State]++
	}
	for state, n := range states {
		gauge(h.brokers, n, string(state))
	}
	var led, under, offline int64
	for _, t := range image.Topics {
		for _, p := range t.Partitions {
			led, under, offline = led+one(p.Leader == self), under+one(p.Leader == self && len(p.ISR) < len(p.Replicas)), offline+one(p.Leader == metadata.NoLeader)
		}
	}
	gauge(h.led, led)
	gauge(h.underReplicated, under)
	gauge(h.offline, offline)
	bytes, failed := map[*storage.Dir]int64{}, map[*storage.Dir]int64{}
	for p := range h.node.Replicas().All {
		if log, err := p.Log(); err != nil || log.Err() != nil {
			failed[p.Dir()]++
		} else {
			bytes[p.Dir()] += log.Size()
		}
	}
	for _, dir := range h.node.Dirs() {
		gauge(h.logBytes, bytes[dir], dir.Path())
		gauge(h.failedLogs, failed[dir], dir.Path())
		if free, size, ok := diskSpace(dir.Path()); ok {
			gauge(h.diskFree, free, dir.Path())
			gauge(h.diskSize, size, dir.Path())
		}
	}
}
