package group

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
	"pgregory.net/rapid"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

// A consumer is a client of consumer group g that does at once what it is told.
type consumer struct {
	*rig
	id, instance, pattern string
	topics                []string
	epoch                 int32
	owned                 partitionSet
}

func (r *rig) consumer(id string, topics ...string) *consumer {
	return &consumer{rig: r, id: id, topics: topics, owned: partitionSet{}}
}

func (c *consumer) send(epoch int32) (v heartbeatResult, err error) {
	p := &heartbeat{who: client, groupType: consumerType, group: "g", member: c.id, epoch: epoch, instance: orNil(c.instance),
		pattern: &c.pattern, rebalanceTimeoutMillis: 30_000, topics: append([]string{}, c.topics...), owned: c.owned}
	if err := p.check(nil); err != nil {
		return v, err
	}
	return v, c.do(func(s *shard) error {
		v, err = s.consumerHeartbeat(p)
		return err
	})
}

func (c *consumer) beat() error {
	v, err := c.send(c.epoch)
	c.epoch = v.epoch
	if err != nil {
		c.owned = partitionSet{}
	} else if v.assigned != nil {
		c.owned = v.assigned
	}
	return err
}

func (c *consumer) leave(epoch int32) error {
	c.owned = partitionSet{}
	c.epoch = 0
	_, err := c.send(epoch)
	return err
}

func (c *consumer) as() committer { return committer{member: c.id, epoch: c.epoch, knowsEpochs: true} }

func (r *rig) settle(consumers ...*consumer) {
	r.t.Helper()
	for range 4 {
		for _, c := range consumers {
			r.expect(c.beat(), nil)
		}
	}
	r.expectState("Stable")
}

func (c *consumer) expectOwns(want int) {
	c.t.Helper()
	if len(c.owned) != want {
		c.t.Fatalf("%s owns %v, want %d partitions", c.id, c.owned.sorted(), want)
	}
}

func TestNoPartitionHasTwoOwnersWhateverHappens(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		r := newRig(t)
		r.create("u", 3)
		var all []*consumer
		for i := range 4 {
			all = append(all, r.consumer(fmt.Sprint("m", i), "t"))
		}
		all[0].instance = "static"
		pick := func(t *rapid.T) *consumer { return rapid.SampledFrom(all).Draw(t, "member") }
		t.Repeat(map[string]func(*rapid.T){
			"beat": func(t *rapid.T) { _ = pick(t).beat() },
			"beat twice": func(t *rapid.T) {
				c := pick(t)
				_ = c.beat()
				_ = c.beat()
			},
			"lose reply": func(t *rapid.T) {
				c := pick(t)
				_, _ = c.send(c.epoch)
			},
			"leave": func(t *rapid.T) { _ = pick(t).leave(leaveEpoch) },
			"restart": func(*rapid.T) {
				_ = all[0].leave(staticLeaveEpoch)
				all[0].id += "+"
			},
			"subscribe": func(t *rapid.T) {
				pick(t).topics = rapid.SliceOfN(rapid.SampledFrom([]string{"t", "u", "none"}), 0, 2).Draw(t, "topics")
			},
			"recreate": func(t *rapid.T) { r.create("u", rapid.IntRange(1, 7).Draw(t, "partitions")) },
			"move": func(t *rapid.T) {
				before := r.membership()
				r.compact()
				r.reload()
				if r.membership() != before {
					t.Fatalf("the log gives\n%s\nbut the coordinator had\n%s", r.membership(), before)
				}
			},
			"": func(t *rapid.T) { owners(t, all) },
		})
		for _, c := range all {
			_ = c.beat() // It may learn only now that it was fenced.
		}
		r.settle(all...)
		taken := owners(t, all)
		for _, topic := range r.image.Topics {
			wanted := slices.ContainsFunc(all, func(c *consumer) bool { return slices.Contains(c.topics, topic.Name) })
			for index := range int32(len(topic.Partitions)) {
				if c := taken[topicPartition{topic.ID, index}]; wanted != (c != nil) || wanted && !slices.Contains(c.topics, topic.Name) {
					t.Fatalf("%s-%d is owned by %v", topic.Name, index, c)
				}
			}
		}
	})
}

