package push

// This file readies a topic on the target, and begins its push. It is the only place that deletes a record of the target's.

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/target"
	"github.com/kmirror/kmirror/mirror/internal/text"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// AddOptions say how pushes begin.
type AddOptions struct {
	ReplicationFactor int16 // For topics that are created; 0 or -1 for the target's default.
	// Recreate allows a topic of the target to be deleted, if the push cannot go on from it.
	Recreate     bool
	ValidateOnly bool
	// Failed has the topics whose push has failed and is to be replaced. Unless ValidateOnly is set, they have been paused.
	Failed map[string]bool
	// Discovered is set if no operator has asked. Only a topic that the target lacks is then added.
	Discovered bool
}

// An addition is one topic on its way into a push.
type addition struct {
	local  *metadata.Topic
	result *mirrormsg.TopicResult
	// theirs and settings are the target's topic, if it exists.
	theirs   remote.Topic
	settings map[string]remote.Setting
	// findings are those of the last inspection, by partition.
	findings []Finding
	recreate bool
	skipped  []string
}

func (a *addition) exists() bool { return a.theirs.Err == nil }

// An adder serves one call of Add.
type adder struct {
	engine    *Engine
	view      *intent.View
	mirror    *intent.Mirror
	client    *target.Client
	options   AddOptions
	additions []*addition
}

// Add begins to push the named topics of v, and returns a result for each. Ctx must have a deadline.
func (e *Engine) Add(
	ctx context.Context, v *intent.View, m *intent.Mirror, client *target.Client, names []string, o AddOptions,
) (results []mirrormsg.TopicResult, warnings []string) {
	x := adder{engine: e, view: v, mirror: m, client: client, options: o}
	results = make([]mirrormsg.TopicResult, len(names))
	for i, name := range names {
		t := v.Image.Topics[name]
		alreadyIn, err := v.CheckPush(m, t)
		results[i] = mirrormsg.TopicResult{
			Topic: name, Status: mirrormsg.StatusOf(err), Unchanged: alreadyIn && !o.Failed[name], Partitions: int32(len(t.Partitions)),
		}
		x.additions = append(x.additions, &addition{local: t, result: &results[i]})
	}
	x.each(ctx, x.lookUp)
	x.inspect(ctx, Survey, x.pending())
	x.each(ctx, x.judge)
	if o.ValidateOnly {
		return results, x.forecast(ctx)
	}
	x.inspect(ctx, Save, x.toRecreate())
	x.each(ctx, x.begin)
	return results, x.warnings()
}

// pending returns the additions that have been neither refused, nor found to be in the mirror.
func (x *adder) pending() []*addition {
	return slices.DeleteFunc(slices.Clone(x.additions), func(a *addition) bool { return a.result.ErrorCode != 0 || a.result.Unchanged })
}

func (x *adder) toRecreate() []*addition {
	return slices.DeleteFunc(x.pending(), func(a *addition) bool { return !a.recreate })
}

func (x *adder) each(ctx context.Context, do func(context.Context, *addition) error) {
	EachTopic(x.pending(), func(a *addition) { a.result.Fail(do(ctx, a)) })
}

func (x *adder) lookUp(ctx context.Context, a *addition) (err error) {
	if a.theirs, err = x.client.Topic(ctx, a.local.Name); err != nil || !a.exists() {
		return err
	}
	if a.settings, err = x.client.AwaitSettings(ctx, a.local.Name); err != nil {
		return err
	}
	switch theirMirror := intent.MirrorOf(a.settings); {
	case theirMirror != "":
		return protocol.Errorf(kerr.PolicyViolation, "the target is mirroring it, in its mirror %q; --remove it there first", theirMirror)
	case x.options.Discovered:
		return protocol.Errorf(kerr.PolicyViolation, "the target has a topic of that name; --add compares the two")
	}
	return refuseMorePartitions(a.theirs, a.local)
}

