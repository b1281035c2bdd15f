package quorum

import (
	"context"
	"io"
	"log/slog"

	"github.com/hashicorp/go-hclog"
)

// newLogger sends Raft's lines to ours. Raft reports as errors what is routine while a peer is down, and the broker
// says in its own words when it has no controller or cannot write, so they are all for debugging but one.
func newLogger(to *slog.Logger) hclog.Logger {
	logger := hclog.NewInterceptLogger(&hclog.LoggerOptions{Output: io.Discard, Level: hclog.Off})
	logger.RegisterSink(&sink{to})
	return logger
}

type sink struct{ to *slog.Logger }

func (s *sink) Accept(_ string, level hclog.Level, message string, args ...any) {
	ours := slog.LevelDebug
	if message == "failed to restore snapshot" {
		ours = slog.LevelError
	}
	if level >= hclog.Info {
		s.to.Log(context.Background(), ours, "raft: "+message, args...)
	}
}
