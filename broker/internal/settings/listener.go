package settings

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/kmirror/kmirror/protocol/props"
	"github.com/kmirror/kmirror/protocol/security"
)

// A Listener is one address on which a node takes connections.
type Listener struct {
	Name, Protocol string // In upper case.
	// Address is the host:port to bind.
	Address string
	// Advertised is the host:port that others are given, or "" for the bound address. Port 0 stands for the bound port.
	Advertised string
	// Controller is set if the listener carries the metadata quorum's traffic.
	Controller bool
}

func wildcard(host string) bool { return host == "" || net.ParseIP(host).IsUnspecified() }

// parseListeners reads the names and addresses in a list of NAME://host:port.
func parseListeners(v props.Values, key string) ([]Listener, error) {
	var listeners []Listener
	for _, entry := range v.List(key) {
		name, address, _ := strings.Cut(entry, "://")
		host, port, err := net.SplitHostPort(address)
		if _, portErr := strconv.ParseUint(port, 10, 16); err != nil || portErr != nil || name == "" || strings.ContainsAny(name+host, " \"'") {
			return nil, fmt.Errorf("%s: %q is not NAME://host:port, such as PLAINTEXT://127.0.0.1:9092", key, entry)
		}
		name = strings.ToUpper(name)
		if indexOf(listeners, name) >= 0 {
			return nil, fmt.Errorf("%s names %s twice", key, name)
		}
		listeners = append(listeners, Listener{Name: name, Address: address})
	}
	return listeners, nil
}

func indexOf(listeners []Listener, name string) int {
	return slices.IndexFunc(listeners, func(l Listener) bool { return l.Name == name })
}

func (n *Node) resolveListeners(v props.Values) (err error) {
	n.Listeners, err = parseListeners(v, "listeners")
	if err != nil {
		return err
	}
	n.Protocols = map[string]string{}
	if names := v.List("controller.listener.names"); len(names) > 0 {
		n.ToVoters = strings.ToUpper(names[0])
		n.Protocols[n.ToVoters], err = protocolOf(v, Listener{Name: n.ToVoters, Controller: true})
		if err != nil {
			return err
		}
	}
	for i := range n.Listeners {
		l := &n.Listeners[i]
		l.Controller = slices.ContainsFunc(v.List("controller.listener.names"), func(name string) bool { return strings.EqualFold(name, l.Name) })
		l.Protocol, err = protocolOf(v, *l)
		if err != nil {
			return err
		}
		n.Protocols[l.Name] = l.Protocol
		for _, other := range n.Listeners[:i] {
			if other.Address == l.Address && !strings.HasSuffix(l.Address, ":0") {
				return fmt.Errorf("listeners %s and %s both use %s", other.Name, l.Name, l.Address)
			}
		}
	}
	if err := n.advertise(v); err != nil {
		return err
	}
	return n.chooseInterBroker(v)
}

func protocolOf(v props.Values, l Listener) (string, error) {
	for _, entry := range v.List("listener.security.protocol.map") {
		name, protocol, _ := strings.Cut(strings.ToUpper(entry), ":")
		if protocol = strings.TrimSpace(protocol); !slices.Contains(security.Protocols(), protocol) {
			return "", fmt.Errorf("listener.security.protocol.map: %q is not NAME:PROTOCOL, with one of %s",
				entry, strings.Join(security.Protocols(), ", "))
		}
		if strings.TrimSpace(name) == l.Name {
			return protocol, nil
		}
	}
	switch {
	case slices.Contains(security.Protocols(), l.Name):
		return l.Name, nil
	case l.Controller && !v.IsSet("listener.security.protocol.map"):
		return "PLAINTEXT", nil
	}
	return "", fmt.Errorf("listener %s has no protocol; add %[1]s:PLAINTEXT to listener.security.protocol.map", l.Name)
}

// advertise fills in each listener's Advertised. As in Kafka, this machine's name stands in for a host left open.
func (n *Node) advertise(v props.Values) error {
	advertised, err := parseListeners(v, "advertised.listeners")
	if err != nil {
		return err
	}
	for _, a := range advertised {
		i := indexOf(n.Listeners, a.Name)
		if i < 0 {
			return fmt.Errorf("advertised.listeners names %s, which is not in listeners", a.Name)
		}
		if host, _, _ := net.SplitHostPort(a.Address); host != "" && wildcard(host) {
			return fmt.Errorf("advertised.listeners: clients cannot connect to %s; give this node's name or address", a.Address)
		}
		n.Listeners[i].Advertised = a.Address
	}
	for i, l := range n.Listeners {
		host, port, _ := net.SplitHostPort(cmp.Or(l.Advertised, l.Address))
		if wildcard(host) {
			if host, err = os.Hostname(); err != nil {
				return fmt.Errorf("find a name to advertise for listener %s (set advertised.listeners): %w", l.Name, err)
			}
			n.Listeners[i].Advertised = net.JoinHostPort(host, port)
		}
	}
	return nil
}

func (n *Node) chooseInterBroker(v props.Values) error {
	first := slices.IndexFunc(n.Listeners, func(l Listener) bool { return !l.Controller })
	if first < 0 {
		return errors.New("listeners has none for clients; add one such as PLAINTEXT://127.0.0.1:9092")
	}
	key := "inter.broker.listener.name"
	if v.String(key) == "" {
		key = "security.inter.broker.protocol"
	}
	n.InterBroker = strings.ToUpper(v.String(key))
	if i := indexOf(n.Listeners, n.InterBroker); i >= 0 && !n.Listeners[i].Controller {
		return nil
	}
	if v.IsSet(key) {
		return fmt.Errorf("%s is %s, which is not one of the listeners for clients, such as %s", key, n.InterBroker, n.Listeners[first].Name)
	}
	n.InterBroker = n.Listeners[first].Name
	return nil
}
