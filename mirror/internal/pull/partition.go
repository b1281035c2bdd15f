package pull

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/state"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

const (
	notKnown = lifecycle.NotKnown
	// localTimeout bounds one wait for other brokers of ours, after which the partition gives up its worker for a while.
	localTimeout = 5 * time.Second
)

// An addedTopic is what the partitions of one add of a topic share. It never changes.
type addedTopic struct {
	topic    string
	key      state.Key
	addEpoch int64
	sourceID protocol.UUID // The source topic's; zero if it has none.
}

// A partition is one read-only partition for one leader epoch, one add of its topic and one watcher. When any of them ends, it is
// retired, and a new one starts from the stored record.
//
// Others reach it through events: onIntent and retire from the engine, advance from the scheduler, onSourceMetadata from its watcher,
// onFetch from its fetcher, and onChanged from the queue of changes.
//
// A broker may have 100,000, so what few of them need is sparse.
type partition struct {
	// These never change.
	engine  *Engine
	watcher *sourceWatcher
	added   *addedTopic
	lead    *broker.Lead
	index   int32

	// schedule belongs to the scheduler.
	schedule schedule
	// shortSince is since when every comparison has found the source's log to end below ours, or zero. Only the worker uses it.
	shortSince sparse[time.Time]

	// placing is held while the partition joins or leaves a fetcher. onFetch never takes it, since leaving waits for onFetch.
	placing sync.Mutex

	// rest is nil unless the partition rests. It is changed only under mu.
	rest atomic.Pointer[rest]

	mu sync.Mutex
	// record and the fields down to unmendable make up factsLocked, where each is defined. Record is the last that is known to be
	// durable or, before the first write, the one that Resume gave.
	record        lifecycle.Packed
	intent        *lifecycle.Intent // Shared by the topic's partitions.
	gone, fatal   sparse[lifecycle.Cause]
	sourceKnown   bool
	maybeDiverged bool
	unmendable    bool

	loaded   bool // The stored record has been read. No step is taken before.
	unsaved  bool // The stored record may differ from record, as after a write that failed.
	retired  bool // The engine has dropped the partition. Nothing is due any more.
	writable bool // The failover is complete. Nothing is due any more.
	// wantsFetcher says that the watcher is to keep the partition with a fetcher. The worker makes it follow facts.ShouldFetch.
	wantsFetcher bool
	settings     *intent.TopicSettings // Set by the first onIntent.
	// retriable is what the last step or fetch failed with. It is not stored.
	retriable sparse[lifecycle.Cause]
	// mirroringSinceMillis is set if the stored record was already MIRRORING when it was loaded.
	mirroringSinceMillis int64
	fetch                fetchState
	progress             progress
	// headCheckedAt is the log's start when it was last compared with the source's, or notKnown.
	headCheckedAt int64
	changing      sparse[changeState]
	repairing     sparse[repairState]
	marks         markState
	start         sparse[startState]
	doubt         doubtState
	audit         sparse[auditState]
}

func (p *partition) factsLocked() lifecycle.Facts {
	return lifecycle.Facts{
		Record:        p.record.Unpack(),
		Intent:        *p.intent,
		Source:        lifecycle.SourceStatus{Known: p.sourceKnown, Gone: p.gone.get()},
		MaybeDiverged: p.maybeDiverged,
		Fatal:         p.fatal.get(),
		Unmendable:    p.unmendable,
	}
}

// isCurrent reports whether p still stands for its partition of t.
func (p *partition) isCurrent(t *intent.Topic) bool {
	return p.added.addEpoch == t.Entry.AddEpoch && p.lead.Err() == nil
}

// onIntent takes in what was last asked of the topic, and the topic's settings.
func (p *partition) onIntent(asked *lifecycle.Intent, settings *intent.TopicSettings) {
	p.mu.Lock()
	newRequest := asked.Request != p.intent.Request
	p.intent = asked
	if p.settings == nil || p.settings.Retention != settings.Retention {
		p.headCheckedAt = notKnown
	}
	changesCleaning := p.loaded && (settings.Compacted != p.settings.Compacted || settings.DeleteRetention != p.settings.DeleteRetention)
	p.settings = settings
	if changesCleaning {
		p.noteInterruptionLocked()
		p.noticePolicyLocked()
		defer p.engine.scheduler.wake(p)
	}
	if newRequest { // The operator may know of a repair that we have not yet seen.
		p.sourceKnown = false
		p.gone.set(lifecycle.Cause{})
		p.fatal.set(lifecycle.Cause{})
		p.marks.missed = true
		p.rest.Store(nil)
	}
	wrongFetcher := p.fetch.fetcher != nil && p.fetch.fetcher.key.throttled != p.throttledLocked()
	p.mu.Unlock()
	if newRequest {
		p.engine.scheduler.interrupt(p)
	} else if wrongFetcher {
		p.watcher.refreshMetadata(p.added.topic)
	}
}

