package quorum

import (
	"context"
	"io"
	"log/slog"

	"github.com/hashicorp/go-hclog"
)

// newLogger sends Raft's lines to ours. Raft reports as errors what is routine while a peer is down, and
// the broker says in its own words when it has no controller, so they are all for debugging but those about the disk.
func newLogger(to *slog.Logger) hclog.Logger {
	logger := hclog.NewInterceptLogger(&hclog.LoggerOptions{Output: io.Discard, Level: hclog.Off})
	logger.RegisterSink(&sink{to})
	return logger
}

type sink struct{ to *slog.Logger }

func (s *sink) Accept(_ string, level hclog.Level, message string, args ...any) {
	ours := slog.LevelDebug
	switch message {
	case "failed to commit logs", "failed to append to logs", "failed to take snapshot", "failed to restore snapshot", "failed to persist vote":
		ours = slog.LevelError
	}
	if level >= hclog.Info {
		s.to.Log(context.Background(), ours, "raft: "+message, args...)
	}
}
