package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
	"golang.org/x/sync/errgroup"

	"github.com/kmirror/kmirror/internal/loopback"
	"github.com/kmirror/kmirror/internal/process"
	"github.com/kmirror/kmirror/internal/rawlog"
)

const (
	soakPartitions       = 8
	soakRecordsPerSecond = 1000
	// soakCycle is the time between rounds of disruption. Samples are taken at a pace that does not divide it.
	soakCycle, soakSample = 20 * time.Second, 3 * time.Second
	// soakTolerance is how much worse the last third's median may be than the middle third's.
	soakTolerance = 0.10
	throughput    = "records/s"
)

// A soakSide is one of the kmirror processes. The primary and the standby take turns at being the source of the topic "both-ways".
type soakSide struct {
	*process.Cluster
	client *kgo.Client
	admin  *kadm.Client
}

type soakRun struct {
	*bench
	primary, standby soakSide
	target           soakSide // What the standby pushes "ledger" to.
	metrics          string   // The standby's metrics address.
}

// soak runs live traffic and repeated disruption for --duration, and fails if the standby degrades.
func (b *bench) soak() error {
	b.closeSource()
	dir, remove := b.scratch("soak")
	defer remove()
	addrs, err := loopback.FreeAddrs(1)
	if err != nil {
		return err
	}
	r := &soakRun{bench: b, metrics: addrs[0]}
	for name, side := range map[string]*soakSide{"primary": &r.primary, "standby": &r.standby, "target": &r.target} {
		settings := map[string]string{
			"log.retention.check.interval.ms":     "1000",
			"log.scrub.interval.ms":               "10000",
			"mirror.metadata.refresh.interval.ms": "2000",
		}
		if side == &r.standby {
			settings["metrics.listener"] = r.metrics
			settings["metrics.pprof.enable"] = "true"
		}
		if side.Cluster, err = process.Start(b.ctx, process.Options{Dir: filepath.Join(dir, name), Settings: settings}); err != nil {
			return err
		}
		defer side.Close()
		side.client = newClient(side.Bootstrap(), kgo.ProducerBatchCompression(kgo.NoCompression()), kgo.ProducerLinger(20*time.Millisecond))
		defer side.client.Close()
		side.admin = kadm.NewClient(side.client)
	}
	if err := errors.Join(r.prepare(), r.prepareLedger()); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(b.ctx, b.duration)
	defer cancel()
	group, ctx := errgroup.WithContext(ctx)
	var samples []figures
	cycles := 0
	var ledger ledgerCounts
	group.Go(func() error { return r.traffic(ctx) })
	group.Go(func() (err error) {
		ledger, err = r.transact(ctx)
		return err
	})
	group.Go(func() (err error) {
		samples, err = r.sample(ctx)
		return err
	})
	group.Go(func() error {
		return every(ctx, soakCycle, func() error {
			cycles++
			return r.disrupt(cycles)
		})
	})
	if err := errors.Join(group.Wait(), b.ctx.Err(), r.primary.client.Flush(b.ctx)); err != nil {
		return fmt.Errorf("%w\nthe standby logged:\n%s", err, r.standby.Nodes[0].Output())
	}
	f, worse := judge(samples)
	err = errors.Join(r.awaitEqual("live"), r.checkLedger(ledger), r.checkScrub(f))
	f["transactions committed"] = float64(ledger.committed)
	f["cycles"] = float64(cycles)
	f["minutes"] = b.duration.Minutes()
	b.record("soak", "kmirror", f)
	return errors.Join(err, worse)
}

func every(ctx context.Context, interval time.Duration, do func() error) error {
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			if err := do(); err != nil {
				return err
			}
		case <-ctx.Done():
			return nil
		}
	}
}

