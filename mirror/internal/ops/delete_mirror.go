package ops

import (
	"context"

	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// deleteMirror serves DeleteMirror. The records in __mirror_state stay, for a failback.
func (s *Server) deleteMirror(ctx context.Context, req *mirrormsg.DeleteMirrorRequest, resp *mirrormsg.DeleteMirrorResponse) error {
	ctx, cancel := context.WithTimeout(ctx, defaultTimeout)
	defer cancel()
	v, err := s.intents.Current(ctx)
	if err != nil {
		return err
	}
	resp.Unchanged = v.Mirrors[req.Mirror] == nil
	if err := s.intents.DeleteMirror(ctx, req.Mirror); err != nil || resp.Unchanged {
		return err
	}
	s.record(ctx, mirrormsg.Event{Mirror: req.Mirror, Action: mirrormsg.ActionDelete})
	return nil
}
