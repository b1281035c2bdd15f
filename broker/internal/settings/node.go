package settings

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strconv"
	"strings"

	"github.com/kmirror/kmirror/protocol/props"
	"github.com/kmirror/kmirror/protocol/security"
)

// A Node is what a server.properties says about one node's place in its cluster.
type Node struct {
	ID        int32
	Rack      string
	Dirs      []string
	Listeners []Listener
	// InterBroker names the listener that brokers use to reach each other.
	InterBroker string
	// ToVoters names the listener at which voters are reached. A node that is no voter need not have it.
	ToVoters string
	// Protocols gives the protocol of each listener, and of ToVoters.
	Protocols map[string]string
	// Voters gives each of the first voters' controller address. Bootstrap lists the bootstrap servers but for this
	// node's own, which is InBootstrap. A cluster of one has neither Voters nor Bootstrap.
	Voters      map[int32]string
	Bootstrap   []string
	InBootstrap string
	// MeantToJoin, unless empty, is a setting that makes sense only in a cluster of several, of which the others name no node.
	MeantToJoin string
	// ControllerAddress is where others reach this node's controller listener, or "" if it has none. Port 0 stands for the bound port.
	ControllerAddress string
	// Ignored lists, sorted, the settings given that have no meaning here.
	Ignored []string
}

// Resolve checks the settings of a server.properties and works out the node that they describe.
func Resolve(schema *props.Schema, given map[string]string) (Node, error) {
	ignored, err := checkEach(schema, given)
	if err != nil {
		return Node{}, err
	}
	v := schema.Values(given)
	n := Node{ID: v.Int32("node.id"), Rack: v.String("broker.rack"), Dirs: v.List("log.dirs"), Ignored: ignored}
	if old := v.Int32("broker.id"); old >= 0 {
		if v.IsSet("node.id") && old != n.ID {
			return Node{}, fmt.Errorf("node.id is %d but broker.id is %d; remove broker.id", n.ID, old)
		}
		n.ID = old
	}
	if !v.IsSet("log.dirs") && v.IsSet("log.dir") {
		n.Dirs = v.List("log.dir")
	}
	switch {
	case len(n.Dirs) == 0:
		return Node{}, errors.New("log.dirs names no directory")
	case slices.ContainsFunc(n.Dirs, func(dir string) bool { return strings.Contains(dir, " #") || strings.ContainsAny(dir[:1], `"'`) }):
		return Node{}, fmt.Errorf("log.dirs %q holds a comment or quotes, which would be part of the path; remove them",
			strings.Join(n.Dirs, ","))
	case !slices.Contains(v.List("process.roles"), "broker"):
		return Node{}, errors.New("process.roles lacks broker, and every kmirror node is one; " +
			"set process.roles=broker,controller and give the node a listener for clients")
	}
	if err := n.resolveListeners(v); err != nil {
		return Node{}, err
	}
	if err := n.resolveQuorum(v); err != nil {
		return Node{}, err
	}
	return n, nil
}

// checkEach checks settings one by one, and returns the names of those that have no effect.
func checkEach(schema *props.Schema, given map[string]string) ([]string, error) {
	const webConfig = "web.config.file"
	var ignored []string
	var problems []error
	known := props.NewSchema(kafkaOnlyDefs(), schema.Defs())
	for _, name := range slices.Sorted(maps.Keys(given)) {
		base := name
		if _, overridden, ok := security.BaseName(name); ok && guards(overridden) {
			base = overridden
		}
		// Ignoring it would leave the listener open. Older exporters call it web.config.
		if name != webConfig && strings.HasSuffix(strings.TrimSuffix(name, ".file"), "web.config") {
			problems = append(problems, fmt.Errorf("unknown setting %q; did you mean %q?", name, webConfig))
		}
		d, defined := schema.Lookup(base)
		if _, near := known.Suggest(base); defined || near || security.Covers(base) {
			problems = append(problems, known.Check(base, given[name]))
		}
		if !defined || d.Doc == noEffect {
			ignored = append(ignored, name)
		}
	}
	return ignored, errors.Join(problems...)
}

