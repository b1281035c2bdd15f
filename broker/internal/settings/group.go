package settings

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/kmirror/kmirror/protocol/props"
)

func offsetDefs() []props.Def {
	return []props.Def{
		integer("offsets.topic.num.partitions", "50", 1, "The partitions of __consumer_offsets."),
		atMost(1<<15-1, integer("offsets.topic.replication.factor", "3", 1, "The replicas of __consumer_offsets.")),
		integer("offsets.topic.segment.bytes", "104857600", 1, "The segment size of __consumer_offsets."),
		integer("offsets.commit.timeout.ms", "5000", 1, "How long an offset commit waits for its replicas."),
		integer("offsets.retention.minutes", "10080", 1, "How long offsets that nobody consumes from are kept."),
		long("offsets.retention.check.interval.ms", "600000", 1, "How often expired offsets are removed."),
		integer("offset.metadata.max.bytes", "4096", 0, "The longest metadata in an offset commit."),
	}
}

func groupDefs() []props.Def {
	return append(sessionDefs("consumer"),
		integer("group.initial.rebalance.delay.ms", "3000", 0, "How long a new classic group waits for more members."),
		integer("group.min.session.timeout.ms", "6000", 0, "The shortest session timeout in a classic group."),
		integer("group.max.session.timeout.ms", "1800000", 1, "The longest session timeout in a classic group."),
		integer("group.max.size", maxInt, 1, "The most members of a classic group."),
		integer("group.consumer.max.size", maxInt, 1, "The most members of a consumer group."),
		list("group.consumer.assignors", "uniform,range",
			"The assignors that consumers may ask for. The first is the default.", "uniform", "range"),
	)
}

func shareDefs() []props.Def {
	return append(sessionDefs("share"),
		atMost(1000, integer("group.share.max.size", "200", 1, "The most members of a share group.")),
		integer("group.share.max.share.sessions", "2000", 1, "The most share sessions on a broker."),
		integer("group.share.record.lock.duration.ms", "30000", 1, "How long a member holds the records that it fetched."),
		integer("group.share.min.record.lock.duration.ms", "15000", 1, "The least share.record.lock.duration.ms of a group."),
		integer("group.share.max.record.lock.duration.ms", "60000", 1, "The greatest share.record.lock.duration.ms of a group."),
		atMost(25, integer("group.share.delivery.count.limit", "5", 2, "The most times that a record is delivered.")),
		atMost(25, integer("group.share.min.delivery.count.limit", "2", 2, "The least share.delivery.count.limit of a group.")),
		atMost(25, integer("group.share.max.delivery.count.limit", "10", 2, "The greatest share.delivery.count.limit of a group.")),
		atMost(10000, integer("group.share.partition.max.record.locks", "2000", 100, "The most records in flight per group and partition.")),
		atMost(10000, integer("group.share.min.partition.max.record.locks", "100", 100,
			"The least share.partition.max.record.locks of a group.")),
		atMost(10000, integer("group.share.max.partition.max.record.locks", "4000", 100,
			"The greatest share.partition.max.record.locks of a group.")),
	)
}

// sessionDefs defines the timing of the groups whose members are assigned by the broker.
func sessionDefs(kind string) []props.Def {
	prefix := "group." + kind
	return []props.Def{
		integer(prefix+".session.timeout.ms", "45000", 1, "A member that sends no heartbeat for this long is removed."),
		integer(prefix+".min.session.timeout.ms", "45000", 1, "The least session timeout of a group."),
		integer(prefix+".max.session.timeout.ms", "60000", 1, "The greatest session timeout of a group."),
		integer(prefix+".heartbeat.interval.ms", "5000", 1, "The time between a member's heartbeats."),
		integer(prefix+".min.heartbeat.interval.ms", "5000", 1, "The least heartbeat interval of a group."),
		integer(prefix+".max.heartbeat.interval.ms", "15000", 1, "The greatest heartbeat interval of a group."),
	}
}

// Group returns the settings of a group. [TopicValues] resolves them.
func Group() *props.Schema {
	defs := []props.Def{
		{Name: "share.auto.offset.reset", Default: "latest",
			Doc: "Where a share group starts: latest, earliest, or by_duration:PnDTnHnMnS.",
			Check: func(value string) error {
				_, err := ShareStart(value, time.Time{})
				return err
			}},
		text("share.isolation.level", "read_uncommitted",
			"Whether a share group gets only committed records.", "read_uncommitted", "read_committed"),
		boolean("share.renew.acknowledge.enable", "true", "Whether members may renew their locks on records."),
	}
	broker := props.NewSchema(groupDefs(), shareDefs())
	for _, name := range boundedGroupSettings() {
		d, _ := broker.Lookup("group." + name)
		d.Fallback = []string{d.Name}
		d.Name = name
		defs = append(defs, d)
	}
	return props.NewSchema(dynamic(defs))
}

// boundedGroupSettings lists each KIND.NAME that has a default in group.KIND.NAME
// and bounds in group.KIND.min.NAME and group.KIND.max.NAME.
func boundedGroupSettings() []string {
	return []string{
		"consumer.session.timeout.ms", "consumer.heartbeat.interval.ms", "share.session.timeout.ms", "share.heartbeat.interval.ms",
		"share.record.lock.duration.ms", "share.delivery.count.limit", "share.partition.max.record.locks",
	}
}

// CheckGroup checks all of a group's overrides against the bounds that the broker sets,
// once each has passed the schema's own check.
func CheckGroup(overrides map[string]string, broker props.Values) error {
	v := TopicValues(Group(), overrides, broker)
	for _, name := range boundedGroupSettings() {
		kind, rest, _ := strings.Cut(name, ".")
		lo := "group." + kind + ".min." + rest
		hi := "group." + kind + ".max." + rest
		if _, set := overrides[name]; set && (v.Long(name) < broker.Long(lo) || v.Long(name) > broker.Long(hi)) {
			return fmt.Errorf("%s must be from %d (%s) to %d (%s)", name, broker.Long(lo), lo, broker.Long(hi), hi)
		}
	}
	for _, kind := range []string{"consumer", "share"} {
		if v.Long(kind+".session.timeout.ms") <= v.Long(kind+".heartbeat.interval.ms") {
			return fmt.Errorf("%s.session.timeout.ms must be greater than %[1]s.heartbeat.interval.ms", kind)
		}
	}
	return nil
}

// ShareStart turns a share.auto.offset.reset into the timestamp that ListOffsets
// would take: -1 for the latest offset, -2 for the earliest, or milliseconds since 1970.
func ShareStart(value string, now time.Time) (int64, error) {
	value = strings.ToLower(value)
	switch value {
	case "latest":
		return -1, nil
	case "earliest":
		return -2, nil
	}
	parts := regexp.MustCompile(`^by_duration:p(?:(\d+)d)?(?:t(?:(\d+)h)?(?:(\d+)m)?(?:(\d+(?:\.\d+)?)s)?)?$`).FindStringSubmatch(value)
	if parts == nil || strings.HasSuffix(value, "p") || strings.HasSuffix(value, "t") {
		return 0, errors.New("must be latest, earliest, or by_duration: and an ISO 8601 duration such as P1DT12H")
	}
	ms := float64(now.UnixMilli())
	for i, unit := range []float64{86_400_000, 3_600_000, 60_000, 1000} {
		n, _ := strconv.ParseFloat(parts[i+1], 64) // An absent part counts as 0.
		ms -= n * unit
	}
	return int64(math.Max(0, ms)), nil
}