func owners(t *rapid.T, all []*consumer) map[topicPartition]*consumer {
	taken := map[topicPartition]*consumer{}
	for _, c := range all {
		for p := range c.owned {
			if taken[p] != nil {
				t.Fatalf("%s and %s both own %v", c.id, taken[p].id, p)
			}
			taken[p] = c
		}
	}
	return taken
}

func (r *rig) membership() string {
	g := r.shard.groups["g"]
	if g == nil {
		return ""
	}
	holders := map[topicPartition]string{}
	for p, m := range g.consumerGroup.holders {
		holders[p] = m.id
	}
	text, err := json.Marshal([]any{g.header, g.consumerGroup.inOrder(), holders})
	r.expect(err, nil)
	return string(text)
}

func TestAMemberThatKeepsRevokedPartitionsIsRemoved(t *testing.T) {
	r := newRig(t)
	a := r.consumer("a", "t")
	b := r.consumer("b", "t")
	r.settle(a)
	r.expect(b.beat(), nil)
	for range 3 {
		_, err := a.send(a.epoch)
		r.expect(err, nil)
		r.expect(b.beat(), nil)
		b.expectOwns(0)
		r.wait(10 * time.Second)
	}
	r.settle(b)
	b.expectOwns(4)
	r.expect(a.beat(), kerr.UnknownMemberID)
}

func TestAStaticConsumerKeepsItsPartitionsWhileAway(t *testing.T) {
	r := newRig(t)
	old := r.consumer("z", "t")
	other := r.consumer("m", "t")
	next := r.consumer("a", "t")
	old.instance = "i"
	next.instance = "i"
	r.settle(old, other)
	had := old.owned
	epoch := other.epoch
	r.expect(next.beat(), kerr.UnreleasedInstanceID)
	r.expect(old.leave(staticLeaveEpoch), nil)
	r.expect(other.beat(), nil)
	r.settle(next, other)
	if !next.owned.same(had) || other.epoch != epoch {
		t.Errorf("it came back to %v at epoch %d, want %v at %d", next.owned, other.epoch, had, epoch)
	}
	_, err := old.send(epoch)
	r.expect(err, kerr.FencedInstanceID)
}

func TestPatternsMatchWholeNamesThatTheMemberMayDescribe(t *testing.T) {
	r := newRig(t)
	c := r.consumer("a")
	c.pattern = "s|s.*t"
	for _, name := range []string{"secret", "sort", "sorted", "resort"} {
		r.create(name, 1)
	}
	r.settle(c)
	c.expectOwns(1)
	r.create("salt", 2)
	r.settle(c)
	c.expectOwns(3)
	c.pattern = "a)(b"
	r.expect(c.beat(), kerr.InvalidRegularExpression)
}

func TestAnOvertakenEpochCommitsOnlyWhatItHad(t *testing.T) {
	r := newRig(t)
	r.create("u", 1)
	c := r.consumer("a", "t")
	r.settle(c)
	before := c.as()
	c.topics = []string{"t", "u"}
	r.settle(c)
	r.expect(r.commit(before, -1, "t", 1), nil)
	r.expect(r.commit(before, -1, "u", 1), kerr.StaleMemberEpoch)
	r.expect(r.commit(before, 7, "u", 1), kerr.IllegalGeneration)
	r.expect(r.commit(admin, -1, "t", 1), kerr.UnknownMemberID)
	c.epoch++
	r.expect(c.beat(), kerr.FencedMemberEpoch)
}

