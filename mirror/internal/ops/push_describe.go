package ops

// This file is the part that pushes have in DescribeMirrors and in the metrics.

import (
	"slices"
	"time"

	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// pushesOfMirrors returns the pushes of some mirrors, by mirror and then by name.
func pushesOfMirrors(v *intent.View, mirrors []string) (pushes []*intent.Push) {
	for _, name := range mirrors {
		if m := v.Mirrors[name]; m.Pushes() {
			pushes = append(pushes, v.PushesOf(m)...)
		}
	}
	return pushes
}

func leadersOfPushes(pushes []*intent.Push) (leaders []int32) {
	for _, p := range pushes {
		for _, partition := range p.Partitions {
			if partition.Leader >= 0 && !slices.Contains(leaders, partition.Leader) {
				leaders = append(leaders, partition.Leader)
			}
		}
	}
	return leaders
}

// PushStatus reports on those partitions of a mirror's pushes that this broker leads. It asks nobody.
func (s *Server) PushStatus(v *intent.View, mirror string) (topics []mirrormsg.DescribedTopic) {
	now := time.Now()
	for _, p := range pushesOfMirrors(v, []string{mirror}) {
		topics = append(topics, mirrormsg.DescribedTopic{Topic: p.Name, Partitions: s.pushes.Describe(p, now)})
	}
	return topics
}
