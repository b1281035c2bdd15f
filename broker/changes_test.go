package broker_test

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/brokertest"
)

func withAuthorizer() map[string]string {
	return map[string]string{
		"authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
		"super.users":           "User:ANONYMOUS",
	}
}

// askAtOnce sends count requests at the same time, spread over the brokers.
func askAtOnce[R kmsg.Response](f *fixture, count int, request func(i int) kmsg.Request) []R {
	f.t.Helper()
	answers := make([]R, count)
	errs := make([]error, count)
	var wg sync.WaitGroup
	for i := range count {
		wg.Go(func() {
			resp, err := f.Request(f.ctx, f.IDs()[i%len(f.IDs())], request(i))
			answers[i], _ = resp.(R)
			errs[i] = err
		})
	}
	wg.Wait()
	for _, err := range errs {
		f.must(err)
	}
	return answers
}

func alterTopic(topic string, op kmsg.IncrementalAlterConfigOp, name, value string) kmsg.Request {
	return &kmsg.IncrementalAlterConfigsRequest{Resources: []kmsg.IncrementalAlterConfigsRequestResource{{
		ResourceType: kmsg.ConfigResourceTypeTopic, ResourceName: topic,
		Configs: []kmsg.IncrementalAlterConfigsRequestResourceConfig{{Name: name, Op: op, Value: &value}},
	}}}
}

// settledSetting reads a topic's setting from broker 1, once that has seen every change so far.
func (f *fixture) settledSetting(topic, name string) string {
	f.t.Helper()
	ask[*kmsg.IncrementalAlterConfigsResponse](f, 1, alterTopic(topic, kmsg.IncrementalAlterConfigOpDelete, "flush.ms", ""))
	req := &kmsg.DescribeConfigsRequest{Resources: []kmsg.DescribeConfigsRequestResource{
		{ResourceType: kmsg.ConfigResourceTypeTopic, ResourceName: topic, ConfigNames: []string{name}},
	}}
	return *ask[*kmsg.DescribeConfigsResponse](f, 1, req).Resources[0].Configs[0].Value
}

func TestConcurrentEditsOfSettingsAllCount(t *testing.T) {
	f := start(t, brokertest.Options{Brokers: 3})
	f.create("t", [][]int32{{1}})
	const list = "leader.replication.throttled.replicas"
	item := func(i int) string { return fmt.Sprintf("%d:1", 10+i) }
	edit := func(count int, op kmsg.IncrementalAlterConfigOp) {
		request := func(i int) kmsg.Request { return alterTopic("t", op, list, item(i)) }
		for _, resp := range askAtOnce[*kmsg.IncrementalAlterConfigsResponse](f, count, request) {
			wantCode(t, "edit a list", resp.Resources[0].ErrorCode, nil)
		}
	}
	edit(20, kmsg.IncrementalAlterConfigOpAppend)
	edit(17, kmsg.IncrementalAlterConfigOpSubtract)
	got := slices.Sorted(strings.SplitSeq(f.settledSetting("t", list), ","))
	if want := []string{item(17), item(18), item(19)}; !slices.Equal(got, want) {
		t.Errorf("the list holds %v, want %v", got, want)
	}

	// Each of these is valid alone, and they are not valid together.
	lags := [][2]string{{"min.compaction.lag.ms", "2000"}, {"max.compaction.lag.ms", "1000"}}
	for round := range 10 {
		topic := fmt.Sprint("lag", round)
		f.create(topic, [][]int32{{1}})
		answers := askAtOnce[*kmsg.IncrementalAlterConfigsResponse](f, 2, func(i int) kmsg.Request {
			return alterTopic(topic, kmsg.IncrementalAlterConfigOpSet, lags[i][0], lags[i][1])
		})
		wantCode(t, "the sum of both codes", answers[0].Resources[0].ErrorCode+answers[1].Resources[0].ErrorCode, kerr.InvalidConfig)
	}
}

