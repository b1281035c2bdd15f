package mirror_test

// This file plays whole life cycles between two clusters, in an order that a seed picks. The steps of applications are in
// model_steps_test.go, and what must hold after each step is in model_check_test.go.
//
// A seed fixes the choices and not the timing, so a failure may need -count to come again:
//
//	go test ./mirror -run 'TestModel/seed_17$' -model-seeds 18 -count 5

import (
	"flag"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/mirror/internal/rig"
)

var (
	modelSeeds    = flag.Int("model-seeds", 3, "the seeds that TestModel tries")
	modelSteps    = flag.Int("model-steps", 40, "the steps of each seed of TestModel")
	modelPatience = flag.Duration("model-patience", 90*time.Second, "how long TestModel waits for anything")
	modelLogs     = flag.Bool("model-logs", false, "show the brokers' logs in TestModel")
)

// modelTopics selects every topic of a model.
var modelTopics = []string{"m-.*"}

// A model is two clusters, each with a mirror "dr" of the other, and what their applications have been promised.
type model struct {
	*rand.Rand
	t                *testing.T
	primary, standby *node
	names            map[*node]string
	steps            []string // Those taken so far.

	// detached is set from a drill, a failover or a promotion until the standby's topics are added again. It excludes paused.
	detached bool
	paused   bool
	linkCut  bool

	serial int // Makes each value, topic and principal unique.
	owed   []*owedRecord
	// ownOffsets are those that a client has committed on a cluster, and that none has deleted there since.
	ownOffsets map[*node]map[string]bool
	// unshared are the standby's grants that it made as the primary, and had not passed on when it was failed over from.
	unshared []string
	// firstSyncs has, for each kind of sync, when the first round ended that was seen since the primary was last read.
	firstSyncs map[string]int64
}

// A modelStep is taken with a chance in proportion to its weight, while it is possible.
type modelStep struct {
	weight   int
	possible bool
	take     func()
}

func TestModel(t *testing.T) {
	t.Parallel()
	for seed := range uint64(*modelSeeds) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			m := startModel(t, seed)
			for range *modelSteps {
				m.step()
				m.check()
			}
			m.mend()
		})
	}
}

func startModel(t *testing.T, seed uint64) *model {
	m := &model{Rand: rand.New(rand.NewPCG(seed, 0)), t: t, firstSyncs: map[string]int64{}}
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("the steps of seed %d:\n%s", seed, strings.Join(m.steps, "\n"))
		}
	})
	brokers := [][2]int{{1, 1}, {1, 3}, {1, 1}, {3, 1}}[seed%4]
	m.primary = startModelNode(t, brokers[0])
	m.standby = startModelNode(t, brokers[1])
	m.names = map[*node]string{m.primary: "A", m.standby: "B"}
	m.ownOffsets = map[*node]map[string]bool{m.primary: {}, m.standby: {}}
	m.note("A has %d broker(s), and B has %d", brokers[0], brokers[1])
	m.primary.Mirror(t, "dr", m.standby.addrs)
	m.standby.Mirror(t, "dr", m.primary.addrs)
	for _, kind := range topicKinds {
		m.write(m.primary, m.createTopic(kind, 1))
	}
	m.commit(m.primary)
	m.grant()
	m.rejoin()
	m.leaveAlone()
	return m
}

func startModelNode(t *testing.T, brokers int) *node {
	o := rig.Options{Brokers: brokers, Settings: settings(
		"authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer",
		"super.users=User:ANONYMOUS",
		"auto.create.topics.enable=false",
		fmt.Sprint("default.replication.factor=", brokers),
		"log.cleaner.backoff.ms=20",
		"log.retention.check.interval.ms=20",
		"mirror.metadata.refresh.interval.ms=50",
	)}
	if !*modelLogs {
		o.Logger = slog.New(slog.DiscardHandler)
	}
	c := rig.Start(t, o)
	return &node{c, connect(t, c.Addrs())}
}

