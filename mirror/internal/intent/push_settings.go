package intent

// This file has the settings of a mirror that pushes, and works out those of its topics on the target.

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/props"
)

const (
	directionSetting = "mirror.direction"
	// HoldSetting limits how long retention and compaction wait for a push.
	HoldSetting = "mirror.push.max.hold.ms"
	// TimestampTypeSetting must be CreateTime on the target, or its clock would replace the records' timestamps.
	TimestampTypeSetting = "message.timestamp.type"
)

// PushSettings are those that only a mirror which pushes has.
type PushSettings struct {
	// Topics takes the place of Settings.Topics, which then selects nothing.
	Topics  Filter
	MaxHold time.Duration
	// Tombstones says that they may fill the gaps of a compacted topic.
	Tombstones bool
}

func pushDefs() []props.Def {
	return []props.Def{
		{
			Name: directionSetting, Default: "pull", OneOf: []string{"pull", "push"}, Dynamic: true,
			Doc: "Whether the mirror reads from the cluster at bootstrap.servers, or writes to it. It cannot be altered.",
		},
		{
			Name: HoldSetting, Type: props.Long, Default: "259200000", Min: 1, Max: math.MaxInt64, Dynamic: true,
			Doc: "How long retention and compaction here wait for a push that has not caught up.",
		},
		{
			Name: "mirror.push.filler", Default: "auto", OneOf: []string{"auto", "markers"}, Dynamic: true,
			Doc: "What fills the gaps of a compacted backlog. With markers, a promotion does not wait for the target's cleaner.",
		},
	}
}

// withDirection returns settings as a mirror of its direction has them.
func withDirection(settings Settings, v props.Values, entry MirrorEntry) Settings {
	if v.String(directionSetting) == "push" {
		settings.Push = &PushSettings{
			Topics:     settings.Topics,
			MaxHold:    v.Millis(HoldSetting),
			Tombstones: entry.Target.Tombstones && v.String("mirror.push.filler") == "auto",
		}
		settings.Topics = Filter{}
	}
	return settings
}

// Pushes reports whether m writes to the cluster at its bootstrap.servers.
func (m *Mirror) Pushes() bool { return m.Settings.Push != nil }

// keepDirection refuses settings that would turn a mirror round.
func (s *Store) keepDirection(m *Mirror, next MirrorEntry) error {
	if m.Pushes() != (s.SettingsOf(next).Push != nil) {
		return protocol.Errorf(kerr.InvalidConfig, "%s cannot be altered; create another mirror for the other direction", directionSetting)
	}
	return nil
}

// whilePushing returns the settings that let the target take any batch as it is, and delete nothing by age or size. Ours are the
// topic's settings in force here.
func whilePushing(ours props.Values) map[string]string {
	const (
		// minSegmentBytes is above any batch, which Kafka refuses if it is larger than a segment.
		minSegmentBytes = 128 << 20
		// minSegmentMillis keeps a backlog, whose timestamps pass quickly, from becoming a segment for each batch.
		minSegmentMillis = 3_600_000
	)
	unlimited := strconv.FormatInt(math.MaxInt64, 10)
	settings := map[string]string{
		TimestampTypeSetting:                  "CreateTime",
		"compression.type":                    "producer",
		"message.timestamp.difference.max.ms": unlimited,
		"message.timestamp.before.max.ms":     unlimited,
		"message.timestamp.after.max.ms":      unlimited,
		"max.message.bytes":                   strconv.Itoa(minSegmentBytes),
		"retention.ms":                        "-1",
		"retention.bytes":                     "-1",
		"segment.bytes":                       strconv.FormatInt(max(ours.Long("segment.bytes"), minSegmentBytes), 10),
		"segment.ms":                          strconv.FormatInt(max(ours.Long("segment.ms"), minSegmentMillis), 10),
		"cleanup.policy":                      "delete",
		"min.cleanable.dirty.ratio":           "0.0",
	}
	if slices.Contains(ours.List("cleanup.policy"), "compact") {
		settings["cleanup.policy"] = "compact,delete" // DeleteRecords needs the second.
	}
	return settings
}

