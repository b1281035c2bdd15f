package mirror

import (
	"context"
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strings"

	"github.com/kmirror/kmirror/broker/fetch"
	"github.com/kmirror/kmirror/mirror/internal/prefix"
	"github.com/kmirror/kmirror/mirror/internal/throttle"
	"github.com/kmirror/kmirror/protocol/props"
)

const (
	brokerRateSetting = "mirror.replication.throttled.rate"
	mirrorRateSetting = "mirror.throttled.rate"
	replicasSetting   = "mirror.replication.throttled.replicas"
)

func rateDef(name, doc string) props.Def {
	return props.Def{Name: name, Type: props.Long, Default: fmt.Sprint(math.MaxInt64), Min: 1, Max: math.MaxInt64, Dynamic: true, Doc: doc}
}

func replicasDef() props.Def {
	item := regexp.MustCompile(`^\s*(\d{1,9}:\d{1,10})?\s*$`)
	return props.Def{Name: replicasSetting, Type: props.List, Dynamic: true,
		Doc: "The replicas that " + brokerRateSetting + " limits while they lead, as partition:broker,... or *.",
		Check: func(list string) error {
			if list != "*" && slices.ContainsFunc(strings.Split(list, ","), func(s string) bool { return !item.MatchString(s) }) {
				return errors.New("must be * or a list of partition:broker")
			}
			return nil
		}}
}

// listedPartitions returns a test for the partitions of a topic that the broker's throttle limits on one broker.
func listedPartitions(topic props.Values, broker int32) func(partition int32) bool {
	listed := map[int32]bool{}
	for _, item := range topic.List(replicasSetting) {
		var p, b int32
		if item == "*" {
			return func(int32) bool { return true }
		} else if _, err := fmt.Sscanf(item, "%d:%d", &p, &b); err == nil && b == broker {
			listed[p] = true
		}
	}
	return func(partition int32) bool { return listed[partition] }
}

func rateOf(settings props.Values, name string) int64 { return settings.Long(name) % math.MaxInt64 } // No limit is 0.

// A pacer holds one reader of a source to its mirror's rate and, if it reads listed partitions, the broker's.
type pacer struct {
	*Extension
	mirror   string
	limiters []*throttle.Limiter
	flows    []*throttle.Flow
}

// pacerOf returns a pacer, which must be closed.
func (e *Extension) pacerOf(mirror string, listed bool) *pacer {
	p := &pacer{Extension: e, mirror: mirror, limiters: []*throttle.Limiter{&e.meters.of(mirror).limiter}}
	if listed {
		p.limiters = append(p.limiters, &e.limiter)
	}
	for _, l := range p.limiters {
		p.flows = append(p.flows, l.NewFlow())
	}
	return p
}

func (p *pacer) close() {
	for _, f := range p.flows {
		f.Close()
	}
}

// rate is the lowest that applies, and the setting that gives it.
func (p *pacer) rate() (rate int64, setting string) {
	rate, setting = math.MaxInt64, mirrorRateSetting
	for i, l := range p.limiters {
		if r := l.Rate(); r > 0 && r < rate {
			rate, setting = r, []string{mirrorRateSetting, brokerRateSetting}[i]
		}
	}
	return rate, setting
}

func (p *pacer) wait(ctx context.Context, maxBytes int32, weight int) fetch.Grant {
	grant := fetch.Grant{MaxBytes: maxBytes}
	var spends []func(int)
	for _, f := range p.flows {
		allowed, waited, spend := f.Wait(ctx, int(grant.MaxBytes), weight)
		if grant.MaxBytes, grant.Waited = int32(allowed), grant.Waited+waited; spend != nil {
			spends = append(spends, spend)
		}
	}
	if grant.Waited > 0 {
		p.metrics.throttledTime.WithLabelValues(p.mirror, "throttle").Add(grant.Waited.Seconds())
	}
	grant.Spend = func(bytes int) {
		for _, spend := range spends {
			spend(bytes)
		}
		if len(spends) > 0 {
			p.metrics.throttledBytes.WithLabelValues(p.mirror).Add(float64(bytes))
		}
	}
	return grant
}

// over returns log, read at the pacer's rate.
func (p *pacer) over(log prefix.Log) prefix.Log {
	read := log.Read
	log.Read = func(ctx context.Context, offset int64, maxBytes int) ([]byte, error) {
		grant := p.wait(ctx, int32(maxBytes), 1)
		batches, err := read(ctx, offset, int(grant.MaxBytes))
		grant.Spend(len(batches))
		return batches, err
	}
	return log
}
