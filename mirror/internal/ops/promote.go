package ops

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/mirror/internal/cluster"
	"github.com/kmirror/kmirror/mirror/internal/gather"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/syncer"
	"github.com/kmirror/kmirror/mirror/internal/text"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// minCheckTime is the least that replicas get to read their logs before a promotion.
const minCheckTime = 2 * time.Second

// A promotion is a planned cutover: it fails topics over once that loses nothing, or leaves them all mirroring.
type promotion struct {
	server   *Server
	mirror   string
	client   *remote.Client
	patterns []string
	out      *mirrormsg.Outcome
	// names are the selected topics that had not been removed when the request came, or have been added since, in order.
	names       []string
	quietPeriod time.Duration
	dryRun      bool
	// swaps is set in a swap, which takes the source's offsets for a group that is behind here.
	swaps bool

	// checkedAll is set if the replicas had the time to read all that they hold.
	checkedAll bool
	groups     int // Those that the last sync found.
	sourceEnds map[cluster.PartitionName]*sourceEndOffset
}

// A sourceEndOffset is where a partition's log ends on the source's leader. The high watermark would not do: it can stand still while
// the leader takes writes.
type sourceEndOffset struct {
	partition cluster.PartitionName
	topicID   protocol.UUID
	offset    int64     // As last read, or NotKnown.
	since     time.Time // When that offset was first read.
	grew      bool      // Another offset was read before it.
	err       error     // Of the last read.
}

// obstacles are the reasons why a cutover now could lose something, by topic. Those under allTopics concern every one.
type obstacles map[string][]string

const allTopics = ""

// notYetWatched is in the one obstacle that only time ends.
const notYetWatched = "has not been watched for the quiet period"

func (s *Server) promote(ctx context.Context, req *mirrormsg.RemoveTopicsFromMirrorRequest, out *mirrormsg.Outcome) error {
	v := s.intents.View()
	m, err := v.Mirror(req.Mirror)
	if err != nil {
		return err
	}
	results := topicResults(out.Topics)
	p := promotion{
		server:      s,
		mirror:      m.Name,
		client:      s.openSource(m),
		patterns:    req.Topics,
		out:         out,
		names:       slices.DeleteFunc(results.unfailed(), func(name string) bool { return v.Topics[name] == nil || v.Topics[name].Removed() }),
		quietPeriod: time.Duration(req.QuietPeriodMillis) * time.Millisecond,
		dryRun:      req.ValidateOnly,
		sourceEnds:  map[cluster.PartitionName]*sourceEndOffset{},
	}
	defer p.client.Close()

	waiting, cancel := within(ctx, req.TimeoutMillis)
	defer cancel()
	p.watchAndCheck(waiting, v)
	found := p.awaitQuiet(waiting)
	results = out.Topics // It may have grown.
	if len(found) > 0 {
		for _, name := range p.names {
			why := cmp.Or(text.Some(found[name]), text.Some(found[allTopics]), "it is ready, but other topics are not")
			results.of(name).Fail(protocol.Errorf(kerr.RequestTimedOut, "not promoted, and still in the mirror: %s", why))
		}
		return nil
	}

	stopping, cancel := within(ctx, req.TimeoutMillis)
	defer cancel()
	out.Warnings = s.failOver(stopping, req, results)
	if len(p.names) > 0 && !p.dryRun {
		if warning := syncer.HiddenGroupsWarning(stopping, m, p.client, p.groups); warning != "" {
			out.Warnings = append(out.Warnings, warning)
		}
	}
	p.checkStoppedEarlier(stopping, v, results)
	if !p.checkedAll {
		out.Warnings = append(out.Warnings, "the quiet period was too short to check every stored byte for damage; --verify does that")
	}
	if !p.dryRun {
		out.Warnings = append(out.Warnings, p.checkForLateWrites(stopping, results)...)
	}
	return nil
}

