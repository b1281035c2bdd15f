package main

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/twmb/franz-go/pkg/kadm"

	"github.com/kmirror/kmirror/internal/apache"
	"github.com/kmirror/kmirror/internal/process"
)

// A contestant is a cluster under Apache Kafka's own performance tools.
type contestant struct {
	name, addr string
	pids       []int
}

// ordinaryBrokers runs those tools against clusters of Apache Kafka and of kmirror, in which each broker has a replica.
func (b *bench) ordinaryBrokers(name string, brokers int) error {
	b.closeSource()
	dir, remove := b.scratch("broker")
	defer remove()
	cluster, err := apache.StartCluster(b.ctx, brokers, apache.Options{Java: serverJVM(), Dir: dir})
	if err != nil {
		return err
	}
	kafka := contestant{name: "kafka", addr: cluster[0].Addr}
	for _, broker := range cluster {
		defer broker.Close()
		kafka.pids = append(kafka.pids, broker.PID())
	}
	settings := map[string]string{"group.initial.rebalance.delay.ms": "0"}
	nodes, err := process.Start(b.ctx, process.Options{Nodes: brokers, Dir: dir, Settings: settings})
	if err != nil {
		return err
	}
	defer nodes.Close()
	ours := contestant{name: "kmirror", addr: nodes.Bootstrap()}
	for _, n := range nodes.Nodes {
		ours.pids = append(ours.pids, n.PID())
	}
	for round := range 1 + b.rounds { // The first warms up Kafka's JVMs.
		for _, c := range []contestant{kafka, ours} {
			f, err := b.perfTest(c, fmt.Sprint("perf-", round))
			if err != nil {
				return err
			}
			if round > 0 {
				b.record(name, c.name, f)
			}
		}
	}
	return nil
}

func (b *bench) perfTest(c contestant, topic string) (figures, error) {
	addr, _, _ := strings.Cut(c.addr, ",")
	client := newClient(addr)
	defer client.Close()
	megabytes := b.backlogMB / 4
	count := fmt.Sprint(megabytes * 1000)
	// tool returns the number that pattern captures in the tool's output.
	tool := func(pattern, name string, args ...string) (float64, error) {
		cmd, err := serverJVM().Command(b.ctx, name, append(args, "--bootstrap-server", addr, "--topic", topic, "--num-records", count)...)
		if err != nil {
			return 0, err
		}
		out, err := cmd.CombinedOutput()
		found := regexp.MustCompile(pattern).FindSubmatch(out)
		if err != nil || found == nil {
			return 0, errors.Join(err, fmt.Errorf("%s gave no result:\n%s", name, out))
		}
		return strconv.ParseFloat(string(found[1]), 64)
	}
	minISR := map[string]*string{"min.insync.replicas": new(fmt.Sprint(min(2, len(c.pids))))}
	if _, err := kadm.NewClient(client).CreateTopic(b.ctx, 16, int16(len(c.pids)), minISR, topic); err != nil {
		return nil, err
	}
	defer func() { _, _ = kadm.NewClient(client).DeleteTopic(b.ctx, topic) }()
	before := usageOf(c.pids...)
	produced, err := tool(`([\d.]+) records/sec .* 50th`, "producer-perf-test", "--record-size", "1000", "--throughput", "-1")
	if err != nil {
		return nil, err
	}
	cpu := usageOf(c.pids...).cpuSeconds - before.cpuSeconds
	consumed, err := tool(`(?m)^\d{4}-.*, ([\d.]+)$`, "consumer-perf-test")
	f := figures{"MB/s produced": produced / 1000, "CPU s/GB produced": cpu * 1000 / float64(megabytes), "MB/s consumed": consumed / 1000}
	return f, err
}
