package admin

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// CreateOptions modify Create.
type CreateOptions struct {
	DryRun bool
}

// Created is what the destination found when it reached the source.
type Created struct {
	Unchanged       bool     `json:"unchanged"` // The mirror was there already, with these settings.
	SourceClusterID string   `json:"sourceClusterId"`
	SourceBrokers   []string `json:"sourceBrokers"`
	SourceCanMirror bool     `json:"sourceCanMirror"` // The source can pull from the destination, to fail back.
	Warnings        []string `json:"warnings,omitempty"`
	Pushes          bool     `json:"pushes,omitempty"` // The mirror writes to that cluster.
}

// Create makes a mirror with no topics. Its settings need at least bootstrap.servers.
func (c *Client) Create(ctx context.Context, mirror string, settings map[string]string, o CreateOptions) (Created, error) {
	req := &mirrormsg.CreateMirrorRequest{Mirror: mirror, ValidateOnly: o.DryRun}
	for _, name := range slices.Sorted(maps.Keys(settings)) {
		req.Settings = append(req.Settings, mirrormsg.Setting{Name: name, Value: settings[name]})
	}
	resp, err := call[*mirrormsg.CreateMirrorResponse](ctx, c, req, 0)
	if err != nil {
		return Created{}, err
	}
	return Created{resp.Unchanged, resp.SourceClusterID, resp.SourceBrokers, resp.SourceCanMirror, resp.Warnings, resp.Pushes}, nil
}

// Delete deletes a mirror whose topics have all stopped, and reports whether it was there.
func (c *Client) Delete(ctx context.Context, mirror string) (existed bool, err error) {
	resp, err := call[*mirrormsg.DeleteMirrorResponse](ctx, c, &mirrormsg.DeleteMirrorRequest{Mirror: mirror}, 0)
	return err == nil && !resp.Unchanged, err
}

// A Mirror sums up one mirror.
type Mirror struct {
	Mirror          string `json:"mirror"`
	Topics          int32  `json:"topics"` // Those that have not stopped.
	SourceBootstrap string `json:"sourceBootstrap"`
	SourceClusterID string `json:"sourceClusterId"`
	Pushes          bool   `json:"pushes,omitempty"` // The mirror writes to that cluster.
}

// List returns every mirror, sorted by name.
func (c *Client) List(ctx context.Context) ([]Mirror, error) {
	resp, err := call[*mirrormsg.ListMirrorsResponse](ctx, c, new(mirrormsg.ListMirrorsRequest), 0)
	if err != nil {
		return nil, err
	}
	var mirrors []Mirror
	for _, m := range resp.Mirrors {
		mirrors = append(mirrors, Mirror{
			Mirror:          m.Mirror,
			Topics:          m.Topics,
			SourceBootstrap: m.SourceBootstrap,
			SourceClusterID: m.SourceClusterID,
			Pushes:          m.Pushes,
		})
	}
	return mirrors, nil
}

// Settings returns the settings that a mirror was given. Secrets come back empty.
func (c *Client) Settings(ctx context.Context, mirror string) (map[string]string, error) {
	resp, err := send[*kmsg.DescribeConfigsResponse](ctx, c, &kmsg.DescribeConfigsRequest{
		Resources: []kmsg.DescribeConfigsRequestResource{{ResourceType: mirrormsg.ConfigResourceType, ResourceName: mirror}},
	}, 0)
	if err != nil {
		return nil, err
	}
	settings := map[string]string{}
	for _, r := range resp.Resources {
		if err := protocol.ErrorFor(r.ErrorCode, r.ErrorMessage); err != nil {
			return nil, err
		}
		for _, s := range r.Configs {
			if s.Source != mirrormsg.ConfigSource {
				continue
			}
			settings[s.Name] = ""
			if s.Value != nil {
				settings[s.Name] = *s.Value
			}
		}
	}
	return settings, nil
}

// Alter sets some of a mirror's settings and returns others to their defaults, in one step that takes effect at once.
// Like Create, it drops client settings that mean nothing to a mirror, such as acks.
func (c *Client) Alter(ctx context.Context, mirror string, set map[string]string, remove ...string) error {
	resource := kmsg.IncrementalAlterConfigsRequestResource{ResourceType: mirrormsg.ConfigResourceType, ResourceName: mirror}
	for _, name := range slices.Sorted(maps.Keys(set)) {
		resource.Configs = append(resource.Configs,
			kmsg.IncrementalAlterConfigsRequestResourceConfig{Name: name, Op: kmsg.IncrementalAlterConfigOpSet, Value: new(set[name])})
	}
	for _, name := range remove {
		resource.Configs = append(resource.Configs,
			kmsg.IncrementalAlterConfigsRequestResourceConfig{Name: name, Op: kmsg.IncrementalAlterConfigOpDelete})
	}
	resp, err := send[*kmsg.IncrementalAlterConfigsResponse](ctx, c,
		&kmsg.IncrementalAlterConfigsRequest{Resources: []kmsg.IncrementalAlterConfigsRequestResource{resource}}, 0)
	if err != nil {
		return err
	} else if len(resp.Resources) != 1 {
		return fmt.Errorf("the broker answered for %d mirrors, not for one", len(resp.Resources))
	}
	return protocol.ErrorFor(resp.Resources[0].ErrorCode, resp.Resources[0].ErrorMessage)
}

// Replace is Alter that leaves a mirror with the given settings and no others.
func (c *Client) Replace(ctx context.Context, mirror string, settings map[string]string) error {
	old, err := c.Settings(ctx, mirror)
	if err != nil {
		return err
	}
	maps.DeleteFunc(old, func(name, _ string) bool {
		_, kept := settings[name]
		return kept
	})
	return c.Alter(ctx, mirror, settings, slices.Sorted(maps.Keys(old))...)
}
