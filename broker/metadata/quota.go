package metadata

import (
	"encoding/json"
	"fmt"
	"math"
	"net/netip"
	"strings"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/protocol"
)

// QuotaSpace holds the JSON of a QuotaValue under that of each Quota.
const QuotaSpace = "quota"

// The kinds of quota that are enforced.
const (
	ProducerByteRate = "producer_byte_rate"
	ConsumerByteRate = "consumer_byte_rate"
)

// maxQuotaNameBytes bounds a user or client id that has a quota.
const maxQuotaNameBytes = 4096

// A QuotaName is one part of an entity. The zero QuotaName is a part that the entity lacks.
type QuotaName struct {
	Name string `json:"name,omitempty"`
	// Default stands for every name that has no quota of its own.
	Default bool `json:"default,omitempty"`
}

// A QuotaEntity is whom a quota is for: a user, a client id, both, or an address.
type QuotaEntity struct {
	User     QuotaName `json:"user,omitzero"`
	ClientID QuotaName `json:"clientId,omitzero"`
	IP       QuotaName `json:"ip,omitzero"`
}

// A Quota is one kind of limit on one entity.
type Quota struct {
	QuotaEntity
	Kind string `json:"kind"`
}

// A QuotaValue is what a Quota is set to.
type QuotaValue struct {
	Value float64 `json:"value"`
	// Origin is the id of the cluster from which an extension has copied it. It is empty if a client has set it.
	Origin string `json:"origin,omitempty"`
}

// QuotaOriginTag is the tagged field of a value in DescribeClientQuotas that holds its Origin.
const QuotaOriginTag = 12789

// QuotaEntityTypes lists the parts of an entity by their names on the wire.
func QuotaEntityTypes() []string { return []string{"user", "client-id", "ip"} }

// Part returns one of QuotaEntityTypes, or nil for any other type.
func (e *QuotaEntity) Part(entityType string) *QuotaName {
	switch entityType {
	case "user":
		return &e.User
	case "client-id":
		return &e.ClientID
	case "ip":
		return &e.IP
	}
	return nil
}

// Add sets a part as the wire gives it, where a nil name is the default.
func (e *QuotaEntity) Add(entityType string, name *string) error {
	switch part := e.Part(entityType); {
	case part == nil:
		return protocol.Errorf(kerr.InvalidRequest, "a quota is for a user, a client-id or an ip, and not for a %.40q", entityType)
	case *part != QuotaName{}:
		return protocol.Errorf(kerr.InvalidRequest, "the entity has two of %s", entityType)
	case name == nil:
		part.Default = true
	case *name == "" || len(*name) > maxQuotaNameBytes || strings.ToValidUTF8(*name, "") != *name:
		return protocol.Errorf(kerr.InvalidRequest, "a %s must be 1 to %d bytes of UTF-8", entityType, maxQuotaNameBytes)
	default:
		part.Name = *name
	}
	return nil
}

// Check refuses a quota that Apache Kafka does not have.
func (q Quota) Check() error {
	var none QuotaName
	_, badAddress := netip.ParseAddr(q.IP.Name)
	switch {
	case q.QuotaEntity == QuotaEntity{}:
		return protocol.Errorf(kerr.InvalidRequest, "the entity is empty")
	case q.IP != none && (q.User != none || q.ClientID != none):
		return protocol.Errorf(kerr.InvalidRequest, "an ip cannot be combined with a user or a client-id")
	case q.IP.Name != "" && badAddress != nil:
		return protocol.Errorf(kerr.InvalidRequest, "%.100q is not an IP address; host names are not looked up", q.IP.Name)
	case q.IP != none && q.Kind == "connection_creation_rate":
		return nil
	case q.IP == none && (q.Enforced() || q.Kind == "request_percentage" || q.Kind == "controller_mutation_rate"):
		return nil
	}
	return protocol.Errorf(kerr.InvalidRequest, "there is no quota %.100q for such an entity", q.Kind)
}

// CheckValue refuses a value that Apache Kafka does.
func (q Quota) CheckValue(value float64) error {
	switch whole := q.Enforced() || q.IP != (QuotaName{}); {
	case !(value > 0 && value <= math.MaxInt64): // So that NaN fails too.
		return protocol.Errorf(kerr.InvalidRequest, "%s must be above 0, and at most %d", q.Kind, int64(math.MaxInt64))
	case whole && value != math.Trunc(value):
		return protocol.Errorf(kerr.InvalidRequest, "%s must be a whole number", q.Kind)
	}
	return nil
}

// Enforced reports whether brokers hold clients to this kind of quota. The other kinds are only stored.
func (q Quota) Enforced() bool { return q.Kind == ProducerByteRate || q.Kind == ConsumerByteRate }

func (q Quota) String() string {
	var parts []string
	for _, entityType := range QuotaEntityTypes() {
		if part := q.Part(entityType); part.Default {
			parts = append(parts, "the default "+entityType)
		} else if part.Name != "" {
			parts = append(parts, fmt.Sprintf("%s %q", entityType, part.Name))
		}
	}
	return q.Kind + " of " + strings.Join(parts, " with ")
}

// Entry returns the entry that stores a value which has passed CheckValue, or that removes the quota if value is nil.
func (q Quota) Entry(value *QuotaValue) Entry {
	key, _ := json.Marshal(q) // Both are plain data.
	entry := Entry{Space: QuotaSpace, Key: string(key)}
	if value != nil {
		entry.Value, _ = json.Marshal(value)
	}
	return entry
}

// Quotas decodes every client quota. The caller owns the map.
func (im *Image) Quotas() map[Quota]QuotaValue {
	quotas := map[Quota]QuotaValue{}
	for key, stored := range im.Entries(QuotaSpace) {
		var q Quota
		var value QuotaValue
		if json.Unmarshal([]byte(key), &q) == nil && json.Unmarshal(stored, &value) == nil {
			quotas[q] = value
		}
	}
	return quotas
}