func (n *Node) resolveQuorum(v props.Values) error {
	for _, entry := range v.List("controller.quorum.voters") {
		idText, address, _ := strings.Cut(entry, "@")
		id, idErr := strconv.ParseUint(strings.TrimSpace(idText), 10, 31)
		addresses, err := props.HostPorts(address)
		if idErr != nil || err != nil || len(addresses) != 1 {
			return fmt.Errorf("controller.quorum.voters: %q is not id@host:port", entry)
		}
		if _, twice := n.Voters[int32(id)]; twice {
			return fmt.Errorf("controller.quorum.voters names node %d twice", id)
		}
		if n.Voters == nil {
			n.Voters = map[int32]string{}
		}
		n.Voters[int32(id)] = addresses[0]
	}
	if err := n.resolveBootstrap(v); err != nil {
		return err
	}
	_, votes := n.Voters[n.ID]
	joins := len(n.Voters) > 0 || len(n.Bootstrap) > 0
	if !joins && n.InBootstrap == "" {
		n.MeantToJoin = n.settingForJoining(v)
	}
	own := slices.IndexFunc(n.Listeners, func(l Listener) bool { return l.Name == n.ToVoters })
	if own < 0 {
		own = slices.IndexFunc(n.Listeners, func(l Listener) bool { return l.Controller })
	}
	switch {
	case own >= 0:
		n.ControllerAddress = cmp.Or(n.Voters[n.ID], n.advertisedForVoters(v, n.Listeners[own]))
	case votes:
		return fmt.Errorf("node %d is in controller.quorum.voters but has no controller listener; "+
			"add CONTROLLER://%s to listeners and set controller.listener.names=CONTROLLER", n.ID, n.Voters[n.ID])
	case joins && v.IsSet("process.roles") && slices.Contains(v.List("process.roles"), "controller"):
		return fmt.Errorf("process.roles has controller, but node %d has no controller listener", n.ID)
	case len(n.Bootstrap) > 0 && n.ToVoters == "":
		return errors.New("controller.quorum.bootstrap.servers names other nodes, so set controller.listener.names " +
			"to the name of their controller listener")
	}
	return nil
}

func (n *Node) settingForJoining(v props.Values) string {
	switch {
	case v.Bool("controller.quorum.auto.join.enable"):
		return "controller.quorum.auto.join.enable=true"
	case n.ToVoters != "" && !slices.Contains(v.List("process.roles"), "controller"):
		return "process.roles=broker"
	}
	return ""
}

// advertisedForVoters prefers what the operator has written to this machine's name, and that to a loopback address.
func (n *Node) advertisedForVoters(v props.Values, l Listener) string {
	advertised, _ := parseListeners(v, "advertised.listeners") // Checked by advertise.
	host, _, _ := net.SplitHostPort(n.InBootstrap)
	if indexOf(advertised, l.Name) < 0 && n.InBootstrap != "" && (len(n.Bootstrap) > 0 || !local(host)) {
		return n.InBootstrap
	}
	return cmp.Or(l.Advertised, l.Address)
}

func local(host string) bool { return host == "localhost" || net.ParseIP(host).IsLoopback() }

func (n *Node) resolveBootstrap(v props.Values) error {
	for _, entry := range v.List("controller.quorum.bootstrap.servers") {
		id, _, found := strings.Cut(entry, "@")
		if _, err := strconv.ParseUint(id, 10, 31); found && err == nil {
			return errors.New("controller.quorum.bootstrap.servers takes host:port, without the node id that controller.quorum.voters has")
		}
		addresses, err := props.HostPorts(entry)
		if err != nil {
			return fmt.Errorf("controller.quorum.bootstrap.servers: %w", err)
		}
		for _, address := range addresses {
			if slices.ContainsFunc(n.Listeners, func(l Listener) bool { return l.Controller && l.answersAt(address) }) {
				n.InBootstrap = address
			} else if !slices.Contains(n.Bootstrap, address) {
				n.Bootstrap = append(n.Bootstrap, address)
			}
		}
	}
	return nil
}

// answersAt reports whether address is evidently this listener's. It looks up no names.
func (l Listener) answersAt(address string) bool {
	host, port, _ := net.SplitHostPort(address)
	boundHost, boundPort, _ := net.SplitHostPort(l.Address)
	return address == l.Advertised || port == boundPort && (host == boundHost || local(host) && (local(boundHost) || wildcard(boundHost)))
}
