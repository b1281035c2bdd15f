package node

import (
	"fmt"
	"net"
	"strconv"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/internal/server"
	"github.com/kmirror/kmirror/protocol"
)

// cannotStart answers a request to a node that a shortage keeps from starting. A closed connection sends the client to
// another broker. Where there is none, Metadata, which every client asks first, gives each topic KAFKA_STORAGE_ERROR.
func (n *Node) cannotStart(who *protocol.Caller, req kmsg.Request, cause error) kmsg.Response {
	asked, isMetadata := req.(*kmsg.MetadataRequest)
	host, portText, _ := net.SplitHostPort(n.opts.Endpoints[who.Listener])
	port, err := strconv.ParseUint(portText, 10, 16)
	others := len(n.quorum.Others()) > 0 || len(n.quorum.Image().Brokers) > 1
	if !isMetadata || len(asked.Topics) == 0 || others || err != nil { // An empty list would say that there are no topics.
		return server.Hangup{Response: req.ResponseKind(), Cause: fmt.Errorf("the broker cannot start yet: %w", cause)}
	}
	resp := kmsg.NewPtrMetadataResponse()
	resp.Brokers = []kmsg.MetadataResponseBroker{{NodeID: n.ID(), Host: host, Port: int32(port)}}
	for _, t := range asked.Topics {
		answer := kmsg.NewMetadataResponseTopic()
		answer.Topic = t.Topic
		answer.TopicID = t.TopicID
		answer.ErrorCode = kerr.KafkaStorageError.Code
		resp.Topics = append(resp.Topics, answer)
	}
	return resp
}
