package mirror_test

import (
	"bytes"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
	"github.com/kmirror/kmirror/protocol/security"
)

// A row says what a user without grants gets for a request.
type row struct {
	refusal *kerr.Error // Nil for an answer, which must show nothing.
	// edit makes the request one that would otherwise be served, where fill's guesses do not.
	edit func(kmsg.Request)
}

func edit[R kmsg.Request](f func(R)) func(kmsg.Request) { return func(r kmsg.Request) { f(r.(R)) } }

// rows has every API that a broker advertises.
func rows() map[int16]row {
	all := map[int16]row{}
	add := func(refusal *kerr.Error, keys ...kmsg.Key) {
		for _, key := range keys {
			all[key.Int16()] = row{refusal: refusal}
		}
	}
	add(nil, kmsg.ApiVersions, kmsg.DescribeCluster, kmsg.ListGroups, kmsg.ListTransactions)
	add(kerr.IllegalSaslState, kmsg.SASLHandshake, kmsg.SASLAuthenticate)
	add(kerr.TopicAuthorizationFailed, kmsg.Produce, kmsg.Fetch, kmsg.ListOffsets, kmsg.Metadata, kmsg.CreateTopics, kmsg.DeleteTopics,
		kmsg.DeleteRecords,
		kmsg.OffsetForLeaderEpoch, kmsg.DescribeConfigs, kmsg.AlterConfigs, kmsg.IncrementalAlterConfigs, kmsg.CreatePartitions,
		kmsg.DescribeProducers,
		kmsg.DescribeTopicPartitions)
	add(kerr.GroupAuthorizationFailed, kmsg.OffsetCommit, kmsg.OffsetFetch, kmsg.FindCoordinator, kmsg.JoinGroup, kmsg.Heartbeat,
		kmsg.LeaveGroup, kmsg.SyncGroup,
		kmsg.DescribeGroups, kmsg.DeleteGroups, kmsg.OffsetDelete, kmsg.ConsumerGroupHeartbeat, kmsg.ConsumerGroupDescribe,
		kmsg.ShareGroupHeartbeat,
		kmsg.ShareGroupDescribe, kmsg.ShareFetch, kmsg.ShareAcknowledge, kmsg.DescribeShareGroupOffsets, kmsg.AlterShareGroupOffsets,
		kmsg.DeleteShareGroupOffsets)
	add(kerr.TransactionalIDAuthorizationFailed, kmsg.InitProducerID, kmsg.AddOffsetsToTxn, kmsg.EndTxn, kmsg.TxnOffsetCommit,
		kmsg.DescribeTransactions)
	add(kerr.ClusterAuthorizationFailed, kmsg.AddPartitionsToTxn, kmsg.WriteTxnMarkers, kmsg.DescribeACLs, kmsg.CreateACLs, kmsg.DeleteACLs,
		kmsg.DescribeLogDirs,
		kmsg.ElectLeaders, kmsg.AlterPartitionAssignments, kmsg.ListPartitionReassignments, kmsg.DescribeUserSCRAMCredentials,
		kmsg.AlterUserSCRAMCredentials,
		kmsg.UnregisterBroker, kmsg.ListConfigResources,
		kmsg.DescribeClientQuotas, kmsg.AlterClientQuotas, kmsg.DescribeQuorum, kmsg.AddRaftVoter, kmsg.RemoveRaftVoter)
	for key := range kmsg.Key(12) { // The mirror RPCs.
		add(kerr.ClusterAuthorizationFailed, kmsg.Key(mirrormsg.KeyCreateMirror)+key)
	}
	for key, f := range map[kmsg.Key]func(kmsg.Request){
		kmsg.ApiVersions:      edit(func(r *kmsg.ApiVersionsRequest) { r.ClusterID = nil }),
		kmsg.Produce:          edit(func(r *kmsg.ProduceRequest) { r.Acks, r.TransactionID = -1, nil }),
		kmsg.Fetch:            edit(func(r *kmsg.FetchRequest) { r.ForgottenTopics = nil }),
		kmsg.DeleteTopics:     edit(func(r *kmsg.DeleteTopicsRequest) { r.Topics[0].TopicID = [16]byte{} }),
		kmsg.Metadata:         edit(func(r *kmsg.MetadataRequest) { r.Topics[0].TopicID = [16]byte{} }),
		kmsg.ListGroups:       edit(func(r *kmsg.ListGroupsRequest) { r.StatesFilter, r.TypesFilter = nil, nil }),
		kmsg.ShareFetch:       edit(func(r *kmsg.ShareFetchRequest) { r.ShareSessionEpoch = 1 }),
		kmsg.ShareAcknowledge: edit(func(r *kmsg.ShareAcknowledgeRequest) { r.ShareSessionEpoch = 1 }),
		kmsg.ListTransactions: edit(func(r *kmsg.ListTransactionsRequest) {
			r.StateFilters, r.ProducerIDFilters, r.TransactionalIDPattern = nil, nil, nil
		}),
	} {
		all[key.Int16()] = row{all[key.Int16()].refusal, f}
	}
	return all
}

