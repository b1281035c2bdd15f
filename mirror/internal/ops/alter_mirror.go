package ops

import (
	"context"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// loginPatience bounds the trial of new credentials. An operator must be able to mend a mirror whose source is down.
const loginPatience = 5 * time.Second

// alterMirror serves the config RPCs for a mirror.
func (s *Server) alterMirror(ctx context.Context, name string, edit metadata.Edit, validateOnly bool) error {
	var changes []string
	err := s.intents.AlterMirror(ctx, name, edit, validateOnly, func(m *intent.Mirror, next intent.MirrorEntry) error {
		changes = s.intents.DescribeChanges(m.Entry.Settings, next.Settings)
		source := s.intents.SettingsOf(next).Connection.Source
		old := m.Settings.Connection.Source
		if source.Security == old.Security && source.Bootstrap == old.Bootstrap {
			return nil
		}
		var clusterID string
		if source.Bootstrap != old.Bootstrap { // The old address may lead elsewhere for a while, and credentials must still be renewed.
			clusterID = m.Entry.SourceClusterID
		}
		ctx, cancel := context.WithTimeout(ctx, loginPatience)
		defer cancel()
		if err := remote.TryLogin(ctx, source, s.host.Dialer(), clusterID); err != nil {
			return protocol.Errorf(kerr.InvalidConfig, "nothing is changed, since the new settings do not work: %w", err)
		}
		return nil
	})
	if err == nil && !validateOnly && len(changes) > 0 {
		s.record(ctx, mirrormsg.Event{Mirror: name, Action: mirrormsg.ActionAlter, Notes: changes})
	}
	return err
}