func (r *soakRun) prepare() error {
	err := errors.Join(
		r.createTopic(r.primary.client, "live", soakPartitions, map[string]*string{
			"retention.bytes": new("16000000"),
			"segment.bytes":   new("1048576"),
		}),
		r.createTopic(r.primary.client, "both-ways", 2, map[string]*string{"retention.bytes": new("1048576"), "segment.bytes": new("1048576")}))
	_, outErr := r.standby.CreateMirror(r.ctx, "out", map[string]string{
		"bootstrap.servers":     r.primary.Bootstrap(),
		"mirror.topics.include": "passing-.*",
	})
	_, backErr := r.primary.CreateMirror(r.ctx, "back", map[string]string{"bootstrap.servers": r.standby.Bootstrap()})
	return errors.Join(err, outErr, backErr, r.act(r.standby, "--add", "out", "live,both-ways"))
}

func (r *soakRun) act(side soakSide, action, mirror, topic string, more ...string) error {
	_, err := side.Mirrors(r.ctx, append([]string{action, "--mirror", mirror, "--topic", topic}, more...)...)
	return err
}

func (r *soakRun) write(side soakSide, topic string, n int) error {
	written := make([]*kgo.Record, n)
	for i := range written {
		written[i] = &kgo.Record{Topic: topic, Key: fmt.Append(nil, i), Value: fmt.Append(nil, time.Now())}
	}
	return side.client.ProduceSync(r.ctx, written...).FirstErr()
}

func (r *soakRun) awaitEqual(topic string) error {
	return r.await(200*time.Millisecond, func() error {
		_, err := rawlog.CompareTopic(r.ctx, r.primary.client, r.standby.client, topic)
		return err
	})
}

// traffic produces to "live" at a steady rate, and moves a group along behind it.
func (r *soakRun) traffic(ctx context.Context) error {
	random := rand.New(rand.NewPCG(1, 1))
	start := time.Now()
	sent := 0
	failures := make(chan error, 1)
	consumer := newClient(r.primary.Bootstrap(), kgo.ConsumerGroup("app"), kgo.ConsumeTopics("live"))
	defer consumer.Close()
	return every(ctx, 50*time.Millisecond, func() error {
		for ; float64(sent) < time.Since(start).Seconds()*soakRecordsPerSecond; sent++ {
			record := &kgo.Record{Topic: "live", Key: fmt.Append(nil, sent), Value: event(random, 1000)}
			r.primary.client.Produce(r.ctx, record, func(_ *kgo.Record, err error) {
				if err != nil && len(failures) == 0 {
					failures <- err
				}
			})
		}
		consumer.PollFetches(nil) //nolint:staticcheck // Nil asks kgo for what it has, without waiting.
		select {
		case err := <-failures:
			return fmt.Errorf("a write failed: %w", err)
		default:
			return nil
		}
	})
}

// disrupt has a topic come and go, fails another over and back, and restarts the source.
func (r *soakRun) disrupt(cycle int) error {
	passing := fmt.Sprint("passing-", cycle)
	drop := func(side soakSide) error {
		_, err := side.admin.DeleteTopic(r.ctx, passing)
		side.client.PurgeTopicsFromClient(passing)
		return err
	}
	for i, step := range []func() error{
		func() error { return r.createTopic(r.primary.client, passing, 4, nil) },
		func() error { return r.write(r.primary, passing, 100) },
		func() error { return r.awaitEqual(passing) },
		func() error { return r.act(r.standby, "--remove", "out", passing) },
		func() error { return errors.Join(drop(r.primary), drop(r.standby)) },

		func() error { return r.act(r.standby, "--remove", "out", "both-ways") },
		func() error {
			return errors.Join(r.write(r.primary, "both-ways", 10), r.write(r.standby, "both-ways", 100))
		},
		func() error { return r.act(r.primary, "--add", "back", "both-ways", "--truncate") },
		func() error { return r.act(r.primary, "--promote", "back", "both-ways", "--quiet-period", "200ms") },
		func() error { return r.act(r.standby, "--add", "out", "both-ways") },
		func() error { return errors.Join(r.write(r.primary, "both-ways", 10), r.awaitEqual("both-ways")) },
		func() error { return os.RemoveAll(filepath.Join(r.primary.Nodes[0].DataDir, "truncated")) },

		func() error {
			if cycle%3 != 0 {
				return nil
			}
			if cycle%2 == 0 {
				r.primary.Nodes[0].Kill()
			}
			return errors.Join(r.primary.Nodes[0].Stop(), r.primary.Nodes[0].Start(r.ctx))
		},
	} {
		if err := step(); err != nil {
			return fmt.Errorf("cycle %d, step %d: %w", cycle, i+1, err)
		}
	}
	return nil
}

