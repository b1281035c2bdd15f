package intent

import (
	"slices"
	"testing"

	"github.com/kmirror/kmirror/internal/manual"
	"github.com/kmirror/kmirror/protocol/props"
	"github.com/kmirror/kmirror/protocol/security"
)

func TestManualListsEverySetting(t *testing.T) {
	const page = "../../../docs/settings.md"
	secures := func(d props.Def) bool { return security.Covers(d.Name) }
	doesNotSecure := func(d props.Def) bool { return !secures(d) }
	manual.Check(t, page, "mirroring", manual.SettingsTable(BrokerDefs()))
	manual.Check(t, page, "mirrored topic", manual.SettingsTable(TopicDefs()))
	manual.Check(t, page, "mirror", manual.SettingsTable(slices.DeleteFunc(MirrorSchema().Defs(), secures)))
	manual.Check(t, page, "source security", manual.SettingsTable(slices.DeleteFunc(MirrorSchema().Defs(), doesNotSecure)))
}