// note adds a line to the steps that a failure prints.
func (m *model) note(format string, args ...any) {
	line := fmt.Sprintf(format, args...)
	m.steps = append(m.steps, time.Now().Format("15:04:05.000 ")+line)
	if *modelLogs {
		m.t.Log(line)
	}
}

// following reports whether nothing keeps the standby from the primary.
func (m *model) following() bool { return !m.detached && !m.paused && !m.linkCut }

func (m *model) step() {
	steps := slices.DeleteFunc([]modelStep{
		{8, true, func() { m.write(m.primary, m.pickPartition(m.primary, "")) }},
		{2, true, func() { m.deleteKey(m.primary) }},
		{2, true, func() { m.deleteKeyForGood(m.primary) }},
		{4, !m.following(), func() { m.deleteKeyForGood(m.primary) }},
		{2, true, func() { m.outgrowRetention(m.primary) }},
		{2, true, func() { m.trim(m.primary) }},
		{1, true, func() { m.createTopic(topicKinds[m.IntN(len(topicKinds))], 1+m.Int32N(2)) }},
		{1, true, m.addPartition},
		{3, true, func() { m.commit(m.primary) }},
		{2, true, m.deleteGroup},
		{2, true, m.grant},
		{2, true, m.revoke},

		// Applications that use the standby, in a drill or because they have not heard of the failover.
		{3, m.detached, func() { m.write(m.standby, m.pickPartition(m.standby, "")) }},
		{2, m.detached, func() { m.deleteKeyForGood(m.standby) }},
		{2, m.detached, func() { m.outgrowRetention(m.standby) }},
		{3, m.detached, func() { m.trim(m.standby) }},
		{1, m.detached, func() { m.commit(m.standby) }},

		{3, true, m.restart},
		{3, !m.linkCut && !m.detached, m.cutLink},
		{6, m.linkCut, m.healLink},
		{2, !m.paused && !m.detached, m.pause},
		{6, m.paused && !m.linkCut, m.resume},
		{2, !m.detached, m.drill},
		{3, !m.detached, m.failOver},
		{2, !m.detached, m.promote},
		{10, m.detached, m.rejoin},
	}, func(s modelStep) bool { return !s.possible })
	var choices []func()
	for _, s := range steps {
		choices = append(choices, slices.Repeat([]func(){s.take}, s.weight)...)
	}
	choices[m.IntN(len(choices))]()
}

// mend ends whatever keeps the standby from the primary, and checks what comes of that.
func (m *model) mend() {
	m.healLink()
	if m.paused {
		m.resume()
	}
	if m.detached {
		m.rejoin()
	}
	m.leaveAlone()
	m.checkNothingIsGone()
}

// restart restarts one broker. Only a copy loses power, since a primary of one broker may lose writes that way.
func (m *model) restart() {
	n := []*node{m.primary, m.standby}[m.IntN(2)]
	id := n.IDs()[m.IntN(len(n.IDs()))]
	how := m.IntN(3)
	kept := m.Uint64()
	switch {
	case how == 0:
		m.note("stop and start broker %d of %s", id, m.names[n])
		ok(m.t, n.Stop(id))
	case how == 1 && n == m.standby && !m.detached:
		m.note("cut the power of broker %d of %s", id, m.names[n])
		ok(m.t, n.CutPower(id, kept))
	default:
		m.note("kill and start broker %d of %s", id, m.names[n])
		ok(m.t, n.Kill(id))
	}
	ok(m.t, n.Restart(id))
}

func (m *model) cutLink() {
	m.note("cut the link")
	m.standby.CutLink(m.primary.addrs...)
	m.linkCut = true
}

func (m *model) healLink() {
	if m.linkCut {
		m.note("heal the link")
	}
	m.standby.HealLinks()
	m.linkCut = false
}

func (m *model) pause() {
	m.note("pause")
	must(m.standby.Admin.Pause(m.t.Context(), "dr", modelTopics, admin.PauseOptions{Timeout: *modelPatience}))(m.t)
	m.paused = true
}

