package node

import (
	"cmp"
	"strconv"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/internal/settings"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol/props"
)

// A Layer is the settings that come from one source.
type Layer struct {
	Source kmsg.ConfigSource
	Values map[string]string
}

// Schemas returns the definitions of broker and topic settings, those of extensions included.
func (n *Node) Schemas() (broker, topic *props.Schema) {
	return n.opts.BrokerSchema, n.opts.TopicSchema
}

// BrokerLayers lists where this broker's settings come from, in order of precedence.
func (n *Node) BrokerLayers(image *metadata.Image) []Layer {
	dynamic := func(name string) map[string]string {
		return image.Configs[metadata.Resource{Type: kmsg.ConfigResourceTypeBroker, Name: name}]
	}
	return []Layer{
		{kmsg.ConfigSourceDynamicBrokerConfig, dynamic(strconv.Itoa(int(n.ID())))},
		{kmsg.ConfigSourceDynamicDefaultBrokerConfig, dynamic("")},
		{kmsg.ConfigSourceStaticBrokerConfig, n.opts.Given},
	}
}

func (n *Node) settingsIn(image *metadata.Image) props.Values {
	layers := n.BrokerLayers(image)
	return n.opts.BrokerSchema.Values(layers[0].Values, layers[1].Values, layers[2].Values)
}

// Config returns the broker's settings that are fixed while it runs. The caller must not change them.
func (n *Node) Config() *settings.BrokerConfig { return &n.config }

// TopicConfig returns a topic's settings in force.
func (n *Node) TopicConfig(image *metadata.Image, t *metadata.Topic) settings.TopicConfig {
	return props.Decode[settings.TopicConfig](n.TopicSettings(image, t))
}

func (n *Node) throttles(image *metadata.Image) settings.ThrottleConfig {
	return props.Decode[settings.ThrottleConfig](n.settingsIn(image))
}

// Settings returns the broker's settings in force now, dynamic ones included.
func (n *Node) Settings() props.Values { return n.settingsIn(n.Image()) }

// TopicSettings is TopicConfig by name, with the settings that extensions add.
func (n *Node) TopicSettings(image *metadata.Image, t *metadata.Topic) props.Values {
	return settings.TopicValues(n.opts.TopicSchema, t.Configs, n.settingsIn(image))
}

// InternalReplicas reads the replication factor of an internal topic from a broker setting. One that was left at its
// default gives -1, for which a new internal topic gets internalReplicas, or as many as there are voters then.
// It must be called before Start.
func (n *Node) InternalReplicas(topic, setting string) int {
	static := n.opts.BrokerSchema.Values(n.opts.Given)
	if !static.IsSet(setting) {
		return -1
	}
	n.givenReplicas[topic] = static.Int(setting)
	return static.Int(setting)
}

// wantedReplicas is how far an internal topic grows with the voters.
func (n *Node) wantedReplicas(topic string) int {
	return cmp.Or(n.givenReplicas[topic], internalReplicas)
}

// internalReplicas is the default of every internal topic's replication factor.
const internalReplicas = 3