// retire ends the partition's step, and takes it from its fetcher and its watcher.
func (p *partition) retire() {
	p.mu.Lock()
	p.retired = true
	p.mu.Unlock()
	p.engine.scheduler.interrupt(p)
	p.stopFetching()
	p.watcher.leave(p)
	p.discardNewCopy()
}

// follows reports whether the partition is meant to follow the source.
func (p *partition) follows() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.intent.Goal == lifecycle.Follow
}

// dueIn returns the queue in which p must wait for what is due, or nil if nothing is.
func (p *partition) dueIn() *workQueue {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.dueInLocked()
}

func (p *partition) dueInLocked() *workQueue {
	if p.retired || p.writable || p.changing.get().pending || p.lead.Err() != nil {
		return nil
	}
	local := &p.engine.scheduler.local
	if !p.loaded {
		return local
	}
	f := p.factsLocked()
	step, due := p.nextStepLocked(&f)
	switch {
	case due && step.NeedsSource():
		return &p.watcher.queue
	case due || p.hasLocalChoresLocked(&f):
		return local
	case p.marks.vouching:
		return &p.watcher.queue
	}
	return nil
}

// nextStepLocked is lifecycle.Next, except that a repair, which is due for a long time, lets chores go first.
func (p *partition) nextStepLocked(f *lifecycle.Facts) (lifecycle.Step, bool) {
	step, due := lifecycle.Next(*f)
	if step.Repairs() && (p.hasLocalChoresLocked(f) || p.marks.vouching) {
		return step, false
	}
	return step, due
}

// hasLocalChoresLocked reports whether fetching is to start or stop, the log's start to move, or the record to be saved.
func (p *partition) hasLocalChoresLocked(f *lifecycle.Facts) bool {
	return p.wantsFetcher != f.ShouldFetch() || p.start.get().due > 0 || p.needsSaveLocked(&f.Record)
}

// advance does the one thing that is due, if it belongs in q. Every decision belongs in package lifecycle.
func (p *partition) advance(ctx context.Context, q *workQueue) error {
	p.mu.Lock()
	f := p.factsLocked()
	loaded := p.loaded
	wantsFetcher := p.wantsFetcher
	belongs := p.dueInLocked() == q
	startIsDue := p.start.get().due > 0
	step, due := p.nextStepLocked(&f)
	p.mu.Unlock()
	if !belongs {
		return nil
	}
	switch {
	case !loaded:
		return p.noteOutcome(ctx, p.load(ctx))
	case due && step.Repairs(): // It has a cause of its own, beside that of fetching.
		return p.take(ctx, step, f)
	case due:
		return p.noteOutcome(ctx, p.take(ctx, step, f))
	case !wantsFetcher && f.ShouldFetch():
		p.startFetching()
	case wantsFetcher && !f.ShouldFetch():
		p.stopFetching()
	case q == &p.watcher.queue:
		return p.vouch(ctx)
	case startIsDue:
		return p.moveDueStart()
	default:
		return p.save(ctx, f.Record) // Copying goes on without it, so its failure is no cause.
	}
	return nil
}

// noteOutcome makes a step's error the partition's cause, unless the step was overtaken. It returns err.
func (p *partition) noteOutcome(ctx context.Context, err error) error {
	if ctx.Err() != nil || p.lead.Err() != nil || errors.Is(err, errChangePending) {
		return err
	}
	if err != nil {
		p.engine.log.Debug("a step failed, and is retried", "topic", p.added.topic, "partition", p.index, "error", err)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.retriable.set(causeAfter(p.retriable.get(), err))
	return err
}

// causeAfter returns the cause that follows old after a retriable error, or none after nil.
func causeAfter(old lifecycle.Cause, err error) lifecycle.Cause {
	if err == nil {
		return lifecycle.Cause{}
	}
	kind, advice := remote.Diagnose(err)
	if errors.Is(err, broker.ErrDamaged) { // A comparison reads our log too.
		kind = mirrormsg.CauseLocalError
		advice = "retrying"
	}
	if kind == mirrormsg.CauseDenied { // The same words whichever request was refused, so that it is told once.
		err = errors.New("the source denies access to the topic")
	}
	return old.Renew(kind, err, advice, time.Now())
}

// load reads the stored record and the log's last batch.
func (p *partition) load(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, localTimeout)
	defer cancel()
	stored, err := p.engine.states.ReadOne(ctx, p.added.key, p.index)
	if err != nil {
		return err
	}
	record := lifecycle.Resume(stored, p.added.addEpoch, time.Now().UnixMilli())
	record.Partition = p.index
	var last lifecycle.LastBatch
	if record.State != mirrormsg.Stopping && record.State != mirrormsg.Stopped { // Nothing is fetched after those.
		last, err = readLastBatch(p.lead)
	}
	damaged := errors.Is(err, broker.ErrDamaged) // That must not hold up a failover.
	if err != nil && !damaged {
		return err
	}
	record, settled := record.SettleReplacement(p.lead.FirstEpoch())
	record, reinstated := record.Reinstate(p.lead.FirstEpoch(), time.Now())
	p.mu.Lock()
	defer p.mu.Unlock()
	p.record = record.Pack()
	p.unsaved = settled || reinstated
	p.loaded = true
	p.fetch.last = last
	p.maybeDiverged = damaged // With no last batch to fetch again, only a comparison can confirm the log.
	if record.State == mirrormsg.Mirroring {
		p.mirroringSinceMillis = record.SinceMillis
	}
	p.progress.restore(record)
	p.resetMarksLocked()
	p.restoreDoubtLocked(record)
	return nil
}

