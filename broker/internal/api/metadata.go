package api

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net"
	"slices"
	"strconv"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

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

// metadata serves Metadata v0-13. Version 0 asks for all topics with an empty list, the others with a null one.
func (h *handlers) metadata(ctx context.Context, who *protocol.Caller, req *kmsg.MetadataRequest) kmsg.Response {
	refused := map[string]error{}
	if (req.Version < 4 || req.AllowAutoTopicCreation) && h.Config().Topics.AutoCreate {
		refused = h.autoCreate(ctx, who, req.Topics)
	}
	image := h.Image()
	resp := req.ResponseKind().(*kmsg.MetadataResponse)
	resp.Brokers = listBrokers(image, who, false)
	resp.ClusterID = new(image.ClusterID)
	resp.ControllerID = h.controllerID(image)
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
		k := key{id: want.TopicID}
		out := kmsg.NewMetadataResponseTopic()
		if want.Topic != nil && !metadata.HasID(k.id) {
			k.name = *want.Topic
			out.Topic = want.Topic
		}
		if seen[k] {
			continue
		}
		seen[k] = true
		t, err := h.TopicWithID(image, who, kmsg.ACLOperationDescribe, k.id)
		if out.Topic != nil {
			t, err = h.describedTopic(image, who, k.name)
		}
		out.TopicID = k.id
		if err != nil {
			out.ErrorCode = protocol.Code(cmp.Or(refused[k.name], err))
		} else {
			out.Topic = new(t.Name)
			out.TopicID = t.ID
			out.IsInternal = t.Internal
			out.Partitions = describePartitions(image, who, t, 0, len(t.Partitions))
		}
		if req.IncludeTopicAuthorizedOperations && out.Topic != nil && out.ErrorCode != kerr.TopicAuthorizationFailed.Code {
			out.AuthorizedOperations = h.topicOperations(who, *out.Topic)
		}
		resp.Topics = append(resp.Topics, out)
	}
	return resp
}

func describePartitions(
	image *metadata.Image, who *protocol.Caller, t *metadata.Topic, from, to int,
) []kmsg.MetadataResponseTopicPartition {
	described := make([]kmsg.MetadataResponseTopicPartition, 0, to-from)
	for i, p := range t.Partitions[from:to] {
		out := kmsg.MetadataResponseTopicPartition{
			Partition: int32(from + i), Leader: p.Leader, LeaderEpoch: p.LeaderEpoch, Replicas: p.Replicas, ISR: p.ISR,
		}
		if leader := image.Brokers[p.Leader]; leader == nil {
			out.ErrorCode = kerr.LeaderNotAvailable.Code
		} else if leader.Endpoints[who.Listener] == "" {
			out.ErrorCode = kerr.ListenerNotFound.Code
			out.Leader = metadata.NoLeader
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
	image := h.Image()
	refused := map[string]error{}
	var list changeList
	for _, want := range topics {
		if want.Topic == nil || metadata.HasID(want.TopicID) || h.reserved(*want.Topic) {
			continue
		}
		name := *want.Topic
		if _, err := h.describedTopic(image, who, name); errors.Is(err, kerr.UnknownTopicOrPartition) && !h.reservations.cover(name) {
			change := metadata.Change{CreateTopic: &metadata.CreateTopic{Name: name, Partitions: -1, ReplicationFactor: -1}}
			list.add(change, h.authorizeCreate(who, name), func(err error) {
				refused[name] = err
				if errors.Is(err, kerr.RequestTimedOut) {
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
	image := h.Image()
	resp := req.ResponseKind().(*kmsg.DescribeClusterResponse)
	if req.Version >= 1 && req.EndpointType != 1 {
		err := protocol.Errorf(kerr.MismatchedEndpointType,
			"this is a broker's endpoint, and the request is for type %d; use --bootstrap-server", req.EndpointType)
		if req.EndpointType != 2 {
			err = protocol.Errorf(kerr.UnsupportedEndpointType, "there is no endpoint type %d", req.EndpointType)
		}
		resp.ErrorCode = protocol.Code(err)
		resp.ErrorMessage = protocol.Message(err)
		return resp
	}
	resp.ClusterID = image.ClusterID
	resp.ControllerID = h.controllerID(image)
	resp.ClusterAuthorizedOperations = h.clusterOperations(who, req.IncludeClusterAuthorizedOperations)
	for _, b := range listBrokers(image, who, req.IncludeFencedBrokers) {
		resp.Brokers = append(resp.Brokers, kmsg.DescribeClusterResponseBroker{
			NodeID: b.NodeID, Host: b.Host, Port: b.Port, Rack: b.Rack, IsFenced: !image.Brokers[b.NodeID].Serving(),
		})
	}
	return resp
}

// describeTopicPartitions serves DescribeTopicPartitions v0: Metadata in pages, ordered by topic name.
func (h *handlers) describeTopicPartitions(
	_ context.Context, who *protocol.Caller, req *kmsg.DescribeTopicPartitionsRequest,
) kmsg.Response {
	image := h.Image()
	resp := req.ResponseKind().(*kmsg.DescribeTopicPartitionsResponse)
	names := slices.Sorted(maps.Keys(counts(req.Topics, func(t kmsg.DescribeTopicPartitionsRequestTopic) string { return t.Topic })))
	cursor := cmp.Or(req.Cursor, &kmsg.DescribeTopicPartitionsRequestCursor{})
	invalid := cursor.Partition < 0 || req.Cursor != nil && len(names) > 0 && !slices.Contains(names, cursor.Topic)
	if len(names) == 0 && !invalid {
		names = h.visibleTopics(image, who)
	}
	room := max(1, min(int(req.ResponsePartitionLimit), h.Config().Network.MaxDescribedPartitions))
	for _, name := range names {
		if name < cursor.Topic && !invalid {
			continue
		}
		if room == 0 {
			resp.NextCursor = &kmsg.DescribeTopicPartitionsResponseNextCursor{Topic: name}
			break
		}
		out := kmsg.NewDescribeTopicPartitionsResponseTopic()
		t, err := h.describedTopic(image, who, name)
		out.Topic = &name
		if invalid {
			err = kerr.InvalidRequest
		}
		out.ErrorCode = protocol.Code(err)
		if !invalid && out.ErrorCode != kerr.TopicAuthorizationFailed.Code {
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
		out.TopicID = t.ID
		out.IsInternal = t.Internal
		for _, p := range describePartitions(image, who, t, from, to) {
			out.Partitions = append(out.Partitions, kmsg.DescribeTopicPartitionsResponseTopicPartition{
				Partition: p.Partition, LeaderID: p.Leader, LeaderEpoch: p.LeaderEpoch, Replicas: p.Replicas, ISR: p.ISR,
				OfflineReplicas:        p.OfflineReplicas,
				EligibleLeaderReplicas: append([]int32{}, t.Partitions[p.Partition].ELR...),
				LastKnownELR:           append([]int32{}, t.Partitions[p.Partition].LastKnownELR...),
			})
		}
		resp.Topics = append(resp.Topics, out)
		room -= to - from
		if to < len(t.Partitions) {
			resp.NextCursor = &kmsg.DescribeTopicPartitionsResponseNextCursor{Topic: name, Partition: int32(to)}
			break
		}
	}
	return resp
}
