package pull

// This file compares a log in full with the source's, when it is in doubt or verify asks, and has it repaired if it differs.
// An audit only reads, so it runs beside the partition's steps and its fetching.

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/logmatch"
	"github.com/kmirror/kmirror/mirror/internal/retry"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

const (
	// auditPoll spaces the looks at the partitions that wait for an audit.
	auditPoll = 50 * time.Millisecond
	// maxAuditRecords bounds the memory of one audit, to about 100 MB.
	maxAuditRecords = 1 << 20
)

// An auditState is guarded by partition.mu.
type auditState struct {
	running bool
	// asked counts verify's requests, and answered is what it was when the last audit that has ended began. answered <= asked.
	asked, answered int64
	// found and err are that audit's outcome.
	found logmatch.Audited
	err   error
	// failures counts the audits in a row that could not finish. The next begins no sooner than notBefore.
	failures  int
	notBefore time.Time
}

// An auditQueue has the partitions that may be due for an audit. Its lock is taken last.
type auditQueue struct {
	woken chan struct{}

	mu      sync.Mutex
	waiting map[*partition]bool
}

func newAuditQueue() *auditQueue {
	return &auditQueue{woken: make(chan struct{}, 1), waiting: map[*partition]bool{}}
}

func (q *auditQueue) add(p *partition) {
	q.mu.Lock()
	q.waiting[p] = true
	q.mu.Unlock()
	q.wake()
}

func (q *auditQueue) wake() {
	select {
	case q.woken <- struct{}{}:
	default:
	}
}

func (q *auditQueue) remove(p *partition) {
	q.mu.Lock()
	defer q.mu.Unlock()
	delete(q.waiting, p)
}

func (q *auditQueue) list() []*partition {
	q.mu.Lock()
	defer q.mu.Unlock()
	return slices.Collect(maps.Keys(q.waiting))
}

// run starts the audits that are due, until ctx ends.
func (q *auditQueue) run(ctx context.Context) {
	var running sync.WaitGroup
	defer running.Wait()
	for pause := time.Hour; retry.Wait(ctx, pause, q.woken); {
		pause = time.Hour
		for _, p := range q.list() {
			pause = auditPoll
			if audit := p.beginAudit(); audit != nil {
				running.Go(func() {
					audit(ctx)
					q.wake()
				})
			}
		}
	}
}

// mayAuditLocked reports whether the log is a copy that is not yet known to differ.
func (p *partition) mayAuditLocked() bool {
	r := p.record.Unpack()
	isCopy := r.Aligned && (r.State == mirrormsg.Mirroring || r.State == mirrormsg.Paused) && p.intent.Goal != lifecycle.Stop
	return isCopy && !p.retired && !r.NeedsRepair() && !p.progress.stale.get().IsSet()
}

// beginAudit returns the audit to run, if one is due and has its turn.
func (p *partition) beginAudit() func(context.Context) {
	p.mu.Lock()
	defer p.mu.Unlock()
	asked := p.audit.get().asked
	raised := p.doubt.raised
	wanted := asked > p.audit.get().answered
	if p.retired || !wanted && p.doubt.sinceMillis == 0 {
		p.engine.audits.remove(p)
		return nil
	}
	due := wanted || p.fetch.flowing && !p.doubtsGapsLocked() && time.Now().After(p.audit.get().notBefore)
	if !due || p.audit.get().running || !p.mayAuditLocked() || !p.watcher.audits.TryAcquire(1) {
		return nil
	}
	p.audit.edit().running = true
	return func(ctx context.Context) {
		defer p.watcher.audits.Release(1)
		found, compacted, err := p.compareInFull(ctx)
		p.endAudit(asked, raised, found, compacted, errors.Join(err, p.lead.Err()))
		p.engine.scheduler.wake(p)
	}
}

// endAudit takes in the outcome of an audit. Asked and raised are the counts when it began.
func (p *partition) endAudit(asked, raised int64, found logmatch.Audited, compacted bool, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := time.Now()
	a := p.audit.edit()
	*a = auditState{asked: a.asked, answered: asked, found: found, err: err, failures: a.failures + 1}
	if err != nil {
		a.notBefore = now.Add(100 * time.Millisecond << min(a.failures, 9))
		return
	}
	a.failures = 0
	why := fmt.Sprintf("at offset %d %s", found.Next, found.Problem)
	switch {
	case found.Problem == "" && raised == p.doubt.raised:
		p.doubt.sinceMillis = 0
		p.doubt.recopy = false
	case found.Problem == "" || !p.mayAuditLocked():
	case found.OneSided || p.doubt.recopy:
		p.progress.stale.set(lifecycle.Differs(compacted, why, now))
	default: // Nobody can tell which cluster is right.
		p.fatal.set(lifecycle.RecordDiffers(why, now))
		a.notBefore = now.Add(time.Second)
	}
}

