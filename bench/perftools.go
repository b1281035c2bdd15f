package main

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"

	"github.com/kmirror/kmirror/internal/apache"
	"github.com/kmirror/kmirror/internal/process"
)

// ordinaryBroker runs Apache Kafka's own performance tools against it and against kmirror.
func (b *bench) ordinaryBroker() error {
	if b.kfake {
		b.say("skipping broker, which needs Apache Kafka's tools")
		return nil
	}
	b.closeSource()
	dir, remove := b.scratch("broker")
	defer remove()
	kafka, err := apache.Start(b.ctx, apache.Options{Java: serverJVM(), Dir: dir + "/kafka"})
	if err != nil {
		return err
	}
	defer kafka.Close()
	ours, err := process.Start(b.ctx, process.Options{Dir: dir, Settings: map[string]string{"group.initial.rebalance.delay.ms": "0"}})
	if err != nil {
		return err
	}
	defer ours.Close()
	for round := range 2 { // The first warms up Kafka's JVM.
		for _, broker := range [][2]string{{"kafka", kafka.Addr}, {"kmirror", ours.Bootstrap()}} {
			f, err := b.perfTest(broker[1], fmt.Sprint("perf-", round))
			if err != nil {
				return err
			}
			if round > 0 {
				b.record("ordinary broker", broker[0], f)
			}
		}
	}
	return nil
}

func (b *bench) perfTest(addr, topic string) (figures, error) {
	client := newClient(addr)
	defer client.Close()
	count := fmt.Sprint(b.backlogMB * 500)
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
	if err := b.createTopic(client, topic, 16, nil); err != nil {
		return nil, err
	}
	produced, err := tool(`([\d.]+) records/sec .* 50th`, "producer-perf-test", "--record-size", "1000", "--throughput", "-1")
	if err != nil {
		return nil, err
	}
	consumed, err := tool(`(?m)^\d{4}-.*, ([\d.]+)$`, "consumer-perf-test")
	return figures{"MB/s produced": produced / 1000, "MB/s consumed": consumed / 1000}, err
}