// PushingSetting returns the value that one of the settings which a push changes has on the target meanwhile.
func PushingSetting(ours props.Values, name string) string { return whilePushing(ours)[name] }

// UnfitSetting names a setting under which a topic of the target would change or delete what is pushed, or is "".
func UnfitSetting(ours props.Values, theirs map[string]remote.Setting) string {
	needed := whilePushing(ours)
	for _, name := range []string{TimestampTypeSetting, "compression.type", "retention.ms", "retention.bytes"} {
		if setting, known := theirs[name]; known && setting.Value != needed[name] {
			return name
		}
	}
	return ""
}

// isAsPushed reports whether a topic of the target has the settings that only a push would give it.
func isAsPushed(ours props.Values, theirs map[string]remote.Setting) bool {
	return UnfitSetting(ours, theirs) == "" && theirs["max.message.bytes"].Value == PushingSetting(ours, "max.message.bytes")
}

// MirrorOf names the mirror that pulls a topic of another kmirror cluster, given its settings there, or is "".
func MirrorOf(theirs map[string]remote.Setting) string { return theirs[nameSetting].Value }

// Overrides returns those of a topic's settings that are set on the topic itself.
func Overrides(settings map[string]remote.Setting) map[string]string {
	overrides := map[string]string{}
	for name, setting := range settings {
		if setting.Override {
			overrides[name] = setting.Value
		}
	}
	return overrides
}

// RememberSettings notes in an entry the target's values of the settings that a push changes. Earlier is the topic's last push to that
// target, which may have left its own there, or nil.
func (e *PushEntry) RememberSettings(ours props.Values, theirs map[string]remote.Setting, earlier *Push) {
	e.Overrides = map[string]string{}
	e.Defaults = map[string]string{}
	if earlier != nil && isAsPushed(ours, theirs) {
		maps.Copy(e.Overrides, earlier.Entry.Overrides)
		maps.Copy(e.Defaults, earlier.Entry.Defaults)
		return
	}
	for name := range whilePushing(ours) {
		if setting, known := theirs[name]; setting.Override {
			e.Overrides[name] = setting.Value
		} else if known {
			e.Defaults[name] = setting.Value
		}
	}
}

// TargetSettings are the overrides of a topic on the target.
type TargetSettings struct {
	// Current are those that it has. Pushing are for as long as the push runs, and Final for afterwards.
	Current, Pushing, Final map[string]string
	// AsPushed says that Current are a push's.
	AsPushed bool
	// Skipped names, in order, the topic's overrides here that the target does not know.
	Skipped []string
}

// TargetSettings works out the settings of t on the target. Ours are those in force here, and theirs those in force there. In the
// end the target has ours, but for those that the mirror excludes or that are unknown here: it keeps its own of these.
func (m *Mirror) TargetSettings(
	schema *props.Schema, t *metadata.Topic, entry PushEntry, ours props.Values, theirs map[string]remote.Setting,
) TargetSettings {
	s := TargetSettings{Current: Overrides(theirs), Final: map[string]string{}, AsPushed: isAsPushed(ours, theirs)}
	pushing := whilePushing(ours)
	excluded := m.ReadOnly().Allows
	for name, setting := range theirs {
		if _, changed := pushing[name]; changed {
			setting.Value, setting.Override = entry.Overrides[name]
			setting.Value = cmp.Or(setting.Value, entry.Defaults[name])
		}
		_, known := schema.Lookup(name)
		_, isSet := t.Configs[name]
		switch {
		case !known || excluded(name) || strings.HasPrefix(name, "mirror."):
			if setting.Override {
				s.Final[name] = setting.Value
			}
		case !setting.Override && setting.Value == ours.String(name) && (keepsRecords(name) || !isSet):
		case isSet || keepsRecords(name):
			s.Final[name] = ours.String(name)
		}
	}
	s.Pushing = maps.Clone(s.Final)
	for name, value := range pushing {
		if _, known := theirs[name]; known {
			s.Pushing[name] = value
		}
	}
	for _, name := range slices.Sorted(maps.Keys(t.Configs)) {
		if _, known := theirs[name]; !known && !excluded(name) && !strings.HasPrefix(name, "mirror.") {
			s.Skipped = append(s.Skipped, name)
		}
	}
	return s
}