func TestOnlyOneOfConcurrentDeletionsDeletes(t *testing.T) {
	f := start(t, brokertest.Options{Brokers: 3, Settings: withAuthorizer()})
	user := kadm.UpsertSCRAM{User: "alice", Mechanism: kadm.ScramSha256, Iterations: 4096, Password: "secret"}
	altered, err := f.admin.AlterUserSCRAMs(f.ctx, nil, []kadm.UpsertSCRAM{user})
	f.must(err)
	f.must(altered.Error())
	deleted := 0
	for _, resp := range askAtOnce[*kmsg.AlterUserSCRAMCredentialsResponse](f, 9, func(int) kmsg.Request {
		return &kmsg.AlterUserSCRAMCredentialsRequest{Deletions: []kmsg.AlterUserSCRAMCredentialsRequestDeletion{{Name: "alice", Mechanism: 1}}}
	}) {
		if code := resp.Results[0].ErrorCode; code == 0 {
			deleted++
		} else {
			wantCode(t, "delete a user again", code, kerr.ResourceNotFound)
		}
	}
	if deleted != 1 {
		t.Errorf("the user was deleted %d times", deleted)
	}

	wantCode(t, "create an ACL", ask[*kmsg.CreateACLsResponse](f, 1, createOneACL()).Results[0].ErrorCode, nil)
	var matches []int
	for _, resp := range askAtOnce[*kmsg.DeleteACLsResponse](f, 9, func(int) kmsg.Request {
		return &kmsg.DeleteACLsRequest{Filters: []kmsg.DeleteACLsRequestFilter{everyACL(), everyACL()}}
	}) {
		if count := len(resp.Results[0].MatchingACLs) + len(resp.Results[1].MatchingACLs); count > 0 {
			matches = append(matches, count)
		}
	}
	if !slices.Equal(matches, []int{2}) {
		t.Errorf("matches by request: %v, want one request with the ACL under both its filters", matches)
	}
}

func createOneACL() kmsg.Request {
	return &kmsg.CreateACLsRequest{Creations: []kmsg.CreateACLsRequestCreation{{
		ResourceType: kmsg.ACLResourceTypeTopic, ResourceName: "t", ResourcePatternType: kmsg.ACLResourcePatternTypeLiteral,
		Principal: "User:a", Host: "*", Operation: kmsg.ACLOperationRead, PermissionType: kmsg.ACLPermissionTypeAllow,
	}}}
}

func everyACL() kmsg.DeleteACLsRequestFilter {
	return kmsg.DeleteACLsRequestFilter{
		ResourceType: kmsg.ACLResourceTypeAny, ResourcePatternType: kmsg.ACLResourcePatternTypeAny,
		Operation: kmsg.ACLOperationAny, PermissionType: kmsg.ACLPermissionTypeAny,
	}
}

func TestACLRequestsNeedAnAuthorizer(t *testing.T) {
	f := start(t, brokertest.Options{})
	wantCode(t, "create", ask[*kmsg.CreateACLsResponse](f, 1, createOneACL()).Results[0].ErrorCode, kerr.SecurityDisabled)
	wantCode(t, "describe", ask[*kmsg.DescribeACLsResponse](f, 1, kmsg.NewPtrDescribeACLsRequest()).ErrorCode, kerr.SecurityDisabled)
	deletion := &kmsg.DeleteACLsRequest{Filters: []kmsg.DeleteACLsRequestFilter{everyACL()}}
	wantCode(t, "delete", ask[*kmsg.DeleteACLsResponse](f, 1, deletion).Results[0].ErrorCode, kerr.SecurityDisabled)
}

// wrapConns puts a wrapper around every connection that a broker opens.
func wrapConns(wrap func(net.Conn) net.Conn) func(int32, *broker.Config) {
	return func(_ int32, cfg *broker.Config) {
		dial := cfg.Dialer
		cfg.Dialer = func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := dial(ctx, network, address)
			if err != nil {
				return nil, err
			}
			return wrap(conn), nil
		}
	}
}

// answerLoser is a connection between brokers that dies in place of delivering the answer to a chosen change.
type answerLoser struct {
	net.Conn
	// doomed is the JSON name of the kind of change whose next answer is lost.
	doomed *atomic.Pointer[string]
	dying  atomic.Bool
}

func (c *answerLoser) Write(p []byte) (int, error) {
	if kind := c.doomed.Load(); kind != nil && strings.Contains(string(p), `"`+*kind+`"`) && c.doomed.CompareAndSwap(kind, nil) {
		c.dying.Store(true)
	}
	return c.Conn.Write(p)
}

