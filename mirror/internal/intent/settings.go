package intent

// This file turns settings into structs, so that no other package reads one by its name. Every value was checked when it was set.

import (
	"cmp"
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/kmirror/kmirror/broker/fetch"
	"github.com/kmirror/kmirror/mirror/internal/aclrule"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/meter"
	"github.com/kmirror/kmirror/mirror/internal/pattern"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
	"github.com/kmirror/kmirror/protocol/props"
)

// BrokerSettings are those of a broker's settings that concern all its mirrors.
type BrokerSettings struct {
	StatePartitions int
	// ThrottledRate is the bytes a second that all throttled replicas share, or 0 for no limit.
	ThrottledRate int64
	// RefreshInterval is the default of a mirror's, and spaces the clean-up after deleted topics.
	RefreshInterval      time.Duration
	MaxMetricsPartitions int
}

// ParseBrokerSettings reads a broker's settings in force.
func ParseBrokerSettings(v props.Values) BrokerSettings {
	return BrokerSettings{
		StatePartitions:      v.Int("mirror.topic.num.partitions"),
		ThrottledRate:        parseRate(v, meter.BrokerRateSetting),
		RefreshInterval:      v.Millis("mirror.metadata.refresh.interval.ms"),
		MaxMetricsPartitions: v.Int("mirror.metrics.max.partitions"),
	}
}

// Settings are a mirror's settings in force on one broker: its own, over the broker's, over the defaults.
type Settings struct {
	Connection      Connection
	RefreshInterval time.Duration
	// FollowForks lets a partition that has mirrored be cut back unasked when its source forks.
	FollowForks bool
	// GroupsInterval spaces the polls of group offsets, at the least.
	GroupsInterval time.Duration
	// RollsBack says that a failover keeps transactions whole, unless it is told not to.
	RollsBack bool
	// MaxLag is how long marks wait for a partition that has shown no transactional batch.
	MaxLag time.Duration
	// ThrottledRate is the mirror's bytes a second on each broker, or 0 for no limit.
	ThrottledRate  int64
	Topics, Groups Filter
	ACLs           aclrule.List
	Quotas         bool // Whether client quotas are copied.
	// TopicSettingsExclude names the topic settings that are not copied. A trailing * matches any ending.
	TopicSettingsExclude []string
	// Start is where the copies of topics that are added start, or nil for the source's start. Its Partitions are not set.
	Start *lifecycle.Start
	// Push is nil for a mirror that pulls.
	Push *PushSettings
}

// A Filter selects the names that Include matches and Exclude does not.
type Filter struct{ Include, Exclude pattern.List }

// Match reports whether f selects a name.
func (f Filter) Match(name string) bool { return f.Include.Match(name) && !f.Exclude.Match(name) }

// A Connection is all that decides how a mirror reaches its source. It can be compared: when it changes, clients and fetchers
// are made anew.
type Connection struct {
	Source  remote.Config
	Secured bool // By TLS or SASL.
	Limits  fetch.Limits
	// Fetchers is the least number of connections to each source broker, and Spares how many more may be opened while the mirror lags.
	Fetchers, Spares int
}

// inheritedSettings returns the values that a broker gives to the mirrors that do not override them.
func inheritedSettings(broker props.Values) map[string]string {
	inherited := map[string]string{}
	for _, def := range overridableDefs() {
		inherited[def.Name] = broker.String(def.Name)
	}
	return inherited
}

func parseSettings(schema *props.Schema, entry MirrorEntry, inherited map[string]string) Settings {
	v := schema.Values(entry.Settings, inherited)
	acls, _ := aclrule.Parse(v.String("mirror.acl.include"))
	start, _ := parseStart(v.String(StartSetting))
	settings := Settings{
		Start:                start,
		Connection:           parseConnection(v, entry),
		RefreshInterval:      v.Millis("mirror.metadata.refresh.interval.ms"),
		GroupsInterval:       min(v.Millis("mirror.groups.sync.interval.ms"), v.Millis("mirror.metadata.refresh.interval.ms")),
		RollsBack:            v.String("mirror.failover.consistency") == mirrormsg.ConsistencyTransactions,
		MaxLag:               v.Millis("mirror.failover.max.lag.ms"),
		FollowForks:          v.String("mirror.divergence.policy") == "follow",
		ThrottledRate:        parseRate(v, meter.MirrorRateSetting),
		Topics:               parseFilter(v, "mirror.topics.include", "mirror.topics.exclude"),
		Groups:               parseFilter(v, "mirror.groups.include", "mirror.groups.exclude"),
		ACLs:                 acls,
		Quotas:               v.Bool("mirror.quotas.enable"),
		TopicSettingsExclude: v.List("mirror.topic.properties.exclude"),
	}
	return withDirection(settings, v, entry)
}

func parseConnection(v props.Values, entry MirrorEntry) Connection {
	addresses, _ := props.HostPorts(v.String("bootstrap.servers"))
	receiveBuffer := v.Int("replica.socket.receive.buffer.bytes")
	if receiveBuffer <= 0 {
		receiveBuffer = v.Int("receive.buffer.bytes")
	}
	// To a fetcher zero means its default, so a setting of zero becomes the least there is.
	bytes := func(name string) int32 { return max(1, v.Int32(name)) }
	millis := func(name string) time.Duration { return max(time.Millisecond, v.Millis(name)) }
	fetchers := v.Int("mirror.num.replica.fetchers")
	return Connection{
		Source: remote.Config{
			Bootstrap:          strings.Join(addresses, ","),
			ClusterID:          entry.SourceClusterID,
			ClientID:           v.String("client.id"),
			RequestTimeout:     millis("request.timeout.ms"),
			ConnectTimeout:     millis("socket.connection.setup.timeout.ms"),
			Security:           remote.SecurityOf(entry.Settings),
			SendBufferBytes:    v.Int("send.buffer.bytes"),
			ReceiveBufferBytes: receiveBuffer,
		},
		Secured: !strings.EqualFold(cmp.Or(v.String("security.protocol"), "PLAINTEXT"), "PLAINTEXT"),
		Limits: fetch.Limits{
			MinBytes:            bytes("replica.fetch.min.bytes"),
			MaxBytes:            bytes("replica.fetch.response.max.bytes"),
			PartitionMaxBytes:   bytes("replica.fetch.max.bytes"),
			MaxWait:             millis("replica.fetch.wait.max.ms"),
			Timeout:             millis("replica.socket.timeout.ms"),
			Backoff:             millis("replica.fetch.backoff.ms"),
			ReconnectBackoff:    millis("reconnect.backoff.ms"),
			ReconnectBackoffMax: millis("reconnect.backoff.max.ms"),
		},
		Fetchers: fetchers,
		Spares:   max(0, v.Int("mirror.max.connections.per.broker")-fetchers),
	}
}

func parseFilter(v props.Values, includeSetting, excludeSetting string) Filter {
	include, _ := pattern.Parse(v.String(includeSetting))
	exclude, _ := pattern.Parse(v.String(excludeSetting))
	return Filter{Include: include, Exclude: exclude}
}

// parseRate gives 0 for the setting's default, which is no limit.
func parseRate(v props.Values, name string) int64 {
	if rate := v.Long(name); rate != math.MaxInt64 {
		return rate
	}
	return 0
}

// GroupFilterText changes whenever the groups that m selects may.
func (m *Mirror) GroupFilterText() string {
	include, isSet := m.Entry.Settings["mirror.groups.include"]
	return fmt.Sprintf("%t %q %q", isSet, include, m.Entry.Settings["mirror.groups.exclude"])
}
