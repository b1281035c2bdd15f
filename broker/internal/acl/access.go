package acl

import (
	"strings"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/internal/settings"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

// An Access answers a handler's questions about its caller, by the ACLs in force now.
type Access struct {
	authorizer *Authorizer // Nil if ACLs are not enforced.
	image      func() *metadata.Image
}

// NewAccess returns an Access that reads ACLs from image. With no authorizer's class in config, it allows everything.
func NewAccess(config settings.AuthorizerConfig, image func() *metadata.Image) *Access {
	a := &Access{image: image}
	if config.Class != "" {
		a.authorizer = &Authorizer{AllowUncovered: config.AllowUncovered}
		for user := range strings.SplitSeq(config.SuperUsers, ";") {
			a.authorizer.SuperUsers = append(a.authorizer.SuperUsers, strings.TrimSpace(user))
		}
	}
	return a
}

// Authorize returns the error, with the resource type's own code, if who may not do op.
func (a *Access) Authorize(who *protocol.Caller, op kmsg.ACLOperation, kind kmsg.ACLResourceType, name string) error {
	return a.authorizer.Check(a.image(), who, op, kind, name)
}

// AuthorizeCluster is Authorize for the cluster.
func (a *Access) AuthorizeCluster(who *protocol.Caller, op kmsg.ACLOperation) error {
	return a.Authorize(who, op, kmsg.ACLResourceTypeCluster, ClusterName)
}

// AuthorizeTopic is Authorize for a topic.
func (a *Access) AuthorizeTopic(who *protocol.Caller, op kmsg.ACLOperation, topic string) error {
	return a.Authorize(who, op, kmsg.ACLResourceTypeTopic, topic)
}

// Operations gives, as the protocol's bit field, which of ops who may do.
func (a *Access) Operations(who *protocol.Caller, kind kmsg.ACLResourceType, name string, ops ...kmsg.ACLOperation) (bits int32) {
	for _, op := range ops {
		if a.Authorize(who, op, kind, name) == nil {
			bits |= 1 << op
		}
	}
	return bits
}

// TopicWithID looks up a topic by id and authorizes op on it. The refusal does not give its name away.
func (a *Access) TopicWithID(image *metadata.Image, who *protocol.Caller, op kmsg.ACLOperation, id protocol.UUID) (*metadata.Topic, error) {
	t := image.TopicByID(id)
	if t == nil {
		return nil, protocol.Errorf(kerr.UnknownTopicID, "no topic has the id %s", id)
	} else if a.AuthorizeTopic(who, op, t.Name) != nil {
		return nil, protocol.Errorf(kerr.TopicAuthorizationFailed, "%s lacks %s on the topic with id %s", who.Principal, op, id)
	}
	return t, nil
}

// AuthorizeIdempotence lets a producer have an id if it has IDEMPOTENT_WRITE on the cluster, or may write to some topic.
func (a *Access) AuthorizeIdempotence(who *protocol.Caller) error {
	err := a.AuthorizeCluster(who, kmsg.ACLOperationIdempotentWrite)
	if err != nil && a.authorizer.AllowsSome(a.image(), who, kmsg.ACLOperationWrite, kmsg.ACLResourceTypeTopic) {
		return nil
	}
	return err
}
