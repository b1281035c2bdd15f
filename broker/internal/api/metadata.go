package api

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"math"
	"net"
	"slices"
	"strconv"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/internal/acl"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

// autoCreateMillis is how long a Metadata request waits for the topics that it creates.
const autoCreateMillis = 3000

// endpoint gives a broker's address on the caller's listener.
func endpoint(b *metadata.Broker, who *protocol.Caller) (host string, port int32, ok bool) {
	host, portText, err := net.SplitHostPort(b.Endpoints[who.Listener])
	n, _ := strconv.ParseInt(portText, 10, 32)
	return host, int32(n), err == nil
}

func listBrokers(image *metadata.Image, who *protocol.Caller, fencedToo bool) (brokers []kmsg.MetadataResponseBroker) {
	for _, id := range slices.Sorted(maps.Keys(image.Brokers)) {
		b := image.Brokers[id]
		if host, port, ok := endpoint(b, who); ok && (b.Serving() || fencedToo) {
			listed := kmsg.MetadataResponseBroker{NodeID: id, Host: host, Port: port}
			if b.Rack != "" {
				listed.Rack = new(b.Rack)
			}
			brokers = append(brokers, listed)
		}
	}
	return brokers
}

// controllerID names a broker for admin requests. Any will do, since each forwards them.
func (h *handlers) controllerID(image *metadata.Image) int32 {
	if image.Brokers[image.Controller].Serving() {
		return image.Controller
	}
	return h.ID()
}

func (h *handlers) clusterOperations(who *protocol.Caller, wanted bool) int32 {
	if !wanted {
		return math.MinInt32
	} else if h.AuthorizeCluster(who, kmsg.ACLOperationDescribe) != nil {
		return 0
	}
	return h.Operations(who, kmsg.ACLResourceTypeCluster, acl.ClusterName, kmsg.ACLOperationCreate, kmsg.ACLOperationAlter, kmsg.ACLOperationDescribe,
		kmsg.ACLOperationClusterAction, kmsg.ACLOperationDescribeConfigs, kmsg.ACLOperationAlterConfigs, kmsg.ACLOperationIdempotentWrite)
}

func (h *handlers) topicOperations(who *protocol.Caller, topic string) int32 {
	return h.Operations(who, kmsg.ACLResourceTypeTopic, topic, kmsg.ACLOperationRead, kmsg.ACLOperationWrite, kmsg.ACLOperationCreate,
		kmsg.ACLOperationDelete, kmsg.ACLOperationAlter, kmsg.ACLOperationDescribe, kmsg.ACLOperationDescribeConfigs, kmsg.ACLOperationAlterConfigs)
}

// visibleTopics lists the topics that who may describe.
func (h *handlers) visibleTopics(image *metadata.Image, who *protocol.Caller) []string {
	return slices.DeleteFunc(image.TopicNames(), func(name string) bool { return h.AuthorizeTopic(who, kmsg.ACLOperationDescribe, name) != nil })
}