func TestAnEmptyGroupChangesProtocolAndKeepsItsOffsets(t *testing.T) {
	r := newRig(t)
	r.apply(metadata.Record{Configs: &metadata.ConfigsRecord{Values: map[string]string{"consumer.session.timeout.ms": "60000"},
		Resource: metadata.Resource{Type: kmsg.ConfigResourceTypeGroupConfig, Name: "g"}}})
	j := r.joiner("")
	c := r.consumer("a", "t")
	r.form(j)
	r.expect(r.commit(j.as(), -1, "t", 9), nil)
	r.expect(c.beat(), kerr.GroupIDNotFound) // The joiner's assignment is not a consumer's.
	r.wait(time.Minute)
	r.settle(c)
	r.wait(59 * time.Second) // Within the group's own session timeout.
	r.expectState("Stable")
	r.wait(time.Second)
	r.form(r.joiner(""))
	r.reload()
	r.expectState("Stable")
	r.expectOffset("t", 9)
}

func drawTopics(t *rapid.T) (topics []*metadata.Topic, total int) {
	for i, n := range rapid.SliceOfN(rapid.IntRange(1, 12), 1, 5).Draw(t, "partitions") {
		topics = append(topics, &metadata.Topic{Name: fmt.Sprint(i), ID: [16]byte{byte(i)}, Partitions: make([]metadata.Partition, n)})
		total += n
	}
	return topics, total
}

func TestUniformIsEvenAndMovesOnlyWhatANewMemberNeeds(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		topics, total := drawTopics(t)
		var subscribers []subscriber
		for n := 1; n < 9; n++ {
			subscribers = append(subscribers, subscriber{topics: topics})
			all := partitionSet{}
			for i, target := range assign("uniform", subscribers) {
				if len(target) < total/n || len(target) > (total+n-1)/n || i < n-1 && !target.within(subscribers[i].had) {
					t.Fatalf("member %d of %d went from %v to %v", i, n, subscribers[i].had, target)
				}
				subscribers[i].had = target
				maps.Copy(all, target)
			}
			if len(all) != total {
				t.Fatalf("%d of %d partitions are assigned", len(all), total)
			}
		}
	})
}

func TestRangesAreCoPartitionedAndSharesLeaveNobodyOut(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		topics, total := drawTopics(t)
		subscribers := slices.Repeat([]subscriber{{topics: topics}}, rapid.IntRange(1, 15).Draw(t, "members"))
		ranged := assign("range", subscribers)
		shared := assign("simple", subscribers)
		handedOut := 0
		inRanges := partitionSet{}
		inShares := partitionSet{}
		for i := range subscribers {
			bySize := map[int][]int32{}
			ranged[i].byTopic(func(id protocol.UUID, indexes []int32) {
				size := len(topics[id[0]].Partitions)
				if other, ok := bySize[size]; ok && !slices.Equal(other, indexes) {
					t.Fatalf("member %d has %v and %v of topics of one size", i, other, indexes)
				}
				bySize[size] = indexes
			})
			if len(shared[i]) < len(topics) {
				t.Fatalf("member %d shares only %v", i, shared[i])
			}
			handedOut += len(ranged[i])
			maps.Copy(inRanges, ranged[i])
			maps.Copy(inShares, shared[i])
		}
		if handedOut != total || len(inRanges) != total || len(inShares) != total {
			t.Fatalf("of %d partitions, %d are in ranges %d times, and %d are shared", total, len(inRanges), handedOut, len(inShares))
		}
	})
}

func BenchmarkUniformAddsOneTo1000MembersOf20000Partitions(b *testing.B) {
	var topics []*metadata.Topic
	for i := range 100 {
		topics = append(topics, &metadata.Topic{Name: fmt.Sprint(i), ID: [16]byte{byte(i)}, Partitions: make([]metadata.Partition, 200)})
	}
	subscribers := slices.Repeat([]subscriber{{topics: topics}}, 1001)
	for i, target := range assign("uniform", subscribers[:1000]) {
		subscribers[i].had = target
	}
	for b.Loop() {
		assign("uniform", subscribers)
	}
}
