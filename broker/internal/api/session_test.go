package api

import (
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol"
)

func TestConsumersSessionsShareOneBudget(t *testing.T) {
	const room = 4 // Each session takes a quarter of the budget.
	topic := kmsg.FetchRequestTopic{Topic: strings.Repeat("x", 32<<10-entryBytes)}
	for index := range int32(maxSessionBytes / room / (32 << 10)) {
		topic.Partitions = append(topic.Partitions, kmsg.FetchRequestTopicPartition{Partition: index})
	}
	cache := newSessions(1000)
	open := func(replaces int32, follower bool) (id int32, kept bool) {
		req := &kmsg.FetchRequest{SessionID: replaces, Topics: []kmsg.FetchRequestTopic{topic}}
		s, err := cache.acquire(&protocol.Caller{}, req, follower)
		if err != nil {
			t.Fatal(err)
		}
		defer cache.release(s)
		s.update(req)
		return s.id, cache.keep(s)
	}
	var last int32
	for i := range room + 2 {
		id, kept := open(0, false)
		if kept != (i < room) {
			t.Fatalf("session %d: kept = %v, with room for %d", i+1, kept, room)
		} else if kept {
			last = id
		}
	}
	if _, kept := open(0, true); !kept {
		t.Error("consumers have crowded out a follower")
	}
	if _, kept := open(last, false); !kept {
		t.Error("a session that has ended has not made room")
	}
}
