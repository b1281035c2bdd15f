package intent

// This file defines the settings of mirroring, and checks a mirror's. settings.go parses them.

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/mirror/internal/aclrule"
	"github.com/kmirror/kmirror/mirror/internal/meter"
	"github.com/kmirror/kmirror/mirror/internal/pattern"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
	"github.com/kmirror/kmirror/protocol/props"
	"github.com/kmirror/kmirror/protocol/security"
)

// StateReplicasSetting gives the replication factor of __mirror_state.
const StateReplicasSetting = "mirror.topic.replication.factor"

const (
	nameSetting              = "mirror.name"
	throttledReplicasSetting = "mirror.replication.throttled.replicas"
	secretSetting            = "password.encoder.secret"
	oldSecretSetting         = "password.encoder.old.secret"
	urlsSetting              = "mirror.allowed.urls"
	identitiesSetting        = "mirror.allowed.aws.identities"
	tokenRootsSetting        = "sasl.oauthbearer.token.endpoint.certificates"
	krb5Setting              = "sasl.kerberos.krb5.conf"
)

// Limits on a mirror's settings, which every broker holds in memory.
const (
	maxSettingBytes = 1 << 20
	maxFetchers     = 1024
)

func number(name, value string, least, most int64, doc string) props.Def {
	return props.Def{Name: name, Type: props.Int, Default: value, Min: least, Max: most, Dynamic: true, Doc: doc}
}

func rate(name, doc string) props.Def {
	return props.Def{Name: name, Type: props.Long, Default: fmt.Sprint(math.MaxInt64), Min: 1, Max: math.MaxInt64, Dynamic: true, Doc: doc}
}

// patterns defines a filter, each of whose patterns must pass check.
func patterns(name, value string, check func(pattern.Pattern) error, doc string) props.Def {
	return props.Def{Name: name, Type: props.List, Default: value, Dynamic: true, Doc: doc, Check: func(list string) error {
		parsed, err := pattern.Parse(list)
		for _, p := range parsed {
			err = cmp.Or(err, check(p))
		}
		return err
	}}
}

// checkSettingNames checks mirror.topic.properties.exclude.
func checkSettingNames(list string) error {
	const nameCharacters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"
	for item := range strings.SplitSeq(list, ",") {
		name := strings.TrimSuffix(strings.TrimSpace(item), "*")
		if strings.HasPrefix(name, ".") || strings.Trim(name, nameCharacters) != "" {
			return fmt.Errorf("%q matches no setting: write names without quotes, with a trailing * for any ending, or * alone for all", item)
		}
	}
	return nil
}

// checkFilters finds a stored filter that an earlier release has let through, and that would be refused now.
func checkFilters(schema *props.Schema, settings map[string]string) (err error) {
	for _, name := range []string{
		"mirror.topics.include", "mirror.topics.exclude", "mirror.groups.include", "mirror.groups.exclude",
		"mirror.acl.include", "mirror.topic.properties.exclude",
	} {
		if value, isSet := settings[name]; isSet {
			err = cmp.Or(err, schema.Check(name, value))
		}
	}
	return err
}

// sharedDefs are the broker settings that mirroring adds, and that a mirror may override.
func sharedDefs() []props.Def {
	const most = math.MaxInt32
	return []props.Def{
		number("mirror.num.replica.fetchers", "1", 1, maxFetchers, "A mirror's fetch connections to each source broker, at the least."),
		number("mirror.max.connections.per.broker", "40", 1, maxFetchers,
			"The most fetch connections to each source broker, while the mirror lags."),
		number("mirror.metadata.refresh.interval.ms", "30000", 1, most, "The time between a mirror's rounds of sync."),
		number("mirror.groups.sync.interval.ms", "5000", 1, most,
			"The time between polls of group offsets. It is longer while polls are costly, and otherwise at most the refresh interval."),
		number("mirror.failover.max.lag.ms", "300000", 1, most,
			"How long group offsets and the plan of a failover wait for a partition that lags and has had no transaction."),
		number("socket.connection.setup.timeout.ms", "10000", 1, most, "How long a connection to a source broker may take to set up."),
		number("reconnect.backoff.ms", "50", 0, most, "The first pause before connecting to a source broker again."),
		number("reconnect.backoff.max.ms", "1000", 0, most, "The longest pause before connecting to a source broker again."),
		number("send.buffer.bytes", "-1", -1, most, "The send buffer of a mirror's connections; -1 leaves it to the kernel."),
		number("receive.buffer.bytes", "-1", -1, most,
			"The receive buffer of a mirror's connections, unless replica.socket.receive.buffer.bytes is set."),
	}
}

