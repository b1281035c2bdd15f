package mirror_test

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kmirror/kmirror/mirror/admin"
)

var histories = flag.Int("histories", 4, "the random histories that TestRandomHistoriesEndEqualWithEveryCutRecordSaved tries")

// A history plays writes, elections, compaction, failovers and failbacks on two clusters. A restart is a clean
// election; a power cut, which loses an unsynced tail and begins a new epoch, is an unclean one.
type history struct {
	*rand.Rand
	t               *testing.T
	compacted       bool
	active, standby *node // The standby mirrors the active cluster.
	written         int
	// held is every record that a cluster has been seen to hold, since it last lost power.
	held map[*node]map[string]bool
}

func TestRandomHistoriesEndEqualWithEveryCutRecordSaved(t *testing.T) {
	t.Parallel()
	for seed := range uint64(*histories) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			h := history{Rand: rand.New(rand.NewPCG(seed, 0)), t: t, compacted: seed%2 == 1}
			h.active, h.standby = startNode(t, 1, "log.cleaner.backoff.ms=5"), startNode(t, 1, "log.cleaner.backoff.ms=5")
			h.held = map[*node]map[string]bool{h.active: {}, h.standby: {}}
			if h.compacted {
				h.active.create("t", 1, "cleanup.policy=compact", "segment.bytes=200", "min.cleanable.dirty.ratio=0")
			} else {
				h.active.create("t", 1, "segment.bytes=500")
			}
			h.active.Mirror(t, "dr", h.standby.addrs)
			h.standby.follow(h.active.endpoint)
			for range 14 {
				h.step()
			}
			h.settle()
		})
	}
}

func (h *history) step() {
	switch n := h.IntN(10); {
	case n < 3:
		h.t.Log("write")
		h.write(h.active)
	case n < 4:
		h.t.Log("clean election")
		[]*node{h.active, h.standby}[h.IntN(2)].restart()
	case n < 5:
		h.t.Log("settle")
		h.settle()
	case n < 7:
		h.t.Log("unclean election on the source, unseen")
		h.write(h.active)
		h.settle()
		h.standby.CutLink(h.active.addrs...)
		h.cutPower(h.active)
		h.overwrite(h.active, h.standby)
		if h.IntN(2) == 0 {
			h.standby.HealLinks()
		} else {
			h.swap()
		}
	case n < 8:
		h.t.Log("drill")
		h.standby.FailOver(h.t, "dr", "t")
		h.write(h.standby)
		h.write(h.active)
		h.rejoin(h.standby)
	default:
		h.standby.CutLink(h.active.addrs...)
		h.write(h.active)
		h.swap()
	}
}

// swap fails over, writes on both sides, and fails back.
func (h *history) swap() {
	h.t.Log("failover and failback")
	h.standby.FailOver(h.t, "dr", "t")
	h.standby.HealLinks()
	if h.IntN(3) == 0 {
		h.cutPower(h.standby)
	}
	h.write(h.standby)
	h.write(h.active)
	h.active, h.standby = h.standby, h.active
	h.rejoin(h.standby)
}

func (h *history) rejoin(n *node) {
	h.see(n)
	must(n.Admin.Add(h.t.Context(), "dr", topicT, admin.AddOptions{Truncate: true}))(h.t)
}

func (h *history) write(n *node) {
	for range h.IntN(4) {
		var records []*kgo.Record
		for range 1 + h.IntN(3) {
			h.written++
			records = append(records, recordOf(fmt.Sprintf("k%d=%d", h.IntN(5), h.written)))
		}
		ok(h.t, n.kafka.ProduceSync(h.t.Context(), records...).FirstErr())
	}
}

// overwrite takes n's log past the other's end, with keys that compaction spares. Without them no content might be
// left to show the fork, and the search rightly takes what the source has compacted away for no fork.
func (h *history) overwrite(n, other *node) {
	for n.read("t", 0).end <= other.read("t", 0).end {
		h.written++
		n.write(fmt.Sprintf("once%d=%d", h.written, h.written))
	}
}

func (h *history) cutPower(n *node) {
	ok(h.t, n.CutPower(1, h.Uint64()))
	ok(h.t, n.Restart(1))
	clear(h.held[n])
}

func (h *history) records(n *node) map[int64]string {
	byOffset := map[int64]string{}
	for _, r := range recordsOf(h.t, n.read("t", 0).batches) {
		byOffset[r.Offset] = string(r.Value)
	}
	return byOffset
}

func (h *history) see(n *node) {
	for _, value := range h.records(n) {
		h.held[n][value] = true
	}
}

// latest is the last value of each key.
func latest(records map[int64]string) map[string]string {
	values := map[string]string{}
	for _, offset := range slices.Sorted(maps.Keys(records)) {
		key, _, _ := strings.Cut(records[offset], "=")
		values[key] = records[offset]
	}
	return values
}

// settle lets the standby catch up, cutting if it must, and checks both logs and what was saved.
func (h *history) settle() {
	h.see(h.standby)
	h.standby.resume(admin.ResumeOptions{Truncate: true})
	h.standby.AwaitCaughtUp(h.t)
	ours, theirs := h.records(h.standby), h.records(h.active)
	if !h.compacted {
		h.standby.sameAs(h.active.endpoint, "t", 1)
	}
	equal(h.t, "last values", latest(ours), latest(theirs))
	for offset, value := range ours {
		if other, both := theirs[offset]; both && other != value {
			h.t.Fatalf("offset %d holds %s here and %s on the source", offset, value, other)
		}
	}
	kept := slices.Concat(h.standby.saved(), slices.Collect(maps.Values(ours)))
	for value := range h.held[h.standby] {
		key, _, _ := strings.Cut(value, "=")
		superseded := h.compacted && slices.ContainsFunc(kept, func(v string) bool {
			return strings.HasPrefix(v, key+"=") && serial(v) > serial(value)
		})
		if !superseded && !slices.Contains(kept, value) {
			h.t.Fatalf("%s is neither in the log nor in truncated/", value)
		}
	}
}

func serial(value string) int {
	_, digits, _ := strings.Cut(value, "=")
	n, _ := strconv.Atoi(digits)
	return n
}
