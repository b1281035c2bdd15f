package ops

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/kmirror/kmirror/mirror/internal/cluster"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// DescribeMirrors serves DescribeMirrors. It joins the partitions' status with the health of sync, and never asks a source.
func (s *Server) DescribeMirrors(
	ctx context.Context, req *mirrormsg.DescribeMirrorsRequest, resp *mirrormsg.DescribeMirrorsResponse,
) error {
	v := s.intents.Recent(ctx)
	mirrors, topics, pushes, err := selectToDescribe(v, req.Selection)
	if err != nil {
		return err
	}
	options := cluster.DescribeOptions{Receipts: req.Receipts, History: req.History, Mirrors: mirrors}
	if req.History {
		options.Brokers = leadersOfPushes(pushes)
	}
	d := s.cluster.Describe(ctx, v, topics, options)
	pushed := s.cluster.DescribePushes(ctx, pushes)
	byMirror := map[string][]mirrormsg.DescribedTopic{}
	for _, p := range pushes {
		byMirror[p.Entry.Mirror] = append(byMirror[p.Entry.Mirror], mirrormsg.DescribedTopic{Topic: p.Name, Partitions: pushed[p.Name]})
	}
	for _, t := range topics {
		described := mirrormsg.DescribedTopic{Topic: t.Name, Partitions: d.Partitions[t.Name], Swapped: t.Entry.Swapped}
		byMirror[t.Entry.Mirror] = append(byMirror[t.Entry.Mirror], described)
	}
	for _, name := range mirrors {
		if len(byMirror[name]) == 0 && len(req.Topics) > 0 {
			continue
		}
		m := d.FromSyncBroker[name]
		m.Mirror = name
		m.Syncs = withSwap(v, name, m.Syncs)
		m.Topics = byMirror[name]
		m.History = d.History(name)
		resp.Mirrors = append(resp.Mirrors, m)
	}
	return nil
}

// selectToDescribe returns mirrors, and the topics that they pull and push, by name. A selection without a mirror, or without topics,
// selects all of them.
func selectToDescribe(
	v *intent.View, selection mirrormsg.Selection,
) (mirrors []string, topics []*intent.Topic, pushes []*intent.Push, err error) {
	mirrors = slices.Sorted(maps.Keys(v.Mirrors))
	names := slices.Sorted(maps.Keys(v.Topics))
	where := "in any mirror"
	if selection.Mirror != "" {
		if _, err := v.Mirror(selection.Mirror); err != nil {
			return nil, nil, nil, err
		}
		mirrors = []string{selection.Mirror}
		names = intent.Names(v.TopicsOf(selection.Mirror))
		where = fmt.Sprintf("in mirror %q", selection.Mirror)
	}
	pushes = pushesOfMirrors(v, mirrors)
	if len(selection.Topics) > 0 {
		picked, err := intent.Pick(selection.Topics, slices.Concat(names, intent.PushNames(pushes)), nil, where)
		if err != nil {
			return nil, nil, nil, err
		}
		leftOut := func(name string) bool {
			_, found := slices.BinarySearch(picked, name)
			return !found
		}
		names = slices.DeleteFunc(names, leftOut)
		pushes = slices.DeleteFunc(pushes, func(p *intent.Push) bool { return leftOut(p.Name) })
	}
	for _, name := range names {
		topics = append(topics, v.Topics[name])
	}
	return mirrors, topics, pushes, nil
}
