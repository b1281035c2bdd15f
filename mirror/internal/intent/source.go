package intent

// This file has the questions to a source whose meaning depends on a mirror's settings.

import (
	"context"
	"errors"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// SourceSettings returns the source's settings of topics. A mirror that excludes all settings does not ask, and gets none.
func (m *Mirror) SourceSettings(ctx context.Context, client *remote.Client, topics []string) (map[string]remote.TopicSettings, error) {
	if slices.Contains(m.Settings.TopicSettingsExclude, "*") {
		return nil, nil
	}
	settings, err := client.Settings(ctx, topics)
	if len(topics) > 0 && settings[topics[0]].Unsupported {
		const problem = "the source does not serve DescribeConfigs, so its topics' settings cannot be read; " +
			"to copy the records under this cluster's settings, set mirror.topic.properties.exclude=*"
		return nil, protocol.Errorf(kerr.UnsupportedVersion, problem)
	}
	return settings, err
}

// LastMirrored asks the source whether, and how far, it has copied the topic from the cluster ourID. A source that may not be asked
// is taken never to have, if the topic is new here and the source's settings do not show it to be a copy.
func (a Addition) LastMirrored(ctx context.Context, client *remote.Client, ourID string) (mirrormsg.LastMirroredTopic, error) {
	theirs, err := client.LastMirrored(ctx, ourID, a.Source.Name)
	if errors.Is(err, kerr.ClusterAuthorizationFailed) && a.Local == nil && !IsCopy(a.Settings) {
		return mirrormsg.LastMirroredTopic{}, nil
	}
	return theirs, err
}

// IsCopy reports whether a source topic's settings show it to be a mirror's read-only copy.
func IsCopy(settings remote.TopicSettings) bool { return settings.Settings[nameSetting].Value != "" }