// overridableDefs are all the broker settings that a mirror may override: sharedDefs, and some that every broker has.
func overridableDefs() []props.Def {
	override := func(name string, least int64) props.Def {
		return number(name, "", least, math.MaxInt32, "Overrides the broker's setting for this mirror.")
	}
	return append(sharedDefs(),
		override("request.timeout.ms", 1),
		override("replica.socket.timeout.ms", 1),
		override("replica.socket.receive.buffer.bytes", -1),
		override("replica.fetch.backoff.ms", 0),
		override("replica.fetch.wait.max.ms", 0),
		override("replica.fetch.min.bytes", 0),
		override("replica.fetch.max.bytes", 0),
		override("replica.fetch.response.max.bytes", 0),
	)
}

// BrokerDefs defines the settings that mirroring adds to a broker.
func BrokerDefs() []props.Def {
	return append(sharedDefs(),
		// These four are not dynamic: what they guard against includes those who can alter settings over the wire.
		props.Def{
			Name: secretSetting, Type: props.Password,
			Doc: "Encrypts mirrors' secrets in the metadata. A mirror with credentials needs it, and all brokers need the same.",
		},
		props.Def{
			Name: oldSecretSetting, Type: props.Password,
			Doc: "Decrypts the secrets of mirrors that have not been altered since the secret changed.",
		},
		props.Def{Name: urlsSetting, Type: props.List, Doc: "The token URLs that mirrors may call."},
		props.Def{
			Name: identitiesSetting, Type: props.List,
			Doc: "What mirrors may use of this broker's AWS identity: default, profile:NAME, and the ARNs of roles to assume.",
		},

		props.Def{
			Name: "mirror.topic.num.partitions", Type: props.Int, Default: "50", Min: 1, Max: 10_000,
			Doc: "The partitions of __mirror_state.",
		},
		props.Def{Name: StateReplicasSetting, Type: props.Int, Default: "3", Min: 1, Max: math.MaxInt16, Doc: "The replicas of __mirror_state."},
		rate(meter.BrokerRateSetting, "The bytes a second that this broker fetches for the replicas in "+throttledReplicasSetting+"."),
		number("mirror.metrics.max.partitions", "1000", 0, math.MaxInt32,
			"The most partitions that have metrics of their own; the worst are kept."),
	)
}

// TopicDefs defines the settings that mirroring adds to a topic.
func TopicDefs() []props.Def {
	replica := regexp.MustCompile(`^\s*(\d{1,9}:\d{1,10})?\s*$`)
	malformed := func(item string) bool { return !replica.MatchString(item) }
	return []props.Def{
		{
			Name: throttledReplicasSetting, Type: props.List, Dynamic: true,
			Doc: "The replicas that " + meter.BrokerRateSetting + " limits while they lead, as partition:broker,... or *.",
			Check: func(list string) error {
				if list != "*" && slices.ContainsFunc(strings.Split(list, ","), malformed) {
					return errors.New("must be * or a list of partition:broker")
				}
				return nil
			},
		},
		{Name: nameSetting, Doc: "The mirror that copies this topic, which is read-only meanwhile. Only the mirror RPCs set it."},
	}
}

