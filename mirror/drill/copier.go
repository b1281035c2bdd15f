package drill

// This file copies up to one cut after another, and fails over at the last. The standby goes on compacting and deleting meanwhile,
// so a cut from before a long copy may no longer be there to read, while one from before a short copy is.

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/mirror/internal/consistency"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/pull"
	"github.com/kmirror/kmirror/mirror/internal/text"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

const (
	// maxRounds bounds the cuts that a drill copies up to.
	maxRounds = 8
	// staleAfter is how long a round may take and still be the last, unless the rounds have stopped getting shorter.
	staleAfter = 5 * time.Second
	// partitionsAtOnce lets lookups share requests. Reads have a lower bound of their own.
	partitionsAtOnce = 256
	// maxNamed bounds the names in one finding.
	maxNamed = 100
)

type partitionName struct {
	topic string
	index int32
}

func (n partitionName) String() string { return fmt.Sprint(n.topic, "-", n.index) }

// A copier fills a drill's node. It is for one goroutine, but for its counters.
type copier struct {
	host *broker.Host
	from *standby
	cfg  Config

	partitions map[partitionName]*partition
	groups     map[string]bool // Those that have been given offsets.
	findings   []string

	offsetsDone, offsetsTotal, bytes atomic.Int64
}

func newCopier(host *broker.Host, from *standby, cfg Config) *copier {
	return &copier{host: host, from: from, cfg: cfg, partitions: map[partitionName]*partition{}, groups: map[string]bool{}}
}

func (c *copier) find(format string, args ...any) {
	c.findings = append(c.findings, fmt.Sprintf(format, args...))
}

// copyUntilCut returns the cut up to which every log has been copied.
func (c *copier) copyUntilCut(ctx context.Context) (cut, error) {
	defer c.showProgress(ctx)()
	var last time.Duration
	for round := 1; ; round++ {
		at, err := c.from.takeCut(ctx)
		if err == nil {
			err = c.createTopics(ctx, at)
		}
		if err != nil {
			return at, err
		}
		partitions := c.aimAt(at)
		if err := each(ctx, partitions, (*partition).copyToOutline); err != nil {
			return at, err
		}
		var inexact []string
		for _, p := range partitions {
			if p.inexact != "" {
				inexact = append(inexact, fmt.Sprintf("%s (%s)", p.name, p.inexact))
			}
		}
		took := time.Since(at.at)
		fresh := took < staleAfter || round > 1 && took > last/2
		if len(inexact) == 0 && fresh {
			return at, nil
		}
		if round == maxRounds {
			if len(inexact) > 0 {
				c.find("%d partition(s) may not hold just what a failover would leave: %s", len(inexact), text.Some(inexact))
			}
			return at, nil
		}
		last = took
	}
}

// aimAt gives each partition of a cut its outline, and returns them.
func (c *copier) aimAt(at cut) (partitions []*partition) {
	image := c.host.Image()
	for _, t := range at.topics {
		ours := image.Topics[t.Topic]
		compacted := intent.ParseTopicSettings(c.host.TopicSettings(ours)).Compacted
		for _, outline := range t.Outlines {
			name := partitionName{t.Topic, outline.Partition}
			if c.partitions[name] == nil {
				c.partitions[name] = &partition{copier: c, name: name, topicID: ours.ID, compacted: compacted, outline: outline}
			}
			c.partitions[name].aimAt(outline)
			partitions = append(partitions, c.partitions[name])
		}
	}
	return partitions
}

// each stops at the first error.
func each(ctx context.Context, partitions []*partition, do func(*partition, context.Context) error) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(partitionsAtOnce)
	for _, p := range partitions {
		group.Go(func() error {
			if err := do(p, ctx); err != nil {
				return fmt.Errorf("%s: %w", p.name, err)
			}
			return nil
		})
	}
	return group.Wait()
}

// showProgress does so until stop is called.
func (c *copier) showProgress(ctx context.Context) (stop func()) {
	if c.cfg.Progress == nil {
		return func() {}
	}
	show := func() {
		done := c.offsetsDone.Load()
		c.cfg.Progress(Progress{Done: done, Total: max(done, c.offsetsTotal.Load()), Bytes: c.bytes.Load()})
	}
	ctx, cancel := context.WithCancel(ctx)
	var showing sync.WaitGroup
	showing.Go(func() {
		for sleep.For(ctx, time.Second) {
			show()
		}
	})
	return func() {
		cancel()
		showing.Wait()
		show()
	}
}

// failOver does to the logs, which end at a cut, what the standby would, and makes them writable.
func (c *copier) failOver(ctx context.Context, at cut) error {
	var partitions []*partition
	var changes []metadata.Change
	for _, t := range at.topics {
		for _, outline := range t.Outlines {
			partitions = append(partitions, c.partitions[partitionName{t.Topic, outline.Partition}])
		}
		changes = append(changes, metadata.Change{AlterTopic: &metadata.AlterTopic{Name: t.Topic, Owner: owner, ReadOnly: readOnly(true)}})
	}
	if err := errors.Join(each(ctx, partitions, (*partition).endTransactions), c.commitOffsets(ctx, at)); err != nil {
		return err
	}
	if err := c.change(ctx, "make the topics writable", changes); err != nil {
		return err
	}
	return each(ctx, partitions, (*partition).makeWritable)
}

func (p *partition) endTransactions(ctx context.Context) error {
	lead, err := p.lead()
	if err != nil {
		return err
	}
	if err := pull.Recommit(lead, rollbackOf(p.outline)); err != nil {
		return err
	}
	if _, err := lead.AbortOpenTxns(); err != nil {
		return err
	}
	return lead.AwaitISR(ctx)
}

func rollbackOf(o mirrormsg.Outline) consistency.Rollback {
	rollback := consistency.Rollback{Offset: o.EndOffset, End: o.NextOffset}
	for _, c := range o.Commits {
		commit := consistency.Commit{Producer: c.ProducerID, Epoch: c.ProducerEpoch, CoordinatorEpoch: c.CoordinatorEpoch}
		rollback.Commits = append(rollback.Commits, commit)
	}
	return rollback
}

func (p *partition) makeWritable(ctx context.Context) error {
	lead, err := p.lead()
	if err != nil {
		return err
	}
	grace := metadata.RetentionGrace{EndOffset: p.outline.EndOffset, Millis: p.outline.OutageMillis}
	return p.copier.host.Change(ctx, lead.WritableChange(grace))[0]
}