func (m *model) resume() {
	m.note("resume")
	must(m.standby.Admin.Resume(m.t.Context(), "dr", modelTopics, admin.ResumeOptions{Timeout: *modelPatience}))(m.t)
	m.paused = false
}

func (m *model) drill() {
	m.note("drill on %s", m.names[m.standby])
	m.detach()
}

// detach removes all topics from the standby's mirror, and returns the warnings. A topic that is discovered meanwhile is removed too.
func (m *model) detach() (warnings string) {
	m.until("all topics are removed", func() error {
		result := must(m.standby.Admin.Remove(m.t.Context(), "dr", modelTopics, admin.RemoveOptions{Timeout: *modelPatience}))(m.t)
		warnings += strings.Join(result.Warnings, "\n")
		return m.stillMirrored()
	})
	m.healLink()
	m.detached = true
	m.paused = false
	return warnings
}

// stillMirrored returns an error if the standby's mirror has a topic that has not stopped.
func (m *model) stillMirrored() error {
	mirrors, err := m.standby.Admin.List(m.t.Context())
	if err == nil && mirrors[0].Topics > 0 {
		return fmt.Errorf("%d topic(s) are still mirrored", mirrors[0].Topics)
	}
	return err
}

func (m *model) failOver() {
	m.note("fail over to %s", m.names[m.standby])
	if warnings := m.detach(); warnings != "" {
		m.note("it warns: %s", warnings)
	}
	m.swap()
}

// promote may be refused, but if it is not, the standby has all that the primary has.
func (m *model) promote() {
	m.note("promote %s", m.names[m.standby])
	o := admin.PromoteOptions{QuietPeriod: 20 * time.Millisecond, Timeout: *modelPatience}
	if !m.following() {
		o.DryRun = true
		o.Timeout = 200 * time.Millisecond
	}
	_, err := m.standby.Admin.Promote(m.t.Context(), "dr", modelTopics, o)
	if err != nil || o.DryRun {
		m.note("it is not promoted: %v", err)
		return
	}
	ok(m.t, m.stillMirrored())
	m.detached = true
	m.checkSame(m.view(m.primary).withoutRetained(), func() view { return m.view(m.standby).withoutRetained() })
	m.swap()
}

// swap makes the standby, which has been detached, the primary.
func (m *model) swap() {
	m.primary, m.standby = m.standby, m.primary
	ends := map[partitionID]int64{}
	for _, p := range m.partitions(m.primary) {
		ends[p] = m.readLog(m.primary, p).end
	}
	for _, r := range m.owed {
		if r.place == onPrimary && r.offset >= ends[r.partition] {
			r.place = onStandby
		}
	}
	shared := m.grants(m.primary)
	m.unshared = slices.DeleteFunc(m.grants(m.standby), func(grant string) bool { return slices.Contains(shared, grant) })
}

// rejoin ends a drill, or fails back.
func (m *model) rejoin() {
	m.note("%s stands by again", m.names[m.standby])
	theirs := m.partitionCounts(m.primary)
	for topic, count := range m.partitionCounts(m.standby) {
		if theirs[topic] > 0 && theirs[topic] < count { // As --add asks.
			m.growTopic(topic, count)
		}
	}
	m.until("the topics are added", func() error {
		return errOf(m.standby.Admin.Add(m.t.Context(), "dr", modelTopics, admin.AddOptions{Truncate: true, Timeout: *modelPatience}))
	})
	m.standby.alter("mirror.topics.include=" + modelTopics[0])
	m.detached = false
	for _, r := range m.owed {
		if r.place == onStandby && theirs[r.partition.topic] > 0 {
			r.place = inTruncated
		}
	}
}

// until repeats try until it succeeds.
func (m *model) until(what string, try func() error) {
	m.t.Helper()
	deadline := time.Now().Add(*modelPatience)
	for err := try(); err != nil; err = try() {
		if time.Now().After(deadline) {
			m.t.Fatalf("gave up waiting until %s: %v", what, err)
		}
		time.Sleep(15 * time.Millisecond)
	}
}
