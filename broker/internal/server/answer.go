package server

// This file keeps the memory for answers within the budget.

import (
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol"
)

const (
	// maxAnswerBytes bounds one answer, other than a fetch's. Metadata for the most partitions that a cluster may have fits.
	maxAnswerBytes = 256 << 20
	// expansion is about how many times its size a request for descriptions takes, once it is decoded and answered.
	expansion = 128
)

// describes reports whether requests of a kind only ask what is. They can be served again, and wait for no other request.
func describes(key int16) bool {
	switch kmsg.Key(key) {
	case kmsg.Metadata, kmsg.DescribeTopicPartitions, kmsg.DescribeConfigs, kmsg.ListConfigResources, kmsg.DescribeACLs,
		kmsg.DescribeUserSCRAMCredentials, kmsg.DescribeLogDirs, kmsg.ListPartitionReassignments, kmsg.ListOffsets,
		kmsg.OffsetForLeaderEpoch, kmsg.FindCoordinator, kmsg.ListGroups, kmsg.DescribeGroups, kmsg.ConsumerGroupDescribe,
		kmsg.ShareGroupDescribe, kmsg.OffsetFetch, kmsg.DescribeShareGroupOffsets, kmsg.DescribeProducers, kmsg.DescribeTransactions,
		kmsg.ListTransactions, kmsg.DescribeClientQuotas:
		return true
	}
	return false
}

// answer sends a handler's response once there is memory for it. Rather than keep a large description while it
// waits, it asks req's handler again afterwards. req is nil if it is no longer at hand.
func (c *connection) answer(header protocol.Header, served Served, req kmsg.Request, resp kmsg.Response) error {
	if c.table[header.Key].Unlisted { // What brokers tell each other never waits behind a client.
		return c.finish(header, served, resp, nil)
	}
	size := answerBytes(resp)
	if size > maxAnswerBytes {
		err := fmt.Errorf("the answer to %s would take more than %d bytes; ask for less at a time", c.table[header.Key].Name, maxAnswerBytes)
		return c.finish(header, served, nil, err)
	}
	if size <= smallBytes {
		return c.finish(header, served, resp, nil)
	}
	const copies = 4 // The frame, and the structures that it is made from.
	memory := c.server.opts.Memory
	release, ok := memory.TryWork(copies * size)
	// A lookup by time may itself need memory for work, and an interceptor sees each request once.
	again := !ok && describes(header.Key) && header.Key != kmsg.ListOffsets.Int16() && c.server.opts.Intercept == nil
	if again {
		resp = nil
	}
	if !ok {
		release = memory.Work(copies * size)
	}
	defer release()
	var err error
	if again {
		resp, err = c.call(req)
	}
	c.out = make([]byte, 0, size)
	defer func() { c.out = nil }()
	return c.finish(header, served, resp, err)
}

// answerBytes is about the size of a response on the wire, or 0 for one that sends itself piece by piece.
func answerBytes(resp kmsg.Response) int {
	switch resp.(type) {
	case nil, Streamed, Takeover, Hangup:
		return 0
	}
	return wireBytes(reflect.ValueOf(resp))
}

// wireBytes counts no further than it takes to pass maxAnswerBytes.
func wireBytes(v reflect.Value) (size int) {
	switch v.Kind() {
	case reflect.Pointer, reflect.Interface:
		if v.IsNil() {
			return 2
		}
		return wireBytes(v.Elem())
	case reflect.String:
		return 2 + v.Len()
	case reflect.Struct:
		for i := range v.NumField() {
			size += wireBytes(v.Field(i))
		}
		return size
	case reflect.Slice:
		if item := v.Type().Elem(); item.Kind() < reflect.Array { // A number or a truth value.
			return 4 + v.Len()*int(item.Size())
		}
		for i := 0; i < v.Len() && size <= maxAnswerBytes; i++ {
			size += wireBytes(v.Index(i))
		}
		return 4 + size
	case reflect.Map:
		return 1 // Tagged fields, of which answers have few.
	}
	return int(v.Type().Size())
}

// dropRepeats leaves in a request for descriptions only the first mention of each thing, since a few bytes can name
// something large.
func dropRepeats(req kmsg.Request) {
	switch req := req.(type) {
	case *kmsg.DescribeConfigsRequest:
		req.Resources = distinctBy(req.Resources, func(r kmsg.DescribeConfigsRequestResource) [3]string {
			return [3]string{r.ResourceType.String(), r.ResourceName, strings.Join(r.ConfigNames, "\x00")}
		})
	case *kmsg.DescribeGroupsRequest:
		req.Groups = distinct(req.Groups)
	case *kmsg.ConsumerGroupDescribeRequest:
		req.Groups = distinct(req.Groups)
	case *kmsg.ShareGroupDescribeRequest:
		req.GroupIDs = distinct(req.GroupIDs)
	case *kmsg.DescribeTransactionsRequest:
		req.TransactionalIDs = distinct(req.TransactionalIDs)
	case *kmsg.DescribeShareGroupOffsetsRequest:
		req.Groups = distinctBy(req.Groups, func(g kmsg.DescribeShareGroupOffsetsRequestGroup) string { return g.GroupID })
	case *kmsg.OffsetFetchRequest:
		seen := map[string]bool{} // The groups whose offsets have all been asked for.
		req.Groups = slices.DeleteFunc(req.Groups, func(g kmsg.OffsetFetchRequestGroup) bool {
			repeated := g.Topics == nil && seen[g.Group]
			seen[g.Group] = seen[g.Group] || g.Topics == nil
			return repeated
		})
	case *kmsg.DescribeProducersRequest:
		seen := map[string]map[int32]bool{}
		for i, t := range req.Topics {
			if seen[t.Topic] == nil {
				seen[t.Topic] = map[int32]bool{}
			}
			req.Topics[i].Partitions = unseen(seen[t.Topic], t.Partitions, func(index int32) int32 { return index })
		}
	}
}

func distinct(names []string) []string {
	return distinctBy(names, func(name string) string { return name })
}

func distinctBy[T any, K comparable](items []T, key func(T) K) []T {
	return unseen(map[K]bool{}, items, key)
}

// unseen keeps the items whose keys are not in seen, and adds those.
func unseen[T any, K comparable](seen map[K]bool, items []T, key func(T) K) []T {
	return slices.DeleteFunc(items, func(item T) bool {
		k := key(item)
		repeated := seen[k]
		seen[k] = true
		return repeated
	})
}