func spanOf(lead *broker.Lead) lifecycle.Span {
	start, end := lead.Bounds()
	return lifecycle.Span{Start: start, End: end}
}

// take does a step's actions and records its state. F is a copy of the facts, whose record the actions may amend.
func (p *partition) take(ctx context.Context, step lifecycle.Step, f lifecycle.Facts) error {
	for _, action := range step.Do {
		instead, err := p.perform(ctx, action, &f)
		if err != nil {
			return fmt.Errorf("%s: %w", action, err)
		}
		if instead != nil {
			step = *instead
			break
		}
	}
	if step.Then == mirrormsg.Unknown {
		return nil
	}
	if f.PendingRequest() && f.Intent.Recopy && step.Then == mirrormsg.Mirroring && f.Record.State != mirrormsg.Preparing {
		p.doubtAtRequest()
	}
	if err := p.save(ctx, step.After(f.Record, f.Intent, time.Now().UnixMilli())); err != nil {
		return err
	}
	p.endRepair() // If one is still due in the new state, it begins again.
	if step.Then == mirrormsg.Failed {
		p.engine.log.Error("partition has failed",
			"mirror", p.watcher.mirror, "topic", p.added.topic, "partition", p.index, "cause", step.Because.Message)
	}
	return nil
}

// perform does one action. If it finds that the partition belongs in another state, it returns the step that records that state,
// and the rest of the current step is dropped. An action that waits for other brokers of ours bounds that wait itself.
func (p *partition) perform(ctx context.Context, action lifecycle.Action, f *lifecycle.Facts) (instead *lifecycle.Step, err error) {
	switch action {
	case lifecycle.Align:
		return p.align(ctx, f)
	case lifecycle.CheckDivergence:
		return p.checkDivergence(ctx, f)
	case lifecycle.Repair:
		return p.repair(ctx, f)
	case lifecycle.MakeReceipt:
		err = p.makeReceipt(ctx, f)
	case lifecycle.StopFetching:
		p.stopFetching()
	case lifecycle.LowerReceipt:
		err = p.lowerReceipt(ctx, f)
	case lifecycle.RollBack:
		err = p.rollBack(ctx, &f.Record)
	case lifecycle.Recommit:
		err = Recommit(p.lead, f.Record.Rollback)
	case lifecycle.CommitOffsets:
		err = p.commitKeptOffsets(ctx, f)
	case lifecycle.NoteGroups:
		f.Record.Groups = p.engine.shared.ownedGroups(ctx, intent.Owner(p.watcher.mirror), p.lead.ID())
	case lifecycle.RaiseEpoch:
		err = p.raiseEpoch(f.Record.StopEpoch)
	case lifecycle.AbortTransactions:
		_, err = p.lead.AbortOpenTxns()
	case lifecycle.AwaitReplicas:
		err = p.awaitReplicas(ctx)
	case lifecycle.SyncToDisk:
		err = p.engine.shared.syncLog(ctx, p.lead)
	case lifecycle.ClampOffsets:
		err = p.engine.shared.lowerOffsets(ctx, intent.Owner(p.watcher.mirror), p.lead.ID(), f.Record.Receipt.LastMirroredOffset+1)
	case lifecycle.MakeWritable:
		err = p.makeWritable(f.Record.Receipt)
	default:
		panic(fmt.Sprintf("no code for the action %q", action))
	}
	return nil, err
}

func (p *partition) awaitReplicas(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, localTimeout)
	defer cancel()
	return p.lead.AwaitISR(ctx)
}

// save writes r, with what copying has learned, and makes it the partition's record once it is durable.
func (p *partition) save(ctx context.Context, r lifecycle.Record) error {
	p.mu.Lock()
	r = p.withProgressLocked(r)
	p.mu.Unlock()
	r.Partition = p.index
	r.LeaderEpoch = p.lead.Epoch()
	r.Revision = p.engine.revisions.Add(1)
	ctx, cancel := context.WithTimeout(ctx, localTimeout)
	defer cancel()
	err := p.engine.states.Write(ctx, p.added.key, r)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.unsaved = err != nil
	if err == nil {
		p.record = r.Pack()
	}
	return err
}
