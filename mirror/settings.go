package mirror

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/fetch"
	"github.com/kmirror/kmirror/mirror/internal/aclrule"
	"github.com/kmirror/kmirror/mirror/internal/pattern"
	"github.com/kmirror/kmirror/mirror/internal/source"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/props"
	"github.com/kmirror/kmirror/protocol/security"
)

// nameSetting is the topic setting that names a topic's mirror.
const nameSetting = "mirror.name"

// Limits on a mirror's settings, which every broker holds in memory.
const (
	maxSettingBytes = 1 << 20
	maxFetchers     = 1024
)

func number(name, value string, lo, hi int64, doc string) props.Def {
	return props.Def{Name: name, Type: props.Int, Default: value, Min: lo, Max: hi, Dynamic: true, Doc: doc}
}

// sharedDefs are broker settings that a mirror may override.
func sharedDefs() []props.Def {
	const most = math.MaxInt32
	return []props.Def{
		number("mirror.num.replica.fetchers", "1", 1, maxFetchers, "A mirror's fetch connections to each source broker, at the least."),
		number("mirror.max.connections.per.broker", "32", 1, maxFetchers, "The most fetch connections to each source broker, while the mirror lags."),
		number("mirror.metadata.refresh.interval.ms", "30000", 1, most, "The time between a mirror's rounds of sync."),
		number("socket.connection.setup.timeout.ms", "10000", 1, most, "How long a connection to a source broker may take to set up."),
		number("reconnect.backoff.ms", "50", 0, most, "The first pause before connecting to a source broker again."),
		number("reconnect.backoff.max.ms", "1000", 0, most, "The longest pause before connecting to a source broker again."),
		number("send.buffer.bytes", "-1", -1, most, "The send buffer of a mirror's connections; -1 leaves it to the kernel."),
		number("receive.buffer.bytes", "-1", -1, most, "The receive buffer of a mirror's connections, unless replica.socket.receive.buffer.bytes is set."),
	}
}

// inheritedDefs are the broker's own settings that a mirror uses too, and may override.
func inheritedDefs() []props.Def {
	var defs []props.Def
	for name, lo := range map[string]int64{
		"request.timeout.ms": 1, "replica.socket.timeout.ms": 1, "replica.socket.receive.buffer.bytes": -1,
		"replica.fetch.backoff.ms": 0, "replica.fetch.wait.max.ms": 0,
		"replica.fetch.min.bytes": 0, "replica.fetch.max.bytes": 0, "replica.fetch.response.max.bytes": 0,
	} {
		defs = append(defs, number(name, "", lo, math.MaxInt32, "Overrides the broker's setting for this mirror."))
	}
	return defs
}

func brokerDefs() []props.Def {
	return append(slices.Concat(sharedDefs(), secretDefs()),
		props.Def{Name: "mirror.topic.num.partitions", Type: props.Int, Default: "50", Min: 1, Max: 10_000, Doc: "The partitions of __mirror_state."},
		props.Def{Name: "mirror.topic.replication.factor", Type: props.Int, Default: "3", Min: 1, Max: math.MaxInt16, Doc: "The replicas of __mirror_state."},
		rateDef(brokerRateSetting, "The bytes a second that this broker fetches for the replicas in "+replicasSetting+"."),
		number("mirror.metrics.max.partitions", "1000", 0, math.MaxInt32, "The most partitions that have metrics of their own; the worst are kept."),
	)
}

func topicDefs() []props.Def {
	return []props.Def{replicasDef(), {Name: nameSetting, Doc: "The mirror that copies this topic, which is read-only meanwhile. Only the mirror RPCs set it."}}
}

func patterns(name, value, doc string) props.Def {
	return props.Def{Name: name, Type: props.List, Default: value, Dynamic: true, Doc: doc, Check: func(list string) error {
		_, err := pattern.Parse(list)
		return err
	}}
}

func mirrorSchema() *props.Schema {
	overrides := slices.Concat(sharedDefs(), inheritedDefs())
	for i, d := range overrides {
		overrides[i].Fallback = []string{d.Name}
	}
	protection := security.ClientDefs()
	for i := range protection {
		protection[i].Dynamic = true
	}
	return props.NewSchema(overrides, protection, []props.Def{
		{Name: "bootstrap.servers", Type: props.List, Dynamic: true, Doc: "Brokers of the source cluster.", Check: func(list string) error {
			_, err := props.HostPorts(list)
			return err
		}},
		{Name: "client.id", Default: "kmirror", Dynamic: true, Doc: "The client id that the source sees, and applies its quotas to."},
		{Name: "mirror.divergence.policy", Default: "halt", OneOf: []string{"halt", "follow"}, Dynamic: true,
			Doc: "Whether a partition whose source has forked fails, or is cut back unasked."},
		patterns("mirror.topics.include", "", "New source topics that are added as they appear."),
		rateDef(mirrorRateSetting, "The bytes a second that each broker fetches for this mirror."),
		patterns("mirror.topics.exclude", "__.*", "Topics that no pattern adds."),
		patterns("mirror.groups.include", ".*", "Consumer and share groups whose offsets are copied."),
		patterns("mirror.groups.exclude", "", "Groups whose offsets are not copied, although included."),
		{Name: "mirror.acl.include", Type: props.List, Default: "*", Dynamic: true,
			Doc: "ACLs that are copied, as rules resourceType;resourceName;operation;permissionType;principal.",
			Check: func(list string) error {
				_, err := aclrule.Parse(list)
				return err
			}},
		{Name: "mirror.topic.properties.exclude", Type: props.List, Dynamic: true, Doc: "Topic settings that are not copied. A trailing * matches any ending.",
			Default: "follower.replication.throttled.replicas,leader.replication.throttled.replicas,message.timestamp.difference.max.ms," +
				"log.message.timestamp.before.max.ms,log.message.timestamp.after.max.ms,message.timestamp.type," +
				"unclean.leader.election.enable,min.insync.replicas,mirror.name"},
	})
}

