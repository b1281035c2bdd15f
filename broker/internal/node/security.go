package node

import (
	"context"
	"errors"
	"fmt"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/security"
)

// Endpoint returns the security settings of a listener name, which need not be one of this node's listeners.
func (n *Node) Endpoint(name string) security.Endpoint {
	return security.Endpoint{
		Name: name, Protocol: n.opts.Protocols[name], Settings: n.opts.Given, Dialer: n.opts.Dialer, Logger: n.opts.Logger,
	}
}

// secure sets up how the node proves itself to the others. One whose settings name no other starts without that, if
// need be, and says why when it is to call one.
func (n *Node) secure() (err error) {
	alone := len(n.opts.Voters) == 0 && len(n.opts.Bootstrap) == 0
	if alone && n.opts.ControllerAddress == "" {
		n.peers.unsecured = errors.New("this node has no controller listener, and its settings name no other node")
		return nil
	}
	n.peers.toBrokers, err = n.Endpoint(n.opts.InterBroker).Client("sasl.mechanism.inter.broker.protocol")
	if err == nil {
		n.peers.toVoters, err = n.Endpoint(n.opts.ToVoters).Client("sasl.mechanism.controller.protocol")
	}
	if alone {
		n.peers.unsecured = err
		return nil
	}
	return err
}

// connOptions is for a connection to another node's controller listener, or else to its inter-broker one.
func (n *Node) connOptions(controller bool) (protocol.ConnOptions, error) {
	if n.peers.unsecured != nil {
		return protocol.ConnOptions{}, fmt.Errorf("cannot call other nodes: %w", n.peers.unsecured)
	}
	client := n.peers.toBrokers
	if controller {
		client = n.peers.toVoters
	}
	return client.Protect(protocol.ConnOptions{Dialer: n.opts.Dialer, ClientID: fmt.Sprint(protocol.PeerClientID, n.ID())}), nil
}

func (n *Node) dial(ctx context.Context, to peer) (*protocol.Conn, error) {
	opts, err := n.connOptions(to.controller)
	if err != nil {
		return nil, err
	}
	conn, err := protocol.Dial(ctx, to.address, opts)
	if err != nil && to.controller {
		n.remind(ctx, to.address)
	}
	return conn, err
}

func (n *Node) exchangeWithController(ctx context.Context, address string, req kmsg.Request) (kmsg.Response, error) {
	return n.exchange(ctx, peer{address, true}, req)
}