// inspect has the leaders of all partitions of some additions do a task, and fails each addition for which one cannot.
func (x *adder) inspect(ctx context.Context, task Task, additions []*addition) {
	var questions []Question
	for _, a := range additions {
		for i := range int32(len(a.local.Partitions)) {
			questions = append(questions, Question{
				Topic: a.local.Name, Partition: i, TargetID: a.theirs.ID, Absent: int(i) >= len(a.theirs.Partitions),
				Predict: x.options.ValidateOnly, Afresh: a.recreate,
			})
		}
	}
	findings := x.engine.InspectPatiently(ctx, x.mirror.Name, task, questions)
	for _, a := range additions {
		a.findings = findings[:len(a.local.Partitions)]
		findings = findings[len(a.local.Partitions):]
		a.result.Conflicts = nil
		for _, f := range a.findings {
			if err := f.Status.Err(); err != nil {
				a.result.Fail(fmt.Errorf("partition %d: %w", f.Partition, err))
			} else if f.Prefix.Conflict != "" || f.Saved != "" {
				a.result.Conflicts = append(a.result.Conflicts, conflictOf(f))
			}
		}
	}
}

func conflictOf(f Finding) mirrormsg.Conflict {
	c := mirrormsg.Conflict{
		Partition: f.Partition, Offset: f.Prefix.From, Records: f.Prefix.Lacking, Reason: f.Prefix.Conflict, Saved: f.Saved,
	}
	if c.Reason == "" {
		c.Offset = f.TargetStart
		c.Reason = "retention or compaction here may have dropped records that it holds"
	}
	return c
}

// judge decides whether the push goes on from the target's topic, replaces it, or is refused.
func (x *adder) judge(_ context.Context, a *addition) error {
	conflicts := a.result.Conflicts
	a.recreate = a.exists() && x.options.Recreate && (len(conflicts) > 0 || x.options.Failed[a.local.Name])
	if len(conflicts) == 0 || a.recreate {
		return nil
	}
	var lacking int64
	for _, c := range conflicts {
		lacking += c.Records
	}
	const format = "the target's log is no prefix of ours in %d partition(s), and holds %d record(s) that are not here; " +
		"--recreate saves them under truncated/, deletes the topic there and fills it afresh"
	return protocol.Errorf(kerr.PolicyViolation, format, len(conflicts), lacking)
}

// forecast gives each topic what its push would take, and returns the warnings of a dry run.
func (x *adder) forecast(ctx context.Context) []string {
	x.inspect(ctx, Survey, x.toRecreate())
	roundTrip := x.client.RoundTrip(ctx)
	var early []string
	for _, a := range x.pending() {
		var sum mirrormsg.Forecast
		var busy, waiting time.Duration
		for _, f := range a.findings {
			sum.Bytes += f.Forecast.Bytes
			sum.FillerOffsets += f.Forecast.Head + f.Forecast.Tombstones + f.Forecast.Markers
			sum.MarkerOffsets += f.Forecast.Markers
			partitionBusy, partitionWaiting := f.Forecast.Time(roundTrip, x.mirror.Settings.ThrottledRate)
			busy += partitionBusy
			waiting = max(waiting, partitionWaiting)
		}
		sum.Millis = (busy + waiting).Milliseconds()
		a.result.Forecasts = []mirrormsg.Forecast{sum}
		if sum.MarkerOffsets > 0 {
			early = append(early, a.local.Name)
		}
	}
	warnings := x.warnings()
	if len(early) > 0 {
		const format = "markers will fill gaps in these topics, so a lookup by time on the target may give too early an offset: %s"
		warnings = append(warnings, fmt.Sprintf(format, text.Some(early)))
	}
	return warnings
}

func (x *adder) warnings() (warnings []string) {
	var recreated, skipped []string
	for _, a := range x.pending() {
		skipped = append(skipped, a.skipped...)
		if a.recreate {
			recreated = append(recreated, a.local.Name)
		}
	}
	if len(recreated) > 0 {
		const format = "recreating a topic gives it a new id on the target, and deletes its groups' offsets there; --promote writes ours: %s"
		warnings = append(warnings, fmt.Sprintf(format, text.Some(recreated)))
	}
	if len(skipped) > 0 {
		slices.Sort(skipped)
		warnings = append(warnings, "these topic settings are unknown to the target, and are not copied: "+text.Some(slices.Compact(skipped)))
	}
	return warnings
}