func (c *answerLoser) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if c.dying.Load() {
		return 0, net.ErrClosed
	}
	return n, err
}

func TestChangeWhoseAnswerIsLostReportsItsTrueOutcome(t *testing.T) {
	var doomed atomic.Pointer[string]
	f := start(t, brokertest.Options{Brokers: 5, Configure: wrapConns(func(conn net.Conn) net.Conn {
		return &answerLoser{Conn: conn, doomed: &doomed}
	})})
	f.create("t", [][]int32{{1}})
	f.must(f.Stop(5))
	const via = 4 // No voter, so its changes cross the network.
	reassign := func(replicas []int32) int16 {
		req := &kmsg.AlterPartitionAssignmentsRequest{AllowReplicationFactorChange: true}
		req.Topics = []kmsg.AlterPartitionAssignmentsRequestTopic{
			{Topic: "t", Partitions: []kmsg.AlterPartitionAssignmentsRequestTopicPartition{{Replicas: replicas}}},
		}
		return ask[*kmsg.AlterPartitionAssignmentsResponse](f, via, req).Topics[0].Partitions[0].ErrorCode
	}
	wantCode(t, "start a move to a stopped broker", reassign([]int32{5}), nil)
	for _, step := range []struct {
		kind string
		do   func() int16
	}{
		{"Reassign", func() int16 { return reassign(nil) }},
		{"Unregister", func() int16 {
			return ask[*kmsg.UnregisterBrokerResponse](f, via, &kmsg.UnregisterBrokerRequest{BrokerID: 5}).ErrorCode
		}},
		{"AlterTopic", func() int16 {
			req := &kmsg.CreatePartitionsRequest{Topics: []kmsg.CreatePartitionsRequestTopic{{Topic: "t", Count: 3}}}
			return ask[*kmsg.CreatePartitionsResponse](f, via, req).Topics[0].ErrorCode
		}},
		{"DeleteTopic", func() int16 {
			req := &kmsg.DeleteTopicsRequest{Topics: []kmsg.DeleteTopicsRequestTopic{{Topic: new("t")}}}
			return ask[*kmsg.DeleteTopicsResponse](f, via, req).Topics[0].ErrorCode
		}},
	} {
		doomed.Store(&step.kind)
		wantCode(t, step.kind, step.do(), nil)
		if doomed.Load() != nil {
			t.Errorf("%s: no answer was lost", step.kind)
		}
	}
}

// slowAlters is a connection between brokers on which a request that alters a topic arrives at once, and its answer late.
type slowAlters struct {
	net.Conn
	sent func()
}

const alterDelay = 400 * time.Millisecond

func (c slowAlters) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p)
	if strings.Contains(string(p), `"AlterTopic"`) {
		c.sent()
		time.Sleep(alterDelay)
	}
	return n, err
}

func TestChangeBatchedWithOneThatTimesOutSucceeds(t *testing.T) {
	underWay := make(chan struct{})
	sent := sync.OnceFunc(func() { close(underWay) })
	f := start(t, brokertest.Options{Brokers: 4, Configure: wrapConns(func(conn net.Conn) net.Conn { return slowAlters{conn, sent} })})
	for _, topic := range []string{"ahead", "impatient", "patient"} {
		f.create(topic, [][]int32{{1}})
	}
	grow := func(topic string, timeout time.Duration) (kmsg.Response, error) {
		req := &kmsg.CreatePartitionsRequest{TimeoutMillis: int32(timeout.Milliseconds())}
		req.Topics = []kmsg.CreatePartitionsRequestTopic{{Topic: topic, Count: 2}}
		return f.Request(f.ctx, 4, req)
	}
	var others sync.WaitGroup
	defer others.Wait()
	others.Go(func() { _, _ = grow("ahead", time.Minute) })
	<-underWay // The next two wait for it, and then go together.
	others.Go(func() { _, _ = grow("impatient", alterDelay*3/2) })
	resp, err := grow("patient", time.Minute)
	f.must(err)
	wantCode(t, "the patient caller", resp.(*kmsg.CreatePartitionsResponse).Topics[0].ErrorCode, nil)
}
