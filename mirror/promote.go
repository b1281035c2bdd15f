package mirror

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/mirror/internal/source"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// A promotion is a planned cutover: it fails topics over once that loses nothing, or leaves them all mirroring.
type promotion struct {
	*Extension
	mirror string
	client *source.Client
	names  []string
	quiet  time.Duration
	dryRun bool

	seen map[partitionName]*sighting
}

type partitionName struct {
	topic string
	index int32
}

// A sighting is where a partition's log ended on the source leader, and since when. The high watermark would
// not do: it can stand still while the leader takes writes.
type sighting struct {
	partitionName
	end   int64
	since time.Time
	grew  bool
	err   error
}

func (e *Extension) promote(ctx context.Context, req *mirrormsg.RemoveTopicsFromMirrorRequest, out *mirrormsg.Outcome, names []string) error {
	v, _ := e.view()
	m, err := v.mirror(req.Mirror)
	if err != nil {
		return err
	}
	p := promotion{Extension: e, mirror: m.name, quiet: time.Duration(req.QuietPeriodMillis) * time.Millisecond, dryRun: req.ValidateOnly, seen: map[partitionName]*sighting{}}
	if p.client, err = e.sourceOf(m); err != nil {
		return err
	}
	defer p.client.Close()
	p.names = slices.DeleteFunc(slices.Clone(names), func(name string) bool { return v.topics[name] == nil || v.topics[name].Goal == stop })
	waiting, cancel := within(ctx, req.TimeoutMillis)
	defer cancel()
	if obstacles := p.awaitStandstill(waiting); len(obstacles) > 0 {
		for _, name := range p.names {
			why := cmp.Or(some(obstacles[name]), some(obstacles[""]), "it is ready, but other topics are not")
			resultOf(out.Topics, name).Fail(protocol.Errorf(kerr.RequestTimedOut, "not promoted, and still in the mirror: %s", why))
		}
		return nil
	}
	stopping, cancel := within(ctx, req.TimeoutMillis)
	defer cancel()
	if e.failOver(stopping, req, out.Topics, names); !p.dryRun {
		p.lookAgain(stopping, out)
	}
	return nil
}

// awaitStandstill returns nothing once the cutover would lose nothing, or what was last in the way, by topic.
func (p *promotion) awaitStandstill(ctx context.Context) (obstacles map[string][]string) {
	for synced := false; ; {
		found, hopeless := p.obstacles(ctx)
		if ctx.Err() != nil && obstacles != nil {
			return obstacles // What the end of our time cut short says less.
		}
		if len(found) == 0 && (synced || p.dryRun) {
			return nil
		}
		// The last sync comes between two looks that find nothing, so that no write can hide behind it.
		if synced = len(found) == 0; synced {
			err := p.syncOnce(ctx, p.mirror, p.client, p.names)
			if err == nil {
				continue
			}
			found, synced = map[string][]string{"": {"the last sync failed: " + err.Error()}}, false
		}
		if obstacles = found; hopeless || !sleep.For(ctx, min(max(p.quiet/10, 10*time.Millisecond), 250*time.Millisecond)) {
			return obstacles
		}
	}
}

// obstacles takes one look at both clusters. It also reports whether waiting cannot help.
func (p *promotion) obstacles(ctx context.Context) (found map[string][]string, hopeless bool) {
	if len(p.names) == 0 {
		return nil, false
	}
	round, err := p.newRound(ctx, p.mirror, p.client, p.names)
	if err == nil && !p.dryRun {
		err = round.addPartitions(ctx)
	}
	if err != nil {
		return map[string][]string{"": {err.Error()}}, false
	}
	found = map[string][]string{}
	v, _ := p.view()
	var topics []*topic
	for _, name := range p.names {
		if t := v.topics[name]; t == nil || t.Goal != follow {
			found[name], hopeless = []string{"it is paused, or another request has removed it"}, true
		} else if topics = append(topics, t); len(t.Partitions) < len(round.listing.Topics[name].Partitions) {
			found[name] = []string{"the source has partitions that are not here yet"}
		}
	}
	p.sight(ctx, topics)
	for name, partitions := range p.describeTopics(ctx, v, topics, true).partitions {
		for _, d := range partitions {
			if why := p.obstacle(p.seen[partitionName{name, d.Partition}], d); why != "" {
				found[name], hopeless = append(found[name], why), hopeless || d.State == failed
			}
		}
	}
	return found, hopeless
}

// sight reads the source's end of every partition of topics.
func (p *promotion) sight(ctx context.Context, topics []*topic) {
	var sightings []*sighting
	ids := map[string]protocol.UUID{}
	for _, t := range topics {
		ids[t.Name] = t.SourceTopicID
		for i := range int32(len(t.Partitions)) {
			name := partitionName{t.Name, i}
			if p.seen[name] == nil {
				p.seen[name] = &sighting{partitionName: name, end: unknown}
			}
			sightings = append(sightings, p.seen[name])
		}
	}
	eachAtOnce(sightings, func(s *sighting) {
		var o source.Offsets
		if _, o, s.err = sourceOffsets(ctx, p.client, s.topic, ids[s.topic], s.index); s.err == nil && o.End != s.end {
			s.end, s.since, s.grew = o.End, time.Now(), s.end != unknown
		}
	})
}

func (p *promotion) obstacle(s *sighting, d mirrormsg.DescribedPartition) string {
	restless := time.Since(s.since) < p.quiet
	switch {
	case d.State != mirroring || d.SourceOffset == unknown:
		return explain(d)
	case s.err != nil:
		return fmt.Sprintf("partition %d (%v)", s.index, s.err)
	case restless && s.grew:
		return fmt.Sprintf("partition %d still grows on the source", s.index)
	case d.DestinationOffset != s.end:
		return fmt.Sprintf("partition %d ends at offset %d on the source and at %d here", s.index, s.end, d.DestinationOffset)
	case d.Receipts[0].AbortedTransactions > 0:
		return fmt.Sprintf("partition %d has %d open transaction(s)", s.index, d.Receipts[0].AbortedTransactions)
	case restless:
		return fmt.Sprintf("partition %d has not been watched for the quiet period of %v", s.index, p.quiet)
	}
	return ""
}

// lookAgain fails each topic that a producer wrote to between the last look and the cut.
func (p *promotion) lookAgain(ctx context.Context, out *mirrormsg.Outcome) {
	v, _ := p.view()
	var topics []*topic
	for _, name := range p.names {
		if t := v.topics[name]; t != nil && resultOf(out.Topics, name).ErrorCode == 0 {
			topics = append(topics, t)
		}
	}
	p.sight(ctx, topics)
	unread := map[string]error{}
	for _, t := range topics {
		r := resultOf(out.Topics, t.Name)
		var overruns []string
		for i, receipt := range r.Receipts {
			s := p.seen[partitionName{t.Name, receipt.Partition}]
			if r.Receipts[i].LostRecords = max(0, s.end-receipt.LastMirroredOffset-1); r.Receipts[i].LostRecords > 0 {
				overruns = append(overruns, fmt.Sprintf("%d in partition %d", r.Receipts[i].LostRecords, s.index))
			} else if s.err != nil {
				unread[t.Name] = s.err
			}
		}
		if len(overruns) > 0 {
			r.Fail(protocol.Errorf(kerr.PolicyViolation, "it is promoted, but the source took more records, which are not here: %s", some(overruns)))
		}
	}
	if names := slices.Sorted(maps.Keys(unread)); len(names) > 0 {
		out.Warnings = append(out.Warnings, fmt.Sprintf("the source's end could not be read once more for %s: %v", some(names), unread[names[0]]))
	}
}
