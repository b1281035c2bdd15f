//go:build interop

package differential

import (
	"fmt"
	"strings"

	"github.com/twmb/franz-go/pkg/kmsg"
)

// quota takes an entity such as "user=alice,client-id", where a part with no name is the default.
func quota(entity, kind string, value float64) kmsg.AlterClientQuotasRequestEntry {
	entry := kmsg.AlterClientQuotasRequestEntry{Ops: []kmsg.AlterClientQuotasRequestEntryOp{{Key: kind, Value: value}}}
	for part := range strings.SplitSeq(entity, ",") {
		entityType, name := split(part)
		entry.Entity = append(entry.Entity, kmsg.AlterClientQuotasRequestEntryEntity{Type: entityType, Name: name})
	}
	return entry
}

func (s *script) quotas() {
	const produce = "producer_byte_rate"
	for i, entry := range []kmsg.AlterClientQuotasRequestEntry{
		quota("user=a", produce, 1e9), quota("user=a", "request_percentage", 50.5), quota("user", "consumer_byte_rate", 2e9),
		quota("user=a,client-id=c", produce, 3e9), quota("client-id=c,user", produce, 4e9), quota("client-id", produce, 5e9),
		quota("ip=192.0.2.1", "connection_creation_rate", 100), quota("user=b", "controller_mutation_rate", 1.5),
		quota("user=", produce, 1), quota("group=g", produce, 1), quota("ip=192.0.2.1", produce, 1), quota("user=a,ip", produce, 1),
		quota("user=a", "connection_creation_rate", 1), quota("user=a", "no_such", 1),
		quota("user=a", produce, 0), quota("user=a", produce, -1), quota("user=a", produce, 1.5),
	} {
		s.ask(fmt.Sprint("alter quota ", i), &kmsg.AlterClientQuotasRequest{Version: 1, Entries: []kmsg.AlterClientQuotasRequestEntry{entry}})
	}
	s.settle()
	type components = []kmsg.DescribeClientQuotasRequestComponent
	anyUser := kmsg.DescribeClientQuotasRequestComponent{EntityType: "user", MatchType: kmsg.QuotasMatchTypeAny}
	for i, filter := range []components{
		nil,
		{anyUser},
		{{EntityType: "user", Match: new("a")}},
		{{EntityType: "user", Match: new("nobody")}},
		{{EntityType: "user", MatchType: kmsg.QuotasMatchTypeDefault}},
		{anyUser, {EntityType: "client-id", Match: new("c")}},
		{{EntityType: "ip", MatchType: kmsg.QuotasMatchTypeAny}},
		{anyUser, anyUser},
		{anyUser, {EntityType: "ip", MatchType: kmsg.QuotasMatchTypeAny}},
		{{EntityType: "user"}},
		{{EntityType: "group", MatchType: kmsg.QuotasMatchTypeAny}},
	} {
		for _, strict := range []bool{false, true} {
			s.ask(fmt.Sprint("describe quotas ", i, strict), &kmsg.DescribeClientQuotasRequest{Version: 1, Components: filter, Strict: strict})
		}
	}
}
