package broker

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"

	"github.com/kmirror/kmirror/broker/internal/api"
	"github.com/kmirror/kmirror/broker/internal/node"
	"github.com/kmirror/kmirror/broker/internal/server"
	"github.com/kmirror/kmirror/broker/internal/settings"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/security"
)

// listeners are a broker's sockets, by listener name.
type listeners struct {
	given, bound map[string]net.Listener
	guards       []*security.Listener // Of those for clients, once they are served.
	first        string               // The address of the first one for clients.
}

// bind opens the listeners, and returns the advertised addresses of those for clients.
func (ls *listeners) bind(wanted []settings.Listener) (map[string]string, error) {
	for name := range ls.given {
		if !slices.ContainsFunc(wanted, func(l settings.Listener) bool { return l.Name == name }) {
			return nil, fmt.Errorf("Config.Listeners has %q, which the listeners setting does not name", name)
		}
	}
	ls.bound = map[string]net.Listener{}
	endpoints := map[string]string{}
	for _, l := range wanted {
		socket := ls.given[l.Name]
		if socket == nil {
			var err error
			if socket, err = net.Listen("tcp", l.Address); err != nil {
				return nil, fmt.Errorf("listener %s: %w", l.Name, err)
			}
		}
		ls.bound[l.Name] = socket
		if l.Controller {
			continue
		}
		address := l.Advertised
		if address == "" && ls.given[l.Name] == nil {
			address = l.Address // A host name stays a name.
		}
		host, port, _ := net.SplitHostPort(cmp.Or(address, socket.Addr().String()))
		if port == "0" {
			_, port, _ = net.SplitHostPort(socket.Addr().String())
		}
		endpoints[l.Name] = net.JoinHostPort(host, port)
		ls.first = cmp.Or(ls.first, endpoints[l.Name])
	}
	return endpoints, nil
}

// withBoundPort puts a listener's port in an address whose own is 0.
func (ls *listeners) withBoundPort(address, listener string) string {
	host, port, _ := net.SplitHostPort(address)
	if port != "0" || ls.bound[listener] == nil {
		return address
	}
	_, port, _ = net.SplitHostPort(ls.bound[listener].Addr().String())
	return net.JoinHostPort(host, port)
}

// hasFixedPort reports whether a listener's port comes from the settings, and not from the kernel or the embedding program.
func (ls *listeners) hasFixedPort(all []settings.Listener, name string) bool {
	return ls.given[name] == nil && slices.ContainsFunc(all, func(l settings.Listener) bool {
		_, port, _ := net.SplitHostPort(l.Address)
		return l.Name == name && port != "0"
	})
}

// serve gives each listener the APIs that belong on it.
func (ls *listeners) serve(s *server.Server, n *node.Node, self settings.Node) error {
	for _, l := range self.Listeners {
		table := maps.Clone(n.APIs)
		var err error
		if l.Controller {
			table = protocol.Table{}
			err = table.Add(n.ControllerAPIs()...)
		} else if l.Name != self.InterBroker {
			maps.DeleteFunc(table, func(_ int16, api protocol.API) bool { return api.Unlisted })
		} else if _, votes := self.Voters[self.ID]; !votes && (len(self.Voters) > 0 || self.ControllerAddress == "" && len(self.Bootstrap) > 0) {
			err = table.Add(n.RaftAPI(), n.StandingAPI())
		} else {
			err = table.Add(n.StandingAPI())
		}
		users := api.Users(n)
		if l.Controller {
			users = nil // They are in the metadata that this listener carries.
		}
		guard, guardErr := security.NewListener(n.Endpoint(l.Name), users)
		if err := errors.Join(err, guardErr, table.Add(server.SASLAPIs()...), table.Add(api.Versions(table, n))); err != nil {
			return err
		}
		if !l.Controller {
			ls.guards = append(ls.guards, guard)
		}
		s.Serve(l.Name, ls.bound[l.Name], guard, table)
	}
	return nil
}

func (ls *listeners) close() {
	for _, l := range slices.Concat(slices.Collect(maps.Values(ls.given)), slices.Collect(maps.Values(ls.bound))) {
		_ = l.Close() // Most are closed already.
	}
}
