package ops

import (
	"context"

	"github.com/kmirror/kmirror/mirror/internal/cluster"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// previewCuts tells another broker what adding topics would cut from the partitions that this one leads.
func (s *Server) previewCuts(ctx context.Context, q cluster.CutsQuery) ([]mirrormsg.TopicResult, error) {
	ctx, cancel := within(ctx, q.TimeoutMillis)
	defer cancel()
	v, m, err := s.intents.CurrentMirror(ctx, q.Mirror)
	if err != nil {
		return nil, err
	}
	return s.engine.PreviewCuts(ctx, v, m, q.Topics), nil
}
