package intent

// This file decides which topics mirror.start.offset.spec applies to. One that appears on the source later is copied whole: the
// mirror finds it only after its first records have been written, and those are as new as any.

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
)

// StartSetting says where the copy of a topic starts.
const StartSetting = "mirror.start.offset.spec"

// ParseTime reads an ISO 8601 time, which must name its zone.
func ParseTime(text string) (time.Time, error) {
	for _, clock := range []string{"2006-01-02T15:04:05", "2006-01-02T15:04", "20060102T150405"} {
		for _, zone := range []string{"Z07:00", "Z0700", "Z07"} {
			if t, err := time.Parse(clock+zone, strings.ToUpper(text)); err == nil {
				return t, nil
			}
		}
	}
	return time.Time{}, errors.New("a time needs a date, a time of day and a zone, as in 2026-01-31T08:00:00Z or 2026-01-31T09:00:00+01:00")
}

// parseStart returns nil for earliest.
func parseStart(spec string) (*lifecycle.Start, error) {
	switch strings.ToLower(spec) {
	case "earliest":
		return nil, nil
	case "latest":
		return &lifecycle.Start{Millis: lifecycle.Latest}, nil
	}
	t, err := ParseTime(spec)
	if err != nil {
		return nil, errors.New("must be earliest, latest or a time; " + err.Error())
	}
	return &lifecycle.Start{Millis: max(0, t.UnixMilli())}, nil
}

// startOf returns where the copy of a topic that is added now starts.
func (v *View) startOf(m *Mirror, a Addition, opts AddOptions) *lifecycle.Start {
	if m.Settings.Start == nil || opts.Yielded || opts.Discovered && v.hasSurveyed(m) {
		return nil
	}
	return &lifecycle.Start{Millis: m.Settings.Start.Millis, Partitions: int32(len(a.Source.Partitions))}
}

// hasSurveyed reports whether any topic that m discovers is a new one.
func (v *View) hasSurveyed(m *Mirror) bool {
	return string(v.entry(surveySpace, m.Name).Value) == m.surveyDigest()
}

func (m *Mirror) surveyDigest() string {
	selecting := map[string]string{}
	for _, name := range []string{"mirror.topics.include", "mirror.topics.exclude"} {
		selecting[name] = m.Entry.Settings[name]
	}
	return metadata.Digest(selecting)
}

// NoteSurvey records that m has discovered all the topics that its filters select.
func (s *Store) NoteSurvey(ctx context.Context, m *Mirror) error {
	if m.Settings.Start == nil {
		return nil
	}
	return s.changeOne(ctx, m.Name, func(v *View, name string) (*metadata.Change, error) {
		if v.Mirrors[name] == nil || v.hasSurveyed(m) {
			return nil, nil
		}
		change := v.replace(surveySpace, name, []byte(m.surveyDigest()))
		change.Require = append(change.Require, v.entry(mirrorSpace, name))
		return change, nil
	})
}