// topicNamed authorizes op on a topic and looks it up.
func (h *handlers) topicNamed(image *metadata.Image, who *protocol.Caller, op kmsg.ACLOperation, name string) (*metadata.Topic, error) {
	if err := h.AuthorizeTopic(who, op, name); err != nil {
		return nil, err
	} else if t := image.Topics[name]; t != nil {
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

// metadata serves Metadata v0-13. Version 0 asks for all topics with an empty list, the others with a null one.
func (h *handlers) metadata(ctx context.Context, who *protocol.Caller, req *kmsg.MetadataRequest) kmsg.Response {
	refused := map[string]error{}
	if (req.Version < 4 || req.AllowAutoTopicCreation) && h.Settings().Bool("auto.create.topics.enable") {
		refused = h.autoCreate(ctx, who, req.Topics)
	}
	image, resp := h.Image(), req.ResponseKind().(*kmsg.MetadataResponse)
	resp.Brokers, resp.ClusterID, resp.ControllerID = listBrokers(image, who, false), new(image.ClusterID), h.controllerID(image)
	resp.AuthorizedOperations = h.clusterOperations(who, req.IncludeClusterAuthorizedOperations)
	wanted := req.Topics
	if wanted == nil || req.Version == 0 && len(wanted) == 0 {
		for _, name := range h.visibleTopics(image, who) {
			wanted = append(wanted, kmsg.MetadataRequestTopic{Topic: &name})
		}
	}
	type key struct {
		name string
		id   protocol.UUID
	}
	seen := make(map[key]bool, len(wanted))
	for _, want := range wanted {
		k, out := key{id: want.TopicID}, kmsg.NewMetadataResponseTopic()
		if want.Topic != nil && !metadata.HasID(k.id) {
			k.name, out.Topic = *want.Topic, want.Topic
		}
		if seen[k] {
			continue
		}
		seen[k] = true
		t, err := h.TopicWithID(image, who, kmsg.ACLOperationDescribe, k.id)
		if out.Topic != nil {
			t, err = h.describedTopic(image, who, k.name)
		}
		if out.TopicID = k.id; err != nil {
			out.ErrorCode = protocol.Code(cmp.Or(refused[k.name], err))
		} else {
			out.Topic, out.TopicID, out.IsInternal = new(t.Name), t.ID, t.Internal
			out.Partitions = describePartitions(image, who, t, 0, len(t.Partitions))
		}
		if req.IncludeTopicAuthorizedOperations && out.Topic != nil && out.ErrorCode != kerr.TopicAuthorizationFailed.Code {
			out.AuthorizedOperations = h.topicOperations(who, *out.Topic)
		}
		resp.Topics = append(resp.Topics, out)
	}
	return resp
}

func describePartitions(image *metadata.Image, who *protocol.Caller, t *metadata.Topic, from, to int) []kmsg.MetadataResponseTopicPartition {
	described := make([]kmsg.MetadataResponseTopicPartition, 0, to-from)
	for i, p := range t.Partitions[from:to] {
		out := kmsg.MetadataResponseTopicPartition{Partition: int32(from + i), Leader: p.Leader, LeaderEpoch: p.LeaderEpoch, Replicas: p.Replicas, ISR: p.ISR}
		if leader := image.Brokers[p.Leader]; leader == nil {
			out.ErrorCode = kerr.LeaderNotAvailable.Code
		} else if leader.Endpoints[who.Listener] == "" {
			out.ErrorCode, out.Leader = kerr.ListenerNotFound.Code, metadata.NoLeader
		}
		for _, id := range p.Replicas {
			if !image.Brokers[id].Serving() || slices.Contains(p.Offline, id) {
				out.OfflineReplicas = append(out.OfflineReplicas, id)
			}
		}
		described = append(described, out)
	}
	return described
}

// autoCreate creates the unknown topics among those asked for, and returns why it could not.
func (h *handlers) autoCreate(ctx context.Context, who *protocol.Caller, topics []kmsg.MetadataRequestTopic) map[string]error {
	image, refused := h.Image(), map[string]error{}
	var list changeList
	for _, want := range topics {
		if want.Topic == nil || metadata.HasID(want.TopicID) || h.reserved(*want.Topic) {
			continue
		}
		name := *want.Topic
		if _, err := h.describedTopic(image, who, name); errors.Is(err, kerr.UnknownTopicOrPartition) {
			change := metadata.Change{CreateTopic: &metadata.CreateTopic{Name: name, Partitions: -1, ReplicationFactor: -1}}
			list.add(change, h.authorizeCreate(who, name), func(err error) {
				if refused[name] = err; errors.Is(err, kerr.RequestTimedOut) {
					refused[name] = kerr.LeaderNotAvailable
				}
			})
		}
	}
	if len(list.changes) > 0 {
		h.send(ctx, autoCreateMillis, list)
	}
	return refused
}

// describeCluster serves DescribeCluster v0-2.
func (h *handlers) describeCluster(_ context.Context, who *protocol.Caller, req *kmsg.DescribeClusterRequest) kmsg.Response {
	image, resp := h.Image(), req.ResponseKind().(*kmsg.DescribeClusterResponse)
	if req.Version >= 1 && req.EndpointType != 1 {
		err := protocol.Errorf(kerr.MismatchedEndpointType, "this is a broker's endpoint, and the request is for type %d; use --bootstrap-server", req.EndpointType)
		if req.EndpointType != 2 {
			err = protocol.Errorf(kerr.UnsupportedEndpointType, "there is no endpoint type %d", req.EndpointType)
		}
		resp.ErrorCode, resp.ErrorMessage = protocol.Code(err), protocol.Message(err)
		return resp
	}
	resp.ClusterID, resp.ControllerID = image.ClusterID, h.controllerID(image)
	resp.ClusterAuthorizedOperations = h.clusterOperations(who, req.IncludeClusterAuthorizedOperations)
	for _, b := range listBrokers(image, who, req.IncludeFencedBrokers) {
		resp.Brokers = append(resp.Brokers, kmsg.DescribeClusterResponseBroker{
			NodeID: b.NodeID, Host: b.Host, Port: b.Port, Rack: b.Rack, IsFenced: !image.Brokers[b.NodeID].Serving(),
		})
	}
	return resp
}

// describeTopicPartitions serves DescribeTopicPartitions v0: Metadata in pages, ordered by topic name.
func (h *handlers) describeTopicPartitions(_ context.Context, who *protocol.Caller, req *kmsg.DescribeTopicPartitionsRequest) kmsg.Response {
	image, resp := h.Image(), req.ResponseKind().(*kmsg.DescribeTopicPartitionsResponse)
	names := slices.Sorted(maps.Keys(counts(req.Topics, func(t kmsg.DescribeTopicPartitionsRequestTopic) string { return t.Topic })))
	cursor := cmp.Or(req.Cursor, &kmsg.DescribeTopicPartitionsRequestCursor{})
	invalid := cursor.Partition < 0 || req.Cursor != nil && len(names) > 0 && !slices.Contains(names, cursor.Topic)
	if len(names) == 0 && !invalid {
		names = h.visibleTopics(image, who)
	}
	room := max(1, min(int(req.ResponsePartitionLimit), h.Settings().Int("max.request.partition.size.limit")))
	for _, name := range names {
		if name < cursor.Topic && !invalid {
			continue
		} else if room == 0 {
			resp.NextCursor = &kmsg.DescribeTopicPartitionsResponseNextCursor{Topic: name}
			break
		}
		out := kmsg.NewDescribeTopicPartitionsResponseTopic()
		t, err := h.describedTopic(image, who, name)
		if out.Topic = &name; invalid {
			err = kerr.InvalidRequest
		}
		if out.ErrorCode = protocol.Code(err); !invalid && out.ErrorCode != kerr.TopicAuthorizationFailed.Code {
			out.AuthorizedOperations = h.topicOperations(who, name)
		}
		if err != nil {
			resp.Topics = append(resp.Topics, out)
			continue
		}
		from := 0
		if name == cursor.Topic {
			from = min(int(cursor.Partition), len(t.Partitions))
		}
		to := min(from+room, len(t.Partitions))
		out.TopicID, out.IsInternal = t.ID, t.Internal
		for _, p := range describePartitions(image, who, t, from, to) {
			out.Partitions = append(out.Partitions, kmsg.DescribeTopicPartitionsResponseTopicPartition{
				Partition: p.Partition, LeaderID: p.Leader, LeaderEpoch: p.LeaderEpoch, Replicas: p.Replicas, ISR: p.ISR,
				OfflineReplicas: p.OfflineReplicas, EligibleLeaderReplicas: []int32{}, LastKnownELR: []int32{},
			})
		}
		resp.Topics, room = append(resp.Topics, out), room-(to-from)
		if to < len(t.Partitions) {
			resp.NextCursor = &kmsg.DescribeTopicPartitionsResponseNextCursor{Topic: name, Partition: int32(to)}
			break
		}
	}
	return resp
}

// findCoordinator serves FindCoordinator v0-6. From version 4 it takes many keys.
func (h *handlers) findCoordinator(ctx context.Context, who *protocol.Caller, req *kmsg.FindCoordinatorRequest) kmsg.Response {
	ctx, cancel := h.adminContext(ctx, autoCreateMillis)
	defer cancel()
	resp, keys := req.ResponseKind().(*kmsg.FindCoordinatorResponse), req.CoordinatorKeys
	if req.Version < 4 {
		keys = []string{req.CoordinatorKey}
	}
	for _, key := range keys {
		out, err := h.locate(ctx, who, req.CoordinatorType, key)
		if err != nil {
			out = kmsg.FindCoordinatorResponseCoordinator{Key: key, NodeID: -1, Port: -1, ErrorCode: protocol.Code(err), ErrorMessage: protocol.Message(err)}
		}
		resp.Coordinators = append(resp.Coordinators, out)
		resp.ErrorCode, resp.ErrorMessage, resp.NodeID, resp.Host, resp.Port = out.ErrorCode, out.ErrorMessage, out.NodeID, out.Host, out.Port
	}
	return resp
}

func (h *handlers) locate(ctx context.Context, who *protocol.Caller, keyType int8, key string) (out kmsg.FindCoordinatorResponseCoordinator, err error) {
	coordinator, ok := h.Coordinators[keyType]
	if !ok {
		return out, protocol.Errorf(kerr.InvalidRequest, "this broker has no coordinator for key type %d", keyType)
	}
	if out.NodeID, err = coordinator.Locate(ctx, who, key); err != nil {
		return out, err
	}
	if b := h.Image().Brokers[out.NodeID]; b.Serving() {
		if out.Host, out.Port, ok = endpoint(b, who); ok {
			out.Key = key
			return out, nil
		}
	}
	return out, protocol.Errorf(kerr.CoordinatorNotAvailable, "broker %d is not running, or has no listener %s", out.NodeID, who.Listener)
}
