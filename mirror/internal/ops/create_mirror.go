package ops

import (
	"context"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/target"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// createMirror serves CreateMirror. It pins the cluster id that it finds at the source.
func (s *Server) createMirror(ctx context.Context, req *mirrormsg.CreateMirrorRequest, resp *mirrormsg.CreateMirrorResponse) error {
	ctx, cancel := context.WithTimeout(ctx, defaultTimeout)
	defer cancel()
	if err := metadata.CheckName(req.Mirror); err != nil {
		return protocol.Errorf(kerr.InvalidRequest, "mirror %w", err)
	}
	given := map[string]string{}
	for _, setting := range req.Settings {
		given[setting.Name] = setting.Value
	}
	settings, warnings, err := s.intents.AcceptSettings(given)
	resp.Warnings = warnings
	if err != nil {
		return err
	}
	v, err := s.intents.Current(ctx)
	if err != nil {
		return err
	}
	if old := v.Mirrors[req.Mirror]; old != nil {
		resp.Unchanged = true
		resp.SourceClusterID = old.Entry.SourceClusterID
		resp.Pushes = old.Pushes()
		return old.RequireSettings(settings)
	}
	if err := s.intents.CheckStorable(settings); err != nil {
		return err
	}
	entry := intent.MirrorEntry{Settings: settings}
	resp.Pushes = s.intents.SettingsOf(entry).Push != nil
	found, err := remote.Probe(ctx, s.intents.SettingsOf(entry).Connection.Source, s.host.Dialer())
	if resp.Pushes {
		err = target.Blame(err)
	}
	if err != nil {
		return protocol.Errorf(kerr.BrokerNotAvailable, "%w", err)
	}
	if found.ClusterID == v.Image.ClusterID {
		return protocol.Errorf(kerr.InvalidConfig, "bootstrap.servers leads to this very cluster; give the source's brokers")
	}
	entry.SourceClusterID = found.ClusterID
	resp.SourceClusterID = found.ClusterID
	resp.SourceBrokers = found.Brokers
	resp.SourceCanMirror = found.CanMirror
	resp.Warnings = append(resp.Warnings, found.Warnings...)
	if resp.Pushes {
		warnings, err := s.probeTarget(ctx, req.Mirror, &entry, req.ValidateOnly)
		resp.Warnings = append(resp.Warnings, warnings...)
		if err != nil {
			return err
		}
	}
	if !req.ValidateOnly {
		if err := s.states.CreateTopic(ctx); err != nil { // Now, since a failover may come when brokers are missing.
			return err
		}
	}
	if err := s.intents.CreateMirror(ctx, req.Mirror, entry, req.ValidateOnly); err != nil || req.ValidateOnly {
		return err
	}
	s.record(ctx, mirrormsg.Event{Mirror: req.Mirror, Action: mirrormsg.ActionCreate, Notes: s.intents.DescribeChanges(nil, settings)})
	return nil
}
