package syncer

// This file finds, on the old primary of a swap, the topics that came too late for it. The new primary cannot, since the swap has
// disarmed its mirror.

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/kmirror/kmirror/mirror/internal/gather"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/text"
)

// checkStranded fails with the topics that the mirror's filter selects, and that exist only here.
func (r *Round) checkStranded(ctx context.Context) error {
	v := r.syncer.intents.View()
	followsBySwap := func(t *intent.Topic) bool { return t.Entry.Yielded && !t.Removed() }
	if !r.discovers || !slices.ContainsFunc(v.TopicsOf(r.Mirror.Name), followsBySwap) {
		return nil
	}
	var stranded, shared []string
	for name, t := range v.Image.Topics {
		if t.Internal || t.ReadOnly != nil {
			continue
		}
		if _, listed := r.Listing.Topics[name]; listed {
			shared = append(shared, name)
		} else if v.Topics[name] == nil && r.Mirror.Settings.Topics.Match(name) {
			stranded = append(stranded, name)
		}
	}
	// After a swap of only some topics this cluster is still a primary, and the source's mirror looks for its new topics.
	if len(stranded) == 0 || len(CopiedBySource(ctx, v, r.client, shared)) > 0 {
		return nil
	}
	slices.Sort(stranded)
	const format = "%d topic(s) take writes on this old primary of a swap, and the new one lacks them: %s; " +
		"--add them there and swap them, or delete them here"
	return fmt.Errorf(format, len(stranded), text.Some(stranded))
}

// CopiedBySource returns those of the named topics that exist here, and that the source says it is mirroring from us.
func CopiedBySource(ctx context.Context, v *intent.View, client *remote.Client, names []string) map[string]bool {
	var mu sync.Mutex
	copied := map[string]bool{}
	here := slices.DeleteFunc(slices.Clone(names), func(name string) bool { return v.Image.Topics[name] == nil })
	gather.Each(here, func(name string) {
		theirs, err := client.LastMirrored(ctx, v.Image.ClusterID, name)
		if err == nil && theirs.Mirror != "" {
			mu.Lock()
			defer mu.Unlock()
			copied[name] = true
		}
	})
	return copied
}