// begin stores the entry before it changes the target's settings, since only the entry remembers what those were.
func (x *adder) begin(ctx context.Context, a *addition) error {
	if !a.exists() || a.recreate {
		if err := x.create(ctx, a); err != nil {
			return err
		}
	}
	ours := x.engine.host.TopicSettings(a.local)
	entry := intent.PushEntry{TargetTopicID: a.theirs.ID, SinceMillis: time.Now().UnixMilli()}
	entry.RememberSettings(ours, a.settings, x.view.PushTo(x.mirror, a.local.Name))
	stamped := ours.String(intent.TimestampTypeSetting) == "LogAppendTime" ||
		slices.ContainsFunc(a.findings, func(f Finding) bool { return f.Forecast.LogAppendTime })
	if stamped && !slices.ContainsFunc(a.findings, func(f Finding) bool { return f.TargetEnd > 0 }) {
		entry.Overrides[intent.TimestampTypeSetting] = "LogAppendTime" // Mirrors do not copy that setting, so the records may have to tell.
	}
	settings := x.mirror.TargetSettings(x.engine.host.TopicSchema(), a.local, entry, ours, a.settings)
	a.skipped = settings.Skipped
	for _, overrides := range []map[string]string{settings.Pushing, settings.Final} {
		if err := x.client.ReplaceSettings(ctx, a.local.Name, overrides, true); err != nil {
			return fmt.Errorf("%w; change that setting here, or list it in mirror.topic.properties.exclude", err)
		}
	}
	if err := x.client.AddPartitions(ctx, a.theirs, len(a.local.Partitions)); err != nil {
		return err
	}
	failures := x.engine.intents.Change(ctx, []string{a.local.Name}, func(v *intent.View, name string) (*metadata.Change, error) {
		return v.AddPush(x.mirror, a.local, entry, x.options.Failed[name])
	})
	if err := failures[a.local.Name]; err != nil {
		return err
	}
	return x.client.ReplaceSettings(ctx, a.local.Name, settings.Pushing, false)
}

// create gives a topic that it recreates the replicas and the overrides that the old one had.
func (x *adder) create(ctx context.Context, a *addition) (err error) {
	name := a.local.Name
	replicas := max(0, int(x.options.ReplicationFactor))
	overrides := map[string]string{}
	if a.recreate {
		had, err := x.client.Replication(ctx, name)
		if err != nil {
			return err
		}
		replicas = cmp.Or(replicas, had)
		maps.Copy(overrides, intent.Overrides(a.settings))
		if err := x.deleteSaved(ctx, a, replicas); err != nil {
			return err
		}
	}
	if a.theirs, err = x.client.CreateTopic(ctx, name, len(a.local.Partitions), replicas, overrides); err != nil {
		return err
	}
	for i := range a.findings {
		a.findings[i].TargetEnd = 0
	}
	a.settings, err = x.client.AwaitSettings(ctx, name)
	return err
}

// deleteSaved deletes the target's topic, unless it has taken records since it was saved, or could not be created again.
func (x *adder) deleteSaved(ctx context.Context, a *addition, replicas int) error {
	if err := x.client.RequireBrokers(ctx, replicas); err != nil {
		return err
	}
	now, err := x.client.Topic(ctx, a.local.Name)
	if err != nil {
		return err
	}
	errWritten := protocol.Errorf(kerr.PolicyViolation, "it is being written to on the target, and is left as it is; stop its producers there")
	if !now.Is(a.theirs.ID) || len(now.Partitions) != len(a.theirs.Partitions) {
		return errWritten
	}
	failures := make([]error, len(now.Partitions))
	EachTopic(a.findings[:len(now.Partitions)], func(f Finding) {
		leader, err := now.Partition(f.Partition)
		var offsets remote.Offsets
		if err == nil {
			offsets, err = x.client.Offsets(ctx, leader)
		}
		if err == nil && offsets.End != f.TargetEnd {
			err = errWritten
		}
		failures[f.Partition] = target.Blame(err)
	})
	if err := cmp.Or(failures...); err != nil {
		return err
	}
	x.engine.host.Logger().Warn("deleting a topic on the target, to fill it afresh", "mirror", x.mirror.Name, "topic", a.local.Name)
	return x.client.DeleteTopic(ctx, a.theirs)
}
