package node

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/internal/acl"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/security"
)

// Endpoint returns the security settings of a listener name, which need not be one of this node's listeners.
func (n *Node) Endpoint(name string) security.Endpoint {
	return security.Endpoint{Name: name, Protocol: n.opts.Protocols[name], Settings: n.opts.Given, Dialer: n.opts.Dialer, Logger: n.opts.Logger}
}

// secure sets up the authorizer and, unless the node is a cluster of one, how it proves itself to the others.
func (n *Node) secure() (err error) {
	if n.config.Authorizer.Class != "" {
		n.authorizer = &acl.Authorizer{AllowUncovered: n.config.Authorizer.AllowUncovered}
		for user := range strings.SplitSeq(n.config.Authorizer.SuperUsers, ";") {
			n.authorizer.SuperUsers = append(n.authorizer.SuperUsers, strings.TrimSpace(user))
		}
	}
	if len(n.opts.Voters) == 0 {
		return nil
	}
	if n.peers.toBrokers, err = n.Endpoint(n.opts.InterBroker).Client("sasl.mechanism.inter.broker.protocol"); err == nil {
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

// Authorize returns the error, with the resource type's own code, if who may not do op.
func (n *Node) Authorize(who *protocol.Caller, op kmsg.ACLOperation, kind kmsg.ACLResourceType, name string) error {
	return n.authorizer.Check(n.Image(), who, op, kind, name)
}

// AuthorizeCluster is Authorize for the cluster.
func (n *Node) AuthorizeCluster(who *protocol.Caller, op kmsg.ACLOperation) error {
	return n.Authorize(who, op, kmsg.ACLResourceTypeCluster, acl.ClusterName)
}

// AuthorizeTopic is Authorize for a topic.
func (n *Node) AuthorizeTopic(who *protocol.Caller, op kmsg.ACLOperation, topic string) error {
	return n.Authorize(who, op, kmsg.ACLResourceTypeTopic, topic)
}

// Operations gives, as the protocol's bit field, which of ops who may do.
func (n *Node) Operations(who *protocol.Caller, kind kmsg.ACLResourceType, name string, ops ...kmsg.ACLOperation) (bits int32) {
	for _, op := range ops {
		if n.Authorize(who, op, kind, name) == nil {
			bits |= 1 << op
		}
	}
	return bits
}

// TopicWithID looks up a topic by id and authorizes op on it. The refusal does not give its name away.
func (n *Node) TopicWithID(image *metadata.Image, who *protocol.Caller, op kmsg.ACLOperation, id protocol.UUID) (*metadata.Topic, error) {
	t := image.TopicByID(id)
	if t == nil {
		return nil, protocol.Errorf(kerr.UnknownTopicID, "no topic has the id %s", id)
	} else if n.AuthorizeTopic(who, op, t.Name) != nil {
		return nil, protocol.Errorf(kerr.TopicAuthorizationFailed, "%s lacks %s on the topic with id %s", who.Principal, op, id)
	}
	return t, nil
}

// AuthorizeIdempotence lets a producer have an id if it has IDEMPOTENT_WRITE on the cluster, or may write to some topic.
func (n *Node) AuthorizeIdempotence(who *protocol.Caller) error {
	err := n.AuthorizeCluster(who, kmsg.ACLOperationIdempotentWrite)
	if err != nil && n.authorizer.AllowsSome(n.Image(), who, kmsg.ACLOperationWrite, kmsg.ACLResourceTypeTopic) {
		return nil
	}
	return err
}