// checkSettings returns those of a mirror's settings that mean something, and a warning that names the rest.
// People paste whole client files, so an unknown key is an error only if it looks like one of ours.
func checkSettings(schema *props.Schema, given map[string]string) (kept map[string]string, warnings []string, err error) {
	kept = map[string]string{}
	var ignored []string
	_, err = security.NewClient(given, nil)
	problems := []error{err}
	for _, name := range slices.Sorted(maps.Keys(given)) {
		_, defined := schema.Lookup(name)
		_, near := schema.Suggest(name)
		switch {
		case problems[0] != nil:
		case len(name)+len(given[name]) > maxSettingBytes:
			problems = append(problems, fmt.Errorf("%.100s is longer than %d bytes", name, maxSettingBytes))
		case defined || near || strings.HasPrefix(name, "mirror."):
			kept[name], problems = strings.TrimSpace(given[name]), append(problems, schema.Check(name, given[name]))
		default:
			ignored = append(ignored, name)
		}
	}
	if err = errors.Join(problems...); err == nil && kept["bootstrap.servers"] == "" {
		err = errors.New("bootstrap.servers is missing: give the source's brokers as host:port")
	}
	if err != nil {
		return nil, nil, protocol.Errorf(kerr.InvalidConfig, "%w", err)
	}
	if len(ignored) > 0 {
		warnings = []string{"these settings mean nothing to a mirror, and are ignored: " + strings.Join(ignored, ", ")}
	}
	return kept, warnings, nil
}

// settingsOf layers a mirror's settings over the broker's.
func settingsOf(schema *props.Schema, given map[string]string, broker props.Values) props.Values {
	inherited := map[string]string{}
	for _, d := range slices.Concat(sharedDefs(), inheritedDefs()) {
		inherited[d.Name] = broker.String(d.Name)
	}
	return schema.Values(given, inherited)
}

// A connection is all that decides how a mirror reaches its source. When it changes, the fetchers are rebuilt.
type connection struct {
	source   source.Config
	limits   fetch.Limits
	spares   int // Connections to a source broker beyond those of its fetchers.
	fetchers int

	sendBufferBytes, receiveBufferBytes int
}

func connectionOf(v props.Values, entry mirrorEntry) connection {
	addresses, _ := props.HostPorts(v.String("bootstrap.servers")) // Checked when it was set.
	receiveBuffer := v.Int("replica.socket.receive.buffer.bytes")
	if receiveBuffer <= 0 {
		receiveBuffer = v.Int("receive.buffer.bytes")
	}
	// To a fetcher zero means its default, so a setting of zero becomes the least there is.
	bytes := func(name string) int32 { return max(1, v.Int32(name)) }
	millis := func(name string) time.Duration { return max(time.Millisecond, v.Millis(name)) }
	return connection{
		source: source.Config{
			Bootstrap: strings.Join(addresses, ","), ClusterID: entry.SourceClusterID, ClientID: v.String("client.id"),
			RequestTimeout: millis("request.timeout.ms"), ConnectTimeout: millis("socket.connection.setup.timeout.ms"),
			Security: source.SecurityOf(entry.Settings),
		},
		limits: fetch.Limits{
			MinBytes: bytes("replica.fetch.min.bytes"), MaxBytes: bytes("replica.fetch.response.max.bytes"),
			PartitionMaxBytes: bytes("replica.fetch.max.bytes"), MaxWait: millis("replica.fetch.wait.max.ms"),
			Timeout: millis("replica.socket.timeout.ms"), Backoff: millis("replica.fetch.backoff.ms"),
			ReconnectBackoff: millis("reconnect.backoff.ms"), ReconnectBackoffMax: millis("reconnect.backoff.max.ms"),
		},
		sendBufferBytes: v.Int("send.buffer.bytes"), receiveBufferBytes: receiveBuffer,
		fetchers: v.Int("mirror.num.replica.fetchers"),
		spares:   max(0, v.Int("mirror.max.connections.per.broker")-v.Int("mirror.num.replica.fetchers")),
	}
}

// patternsOf reads a list of patterns that was checked when it was set.
func patternsOf(v props.Values, name string) pattern.List {
	list, _ := pattern.Parse(v.String(name))
	return list
}
