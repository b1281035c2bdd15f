package ops

// This file is the mirror's part in DeleteTopics, which the broker serves without telling its extensions.

import (
	"context"
	"errors"
	"time"

	"github.com/kmirror/kmirror/internal/sleep"
)

// forgetTimeout bounds one round of forgetDeleted.
const forgetTimeout = 5 * time.Second

// Run drops the intent and the records of deleted topics, and the plans of deleted mirrors, at each refresh interval, until ctx ends.
// It then ends the work that requests still have under way.
func (s *Server) Run(ctx context.Context) {
	defer s.stop()
	for sleep.For(ctx, s.intents.View().Broker.RefreshInterval) {
		if err := s.forgetDeleted(ctx); err != nil {
			s.host.Logger().Debug("the state of deleted topics is kept until the next round", "error", err)
		}
	}
}

func (s *Server) forgetDeleted(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, forgetTimeout)
	defer cancel()
	err := errors.Join(s.intents.ForgetDeleted(ctx), s.intents.ForgetDeletedPushes(ctx))
	return errors.Join(err, s.states.ForgetDeleted(ctx), s.plans.ForgetDeleted(ctx))
}
