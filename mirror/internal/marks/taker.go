package marks

// This file takes one mark after another, and stores the plan of each.

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/mirror/internal/cluster"
	"github.com/kmirror/kmirror/mirror/internal/consistency"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/retry"
	"github.com/kmirror/kmirror/mirror/internal/stored"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/batch"
)

const (
	// Marks are as far apart as the mirror's fetches wait, within these bounds, and idleFactor times that while nothing waits for them.
	minPeriod  = 50 * time.Millisecond
	maxPeriod  = time.Second
	idleFactor = 5
	// Each partition that reports or is left behind puts the next mark off by reportPause.
	// With more than manyMirrors, idle ones take marks less often, in proportion.
	reportPause   = 20 * time.Microsecond
	manyMirrors   = 100
	maxIdlePeriod = 5 * time.Second
	// storeEndsEvery is how often the plan takes in the ends of partitions that have no transactions.
	storeEndsEvery = 10 * time.Second
	// storeTimeout bounds one attempt to read or write the plan, and with it a failover's wait for the gate.
	storeTimeout = 10 * time.Second
	// listPatience bounds the question which transactions are ongoing. It is not asked again within listEvery.
	listPatience = 2 * time.Second
	listEvery    = 2 * time.Second
)

// A Taker takes one mirror's marks. The methods other than Run are safe for concurrent use.
type Taker struct {
	keeper *Keeper
	mirror string
	client *remote.Client
	hurry  chan struct{} // Holds a token while the next mark is wanted sooner than an idle mirror's.

	// Only Run uses these.
	run              uint64 // See consistency.Call.
	commits, states  follower
	commitsRead      []commitsPartition    // By partition of __consumer_offsets.
	statesRead       [][]consistency.State // By partition of __transaction_state.
	groups           string                // The filter with which commitsRead was begun.
	topics           map[string]bool       // Those that the window has.
	topicsAsOf       topicsKey
	placed           cluster.Placement
	gone             map[string]bool // The topics that the source no longer has, as of the last call.
	sawTransactions  bool
	unmirrored       []string // See header.
	listedAt         time.Time
	storedEndsAt     time.Time
	lastReports      int
	startsAreWaiting bool

	mu     sync.Mutex
	window *consistency.Window // Nil until the stored plan has been read.
	shared shared
}

// A topicsKey changes whenever the topics that a window is to have may.
type topicsKey struct {
	layout uint64
	copies int
}

// NewTaker returns a taker for a mirror that this broker syncs.
func (k *Keeper) NewTaker(mirror string, client *remote.Client) *Taker {
	return &Taker{
		keeper:  k,
		mirror:  mirror,
		client:  client,
		hurry:   make(chan struct{}, 1),
		run:     rand.Uint64(),
		commits: follower{topic: commitsTopic},
		states:  follower{topic: statesTopic},
		shared:  shared{changed: make(chan struct{}), floorAt: time.Now()},
	}
}

// Run takes marks until ctx ends.
func (t *Taker) Run(ctx context.Context) {
	t.keeper.register(t)
	defer t.keeper.unregister(t)
	for failures := 0; ctx.Err() == nil; {
		v, newer := t.keeper.intents.Watch()
		m := v.Mirrors[t.mirror]
		if m == nil || !v.TakesMarks() || len(v.Following(t.mirror)) == 0 { // If all topics are paused, the last plan stands.
			t.commits.stop(nil)
			t.states.stop(nil)
			retry.Wait(ctx, time.Second, newer)
			t.update(func(s *shared) { s.floorAt = time.Now() })
			continue
		}
		began := time.Now()
		err := t.load(ctx)
		if err == nil {
			err = t.takeMark(ctx, m)
		}
		if err != nil {
			t.noteHeld(err)
			sleep.For(ctx, retry.Backoff(failures))
			failures++
			continue
		}
		failures = 0
		t.pause(ctx, began, v, m.Settings)
	}
}

// load starts the window from the stored plan, unless that has been done.
func (t *Taker) load(ctx context.Context) error {
	if t.window != nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	return t.keeper.WithPlan(ctx, t.mirror, func(plan Plan) {
		t.sawTransactions = plan.Transactional()
		t.unmirrored = plan.header.Unmirrored
		t.update(func(s *shared) {
			t.window = consistency.NewWindow(plan.topics)
			s.stored = plan.header
			s.isStored = len(plan.topics) > 0
		})
	})
}

