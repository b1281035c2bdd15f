package admin

// This file shows and changes a mirror's settings.

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// StoredSecret stands for the value of a secret in what Export returns. Given to Change or Replace, it keeps that value.
const StoredSecret = mirrormsg.StoredSecret

// describeSettings returns every setting that a mirror can have, by name.
func (c *Client) describeSettings(ctx context.Context, mirror string) (map[string]kmsg.DescribeConfigsResponseResourceConfig, error) {
	resp, err := send[*kmsg.DescribeConfigsResponse](ctx, c, &kmsg.DescribeConfigsRequest{
		Resources: []kmsg.DescribeConfigsRequestResource{{ResourceType: mirrormsg.ConfigResourceType, ResourceName: mirror}},
	}, 0)
	if err != nil {
		return nil, err
	}
	all := map[string]kmsg.DescribeConfigsResponseResourceConfig{}
	for _, r := range resp.Resources {
		if err := protocol.ErrorFor(r.ErrorCode, r.ErrorMessage); err != nil {
			return nil, err
		}
		for _, s := range r.Configs {
			all[s.Name] = s
		}
	}
	return all, nil
}

// ownOf picks the settings that the mirror was given, with a stand-in for each secret.
func ownOf(all map[string]kmsg.DescribeConfigsResponseResourceConfig, standIn string) map[string]string {
	own := map[string]string{}
	for name, s := range all {
		switch {
		case s.Source != mirrormsg.ConfigSource:
		case s.IsSensitive || s.Value == nil:
			own[name] = standIn
		default:
			own[name] = *s.Value
		}
	}
	return own
}

// Settings returns the settings that a mirror was given. Secrets come back empty.
func (c *Client) Settings(ctx context.Context, mirror string) (map[string]string, error) {
	all, err := c.describeSettings(ctx, mirror)
	if err != nil {
		return nil, err
	}
	return ownOf(all, ""), nil
}

// Export is Settings with StoredSecret for each secret, so that Replace can take what it returns.
func (c *Client) Export(ctx context.Context, mirror string) (map[string]string, error) {
	all, err := c.describeSettings(ctx, mirror)
	if err != nil {
		return nil, err
	}
	return ownOf(all, StoredSecret), nil
}

// ChangeOptions say what Change does.
type ChangeOptions struct {
	Set map[string]string
	// Remove names settings that return to their defaults. With Replace, so do all that Set lacks.
	Remove  []string
	Replace bool
	DryRun  bool
}

// A SettingChange is what becomes of one setting. A value is nil while the setting is not set, and StoredSecret if it is secret.
// A secret that is given counts as changed.
type SettingChange struct {
	Name string  `json:"name"`
	Old  *string `json:"old"`
	New  *string `json:"new"`
}

// Changed is what Change did or, in a dry run, would do.
type Changed struct {
	Changes []SettingChange // By name.
	// Ignored names what was given and means nothing to a mirror, such as acks.
	Ignored []string
}

// Change edits a mirror's settings in one step that takes effect at once. It refuses credentials that the source rejects, and works
// with the source down.
func (c *Client) Change(ctx context.Context, mirror string, o ChangeOptions) (Changed, error) {
	all, err := c.describeSettings(ctx, mirror)
	if err != nil {
		return Changed{}, err
	}
	old := ownOf(all, StoredSecret)
	next := maps.Clone(old)
	if o.Replace {
		clear(next)
	}
	for _, name := range o.Remove {
		delete(next, mirrormsg.SettingName(name))
	}
	var changed Changed
	set := map[string]string{}
	for _, given := range slices.Sorted(maps.Keys(o.Set)) {
		name := mirrormsg.SettingName(given)
		value := strings.TrimSpace(o.Set[given])
		if value != StoredSecret || old[name] != StoredSecret {
			set[given] = o.Set[given]
		}
		switch def, defined := all[name]; {
		case !defined:
			changed.Ignored = append(changed.Ignored, given)
		case def.IsSensitive:
			next[name] = StoredSecret
		default:
			next[name] = value
		}
	}
	remove := slices.Clone(o.Remove)
	for _, name := range slices.Sorted(maps.Keys(all)) {
		change := SettingChange{Name: name, Old: valueIn(old, name), New: valueIn(next, name)}
		_, isGiven := set[name]
		if (change.Old == nil) != (change.New == nil) || old[name] != next[name] || isGiven && all[name].IsSensitive {
			changed.Changes = append(changed.Changes, change)
		}
		if o.Replace && change.Old != nil && change.New == nil && !slices.Contains(remove, name) {
			remove = append(remove, name)
		}
	}
	return changed, c.alter(ctx, mirror, set, remove, o.DryRun)
}

func valueIn(settings map[string]string, name string) *string {
	if value, isSet := settings[name]; isSet {
		return &value
	}
	return nil
}

// Alter sets some of a mirror's settings and returns others to their defaults, as Change does.
// Like Create, it drops client settings that mean nothing to a mirror, such as acks.
func (c *Client) Alter(ctx context.Context, mirror string, set map[string]string, remove ...string) error {
	return c.alter(ctx, mirror, set, remove, false)
}

func (c *Client) alter(ctx context.Context, mirror string, set map[string]string, remove []string, dryRun bool) error {
	resource := kmsg.IncrementalAlterConfigsRequestResource{ResourceType: mirrormsg.ConfigResourceType, ResourceName: mirror}
	for _, name := range slices.Sorted(maps.Keys(set)) {
		resource.Configs = append(resource.Configs,
			kmsg.IncrementalAlterConfigsRequestResourceConfig{Name: name, Op: kmsg.IncrementalAlterConfigOpSet, Value: new(set[name])})
	}
	for _, name := range remove {
		resource.Configs = append(resource.Configs,
			kmsg.IncrementalAlterConfigsRequestResourceConfig{Name: name, Op: kmsg.IncrementalAlterConfigOpDelete})
	}
	req := &kmsg.IncrementalAlterConfigsRequest{Resources: []kmsg.IncrementalAlterConfigsRequestResource{resource}, ValidateOnly: dryRun}
	resp, err := send[*kmsg.IncrementalAlterConfigsResponse](ctx, c, req, 0)
	if err != nil {
		return err
	}
	if len(resp.Resources) != 1 {
		return fmt.Errorf("the broker answered for %d mirrors, not for one", len(resp.Resources))
	}
	return protocol.ErrorFor(resp.Resources[0].ErrorCode, resp.Resources[0].ErrorMessage)
}

// Replace is Alter that leaves a mirror with the given settings and no others.
func (c *Client) Replace(ctx context.Context, mirror string, settings map[string]string) error {
	_, err := c.Change(ctx, mirror, ChangeOptions{Set: settings, Replace: true})
	return err
}
