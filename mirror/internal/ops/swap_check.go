package ops

// This file has a primary's checks before a swap. They change nothing, and their errors are worded for the standby's operator.

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/text"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

func (y *yielder) check(ctx context.Context) error {
	m, err := y.findMirrorBack()
	if err != nil {
		return err
	}
	if err := y.checkTopics(y.view, m.Name); err != nil {
		return err
	}
	if err := y.checkFollowing(ctx, m); err != nil {
		const format = "the source's mirror %q could not follow this cluster, where its login needs DESCRIBE on the cluster, " +
			"and READ and DESCRIBE_CONFIGS on the topics: %v"
		return protocol.Errorf(kerr.PolicyViolation, format, m.Name, err)
	}
	if len(m.Settings.Topics.Include) == 0 {
		const format = "the source's mirror %q has no mirror.topics.include, so it will not copy topics that are created here later"
		y.out.Warnings = []string{fmt.Sprintf(format, m.Name)}
	}
	return nil
}

// findMirrorBack returns our mirror of the standby. Of several, it takes the one that has held the topics or that selects them.
func (y *yielder) findMirrorBack() (*intent.Mirror, error) {
	v := y.view
	if !v.TakesMarks() {
		return nil, protocol.Errorf(kerr.UnsupportedVersion, "the source can swap once all its nodes are upgraded")
	}
	names := slices.DeleteFunc(slices.Sorted(maps.Keys(v.Mirrors)), func(name string) bool {
		return v.Mirrors[name].Pushes() || v.Mirrors[name].Entry.SourceClusterID != y.step.ClusterID
	})
	if len(names) == 0 {
		return nil, protocol.Errorf(kerr.PolicyViolation, "the source has no mirror of this cluster to follow it with; --create one there")
	}
	hasHeld := func(mirror, topic string) bool {
		return v.Topics[topic] != nil && v.Topics[topic].Entry.Mirror == mirror
	}
	selects := func(mirror, topic string) bool { return v.Mirrors[mirror].Settings.Topics.Match(topic) }
	always := func(string, string) bool { return true }
	topics := y.names()
	for _, fits := range []func(mirror, topic string) bool{always, hasHeld, selects} {
		fitting := slices.DeleteFunc(slices.Clone(names), func(mirror string) bool {
			return !slices.ContainsFunc(topics, func(topic string) bool { return fits(mirror, topic) })
		})
		if len(fitting) == 1 {
			return v.Mirrors[fitting[0]], nil
		}
	}
	const format = "the source has several mirrors of this cluster: %s; let the mirror.topics.include of just one select the topics"
	return nil, protocol.Errorf(kerr.PolicyViolation, format, text.Some(names))
}

// checkTopics refuses to close the step's topics for a mirror.
func (y *yielder) checkTopics(v *intent.View, mirror string) error {
	if _, err := v.Mirror(mirror); err != nil {
		return protocol.Errorf(kerr.PolicyViolation, "on the source, %v", err)
	}
	if other := v.Yields[mirror]; other != nil && other.ID != y.step.ID {
		return protocol.Errorf(kerr.PolicyViolation, "the source's mirror %q is part of another swap; --describe there shows it", mirror)
	}
	failures := map[string]error{}
	for _, t := range y.step.Topics {
		failures[t.Topic] = v.CheckYield(t.Topic, y.step.ID)
		if failures[t.Topic] == nil && v.Image.Topics[t.Topic].ID != t.TopicID {
			failures[t.Topic] = errors.New("it has been deleted and created again there")
		}
	}
	if err := text.Failures(y.names(), failures); err != nil {
		return protocol.Errorf(kerr.PolicyViolation, "the source cannot hand over %v", err)
	}
	return nil
}

// checkFollowing asks the standby all that adding the topics to m will.
func (y *yielder) checkFollowing(ctx context.Context, m *intent.Mirror) error {
	names := y.names()
	req := &mirrormsg.AddTopicsToMirrorRequest{Selection: mirrormsg.Selection{Mirror: m.Name, Topics: names}}
	a := &adder{server: y.server, req: req, view: y.view, mirror: m, client: y.server.openSource(m)}
	defer a.client.Close()
	additions, err := a.find(ctx)
	if err != nil {
		return err
	}
	failures := map[string]error{}
	for _, addition := range additions {
		addition.Local = nil // It may have more partitions, which the standby takes on during the swap.
		_, failures[addition.Source.Name] = y.view.CheckAddition(m, addition)
	}
	if err := text.Failures(names, failures); err != nil {
		return err
	}
	if _, err := a.client.LastMirrored(ctx, y.view.Image.ClusterID, names[0]); err != nil {
		return err
	}
	denied, err := a.client.Unreadable(ctx, names)
	if len(denied) > 0 {
		return fmt.Errorf("it lacks READ on %s", text.Some(denied))
	}
	return err
}
