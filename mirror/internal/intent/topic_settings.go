package intent

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/protocol/props"
)

// TopicSettings are the settings of a topic that copying depends on.
type TopicSettings struct {
	MinISR          int
	Compacted       bool
	DeleteRetention time.Duration
	Retention       lifecycle.Retention

	allThrottled bool
	throttled    map[replica]bool
}

type replica struct{ partition, broker int32 }

// ParseTopicSettings reads a topic's settings in force.
func ParseTopicSettings(v props.Values) *TopicSettings {
	s := &TopicSettings{
		MinISR:          v.Int("min.insync.replicas"),
		Compacted:       slices.Contains(v.List("cleanup.policy"), "compact"),
		DeleteRetention: v.Millis("delete.retention.ms"),
		throttled:       map[replica]bool{},
	}
	s.Retention = lifecycle.Retention{Age: -1, Bytes: -1}
	if slices.Contains(v.List("cleanup.policy"), "delete") {
		s.Retention = lifecycle.Retention{Age: v.Millis("retention.ms"), Bytes: v.Long("retention.bytes")}
	}
	for _, item := range v.List(throttledReplicasSetting) {
		var r replica
		if item == "*" {
			s.allThrottled = true
		} else if _, err := fmt.Sscanf(item, "%d:%d", &r.partition, &r.broker); err == nil {
			s.throttled[r] = true
		}
	}
	return s
}

// Throttled reports whether a replica comes under its broker's throttle.
func (s *TopicSettings) Throttled(partition, broker int32) bool {
	return s.allThrottled || s.throttled[replica{partition, broker}]
}

// keepsRecords reports whether a setting decides which records a topic holds. Such a one takes the source's value even where that
// is only a default, so that our defaults never delete what the source keeps.
func keepsRecords(setting string) bool {
	return slices.Contains([]string{
		"retention.ms", "retention.bytes", "cleanup.policy", "delete.retention.ms",
		"min.compaction.lag.ms", "max.compaction.lag.ms", "min.cleanable.dirty.ratio", "max.message.bytes",
		"segment.bytes", "segment.ms", // Retention and compaction act on whole segments.
	}, setting)
}

// DiffTopicSettings returns the edit that turns a topic's own settings into the source's. It also names the settings that it skips,
// because schema does not know them or their values.
func (m *Mirror) DiffTopicSettings(
	schema *props.Schema, ours map[string]string, theirs map[string]remote.Setting,
) (edit metadata.Edit, skipped []string) {
	readOnly := m.ReadOnly()
	synced := func(name string) bool { return !strings.HasPrefix(name, "mirror.") && !readOnly.Allows(name) }
	wanted := func(name string) bool {
		setting, ok := theirs[name]
		return ok && (setting.Override || keepsRecords(name))
	}
	edit.Set = map[string]string{}
	for name, setting := range theirs {
		if name == "delete.retention.ms" && setting.Value == "-1" { // Redpanda's word for never.
			setting.Value = strconv.FormatInt(math.MaxInt64, 10)
		}
		value, isSet := ours[name]
		switch {
		case !synced(name) || !wanted(name) || isSet && value == setting.Value:
		case schema.Check(name, setting.Value) != nil:
			skipped = append(skipped, name)
		default:
			edit.Set[name] = setting.Value
		}
	}
	for name := range ours {
		if synced(name) && !wanted(name) {
			edit.Delete = append(edit.Delete, name)
		}
	}
	return edit, skipped
}

// IsCompactedOnSource asks the source. One that does not serve DescribeConfigs is taken not to compact.
func IsCompactedOnSource(ctx context.Context, client *remote.Client, schema *props.Schema, topic string) (bool, error) {
	settings, err := client.Settings(ctx, []string{topic})
	if err = cmp.Or(err, settings[topic].Err); err != nil {
		return false, fmt.Errorf("read the source's settings of %s: %w", topic, err)
	}
	theirs := ParseTopicSettings(schema.Values(map[string]string{"cleanup.policy": settings[topic].Settings["cleanup.policy"].Value}))
	return theirs.Compacted, nil
}
