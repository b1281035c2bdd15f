package ops

import (
	"context"

	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// pauseTopics serves PauseMirrorTopics.
func (s *Server) pauseTopics(
	ctx context.Context, req *mirrormsg.PauseMirrorTopicsRequest, resp *mirrormsg.PauseMirrorTopicsResponse,
) error {
	ctx, cancel := within(ctx, req.TimeoutMillis)
	defer cancel()
	results, err := s.selectTopics(ctx, req.Selection, true)
	if err != nil {
		return err
	}
	resp.Topics = results
	s.request(ctx, req.Mirror, results, func(t *intent.Topic, entry *intent.TopicEntry) (bool, error) {
		alreadyPaused := t.Entry.Goal == lifecycle.Pause
		results.of(t.Name).Unchanged = alreadyPaused
		entry.Goal = lifecycle.Pause
		return !alreadyPaused, refuseRemoved(t)
	})
	s.await(ctx, results, results.unfailed(), condition{holds: answered, unmet: "have not yet paused"})
	return nil
}
