package quota

import (
	"maps"
	"math"
	"reflect"
	"strings"
	"sync"
	"time"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

// minSweep is the number of buckets below which idle ones are not looked for.
const minSweep = 1024

// Clients holds one broker's clients to their quotas. The zero value is ready to use, and it is safe for concurrent use.
type Clients struct {
	mu     sync.Mutex
	source map[string][]byte // What quotas was decoded from. It is held so that no other map can take its address.
	quotas map[metadata.Quota]metadata.QuotaValue
	// buckets are by the user and the client id that share one, of which neither is a default.
	buckets map[metadata.Quota]*Bucket
	sweepAt int // The number of buckets at which the idle ones are next dropped.
}

// quotasIn needs mu. Images share one map of entries until a quota changes.
func (c *Clients) quotasIn(image *metadata.Image) map[metadata.Quota]metadata.QuotaValue {
	if source := image.Entries(metadata.QuotaSpace); reflect.ValueOf(source).UnsafePointer() != reflect.ValueOf(c.source).UnsafePointer() {
		c.source = source
		c.quotas = image.Quotas()
	}
	return c.quotas
}

// All returns an image's quotas. The caller must not change the map.
func (c *Clients) All(image *metadata.Image) map[metadata.Quota]metadata.QuotaValue {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.quotasIn(image)
}

// find picks a quota in Kafka's order, which is by user and then by client id: its own name, the default, or none. It
// returns who shares the rate, or a rate of 0.
func find(quotas map[metadata.Quota]metadata.QuotaValue, kind, user, clientID string) (sharers metadata.Quota, rate float64) {
	for i, u := range []metadata.QuotaName{{Name: user}, {Default: true}, {}} {
		for j, id := range []metadata.QuotaName{{Name: clientID}, {Default: true}, {}} {
			value, found := quotas[metadata.Quota{QuotaEntity: metadata.QuotaEntity{User: u, ClientID: id}, Kind: kind}]
			if !found || i == 0 && user == "" || j == 0 && clientID == "" {
				continue
			}
			sharers.Kind = kind
			if u != (metadata.QuotaName{}) {
				sharers.User.Name = user
			}
			if id != (metadata.QuotaName{}) {
				sharers.ClientID.Name = clientID
			}
			return sharers, value.Value
		}
	}
	return sharers, 0
}

// bucket returns nil for a caller with no quota of a kind.
func (c *Clients) bucket(image *metadata.Image, kind string, who *protocol.Caller, now time.Time) *Bucket {
	if who.Self || len(image.Entries(metadata.QuotaSpace)) == 0 {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	sharers, rate := find(c.quotasIn(image), kind, strings.TrimPrefix(who.Principal, "User:"), who.ClientID)
	if rate == 0 {
		return nil
	}
	if c.buckets[sharers] == nil {
		c.makeRoom(now)
		c.buckets[sharers] = &Bucket{}
	}
	c.buckets[sharers].SetRate(rate)
	return c.buckets[sharers]
}

// makeRoom drops the idle buckets each time that their number has doubled.
func (c *Clients) makeRoom(now time.Time) {
	if c.buckets == nil {
		c.buckets = map[metadata.Quota]*Bucket{}
	}
	if len(c.buckets) >= max(c.sweepAt, minSweep) {
		maps.DeleteFunc(c.buckets, func(_ metadata.Quota, b *Bucket) bool { return b.full(now) })
		c.sweepAt = 2 * len(c.buckets)
	}
}

// Portion is the most that one fetch of a consumer should bring.
func (c *Clients) Portion(image *metadata.Image, who *protocol.Caller, now time.Time) int {
	if b := c.bucket(image, metadata.ConsumerByteRate, who, now); b != nil {
		return b.Portion()
	}
	return math.MaxInt32
}

// Charge counts a request's bytes. If its client is over the quota, its connection is muted as in Kafka, and the result is
// the response's throttle time.
func (c *Clients) Charge(image *metadata.Image, kind string, who *protocol.Caller, bytes int, now time.Time) (throttleMillis int32) {
	b := c.bucket(image, kind, who, now)
	if b == nil {
		return 0
	}
	pause := b.Spend(bytes, now)
	if who.Conn != nil && pause > 0 {
		who.Conn.Mute(now.Add(pause))
	}
	return int32(pause.Milliseconds())
}
