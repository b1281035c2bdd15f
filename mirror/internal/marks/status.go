package marks

// This file tells operators what a failover would guarantee now, and what stands in the way of more.

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/mirror/internal/consistency"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/text"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// maxFloorAge is how far the floor may fall behind before that is a cause.
const maxFloorAge = 30 * time.Second

const unmirroredFormat = "transactions have also written to %s, which this mirror does not copy"

// Describe fills in what a mirror's description says of its plan.
func (t *Taker) Describe(v *intent.View, d *mirrormsg.DescribedMirror) {
	m := v.Mirrors[t.mirror]
	held := slices.DeleteFunc(v.TopicsOf(t.mirror), (*intent.Topic).Removed)
	if m == nil || len(held) == 0 {
		return
	}
	d.Guarantee = mirrormsg.GuaranteeNone
	if !v.TakesMarks() {
		d.Notes = append(d.Notes, "failovers keep transactions whole once every broker has been upgraded")
		return
	}
	t.update(func(s *shared) {
		if s.isStored && m.Settings.RollsBack {
			d.Guarantee = s.stored.Summary.Guarantee()
		}
		d.Notes = append(d.Notes, s.notes(m.Settings)...)
		parted := parted(v, t.mirror, s.stored)
		if len(parted) > 0 {
			d.Notes = append(d.Notes, fmt.Sprintf(partedFormat, text.Some(slices.Sorted(maps.Keys(parted)))))
		}
		following := v.Following(t.mirror)
		for _, topic := range held {
			covered := t.window != nil && t.window.Covers(topicOf(topic))
			switch {
			case parted[topic.Name]:
				d.Uncovered = append(d.Uncovered, topic.Name)
			case len(following) == 0 && covered: // The plan from before the pause stands.
			case !topic.Follows() || s.copies[topic.Name] || s.gone[topic.Name]:
				d.Uncovered = append(d.Uncovered, topic.Name)
			case !covered:
				d.Joining = append(d.Joining, topic.Name)
			}
		}
	})
}

// Causes say why group offsets and the plan stand still, or no longer wait for some partition.
func (t *Taker) Causes(v *intent.View) (causes []mirrormsg.Cause) {
	if m := v.Mirrors[t.mirror]; m != nil && v.TakesMarks() && len(v.Following(t.mirror)) > 0 {
		t.update(func(s *shared) { causes = s.causes(m.Settings) })
	}
	return causes
}

func (s *shared) notes(settings intent.Settings) (notes []string) {
	if !settings.RollsBack {
		return []string{"mirror.failover.consistency=transactions would keep each transaction whole"}
	}
	if s.whyNoCommits != nil {
		notes = append(notes, advise(commitsTopic, s.whyNoCommits, "would keep exactly-once applications from repeating input"))
	}
	if s.whyNoStates != nil && s.sawOlderFlow {
		notes = append(notes, advise(statesTopic, s.whyNoStates, "would keep whole the transactions of busy producers of the older flow"))
	}
	if len(s.stored.Summary.UnprovenProducers) > 0 {
		notes = append(notes, unproven(s.stored.Summary, text.Some))
	}
	if len(s.stored.Unmirrored) > 0 {
		notes = append(notes, fmt.Sprintf(unmirroredFormat, text.Some(s.stored.Unmirrored)))
	}
	if len(s.copies) > 0 {
		const format = "the source is itself mirroring %s, so its transactions cannot be told to be whole"
		notes = append(notes, fmt.Sprintf(format, text.Some(slices.Sorted(maps.Keys(s.copies)))))
	}
	return notes
}

func advise(topic string, whyNot error, gain string) string {
	switch {
	case errors.Is(whyNot, kerr.TopicAuthorizationFailed):
		return fmt.Sprintf("READ on the source's %s %s", topic, gain)
	case errors.Is(whyNot, remote.ErrNotListed):
		return fmt.Sprintf("the source shows no %s; once it has one, READ on that %s", topic, gain)
	}
	return fmt.Sprintf("the source's %s, which %s, cannot be read: %v", topic, gain, whyNot)
}

