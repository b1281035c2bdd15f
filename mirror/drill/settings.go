package drill

// This file turns a server.properties, which may be that of a standby's node, into the settings of a node that stands alone.

import (
	"cmp"
	"fmt"
	"maps"
	"net"
	"slices"
	"strings"

	"github.com/kmirror/kmirror/protocol/props"
)

// DefaultAddress is where a drill listens if nothing says otherwise.
const DefaultAddress = "127.0.0.1:9192"

// nodeSettings returns all but log.dirs. Taken has the addresses that the standby advertises.
func nodeSettings(cfg Config, taken []string) (map[string]string, error) {
	expanded, err := props.Expand(cfg.Settings)
	if err != nil {
		return nil, err
	}
	settings := map[string]string{}
	maps.Copy(settings, expanded)
	controllers := splitList(strings.ToUpper(settings["controller.listener.names"]))
	isController := func(listener string) bool { return slices.Contains(controllers, strings.ToUpper(nameOf(listener))) }
	listeners := slices.DeleteFunc(splitList(settings["listeners"]), isController)
	advertised := slices.DeleteFunc(splitList(settings["advertised.listeners"]), isController)
	if cfg.Listen != "" || len(listeners) == 0 {
		advertised = nil
		listeners, err = listenAt(cmp.Or(cfg.Listen, DefaultAddress), listeners, interBrokerName(settings))
		if err != nil {
			return nil, err
		}
	}
	for _, listener := range slices.Concat(listeners, advertised) {
		_, address, _ := strings.Cut(listener, "://")
		if slices.ContainsFunc(taken, func(theirs string) bool { return strings.EqualFold(theirs, address) }) {
			const format = "%s is an address of the standby's, and test applications must not reach that; give the drill its own with --listen"
			return nil, fmt.Errorf(format, address)
		}
	}
	maps.DeleteFunc(settings, func(name, _ string) bool { return tiesToCluster(name) })
	settings["listeners"] = strings.Join(listeners, ",")
	if len(advertised) > 0 {
		settings["advertised.listeners"] = strings.Join(advertised, ",")
	}
	return settings, nil
}

// tiesToCluster reports whether a setting is about other nodes, or names something that the standby's node is using.
func tiesToCluster(name string) bool {
	return strings.HasPrefix(name, "controller.") || strings.HasSuffix(name, ".replication.factor") || slices.Contains([]string{
		"node.id", "broker.id", "process.roles", "log.dir", "log.dirs", "advertised.listeners",
		"metrics.listener", "metrics.pprof.enable", "web.config.file", "password.encoder.secret", "password.encoder.old.secret",
	}, name)
}

// listenAt gives the address to the first listener that is not only for brokers, and free ports on loopback to the others.
func listenAt(address string, listeners []string, interBroker string) ([]string, error) {
	if _, _, err := net.SplitHostPort(address); err != nil {
		return nil, fmt.Errorf("--listen %q is not HOST:PORT", address)
	}
	if len(listeners) == 0 {
		return []string{"PLAINTEXT://" + address}, nil
	}
	first := max(0, slices.IndexFunc(listeners, func(l string) bool { return !strings.EqualFold(nameOf(l), interBroker) }))
	moved := []string{nameOf(listeners[first]) + "://" + address}
	for i, listener := range listeners {
		if i != first {
			moved = append(moved, nameOf(listener)+"://127.0.0.1:0")
		}
	}
	return moved, nil
}

func interBrokerName(settings map[string]string) string {
	return strings.TrimSpace(cmp.Or(settings["inter.broker.listener.name"], settings["security.inter.broker.protocol"]))
}

func nameOf(listener string) string {
	name, _, _ := strings.Cut(listener, "://")
	return name
}

func splitList(list string) (items []string) {
	for item := range strings.SplitSeq(list, ",") {
		if item = strings.TrimSpace(item); item != "" {
			items = append(items, item)
		}
	}
	return items
}
