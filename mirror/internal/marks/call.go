package marks

// This file calls the leaders for a mark, and decides which partitions it waits for.

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/kmirror/kmirror/mirror/internal/cluster"
	"github.com/kmirror/kmirror/mirror/internal/consistency"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/text"
)

// callTimeout bounds one call, beyond a poll of the source.
const callTimeout = 5 * time.Second

var errNoTopics = errors.New("no topic follows the source")

// A callOutcome is the leaders' part of a mark.
type callOutcome struct {
	reports []consistency.Report
	// left, by topic, have not reached the mark, and are not waited for. Excused are those that were covered, and have lagged too long.
	left             map[string][]int32
	excused          []consistency.Partition
	startsAreWaiting bool
}

func (o callOutcome) leftPartitions() iter.Seq[consistency.Partition] {
	return func(yield func(consistency.Partition) bool) {
		for topic, indexes := range o.left {
			for _, index := range indexes {
				if !yield(consistency.Partition{Topic: topic, Index: index}) {
					return
				}
			}
		}
	}
}

// A behindError says which partitions a mark waits for.
type behindError struct {
	partitions    []consistency.Partition
	transactional bool // Some of them have had transactions, and are waited for without limit.
}

func (e behindError) Error() string {
	return fmt.Sprintf("%s lag(s) behind the source, or cannot be reached", namesOf(e.partitions))
}

func namesOf(partitions []consistency.Partition) string {
	partitions = slices.SortedFunc(slices.Values(partitions), consistency.Partition.Compare)
	var names []string
	for _, p := range partitions[:min(len(partitions), text.Most+1)] {
		names = append(names, fmt.Sprint(p.Topic, "-", p.Index))
	}
	return text.Some(names)
}

// callLeaders makes one attempt at the mark that began at a time. Leaders keep their answers, so it can be repeated.
func (t *Taker) callLeaders(ctx context.Context, began time.Time) (callOutcome, error) {
	v := t.keeper.intents.View()
	m := v.Mirrors[t.mirror]
	if m == nil || len(v.Following(t.mirror)) == 0 {
		t.run = rand.Uint64() // The reports of this mark are lost.
		return callOutcome{}, errNoTopics
	}
	call := consistency.Call{Mirror: t.mirror, Run: t.run, Layout: v.Layout(t.mirror)}
	t.update(func(s *shared) {
		t.setTopicsLocked(v, s)
		call.Mark = s.begun
		call.Floor = s.floor
		call.Kept = s.kept
		call.KeptMillis = s.stored.KeptMillis
	})
	bounded, cancel := context.WithTimeout(ctx, m.Settings.Connection.Limits.MaxWait+callTimeout)
	defer cancel()
	if t.placed.Index != v.Image.Index {
		t.placed = cluster.PlacementOf(v, t.mirror)
	}
	answer := t.keeper.cluster.CallMark(bounded, t.placed, call)
	if t.keeper.intents.View().Layout(t.mirror) != call.Layout {
		return callOutcome{}, errors.New("partitions or their leaders keep changing")
	}
	if !maps.Equal(t.gone, answer.Gone) {
		t.gone = answer.Gone
		t.topicsAsOf = topicsKey{}
	}
	outcome := callOutcome{reports: answer.Reports, left: answer.Behind, startsAreWaiting: answer.Waiting}
	var waited behindError
	t.update(func(s *shared) {
		t.setTopicsLocked(v, s)
		waited = waitedFor(t.window, answer.Behind, m.Settings.RollsBack)
		if hasOverlooked(t.window, answer) {
			t.run = rand.Uint64()
		}
	})
	switch {
	case t.run != call.Run:
		return outcome, errors.New("a leader that was not heard has gone on alone")
	case len(waited.partitions) == 0:
		return outcome, nil
	case waited.transactional || time.Since(began) < m.Settings.MaxLag || !sourceAnswers(ctx, t.client):
		return outcome, waited
	}
	outcome.excused = waited.partitions
	return outcome, nil
}

// setTopicsLocked gives the window the topics that can be covered. A copy that the source is itself mirroring shows a transaction's
// markers before all of its data.
func (t *Taker) setTopicsLocked(v *intent.View, s *shared) {
	key := topicsKey{layout: v.Layout(t.mirror), copies: s.copiesVersion}
	if key == t.topicsAsOf {
		return
	}
	t.topicsAsOf = key
	t.topics = map[string]bool{}
	var topics []consistency.Topic
	for _, topic := range v.Following(t.mirror) {
		if !s.copies[topic.Name] && !t.gone[topic.Name] {
			t.topics[topic.Name] = true
			topics = append(topics, topicOf(topic))
		}
	}
	t.window.SetTopics(topics)
	s.gone = t.gone
}

func topicOf(t *intent.Topic) consistency.Topic {
	return consistency.Topic{Name: t.Name, AddEpoch: t.Entry.AddEpoch, Partitions: len(t.Partitions)}
}

// waitedFor returns those that a mark waits for among the partitions that have not reached it.
func waitedFor(w *consistency.Window, behind map[string][]int32, rollsBack bool) (waited behindError) {
	for topic, indexes := range behind {
		for _, index := range indexes {
			p := consistency.Partition{Topic: topic, Index: index}
			if covered, transactional := w.Standing(p); covered {
				waited.partitions = append(waited.partitions, p)
				waited.transactional = waited.transactional || transactional && rollsBack
			}
		}
	}
	return waited
}

// hasOverlooked reports whether a partition that is outside the marks has reached one and has not reported. Its leader then does not
// know that a mark ended without it. The brokers agree on the leaders, so the answer names each partition at most once.
func hasOverlooked(w *consistency.Window, answer consistency.Answer) bool {
	unheard := w.Outside()
	if unheard == 0 {
		return false
	}
	for _, r := range answer.Reports {
		if w.IsOutside(r.Partition) {
			unheard--
		}
	}
	for topic, indexes := range answer.Behind {
		for _, index := range indexes {
			if w.IsOutside(consistency.Partition{Topic: topic, Index: index}) {
				unheard--
			}
		}
	}
	return unheard > 0
}
