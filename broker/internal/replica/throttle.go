package replica

// This file has Kafka's replication throttles. Each counts all that the listed replicas send or fetch, and holds back only
// a follower that is out of sync.

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/kmirror/kmirror/broker/fetch"
	"github.com/kmirror/kmirror/broker/internal/quota"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/internal/sleep"
)

// rateCheckInterval is how soon a follower that is held back notices a new rate.
const rateCheckInterval = time.Second

// A throttleList is the partitions of one topic whose replicas on this broker are throttled.
type throttleList struct {
	all        bool
	partitions map[int32]bool
}

// parseThrottleList takes "*", or items of the form partition:broker.
func parseThrottleList(items []string, broker int32) throttleList {
	list := throttleList{all: slices.Contains(items, "*")}
	for _, item := range items {
		var partition, replica int32
		if _, err := fmt.Sscanf(strings.TrimSpace(item), "%d:%d", &partition, &replica); err != nil || replica != broker {
			continue
		}
		if list.partitions == nil {
			list.partitions = map[int32]bool{}
		}
		list.partitions[partition] = true
	}
	return list
}

func (l throttleList) has(partition int32) bool { return l.all || l.partitions[partition] }

// A Throttling is how a throttle bears on one follower of one partition.
type Throttling int8

const (
	// Unthrottled is for a partition that is not listed.
	Unthrottled Throttling = iota
	// Counted is for a follower in sync, whose bytes only leave less for the others.
	Counted
	// HeldBack is for a follower that must wait while the rate is exceeded.
	HeldBack
)

func throttlingOf(list throttleList, index int32, meta metadata.Partition, follower int32) Throttling {
	switch {
	case !list.has(index):
		return Unthrottled
	case slices.Contains(meta.ISR, follower):
		return Counted
	}
	return HeldBack
}

// Count puts bytes that have been sent or fetched down to a throttle.
func (t Throttling) Count(throttle *quota.Bucket, bytes int) {
	switch {
	case t == Counted && bytes > 0:
		throttle.Overdraw(bytes, time.Now())
	case t == HeldBack && bytes > 0:
		throttle.Spend(bytes, time.Now())
	}
}

// LeaderThrottle is leader.replication.throttled.rate.
func (s *Set) LeaderThrottle() *quota.Bucket { return &s.leaderThrottle }

// Throttling says how LeaderThrottle bears on a follower.
func (l *Lead) Throttling(follower int32) Throttling {
	l.p.mu.Lock()
	defer l.p.mu.Unlock()
	return throttlingOf(l.p.config.leaderThrottled, l.p.id.Index, *l.p.meta, follower)
}

// paceFollowers holds back the fetchers of the HeldBack followers. Those have connections of their own, so that no other waits.
func (s *Set) paceFollowers(ctx context.Context, maxBytes int32) fetch.Grant {
	for {
		pause := s.followerThrottle.Pause(time.Now())
		if pause == 0 || !sleep.For(ctx, min(pause, rateCheckInterval)) {
			return fetch.Grant{MaxBytes: min(maxBytes, int32(s.followerThrottle.Portion())), Spend: func(int) {}}
		}
	}
}
