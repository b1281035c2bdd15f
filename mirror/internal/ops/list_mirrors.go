package ops

import (
	"context"
	"maps"
	"slices"

	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// ListMirrors serves ListMirrors.
func (s *Server) ListMirrors(ctx context.Context, req *mirrormsg.ListMirrorsRequest, resp *mirrormsg.ListMirrorsResponse) (err error) {
	v := s.intents.Recent(ctx)
	active := map[string]int32{}
	for _, t := range v.Topics {
		if !t.Stopped() {
			active[t.Entry.Mirror]++
		}
	}
	for _, p := range v.Pushes {
		if !p.Stopped() {
			active[p.Entry.Mirror]++
		}
	}
	for _, name := range slices.Sorted(maps.Keys(v.Mirrors)) {
		m := v.Mirrors[name]
		resp.Mirrors = append(resp.Mirrors, mirrormsg.ListedMirror{
			Mirror:          name,
			Topics:          active[name],
			SourceBootstrap: m.Settings.Connection.Source.Bootstrap,
			SourceClusterID: m.Entry.SourceClusterID,
			Pushes:          m.Pushes(),
		})
	}
	if req.History {
		resp.Events, err = v.History()
	}
	return err
}
