package mirror

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// describeTimeout bounds the wait for each of the two things that a description needs: leaders, then coordinators.
const describeTimeout = 3 * time.Second

// describeMirrors serves DescribeMirrors. It never asks a source.
func (e *Extension) describeMirrors(ctx context.Context, req *mirrormsg.DescribeMirrorsRequest, resp *mirrormsg.DescribeMirrorsResponse) (err error) {
	if req.LeadersOnly {
		resp.Mirrors = e.describeHere(req)
		return nil
	}
	v := e.recentView(ctx)
	mirrors, names, where := slices.Sorted(maps.Keys(v.mirrors)), slices.Sorted(maps.Keys(v.topics)), "in any mirror"
	if req.Mirror != "" {
		if _, err := v.mirror(req.Mirror); err != nil {
			return err
		}
		mirrors, names, where = []string{req.Mirror}, namesOf(v.topicsOf(req.Mirror)), fmt.Sprintf("in mirror %q", req.Mirror)
	}
	if len(req.Topics) > 0 {
		if names, err = pick(req.Topics, names, nil, where); err != nil {
			return err
		}
	}
	topics := make([]*topic, len(names))
	for i, name := range names {
		topics[i] = v.topics[name]
	}
	d := e.gatherDescription(ctx, v, topics, mirrors, *req)
	for _, name := range mirrors {
		m := d.mirrors[name]
		m.Mirror, m.Topics, m.History = name, nil, d.history(name)
		for _, t := range topics {
			if t.Mirror == name {
				m.Topics = append(m.Topics, mirrormsg.DescribedTopic{Topic: t.Name, Partitions: d.partitions[t.Name]})
			}
		}
		if len(m.Topics) > 0 || len(req.Topics) == 0 {
			resp.Mirrors = append(resp.Mirrors, m)
		}
	}
	return nil
}

// A description is what the brokers said.
type description struct {
	partitions map[string][]mirrormsg.DescribedPartition // By topic and partition.
	mirrors    map[string]mirrormsg.DescribedMirror      // As their syncers see them.
	samples    map[string]map[int64]mirrormsg.Sample     // By mirror and time.
}

func (e *Extension) describeTopics(ctx context.Context, v *view, topics []*topic, receipts bool) description {
	return e.gatherDescription(ctx, v, topics, nil, mirrormsg.DescribeMirrorsRequest{Receipts: receipts})
}

// gatherDescription asks the leaders of topics and the syncers of mirrors, with the flags of req.
// What a leader cannot say comes from __mirror_state.
func (e *Extension) gatherDescription(ctx context.Context, v *view, topics []*topic, mirrors []string, req mirrormsg.DescribeMirrorsRequest) description {
	req.Selection, req.LeadersOnly = mirrormsg.Selection{Topics: namesOf(topics)}, true
	d := description{map[string][]mirrormsg.DescribedPartition{}, map[string]mirrormsg.DescribedMirror{}, map[string]map[int64]mirrormsg.Sample{}}
	brokers, silent := leadersOf(topics), map[int32]error{}
	for _, t := range topics {
		d.partitions[t.Name] = make([]mirrormsg.DescribedPartition, len(t.Partitions))
		for _, p := range t.Partitions {
			if p.Leader < 0 && len(p.Offline) > 0 {
				brokers[p.Offline[0]] = true // It knows what is wrong with its disk.
			}
		}
	}
	for _, name := range mirrors {
		brokers[v.syncer(name)] = true
	}
	asking, cancel := context.WithTimeout(ctx, describeTimeout)
	defer cancel()
	askAll(asking, e.host, brokers, func() kmsg.Request { return &req }, func(broker int32, resp *mirrormsg.DescribeMirrorsResponse, err error) {
		if silent[broker] = err; err == nil {
			d.merge(v, broker, resp.Mirrors)
		}
	})
	asking, cancel = context.WithTimeout(ctx, describeTimeout)
	defer cancel()
	eachAtOnce(topics, func(t *topic) { e.complete(asking, t, d.partitions[t.Name], silent, req.Receipts) })
	return d
}

func (d description) merge(v *view, broker int32, answer []mirrormsg.DescribedMirror) {
	for _, m := range answer {
		if v.syncer(m.Mirror) == broker {
			d.mirrors[m.Mirror] = m
		}
		for _, s := range m.History {
			if d.samples[m.Mirror] == nil {
				d.samples[m.Mirror] = map[int64]mirrormsg.Sample{}
			}
			sum := d.samples[m.Mirror][s.Millis]
			d.samples[m.Mirror][s.Millis] = mirrormsg.Sample{Millis: s.Millis, Lag: sum.Lag + s.Lag, BytesPerSecond: sum.BytesPerSecond + s.BytesPerSecond}
		}
		for _, t := range m.Topics {
			all := d.partitions[t.Topic]
			for _, p := range t.Partitions {
				if int(p.Partition) < len(all) && v.Topics[t.Topic].Partitions[p.Partition].Leader == p.Leader {
					all[p.Partition] = p
				}
			}
		}
	}
}