// pause waits from a mark that began at a time until the next is due.
func (t *Taker) pause(ctx context.Context, began time.Time, v *intent.View, s intent.Settings) {
	period := min(max(s.Connection.Limits.MaxWait, minPeriod), maxPeriod)
	idlePeriod := min(min(idleFactor*period, maxPeriod)*time.Duration(1+len(v.Mirrors)/manyMirrors), maxIdlePeriod)
	earliest := time.Now().Add(time.Duration(t.lastReports) * reportPause)
	for {
		var pause time.Duration
		t.update(func(s *shared) {
			switch {
			case s.wantedMark > t.window.Newest():
			case t.window.Busy() || t.startsAreWaiting || s.wantedFloor > s.floor:
				pause = max(period-time.Since(began), time.Until(earliest))
			default:
				pause = max(idlePeriod-time.Since(began), time.Until(earliest))
			}
		})
		if pause <= 0 || !retry.Wait(ctx, pause, t.hurry) {
			return
		}
	}
}

// takeMark fails only if ctx ends or the mirror has nothing left to mark. Until then it goes on with the same mark.
func (t *Taker) takeMark(ctx context.Context, m *intent.Mirror) error {
	t.openFollowers(ctx, m)
	mark := consistency.Mark{Undecided: t.listUndecided(ctx)}
	mark.Began = time.Now()
	t.update(func(s *shared) { s.begun = t.window.Newest() + 1 })
	noteCommits := func(index int32, b batch.Batch) error { return t.commitsRead[index].note(b, m.Settings.Groups) }
	var called callOutcome
	steps := []func() error{
		func() (err error) {
			called, err = t.callLeaders(ctx, mark.Began)
			return err
		},
		func() error { return t.commits.read(ctx, t.client, noteCommits) },
		func() error { return t.states.read(ctx, t.client, t.noteStates) },
	}
	for _, step := range steps {
		if err := t.persist(ctx, step); err != nil {
			return err
		}
	}
	mark.Reports = called.reports
	plan := sync.OnceValue(func() *newPlan { return t.addMark(mark, called) })
	return t.persist(ctx, func() error {
		return t.keeper.underGate(ctx, t.mirror, func() error { return t.store(ctx, plan()) })
	})
}

// persist repeats a step of a mark until it succeeds.
func (t *Taker) persist(ctx context.Context, step func() error) error {
	for failures := 0; ; failures++ {
		err := step()
		if err == nil || errors.Is(err, errNoTopics) {
			return err
		}
		t.noteHeld(err)
		if !sleep.For(ctx, retry.Backoff(failures)) {
			return ctx.Err()
		}
	}
}

// openFollowers begins to follow each internal topic that is of use and can be read.
func (t *Taker) openFollowers(ctx context.Context, m *intent.Mirror) {
	s := m.Settings
	following := t.keeper.intents.View().Following(t.mirror)
	hasIDs := len(following) > 0 && following[0].Entry.SourceTopicID != protocol.UUID{}
	if groups := m.GroupFilterText(); groups != t.groups {
		t.groups = groups
		t.commits.stop(nil)
	}
	if len(s.Groups.Include) > 0 && t.commits.open(ctx, t.client, s, hasIDs) {
		t.commitsRead = make([]commitsPartition, t.commits.tail.Partitions())
		t.update(func(s *shared) {
			t.window.FollowCommits(true)
			s.unstored = s.unstored || s.floor > 0 && s.stored.Summary.Exact
		})
	}
	if t.sawTransactions && t.states.open(ctx, t.client, s, hasIDs) {
		t.statesRead = make([][]consistency.State, t.states.tail.Partitions())
		t.update(func(*shared) { t.window.FollowStates(true) })
	}
}

func (t *Taker) noteStates(index int32, b batch.Batch) error {
	states, err := parseAll(b, parseState)
	t.statesRead[index] = append(t.statesRead[index], states...)
	return err
}

// listUndecided asks the source which transactions are ongoing, if one holds the floor and __transaction_state does not tell.
func (t *Taker) listUndecided(ctx context.Context) map[int64]bool {
	var wanted bool
	t.update(func(*shared) { wanted = t.window.HasIdlePiece() })
	if !wanted || time.Since(t.listedAt) < listEvery {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, listPatience)
	defer cancel()
	defer func() { t.listedAt = time.Now() }()
	return t.client.OngoingProducers(ctx)
}

// A newPlan is one that is yet to be stored.
type newPlan struct {
	header      header
	floor, kept int64
	parts       map[string][]byte // Those that have changed.
}