// watchAndCheck starts the quiet period, and spends it on having the replicas read their logs. Damage that they find becomes a cause,
// which stops the promotion until it is mended.
func (p *promotion) watchAndCheck(ctx context.Context, v *intent.View) {
	ctx, cancel := context.WithTimeout(ctx, max(p.quietPeriod, minCheckTime))
	defer cancel()
	ranges := coordinatorLogs(v.Image)
	var topics []*intent.Topic
	for _, name := range p.names {
		topics = append(topics, v.Topics[name])
		ranges = append(ranges, wholeLogs(v.Topics[name].Topic)...)
	}
	var reading sync.WaitGroup
	reading.Go(func() { p.readSourceEnds(ctx, topics) })
	faults := p.server.host.CheckReplicas(ctx, ranges)
	p.checkedAll = ctx.Err() == nil
	reading.Wait()
	for _, fault := range faults {
		if errors.Is(fault.Err, kerr.KafkaStorageError) {
			p.server.host.AwaitOffline(ctx, fault)
		}
	}
}

// awaitQuiet returns nothing once the cutover would lose nothing, or else what was last in the way.
func (p *promotion) awaitQuiet(ctx context.Context) obstacles {
	pause := min(max(p.quietPeriod/10, 10*time.Millisecond), 250*time.Millisecond)
	var last obstacles
	justSynced := false
	for {
		found, hopeless := p.findObstacles(ctx)
		if len(found) == 0 {
			found = p.findWiderObstacles(ctx, justSynced)
		}
		if deadline, _ := ctx.Deadline(); last != nil && (ctx.Err() != nil || !time.Now().Before(deadline)) {
			return last // A check that the timeout cut short says less.
		}
		if len(found) == 0 {
			if hungUp(ctx) {
				return obstacles{allTopics: {"the client has gone"}}
			}
			if justSynced || p.dryRun {
				return nil
			}
			// The last sync comes between two checks that find nothing, so that no write can hide behind it.
			var err error
			p.groups, err = p.server.syncer.SyncOnce(ctx, p.mirror, p.client, p.names)
			if err == nil {
				justSynced = true
				continue
			}
			if deadline, _ := ctx.Deadline(); last != nil && !time.Now().Before(deadline) {
				return last // So does a sync. A socket may see the deadline before ctx does.
			}
			found = obstacles{allTopics: {"the last sync failed: " + err.Error()}}
		}
		justSynced = false
		last = found
		if hopeless || hungUp(ctx) || !sleep.For(ctx, pause) {
			return last
		}
	}
}

// hungUp reports whether the client has given up. Nobody would then learn of the cutover, or move the applications.
func hungUp(ctx context.Context) bool {
	conn := protocol.CallerOf(ctx).Conn
	return conn != nil && conn.HungUp()
}

// findObstacles checks both clusters once. It also reports whether waiting cannot help.
func (p *promotion) findObstacles(ctx context.Context) (found obstacles, hopeless bool) {
	if len(p.names) == 0 {
		return nil, false
	}
	round, err := p.server.syncer.NewRound(ctx, p.mirror, p.client, p.names)
	if err == nil && !p.dryRun {
		err = round.AddPartitions(ctx)
	}
	if err != nil {
		return obstacles{allTopics: {err.Error()}}, false
	}
	found = obstacles{}
	v := p.server.intents.View()
	var topics []*intent.Topic
	for _, name := range p.names {
		t := v.Topics[name]
		if t == nil || !t.Follows() {
			found[name] = []string{"it is paused, or another request has removed it"}
			hopeless = true
			continue
		}
		topics = append(topics, t)
		if syncer.DiffPartitions(t, round.Listing) > 0 {
			found[name] = []string{"the source has partitions that are not here yet"}
		}
	}
	p.readSourceEnds(ctx, topics)
	var uncommitted []metadata.PartitionID
	for name, partitions := range p.server.cluster.Describe(ctx, v, topics, cluster.DescribeOptions{Receipts: true}).Partitions {
		for _, d := range partitions {
			end := p.sourceEnds[cluster.PartitionName{Topic: name, Index: d.Partition}]
			why := p.obstacleIn(d, end)
			if why == "" && d.DestinationOffset != end.offset && !p.dryRun {
				// Groups' offsets are synced only up to the high watermark, which waits while too few replicas are in sync.
				uncommitted = append(uncommitted, metadata.PartitionID{Topic: name, LocalID: v.Topics[name].LocalID, Index: d.Partition})
				why = fmt.Sprintf("partition %d is replicated up to offset %d of %d", d.Partition, d.DestinationOffset, end.offset)
			}
			if why != "" {
				found[name] = append(found[name], why)
				hopeless = hopeless || d.State == mirrormsg.Failed
			}
		}
	}
	for name, why := range found {
		if hopeless && !slices.ContainsFunc(why, func(why string) bool { return !strings.Contains(why, notYetWatched) }) {
			delete(found, name) // It would have been ready.
		}
	}
	p.server.host.CommitLogs(ctx, uncommitted)
	return found, hopeless
}