func (d description) history(mirror string) []mirrormsg.Sample {
	return slices.SortedFunc(maps.Values(d.samples[mirror]), func(a, b mirrormsg.Sample) int { return cmp.Compare(a.Millis, b.Millis) })
}

// complete fills in the partitions whose leader did not answer, and the receipts of those that have stopped.
func (e *Extension) complete(ctx context.Context, t *topic, partitions []mirrormsg.DescribedPartition, silent map[int32]error, receipts bool) {
	var lacking []int32
	for i, p := range partitions {
		if p.State == mirrormsg.Unknown || receipts && len(p.Receipts) == 0 && p.State == stopped {
			lacking = append(lacking, int32(i))
		}
	}
	if len(lacking) == 0 {
		return
	}
	records := map[int32]record{}
	found, err := e.store.read(ctx, t.stateKey(), lacking...)
	for _, r := range found {
		records[r.Partition] = r
	}
	for _, i := range lacking {
		p, r, leader := &partitions[i], records[i], t.Partitions[i].Leader
		if p.State == stopped && r.State == stopped {
			p.Receipts = []mirrormsg.Receipt{r.Receipt}
		} else if p.State == stopped && err != nil {
			p.Causes = []cause{{Kind: mirrormsg.CauseLocalError, Message: "its receipt cannot be read: " + err.Error()}}
		}
		if p.State == stopped {
			continue
		}
		if err == nil {
			r = resume(r, t.topicEntry, 0)
		}
		disk := p.Causes
		*p = describeRecord(r, time.Now())
		if p.Partition = i; !t.Partitions[i].Fenced {
			p.State = stopped
		} else if t.Goal == stop {
			p.State = stopping
		}
		message := "the partition has no leader here; start a broker that holds it"
		if silent[leader] != nil {
			message = fmt.Sprintf("its leader, broker %d, does not answer: %v", leader, silent[leader])
		} else if leader >= 0 {
			message = fmt.Sprintf("its leader, broker %d, has not taken it up", leader)
		}
		p.Causes = slices.Insert(p.Causes, 0, append(disk, cause{Kind: mirrormsg.CauseNoLeader, Message: message})[0])
	}
}

// describeHere reports on the partitions of the named topics that this broker leads, and the mirrors that it syncs.
func (e *Extension) describeHere(req *mirrormsg.DescribeMirrorsRequest) []mirrormsg.DescribedMirror {
	v, _ := e.view()
	mirrors, now := e.syncers.describe(), time.Now()
	for _, name := range req.Topics {
		t := v.topics[name]
		if t == nil {
			continue
		}
		described, parts := mirrormsg.DescribedTopic{Topic: name}, e.engine.partsOf(name)
		for i, meta := range t.Partitions {
			if meta.Leader < 0 && slices.Contains(meta.Offline, e.host.ID()) {
				described.Partitions = append(described.Partitions, mirrormsg.DescribedPartition{Partition: int32(i), Leader: meta.Leader, Causes: []cause{{
					Kind: mirrormsg.CauseDisk, Message: fmt.Sprintf("the log on broker %d is offline: %v; mend or free its disk, and restart it",
						e.host.ID(), e.host.LogFailure(name, int32(i))),
				}}})
			}
			if meta.Leader != e.host.ID() {
				continue
			}
			if meta.Fenced && i < len(parts) && parts[i] != nil && parts[i].run == t.Run && parts[i].lead.Err() == nil {
				described.Partitions = append(described.Partitions, parts[i].describe(now, req.Receipts))
			} else if lead, err := e.host.Lead(name, int32(i)); err == nil {
				described.Partitions = append(described.Partitions, describeWithoutPart(t, int32(i), lead.Offsets().HighWatermark))
			}
		}
		m := mirrors[t.Mirror]
		m.Mirror, m.Topics = t.Mirror, append(m.Topics, described)
		mirrors[t.Mirror] = m
	}
	if req.History {
		for name, history := range e.meters.histories() {
			m := mirrors[name]
			m.Mirror, m.History = name, history
			mirrors[name] = m
		}
	}
	return slices.Collect(maps.Values(mirrors))
}

// describeWithoutPart is for a partition that has stopped, or that the engine is just about to take up.
func describeWithoutPart(t *topic, index int32, highWatermark int64) mirrormsg.DescribedPartition {
	d := describeRecord(record{Partition: index, State: preparing}, time.Time{})
	if d.Leader, d.DestinationOffset = t.Partitions[index].Leader, highWatermark; !t.Partitions[index].Fenced {
		d.State = stopped
	} else if t.Goal == stop {
		d.State = stopping
	}
	return d
}