// compareInFull returns the first difference, and whether it went by the rules for a compacted topic.
func (p *partition) compareInFull(ctx context.Context) (found logmatch.Audited, compacted bool, err error) {
	p.mu.Lock()
	compacted = p.settings.Compacted
	pacer := p.engine.meters.NewPacer(p.watcher.mirror, p.throttledLocked())
	p.mu.Unlock()
	defer pacer.Close()
	open := func(ctx context.Context) (local, source logmatch.Log, err error) {
		span := spanOf(p.lead)
		leader, offsets, err := p.watcher.client.Locate(ctx, p.added.topic, p.added.sourceID, p.index)
		local = logmatch.Log{Start: span.Start, End: span.End, Read: p.readToAudit}
		return local, pacer.Paced(p.watcher.client.Log(leader, offsets)), err
	}
	if !compacted { // The policy here may be out of date, or not synced.
		if compacted, err = intent.IsCompactedOnSource(ctx, p.watcher.client, p.engine.host.TopicSchema(), p.added.topic); err != nil {
			return found, false, err
		}
	}
	if compacted {
		stray, err := logmatch.CompareTables(ctx, open, maxAuditRecords)
		if stray != nil {
			found = logmatch.Audited{Next: stray.Offset, Problem: stray.Problem(), OneSided: true}
		}
		return found, true, err
	}
	local, source, err := open(ctx)
	found.Next = max(local.Start, source.Start)
	for end := min(local.End, source.End); err == nil && found.Problem == "" && found.Next < end; {
		found, err = logmatch.Audit(ctx, local, source, found.Next, end, newCopyReadBytes, false)
	}
	return found, false, err
}

// readToAudit ends an audit that is of no more use.
func (p *partition) readToAudit(_ context.Context, offset int64, maxBytes int) ([]byte, error) {
	p.mu.Lock()
	useful := p.mayAuditLocked()
	p.mu.Unlock()
	if !useful {
		return nil, errors.New("the partition has changed its state meanwhile")
	}
	return p.lead.ReadBatches(offset, maxBytes)
}

// Audit answers a request for the audit of a partition that this broker leads, and begins one for a ticket that is not its own.
func (e *Engine) Audit(t *intent.Topic, index int32, ticket lifecycle.AuditTicket) (lifecycle.AuditAnswer, error) {
	driven := e.partitionsOf(t.Name)
	if index < 0 || int(index) >= len(driven) || driven[index] == nil || !driven[index].isCurrent(t) {
		return lifecycle.AuditAnswer{}, protocol.Errorf(kerr.NotLeaderForPartition, "broker %d has not taken it up", e.host.ID())
	}
	return driven[index].answerAudit(ticket)
}

func (p *partition) answerAudit(ticket lifecycle.AuditTicket) (lifecycle.AuditAnswer, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	ours := ticket.LeaderEpoch == p.lead.Epoch() && ticket.Number > 0 && ticket.Number <= p.audit.get().asked
	switch {
	case ours && ticket.Number <= p.audit.get().answered:
		return lifecycle.AuditAnswer{Done: true, Offset: p.audit.get().found.Next, Problem: p.audit.get().found.Problem}, p.audit.get().err
	case p.loaded && !p.mayAuditLocked():
		return lifecycle.AuditAnswer{Done: true, Offset: notKnown, Problem: p.whyNoAuditLocked()}, nil
	case !ours:
		p.audit.edit().asked++
		ticket = lifecycle.AuditTicket{LeaderEpoch: p.lead.Epoch(), Number: p.audit.get().asked}
		p.engine.audits.add(p)
	}
	return lifecycle.AuditAnswer{Ticket: ticket}, nil
}

// whyNoAuditLocked is for a partition that may not be audited.
func (p *partition) whyNoAuditLocked() string {
	r := p.record.Unpack()
	if p.progress.stale.get().IsSet() {
		r = r.WithCause(p.progress.stale.get())
	}
	if i := slices.IndexFunc(r.Causes, func(c lifecycle.Cause) bool { return lifecycle.NeedsRepair(c.Kind) }); i >= 0 {
		return r.Causes[i].Message
	}
	return fmt.Sprintf("one side lacks records of the other's, and while it is %v nothing shows that compaction explains that", r.State)
}
