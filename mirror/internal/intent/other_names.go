package intent

// This file takes in settings that were written for something else: KIP-1279's names, and MirrorMaker 2's files.

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
	"github.com/kmirror/kmirror/protocol/props"
)

// withOurNames returns settings under kmirror's names. It refuses what would otherwise be ignored, so that more is copied than was asked.
func withOurNames(given map[string]string) (map[string]string, error) {
	if err := refuseMirrorMaker(given); err != nil {
		return nil, err
	}
	settings := map[string]string{}
	for _, name := range slices.Sorted(maps.Keys(given)) {
		value := given[name]
		ours := mirrormsg.SettingName(name)
		other, both := given[ours]
		switch {
		case both && strings.TrimSpace(other) != strings.TrimSpace(value):
			return nil, protocol.Errorf(kerr.InvalidConfig, "%s and %s are two names for one setting, and differ; remove one", name, ours)
		case name == "acls.exclude" && strings.TrimSpace(value) != "":
			return nil, protocol.Errorf(kerr.InvalidConfig, "acls.exclude is not supported; list the ACLs to copy in acls.include")
		case strings.TrimSpace(value) == mirrormsg.StoredSecret:
			return nil, protocol.Errorf(kerr.InvalidConfig, "%.100s stands for a secret that this mirror does not have; give its value", name)
		}
		settings[ours] = value
	}
	return settings, nil
}

// A flow is one direction of a MirrorMaker 2 file. A setting is looked for under each of the prefixes in turn.
type flow struct {
	title                        string
	flowPrefixes, clientPrefixes []string
}

// flowsOf returns none unless the settings are a MirrorMaker 2 file, or those of its connector.
func flowsOf(given map[string]string) (flows []flow) {
	if given["source.cluster.bootstrap.servers"] != "" {
		return []flow{{title: "the connector", flowPrefixes: []string{""}, clientPrefixes: []string{"source.consumer.", "source.cluster."}}}
	}
	aliases := strings.FieldsFunc(given["clusters"], func(r rune) bool { return r == ',' || r == ' ' })
	flowFrom := func(source, name string) flow {
		return flow{title: name, flowPrefixes: []string{name + ".", ""}, clientPrefixes: []string{source + ".consumer.", source + ".", ""}}
	}
	for _, key := range slices.Sorted(maps.Keys(given)) {
		name, isSwitch := strings.CutSuffix(key, ".enabled")
		source, target, _ := strings.Cut(name, "->")
		if isSwitch && slices.Contains(aliases, source) && slices.Contains(aliases, target) && isTrue(given[key]) {
			flows = append(flows, flowFrom(source, name))
		}
	}
	if len(flows) == 0 && len(aliases) > 1 {
		flows = append(flows, flowFrom(aliases[0], aliases[0]+"->"+aliases[1]))
	}
	return flows
}

func isTrue(value string) bool { return strings.EqualFold(strings.TrimSpace(value), "true") }

// refuseMirrorMaker gives, on lines that begin with two spaces, the mirror's file that does the same as each flow.
func refuseMirrorMaker(given map[string]string) error {
	const maxFlows = 10
	flows := flowsOf(given)
	if len(flows) == 0 {
		return nil
	}
	var lines []string
	for _, f := range flows[:min(len(flows), maxFlows)] {
		lines = append(lines, "# "+f.title)
		lines = append(lines, f.mirrorFile(given)...)
	}
	const format = "these are settings of MirrorMaker 2. A mirror runs in the destination and keeps topics' names; " +
		"give it a file like this, one for each flow:\n  %s"
	return protocol.Errorf(kerr.InvalidConfig, format, strings.Join(lines, "\n  "))
}

func lookUp(given map[string]string, prefixes []string, otherwise string, names ...string) string {
	for _, prefix := range prefixes {
		for _, name := range names {
			if value, isSet := given[prefix+name]; isSet {
				return strings.TrimSpace(value)
			}
		}
	}
	return otherwise
}

// mirrorFile spells out MirrorMaker's defaults, which are not ours. It shows no value that may be secret.
func (f flow) mirrorFile(given map[string]string) []string {
	ofFlow := func(otherwise string, names ...string) string {
		return lookUp(given, f.flowPrefixes, otherwise, names...)
	}
	settings := map[string]string{
		"bootstrap.servers":     lookUp(given, f.clientPrefixes, "", "bootstrap.servers"),
		"mirror.topics.include": ofFlow(".*", "topics"),
		"mirror.topics.exclude": ofFlow(`mm2.*\.internal,.*\.replica,__.*`, "topics.exclude", "topics.blacklist"),
		"mirror.groups.include": ofFlow(".*", "groups"),
		"mirror.groups.exclude": ofFlow("console-consumer-.*,connect-.*,__.*", "groups.exclude", "groups.blacklist"),
	}
	if !isTrue(ofFlow("true", "sync.topic.acls.enabled")) {
		settings["mirror.acl.include"] = ""
	}
	if !isTrue(ofFlow("true", "sync.topic.configs.enabled")) {
		settings["mirror.topic.properties.exclude"] = "*"
	} else if excluded := ofFlow("", "config.properties.exclude", "config.properties.blacklist"); excluded != "" {
		settings["mirror.topic.properties.exclude"] = strings.NewReplacer(`\.`, ".", ".*", "*").Replace(excluded)
	}
	toCopy := map[string]string{}
	for _, prefix := range f.clientPrefixes {
		for key := range given {
			name, hasPrefix := strings.CutPrefix(key, prefix)
			switch {
			case !hasPrefix || name != "security.protocol" && !strings.HasPrefix(name, "ssl.") && !strings.HasPrefix(name, "sasl."):
			case name == "security.protocol" || name == "sasl.mechanism":
				settings[name] = cmp.Or(settings[name], strings.TrimSpace(given[key]))
			default:
				toCopy[name] = cmp.Or(toCopy[name], "<the value of "+key+">")
			}
		}
	}
	return slices.Concat(props.Format(settings), props.Format(toCopy))
}
