package ops

// This file is the mirror's part in Kafka's own RPCs: the config RPCs and FindCoordinator.

import (
	"context"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/state"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// ConfigResource lets the config RPCs list mirrors, and describe and alter their settings.
func (s *Server) ConfigResource() broker.ConfigResource {
	return broker.ConfigResource{
		Schema: s.intents.Schema(),
		Source: mirrormsg.ConfigSource,
		Own:    s.intents.OwnSettings,
		Alter:  s.alterMirror,
		List:   s.intents.MirrorNames,
		Authorize: func(who *protocol.Caller, op kmsg.ACLOperation, _ string) error {
			if op == kmsg.ACLOperationDescribeConfigs {
				return s.host.AuthorizeCluster(who, kmsg.ACLOperationDescribe)
			}
			return s.host.AuthorizeCluster(who, kmsg.ACLOperationAlter)
		},
	}
}

// Coordinator lets FindCoordinator find the coordinator of a topic id in text form, or of a mirror's name.
func (s *Server) Coordinator() broker.Coordinator {
	return broker.Coordinator{
		Topic: state.Topic,
		Locate: func(ctx context.Context, who *protocol.Caller, key string) (int32, error) {
			if err := s.host.AuthorizeCluster(who, kmsg.ACLOperationDescribe); err != nil {
				return metadata.NoLeader, err
			}
			return s.states.Locate(ctx, key)
		},
	}
}