func (s *shared) causes(settings intent.Settings) (causes []mirrormsg.Cause) {
	if time.Since(s.floorAt) > maxFloorAge {
		why := "the logs keep changing by other means than appending"
		if s.held != nil {
			why = s.held.Error()
		}
		next := "mend that"
		if behind, isBehind := errors.AsType[behindError](s.held); isBehind && behind.transactional {
			next = "mend that; a failover now goes back that far, unless it has --consistency none"
		}
		const format = "group offsets and the plan of a failover stand still, since %s; %s"
		causes = append(causes, lifecycle.NewCause(mirrormsg.CausePlanHeld, s.floorAt, format, why, next).Wire())
	}
	if len(s.excused) > 0 {
		since := slices.MinFunc(slices.Collect(maps.Values(s.excused)), time.Time.Compare)
		const format = "group offsets no longer wait for %s, which lagged for more than %v; a failover now may skip the input " +
			"from which their missing records were made"
		names := namesOf(slices.Collect(maps.Keys(s.excused)))
		causes = append(causes, lifecycle.NewCause(mirrormsg.CausePlanHeld, since, format, names, settings.MaxLag).Wire())
	}
	return causes
}

// unproven names the producers and groups for which a plan proves nothing, as far as list does.
func unproven(s consistency.Summary, list func([]string) string) string {
	var producers []string
	for _, id := range s.UnprovenProducers {
		producers = append(producers, strconv.FormatInt(id, 10))
	}
	const format = "the transactions of producer(s) %s cannot be told apart without READ on the source's %s, and may be partly visible"
	message := fmt.Sprintf(format, list(producers), statesTopic)
	if len(s.UnprovenGroups) > 0 {
		message += fmt.Sprintf("; group(s) %s may repeat input", list(s.UnprovenGroups))
	}
	return message
}

// Warnings tell what the receipts of a failover by p do not. Its topics, in order, are some of those that the mirror still holds.
func (p Plan) Warnings(v *intent.View, mirror string, topics []string) (warnings []string) {
	failsOver := func(name string) bool {
		_, found := slices.BinarySearch(topics, name)
		return found
	}
	summary := p.Summary()
	if len(summary.UnprovenProducers) > 0 {
		warnings = append(warnings, unproven(summary, func(all []string) string { return strings.Join(all, ", ") }))
	}
	for _, component := range summary.Components {
		left := slices.DeleteFunc(slices.Clone(component), func(name string) bool {
			return failsOver(name) || v.Topics[name] == nil || v.Topics[name].Removed()
		})
		leaving := slices.DeleteFunc(slices.Clone(component), func(name string) bool { return !failsOver(name) })
		if len(left) > 0 && len(leaving) > 0 {
			const format = "transactions tie %s to %s, which stay(s) in the mirror; fail them over together to keep those whole"
			warnings = append(warnings, fmt.Sprintf(format, text.Some(leaving), text.Some(left)))
		}
	}
	if parted := slices.DeleteFunc(slices.Clone(topics), func(name string) bool { return !p.parted[name] }); len(parted) > 0 {
		warnings = append(warnings, fmt.Sprintf(partedFormat, text.Some(parted)))
	}
	if len(p.header.Unmirrored) > 0 {
		warnings = append(warnings, fmt.Sprintf(unmirroredFormat, strings.Join(p.header.Unmirrored, ", ")))
	}
	if !p.Transactional() {
		return warnings
	}
	var uncovered []string
	for _, t := range v.TopicsOf(mirror) {
		if failsOver(t.Name) && !t.Removed() && !p.covers(t) {
			uncovered = append(uncovered, t.Name)
		}
	}
	if len(uncovered) > 0 {
		const format = "the plan does not cover all of %s, so transactions there may be partly visible, and input skipped or repeated"
		warnings = append(warnings, fmt.Sprintf(format, strings.Join(uncovered, ", ")))
	}
	if !summary.Exact {
		const message = "the source's " + commitsTopic + " was not followed, or a topic had just joined, " +
			"so every group may repeat its last input"
		warnings = append(warnings, message)
	}
	return warnings
}

func (p Plan) covers(t *intent.Topic) bool {
	plan := p.Of(t)
	for i := range int32(len(t.Partitions)) {
		if plan == nil || plan.Topic.Of(i).Uncovered {
			return false
		}
	}
	return true
}