// fill gives a request one element in each list, and makes every name and id that of topic t.
func fill(v reflect.Value, id [16]byte) {
	switch {
	case v.Type() == reflect.TypeFor[kmsg.ConfigResourceType]():
		v.SetInt(int64(kmsg.ConfigResourceTypeTopic))
	case v.Kind() == reflect.String:
		v.SetString("t")
	case v.Kind() == reflect.Array:
		v.Set(reflect.ValueOf(id).Convert(v.Type()))
	case v.Kind() == reflect.Pointer && v.Type().Elem().Kind() == reflect.String:
		v.Set(reflect.ValueOf(new("t")))
	case v.Kind() == reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), 1, 1))
		fill(v.Index(0), id)
	case v.Kind() == reflect.Struct:
		for field, value := range v.Fields() {
			if field.IsExported() {
				fill(value, id)
			}
		}
	}
}

// codesIn lists the error codes in a response that are not zero.
func codesIn(v reflect.Value) (codes []int16) {
	switch v.Kind() {
	case reflect.Slice:
		for i := range v.Len() {
			codes = append(codes, codesIn(v.Index(i))...)
		}
	case reflect.Struct:
		for field, value := range v.Fields() {
			if strings.HasSuffix(field.Name, "Code") && value.CanInt() && value.Int() != 0 {
				codes = append(codes, int16(value.Int()))
			}
			codes = append(codes, codesIn(value)...)
		}
	}
	return codes
}

func TestNothingIsServedToStrangersOrToAUserWithoutGrants(t *testing.T) {
	t.Parallel()
	g, ctx := startGuarded(t, "SASL_PLAINTEXT"), t.Context()
	g.writeOne("t")
	var offsets kadm.Offsets
	offsets.AddOffset("t", 0, 1, -1)
	ok(t, g.adm.CommitAllOffsets(ctx, "hidden", offsets))
	must(g.kafka.Request(ctx, &kmsg.InitProducerIDRequest{TransactionalID: new("hidden"), TransactionTimeoutMillis: 60_000, ProducerID: -1,
		ProducerEpoch: -1}))(t)
	state := func() any {
		return []any{must(g.adm.ListEndOffsets(ctx, "t"))(t), must(g.adm.ListStartOffsets(ctx, "t"))(t), must(g.adm.ListTopics(ctx))(t),
			must(g.adm.ListGroups(ctx))(t),
			must(g.adm.DescribeTopicConfigs(ctx, "t"))(t), must(g.Admin.List(ctx))(t)}
	}
	before, id := state(), must(g.adm.ListTopics(ctx, "t"))(t)["t"].ID
	user := must(security.NewClient(g.login(), nil))(t).Protect(protocol.ConnOptions{})
	for _, api := range must(g.Request(ctx, 1, kmsg.NewPtrApiVersionsRequest()))(t).(*kmsg.ApiVersionsResponse).ApiKeys {
		want, listed := rows()[api.ApiKey]
		req := kmsg.RequestForKey(api.ApiKey)
		if req == nil {
			req = mirrormsg.Requests()[api.ApiKey-mirrormsg.KeyCreateMirror]
		}
		if !listed {
			t.Errorf("API key %d has no row", api.ApiKey)
			continue
		}
		fill(reflect.ValueOf(req).Elem(), id)
		if want.edit != nil {
			want.edit(req)
		}
		send := func(o protocol.ConnOptions) (kmsg.Response, error) {
			conn := must(protocol.Dial(ctx, g.addr, o))(t)
			defer conn.Close()
			return conn.Request(ctx, req)
		}
		if _, err := send(protocol.ConnOptions{}); err == nil && api.ApiKey != kmsg.ApiVersions.Int16() && want.refusal != kerr.IllegalSaslState {
			t.Errorf("%T was answered before authentication", req)
		}
		resp := must(send(user))(t)
		codes := slices.Compact(codesIn(reflect.ValueOf(resp).Elem()))
		if want.refusal == nil && codes != nil || want.refusal != nil && !slices.Equal(codes, []int16{want.refusal.Code}) {
			t.Errorf("%T got codes %v, want %v", req, codes, want.refusal)
		}
		if bytes.Contains(resp.AppendTo(nil), []byte("hidden")) {
			t.Errorf("%T was shown %+v", req, resp)
		}
	}
	if after := state(); !reflect.DeepEqual(before, after) {
		t.Errorf("the cluster went from\n%+v\nto\n%+v", before, after)
	}
}
