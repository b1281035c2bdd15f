package node

import (
	"fmt"
	"maps"
	"slices"

	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/security"
)

// Endpoint returns the security settings of a listener name, which need not be one of this node's listeners.
func (n *Node) Endpoint(name string) security.Endpoint {
	return security.Endpoint{
		Name: name, Protocol: n.opts.Protocols[name], Settings: n.opts.Given, Dialer: n.opts.Dialer, Logger: n.opts.Logger,
	}
}

// secure sets up how the node proves itself to the others, unless it is a cluster of one.
func (n *Node) secure() (err error) {
	if len(n.opts.Voters) == 0 {
		return nil
	}
	n.peers.toBrokers, err = n.Endpoint(n.opts.InterBroker).Client("sasl.mechanism.inter.broker.protocol")
	if err == nil {
		n.peers.toVoters, err = n.Endpoint(n.opts.ToVoters).Client("sasl.mechanism.controller.protocol")
	}
	return err
}

// connOptions is for a connection to another node: a voter's controller listener, or else its inter-broker one.
func (n *Node) connOptions(address string) protocol.ConnOptions {
	client := n.peers.toBrokers
	if slices.Contains(slices.Collect(maps.Values(n.opts.Voters)), address) {
		client = n.peers.toVoters
	}
	return client.Protect(protocol.ConnOptions{Dialer: n.opts.Dialer, ClientID: fmt.Sprint(protocol.PeerClientID, n.ID())})
}
