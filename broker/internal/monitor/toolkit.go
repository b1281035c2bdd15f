package monitor

// This file keeps the passwords and keys in web.config.file out of what exporter-toolkit reports.

import (
	"context"
	"errors"
	"log/slog"
	"regexp"
)

// quotedValue matches what the YAML parser quotes of a value that it cannot use.
var quotedValue = regexp.MustCompile("(?s) `.*?` into")

func withoutValues(err error) error {
	return errors.New(quotedValue.ReplaceAllString(err.Error(), " into"))
}

// A toolkitHandler passes on only warnings and errors, since we say ourselves where we listen.
type toolkitHandler struct{ slog.Handler }

func (h toolkitHandler) Enabled(ctx context.Context, level slog.Level) bool {
	return level >= slog.LevelWarn && h.Handler.Enabled(ctx, level)
}

func (h toolkitHandler) Handle(ctx context.Context, r slog.Record) error {
	clean := slog.NewRecord(r.Time, r.Level, "web.config.file: "+r.Message, r.PC)
	r.Attrs(func(a slog.Attr) bool {
		clean.AddAttrs(slog.String(a.Key, quotedValue.ReplaceAllString(a.Value.String(), " into")))
		return true
	})
	return h.Handler.Handle(ctx, clean)
}