// readSourceEnds reads the source's end of every partition of topics.
func (p *promotion) readSourceEnds(ctx context.Context, topics []*intent.Topic) {
	var ends []*sourceEndOffset
	for _, t := range topics {
		for i := range int32(len(t.Partitions)) {
			name := cluster.PartitionName{Topic: t.Name, Index: i}
			if p.sourceEnds[name] == nil {
				p.sourceEnds[name] = &sourceEndOffset{partition: name, offset: lifecycle.NotKnown}
			}
			p.sourceEnds[name].topicID = t.Entry.SourceTopicID
			ends = append(ends, p.sourceEnds[name])
		}
	}
	gather.Each(ends, func(end *sourceEndOffset) {
		_, offsets, err := p.client.Locate(ctx, end.partition.Topic, end.topicID, end.partition.Index)
		end.err = err
		if err == nil && offsets.End != end.offset {
			end.grew = end.offset != lifecycle.NotKnown
			end.offset = offsets.End
			end.since = time.Now()
		}
	})
}

// obstacleIn returns why one partition is not ready, or "".
func (p *promotion) obstacleIn(d mirrormsg.DescribedPartition, end *sourceEndOffset) string {
	quiet := time.Since(end.since) >= p.quietPeriod
	cause, unsound := findCause(d, stopsPromotion)
	switch {
	case unsound:
		return fmt.Sprintf("partition %d (%s)", d.Partition, cause.Message)
	case d.State != mirrormsg.Mirroring || d.SourceOffset == lifecycle.NotKnown:
		return explain(d)
	case end.err != nil:
		return fmt.Sprintf("partition %d (%v)", d.Partition, end.err)
	case !quiet && end.grew:
		return fmt.Sprintf("partition %d still grows on the source", d.Partition)
	case d.Receipts[0].LastMirroredOffset+1 != end.offset:
		return fmt.Sprintf("partition %d ends at offset %d on the source and at %d here", d.Partition, end.offset, d.DestinationOffset)
	case d.Receipts[0].AbortedTransactions > 0:
		return fmt.Sprintf("partition %d has %d open transaction(s)", d.Partition, d.Receipts[0].AbortedTransactions)
	case !quiet:
		return fmt.Sprintf("partition %d %s of %v", d.Partition, notYetWatched, p.quietPeriod)
	}
	return ""
}

// checkForLateWrites fails each topic that a producer wrote to between the last check and the failover. It returns a warning if it
// cannot tell for some.
func (p *promotion) checkForLateWrites(ctx context.Context, results topicResults) (warnings []string) {
	v := p.server.intents.View()
	var topics []*intent.Topic
	for _, name := range p.names {
		if t := v.Topics[name]; t != nil && results.of(name).ErrorCode == 0 {
			topics = append(topics, t)
		}
	}
	p.readSourceEnds(ctx, topics)
	unread := map[string]error{}
	for _, t := range topics {
		r := results.of(t.Name)
		var overruns []string
		for i := range r.Receipts {
			receipt := &r.Receipts[i]
			end := p.sourceEnds[cluster.PartitionName{Topic: t.Name, Index: receipt.Partition}]
			receipt.LostRecords = max(0, end.offset-receipt.LastMirroredOffset-1)
			if receipt.LostRecords > 0 {
				overruns = append(overruns, fmt.Sprintf("%d in partition %d", receipt.LostRecords, receipt.Partition))
			} else if end.err != nil {
				unread[t.Name] = end.err
			}
		}
		if len(overruns) > 0 {
			const format = "it is promoted, but the source took more records, which are not here: %s"
			r.Fail(protocol.Errorf(kerr.PolicyViolation, format, text.Some(overruns)))
		}
	}
	if len(unread) == 0 {
		return nil
	}
	names := slices.Sorted(maps.Keys(unread))
	return []string{fmt.Sprintf("the source's end could not be read once more for %s: %v", text.Some(names), unread[names[0]])}
}
