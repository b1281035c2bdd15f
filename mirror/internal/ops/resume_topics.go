package ops

import (
	"context"

	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// resumeTopics serves ResumeMirrorTopics. It makes a new request even of a topic that is not paused, since a partition may have failed.
func (s *Server) resumeTopics(
	ctx context.Context, req *mirrormsg.ResumeMirrorTopicsRequest, resp *mirrormsg.ResumeMirrorTopicsResponse,
) error {
	ctx, cancel := within(ctx, req.TimeoutMillis)
	defer cancel()
	results, err := s.selectTopics(ctx, req.Selection, true)
	if err != nil {
		return err
	}
	resp.Topics = results
	s.request(ctx, req.Mirror, results, func(t *intent.Topic, entry *intent.TopicEntry) (bool, error) {
		entry.Goal = lifecycle.Follow
		entry.Truncate = req.Truncate
		entry.Recopy = req.Recopy
		return true, refuseRemoved(t)
	})
	s.awaitMirroring(ctx, results, results.unfailed())
	return nil
}
