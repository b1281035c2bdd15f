package admin

import (
	"context"
	"maps"
	"slices"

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