func (r *soakRun) get(path string) ([]byte, error) {
	resp, err := (&http.Client{Timeout: time.Minute}).Get("http://" + r.metrics + path)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	return io.ReadAll(resp.Body)
}

func (r *soakRun) sample(ctx context.Context) (samples []figures, err error) {
	node := r.standby.Nodes[0]
	gauge := regexp.MustCompile(`(?m)^(go_goroutines|go_gc_heap_live_bytes) (.*)$`)
	var copied int64
	last := time.Now()
	err = every(ctx, soakSample, func() error {
		_, collectErr := r.get("/debug/pprof/heap?gc=1") // The live heap is that of the last collection.
		text, err := r.get("/metrics")
		gauges := map[string]float64{}
		for _, found := range gauge.FindAllSubmatch(text, -1) {
			gauges[string(found[1])], _ = strconv.ParseFloat(string(found[2]), 64)
		}
		now, countErr := records(r.ctx, r.standby.client, "live")
		if err = errors.Join(collectErr, err, countErr); err != nil || len(gauges) != 2 {
			return errors.Join(err, errors.New("the standby cannot be sampled"))
		}
		samples = append(samples, figures{
			"MB heap":    gauges["go_gc_heap_live_bytes"] / 1e6,
			"goroutines": gauges["go_goroutines"],
			"open files": float64(usageOf(node.PID()).openFiles),
			"MB on disk": float64(bytesIn(node.DataDir, "")-segmentBytes(node.DataDir, ledgerTopic)) / 1e6,
			throughput:   float64(now-copied) / time.Since(last).Seconds(),
		})
		copied = now
		last = time.Now()
		if len(samples)%20 == 0 {
			r.say("soak: %s", samples[len(samples)-1])
		}
		return nil
	})
	return samples, err
}

// checkScrub fails unless the standby's scrub has been reading.
func (r *soakRun) checkScrub(f figures) error {
	text, err := r.get("/metrics")
	found := regexp.MustCompile(`(?m)^kmirror_scrub_bytes_total.* (.*)$`).FindSubmatch(text)
	if found == nil || string(found[1]) == "0" {
		return errors.Join(err, errors.New("the scrub has read nothing"))
	}
	bytes, err := strconv.ParseFloat(string(found[1]), 64)
	f["GB scrubbed"] = bytes / 1e9
	return err
}

// judge compares the medians of the last third of the samples with those of the middle third.
func judge(samples []figures) (f figures, err error) {
	f = figures{}
	third := len(samples) / 3
	if third == 0 {
		return f, errors.New("the soak was too short to judge")
	}
	for _, name := range slices.Sorted(maps.Keys(samples[0])) {
		var values []float64
		for _, s := range samples {
			values = append(values, s[name])
		}
		middle, last := quantile(values[third:2*third], 0.5), quantile(values[2*third:], 0.5)
		f[name+" in the middle third"], f[name+" in the last third"] = middle, last
		if name == throughput && last < middle*(1-soakTolerance) || name != throughput && last > middle*(1+soakTolerance) {
			err = errors.Join(err, fmt.Errorf("%s went from %.4g to %.4g", name, middle, last))
		}
	}
	return f, err
}