// MirrorSchema defines the settings of a mirror.
func MirrorSchema() *props.Schema {
	overrides := overridableDefs()
	for i, def := range overrides {
		overrides[i].Fallback = []string{def.Name}
	}
	protection := security.ClientDefs()
	for i := range protection {
		protection[i].Dynamic = true
	}
	return props.NewSchema(overrides, protection, pushDefs(), []props.Def{
		{
			Name: "bootstrap.servers", Type: props.List, Dynamic: true, Doc: "Brokers of the source cluster, or of the target of a push.",
			Check: func(list string) error {
				_, err := props.HostPorts(list)
				return err
			},
		},
		{Name: "client.id", Default: "kmirror", Dynamic: true, Doc: "The client id that the source sees, and applies its quotas to."},
		{
			Name: "mirror.divergence.policy", Default: "halt", OneOf: []string{"halt", "follow"}, Dynamic: true,
			Doc: "Whether a partition whose source has forked fails, or is cut back unasked.",
		},
		{
			Name: "mirror.failover.consistency", Default: mirrormsg.ConsistencyTransactions, Dynamic: true,
			OneOf: []string{mirrormsg.ConsistencyTransactions, mirrormsg.ConsistencyNone},
			Doc:   "Whether --remove rolls back so that each transaction is whole, or keeps all that was copied.",
		},
		{
			Name: StartSetting, Default: "earliest", Dynamic: true,
			Doc: "Where the copy of a topic starts when it is added: earliest, latest, or an ISO 8601 time.",
			Check: func(spec string) error {
				_, err := parseStart(spec)
				return err
			},
		},
		rate(meter.MirrorRateSetting, "The bytes a second that each broker fetches for this mirror."),
		patterns("mirror.topics.include", "", pattern.CheckTopic, "Source topics that are added as they appear, and are not auto-created here."),
		patterns("mirror.topics.exclude", "__.*", pattern.CheckTopic, "Topics that no pattern adds."),
		patterns("mirror.groups.include", ".*", pattern.CheckText, "Consumer and share groups whose offsets are copied."),
		patterns("mirror.groups.exclude", "", pattern.CheckText, "Groups whose offsets are not copied, although included."),
		{Name: "mirror.quotas.enable", Type: props.Bool, Default: "true", Dynamic: true, Doc: "Whether client quotas are copied."},
		{
			Name: "mirror.acl.include", Type: props.List, Default: "*", Dynamic: true,
			Doc:   "ACLs that are copied, as rules resourceType;resourceName;operation;permissionType;principal.",
			Check: aclrule.Check,
		},
		{
			Name: "mirror.topic.properties.exclude", Type: props.List, Dynamic: true, Check: checkSettingNames,
			Doc: "Topic settings that are not copied. A trailing * matches any ending.",
			Default: "follower.replication.throttled.replicas,leader.replication.throttled.replicas,message.timestamp.difference.max.ms," +
				"log.message.timestamp.before.max.ms,log.message.timestamp.after.max.ms,message.timestamp.type," +
				"unclean.leader.election.enable,min.insync.replicas,mirror.name",
		},
	})
}

// checkSettings returns those of a mirror's settings that mean something, and a warning that names the rest.
// People paste whole client files, so an unknown key is an error only if it looks like one of ours.
func checkSettings(schema *props.Schema, given map[string]string) (kept map[string]string, warnings []string, err error) {
	_, err = security.NewClient(given, nil)
	if err = cmp.Or(err, security.CheckLasting(given)); err != nil {
		return nil, nil, protocol.Errorf(kerr.InvalidConfig, "%w", err)
	}
	kept = map[string]string{}
	var ignored []string
	var problems []error
	for _, name := range slices.Sorted(maps.Keys(given)) {
		_, defined := schema.Lookup(name)
		_, nearMiss := schema.Suggest(name)
		switch {
		case len(name)+len(given[name]) > maxSettingBytes:
			problems = append(problems, fmt.Errorf("%.100s is longer than %d bytes", name, maxSettingBytes))
		case defined || nearMiss || strings.HasPrefix(name, "mirror."):
			kept[name] = strings.TrimSpace(given[name])
			problems = append(problems, schema.Check(name, given[name]))
		default:
			ignored = append(ignored, name)
		}
	}
	if err := errors.Join(problems...); err != nil {
		return nil, nil, protocol.Errorf(kerr.InvalidConfig, "%w", err)
	}
	if kept["bootstrap.servers"] == "" {
		return nil, nil, protocol.Errorf(kerr.InvalidConfig, "bootstrap.servers is missing: give the source's brokers as host:port")
	}
	if v := schema.Values(kept); v.String(directionSetting) == "push" && !strings.EqualFold(v.String(StartSetting), "earliest") {
		return nil, nil, protocol.Errorf(kerr.InvalidConfig, "%s is only for a mirror that pulls; a push sends all that is here", StartSetting)
	}
	if len(ignored) > 0 {
		warnings = []string{"these settings mean nothing to a mirror, and are ignored: " + strings.Join(ignored, ", ")}
	}
	return kept, warnings, nil
}
