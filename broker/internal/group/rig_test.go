package group

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/kmirror/kmirror/broker/coord"
	"github.com/kmirror/kmirror/broker/internal/settings"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

// failer is what the rig needs of *testing.T and *rapid.T.
type failer interface {
	Helper()
	Fatalf(string, ...any)
}

// A rig drives one shard as the runtime does, with a clock of its own and a log in memory.
type rig struct {
	t     failer
	shard *shard
	env   *environment
	image *metadata.Image
	now   time.Time
	log   []entry
}

// An entry is a record or, if it has no key, a marker.
type entry struct {
	coord.Record
	producer int64
	commit   bool
}

var client = &protocol.Caller{Principal: "User:a", Host: "127.0.0.1", ClientID: "c"}

// newRig takes broker settings as key=value. Topic t has four partitions.
func newRig(t failer, overrides ...string) *rig {
	given := map[string]string{"group.initial.rebalance.delay.ms": "0"}
	for _, o := range overrides {
		key, value, _ := strings.Cut(o, "=")
		given[key] = value
	}
	r := &rig{t: t, image: &metadata.Image{}, now: time.UnixMilli(1_800_000_000_000)}
	mayDescribe := func(_ *protocol.Caller, topic string) bool { return topic != "secret" }
	r.env = newEnvironment(settings.Broker().Values(given), func() *metadata.Image { return r.image },
		mayDescribe, slog.New(slog.DiscardHandler))
	r.create("t", 4)
	r.reload()
	return r
}

func (r *rig) apply(rec metadata.Record) {
	d := r.image.Draft()
	r.expect(d.Apply(rec), nil)
	d.Index++
	r.image = &d.Image
}

// create makes a topic, in place of any that has the name.
func (r *rig) create(name string, partitions int) {
	r.apply(metadata.Record{RemoveTopic: name})
	t := &metadata.Topic{Name: name, LocalID: r.image.Index, Partitions: make([]metadata.Partition, partitions)}
	t.ID[0] = 1
	t.ID[1] = byte(r.image.Index >> 8)
	t.ID[2] = byte(r.image.Index)
	r.apply(metadata.Record{Topic: t})
}

func (r *rig) expect(got, want error) {
	r.t.Helper()
	if !errors.Is(got, want) {
		r.t.Fatalf("error = %v, want %v", got, want)
	}
}

func (r *rig) replay(i int) {
	if e := r.log[i]; e.Key == nil {
		r.shard.EndTxn(e.producer, e.commit, int64(i))
	} else {
		r.expect(r.shard.Replay(e.Record, coord.Origin{Offset: int64(i), ProducerID: e.producer}), nil)
	}
}

func (r *rig) append(producer int64, records []coord.Record) {
	for _, rec := range records {
		r.log = append(r.log, entry{Record: rec, producer: producer})
		r.replay(len(r.log) - 1)
	}
}

func (r *rig) endTxn(producer int64, commit bool) {
	r.log = append(r.log, entry{producer: producer, commit: commit})
	r.replay(len(r.log) - 1)
}

// reload moves the shard to a new coordinator.
func (r *rig) reload() {
	r.shard = newShard(r.env)
	for i := range r.log {
		r.replay(i)
	}
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	r.shard.Start(ctx, r.now)
}

// compact keeps the last record of each key, unless that is a tombstone. The log must have no transactions.
func (r *rig) compact() {
	seen := map[string]bool{}
	slices.Reverse(r.log)
	r.log = slices.DeleteFunc(r.log, func(e entry) bool {
		old := seen[string(e.Key)]
		seen[string(e.Key)] = true
		return old || e.Value == nil
	})
	slices.Reverse(r.log)
}

func (r *rig) do(decide func(*shard) error) error { return r.doAs(-1, decide) }

func (r *rig) doAs(producer int64, decide func(*shard) error) error {
	records, err := r.shard.step(r.now, decide)
	r.append(producer, records)
	return err
}

func (r *rig) wait(d time.Duration) {
	r.now = r.now.Add(d)
	r.append(-1, r.shard.Tick(r.now))
}

// state is that of group g.
func (r *rig) state() string {
	if g := r.shard.groups["g"]; g != nil {
		return g.state()
	}
	return "Dead"
}

func (r *rig) expectState(want string) {
	r.t.Helper()
	if got := r.state(); got != want {
		r.t.Fatalf("state = %s, want %s", got, want)
	}
}

// commit commits an offset of partition 0 for group g, in a transaction if producer is not -1.
func (r *rig) commit(who committer, producer int64, topic string, at int64) error {
	who.group = "g"
	who.transactional = producer >= 0
	t := r.image.Topics[topic]
	c := commit{partition{topic, 0}, offset{offset: at, localID: t.LocalID}, t.ID, new(int16)}
	return r.doAs(producer, func(s *shard) error { return s.commit(who, []commit{c}) })
}

// expectOffset checks what a stable fetch gives for partition 0: an offset, -1 for none, or -2 for unstable.
func (r *rig) expectOffset(topic string, want int64) {
	r.t.Helper()
	_ = r.do(func(s *shard) error {
		r.t.Helper()
		g := s.group("g")
		defer s.reindex(g)
		got := s.fetch(g, partition{topic, 0}, true)
		if got.ErrorCode != 0 {
			got.Offset = -2
		}
		if got.Offset != want {
			r.t.Fatalf("offset of %s = %d, want %d", topic, got.Offset, want)
		}
		return nil
	})
}

var admin = committer{epoch: -1}
