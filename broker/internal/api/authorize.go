package api

import (
	"cmp"
	"errors"
	"math"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/internal/acl"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

func (h *handlers) clusterOperations(who *protocol.Caller, wanted bool) int32 {
	if !wanted {
		return math.MinInt32
	}
	if h.AuthorizeCluster(who, kmsg.ACLOperationDescribe) != nil {
		return 0
	}
	return h.Operations(who, kmsg.ACLResourceTypeCluster, acl.ClusterName, kmsg.ACLOperationCreate, kmsg.ACLOperationAlter,
		kmsg.ACLOperationDescribe,
		kmsg.ACLOperationClusterAction, kmsg.ACLOperationDescribeConfigs, kmsg.ACLOperationAlterConfigs, kmsg.ACLOperationIdempotentWrite)
}

func (h *handlers) topicOperations(who *protocol.Caller, topic string) int32 {
	return h.Operations(who, kmsg.ACLResourceTypeTopic, topic, kmsg.ACLOperationRead, kmsg.ACLOperationWrite, kmsg.ACLOperationCreate,
		kmsg.ACLOperationDelete, kmsg.ACLOperationAlter, kmsg.ACLOperationDescribe, kmsg.ACLOperationDescribeConfigs,
		kmsg.ACLOperationAlterConfigs)
}

// visibleTopics lists the topics that who may describe.
func (h *handlers) visibleTopics(image *metadata.Image, who *protocol.Caller) []string {
	return slices.DeleteFunc(image.TopicNames(), func(name string) bool {
		return h.AuthorizeTopic(who, kmsg.ACLOperationDescribe, name) != nil
	})
}

// topicNamed authorizes op on a topic and looks it up.
func (h *handlers) topicNamed(image *metadata.Image, who *protocol.Caller, op kmsg.ACLOperation, name string) (*metadata.Topic, error) {
	if err := h.AuthorizeTopic(who, op, name); err != nil {
		return nil, err
	}
	if t := image.Topics[name]; t != nil {
		return t, nil
	}
	return nil, metadata.UnknownTopic(name)
}

// describedTopic is topicNamed for the requests that tell an illegal name from an unknown one.
func (h *handlers) describedTopic(image *metadata.Image, who *protocol.Caller, name string) (*metadata.Topic, error) {
	t, err := h.topicNamed(image, who, kmsg.ACLOperationDescribe, name)
	if errors.Is(err, kerr.UnknownTopicOrPartition) {
		err = cmp.Or(metadata.CheckName(name), err)
	}
	return t, err
}
