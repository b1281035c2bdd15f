package mirror

// Intent is what operators have asked for. It lives in the cluster's metadata, as entries whose JSON is the stored format.

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/mirror/internal/pattern"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// pick returns, sorted, the names that patterns select. Those that byNameOnly reports are passed over by all
// but their own name. Every pattern must select something; where says among what, for the error.
func pick(patterns, names []string, byNameOnly func(string) bool, where string) ([]string, error) {
	list, err := pattern.Parse(patterns...)
	if err != nil {
		return nil, protocol.Errorf(kerr.InvalidRequest, "%w", err)
	} else if len(list) == 0 {
		return nil, protocol.Errorf(kerr.InvalidRequest, "no topic is named")
	}
	picked := map[string]bool{}
	for _, p := range list {
		found := false
		for _, name := range names {
			if p.Match(name) && (p.IsName() || byNameOnly == nil || !byNameOnly(name)) {
				picked[name], found = true, true
			}
		}
		if !found {
			return nil, protocol.Errorf(kerr.UnknownTopicOrPartition, "no topic %s matches %q", where, p)
		}
	}
	return slices.Sorted(maps.Keys(picked)), nil
}

// selectTopics returns a result for each selected topic, by name. With active set, only its own name selects a topic that is stopping or stopped.
func (e *Extension) selectTopics(ctx context.Context, s mirrormsg.Selection, active bool) ([]mirrormsg.TopicResult, []string, error) {
	v, _, err := e.currentMirror(ctx, s.Mirror)
	if err != nil {
		return nil, nil, err
	}
	names, err := pick(s.Topics, namesOf(v.topicsOf(s.Mirror)),
		func(name string) bool { return active && v.topics[name].Goal == stop }, fmt.Sprintf("in mirror %q", s.Mirror))
	results := make([]mirrormsg.TopicResult, len(names))
	for i, name := range names {
		t := v.topics[name]
		results[i] = mirrormsg.TopicResult{Topic: name, Partitions: int32(len(t.Partitions)), Unchanged: t.stopped()}
	}
	return results, names, err
}
