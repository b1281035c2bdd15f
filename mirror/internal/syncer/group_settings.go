package syncer

import (
	"context"
	"errors"
	"fmt"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/protocol/props"
)

// DiffGroupSettings returns the edit that gives a group the source's overrides, of those that schema knows.
func DiffGroupSettings(schema *props.Schema, ours, theirs map[string]string) metadata.Edit {
	edit := metadata.Edit{Set: map[string]string{}}
	for name, value := range theirs {
		if ours[name] != value && schema.Check(name, value) == nil {
			edit.Set[name] = value
		}
	}
	for name := range ours {
		if _, isSet := theirs[name]; !isSet {
			edit.Delete = append(edit.Delete, name)
		}
	}
	return edit
}

// CompareGroupSettings returns the changes that give share groups the settings that they have on the source. Those decide which
// records a group gets.
func (r *Round) CompareGroupSettings(ctx context.Context, groups []string) ([]metadata.SetConfigs, error) {
	theirs, err := r.client.GroupSettings(ctx, groups)
	host := r.syncer.host
	schema := host.GroupSchema()
	var changes []metadata.SetConfigs
	for _, group := range groups {
		resource := metadata.Resource{Type: remote.GroupResource, Name: group}
		if settings, read := theirs[group]; read {
			if edit := DiffGroupSettings(schema, host.Image().Configs[resource], settings); len(edit.Set)+len(edit.Delete) > 0 {
				changes = append(changes, metadata.SetConfigs{Resource: resource, Edit: edit})
			}
		}
	}
	return changes, err
}

func (r *Round) syncGroupSettings(ctx context.Context, groups []string) error {
	differing, readErr := r.CompareGroupSettings(ctx, groups)
	if len(differing) == 0 {
		return readErr
	}
	changes := make([]metadata.Change, len(differing))
	for i := range differing {
		changes[i].SetConfigs = &differing[i]
	}
	for i, err := range r.syncer.host.Change(ctx, changes...) {
		if err != nil {
			return errors.Join(readErr, fmt.Errorf("store the settings of group %q: %w", differing[i].Name, err))
		}
	}
	return readErr
}