// addMark gives the window a mark that is complete. It returns the plan, if there is a new one.
func (t *Taker) addMark(mark consistency.Mark, called callOutcome) (plan *newPlan) {
	if t.commits.tail != nil {
		for i := range t.commitsRead {
			mark.Commits = append(mark.Commits, t.commitsRead[i].take(int32(i), t.topics))
		}
	}
	if t.states.tail != nil {
		mark.States = slices.Concat(t.statesRead...)
		clear(t.statesRead)
	}
	t.unmirrored = noteUnmirrored(t.unmirrored, mark.States, t.holds())
	t.lastReports = len(mark.Reports)
	for _, indexes := range called.left {
		t.lastReports += len(indexes)
	}
	t.startsAreWaiting = called.startsAreWaiting
	olderFlow := false
	for _, r := range mark.Reports {
		t.sawTransactions = t.sawTransactions || r.Transactional
		olderFlow = olderFlow || slices.ContainsFunc(r.Pieces, func(p consistency.Piece) bool { return p.Commits() && p.Marker.Epoch == p.Epoch })
	}
	t.update(func(s *shared) {
		w := t.window
		// The source may be dying, and the last plan is then better than one that is made without an internal topic.
		hasLostTopic := w.FollowsCommits() && t.commits.tail == nil || w.FollowsStates() && t.states.tail == nil
		if t.commits.tail == nil {
			w.FollowCommits(false)
		}
		if t.states.tail == nil {
			w.FollowStates(false)
		}
		for p := range called.leftPartitions() {
			w.Leave(p)
		}
		w.Add(mark)
		t.followWindow()
		s.noteMark(called, t.commits.whyNot, t.states.whyNot, olderFlow)
		if hasLostTopic {
			s.unstored = true
			return
		}
		plan = t.planLocked(s)
	})
	return plan
}

// holds returns what tells whether a topic is the mirror's now, or has failed over from it.
func (t *Taker) holds() func(topic string) bool {
	v := t.keeper.intents.View()
	return func(topic string) bool { return v.Topics[topic] != nil && v.Topics[topic].Entry.Mirror == t.mirror }
}

// followWindow stops the followers that the window has given up, because it had grown too large.
func (t *Taker) followWindow() {
	if t.commits.tail != nil && !t.window.FollowsCommits() {
		t.commits.stop(remote.ErrTailBroken)
	}
	if t.states.tail != nil && !t.window.FollowsStates() {
		t.states.stop(remote.ErrTailBroken)
	}
}

func (t *Taker) planLocked(s *shared) *newPlan {
	w := t.window
	summary, made := w.Plan()
	if !made {
		if !w.Transactional() {
			s.kept = w.Kept()
		}
		s.planned = w.Newest()
		return nil
	}
	s.unstored = true
	plan := &newPlan{header: s.stored, floor: w.Floor(), kept: w.Kept(), parts: map[string][]byte{}}
	summary.Components = joinComponents(slices.Concat(s.stored.Summary.Components, summary.Components), t.holds())
	plan.header.Summary = summary
	plan.header.Unmirrored = t.unmirrored
	all := time.Since(t.storedEndsAt) >= storeEndsEvery
	if all {
		t.storedEndsAt = time.Now()
	}
	for name, part := range w.TakeChanges(all) {
		plan.parts[name] = nil
		if part != nil {
			plan.parts[name] = stored.Encode(*part)
		}
	}
	if len(plan.parts) > 0 || !slices.Equal(stored.Encode(plan.header), stored.Encode(s.stored)) {
		plan.header.Serial++
		plan.header.KeptMillis = max(plan.header.KeptMillis, w.Began(w.Kept()).UnixMilli())
		plan.parts[headerPart] = stored.Encode(plan.header)
	}
	return plan
}

// store makes a plan durable, and only then lets its floor have effect. The plan may be nil.
func (t *Taker) store(ctx context.Context, plan *newPlan) error {
	if plan == nil {
		return nil
	}
	if len(plan.parts) > 0 {
		ctx, cancel := context.WithTimeout(ctx, storeTimeout)
		defer cancel()
		if err := t.keeper.states.WritePlan(ctx, t.mirror, plan.parts); err != nil {
			return fmt.Errorf("the plan cannot be stored: %w", err)
		}
	}
	t.update(func(s *shared) { s.noteStored(plan, t.window) })
	return nil
}
