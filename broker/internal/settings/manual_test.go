package settings

import (
	"slices"
	"testing"

	"github.com/kmirror/kmirror/internal/manual"
	"github.com/kmirror/kmirror/protocol/props"
)

func TestManualListsEverySetting(t *testing.T) {
	const page = "../../../docs/settings.md"
	rest := Broker().Defs()
	for name, defs := range map[string][]props.Def{
		"node": nodeDefs(), "network": networkDefs(), "controller": controllerDefs(), "replication": replicaDefs(),
		"logs": slices.Concat(logDefs(), topicDefaultDefs()), "groups": slices.Concat(offsetDefs(), groupDefs(), shareDefs()),
		"transactions": transactionDefs(), "security": securityDefs(),
	} {
		manual.Check(t, page, name, manual.SettingsTable(defs))
		for _, listed := range defs {
			rest = slices.DeleteFunc(rest, func(d props.Def) bool { return d.Name == listed.Name })
		}
	}
	if len(rest) > 0 {
		t.Errorf("these are in no table:\n%s", manual.SettingsTable(rest))
	}
	manual.Check(t, page, "topic", manual.SettingsTable(Topic().Defs()))
	manual.Check(t, page, "group", manual.SettingsTable(Group().Defs()))
}
