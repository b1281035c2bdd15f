//go:build interop

package interop

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/internal/apache"
	"github.com/kmirror/kmirror/mirror/admin"
)

func TestPromoteAccountsForTheGroupsOfApacheKafka(t *testing.T) {
	p := startMirrorPair(t, apache.Options{Settings: map[string]string{
		"authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer", "allow.everyone.if.no.acl.found": "true",
	}})
	source := kadm.NewClient(p.source)
	mirrors, err := admin.New(admin.Config{Bootstrap: p.ours.Bootstrap()})
	must(t, errors.Join(err, mirrors.Alter(t.Context(), "dr", map[string]string{"mirror.acl.include": ""})))
	p.createTopic(t, "jobs", 1)
	p.createTopic(t, "other", 1)
	writeValues(t, p.source, "jobs", "j0", "j1", "j2")
	commit := func(group string) {
		must(t, source.CommitAllOffsets(t.Context(), group, kadm.Offsets{"jobs": {0: {Topic: "jobs", At: 2, LeaderEpoch: -1}}}))
	}
	commit("deleted")
	commit("seen")
	p.act(t, "--add", "jobs")

	brokertest.Eventually(t, func() error { return wantOffset(t, p.copied, "deleted", "jobs", 2) })
	deleted, err := source.DeleteGroup(t.Context(), "deleted")
	must(t, errors.Join(err, deleted.Err))
	brokertest.Eventually(t, func() error {
		if wantOffset(t, p.copied, "deleted", "jobs", 2) == nil {
			return errors.New("the deleted group is still here")
		}
		return nil
	})

	// A share group acknowledges all that there is.
	altered, err := (&kmsg.IncrementalAlterConfigsRequest{Resources: []kmsg.IncrementalAlterConfigsRequestResource{{
		ResourceType: 32, ResourceName: "workers", Configs: []kmsg.IncrementalAlterConfigsRequestResourceConfig{
			{Name: "share.auto.offset.reset", Value: new("earliest")}, {Name: "share.isolation.level", Value: new("read_committed")},
		},
	}}}).RequestWith(t.Context(), p.source)
	must(t, err)
	must(t, kerr.ErrorForCode(altered.Resources[0].ErrorCode))
	worker := newClient(t, p.kafka.Addr, kgo.ShareGroup("workers"), kgo.ConsumeTopics("jobs"))
	if got := pollValues(t, worker, 3); len(got) != 3 {
		t.Fatalf("the share group got %q on the source", got)
	}
	worker.MarkAcks(kgo.AckAccept)
	must(t, worker.FlushAcks(t.Context()))
	worker.Close()

	// The mirror loses DESCRIBE on the cluster, and on one group. The broker itself is anonymous too.
	must(t, source.CommitAllOffsets(t.Context(), "hidden", kadm.Offsets{"other": {0: {Topic: "other", LeaderEpoch: -1}}}))
	for _, acl := range []*kadm.ACLBuilder{
		kadm.NewACLs().Allow("User:ANONYMOUS").Groups("hidden").Operations(kadm.OpDescribeConfigs),
		kadm.NewACLs().Allow("User:ANONYMOUS").Clusters().Operations(kadm.OpClusterAction),
	} {
		created, err := source.CreateACLs(t.Context(), acl.AllowHosts("*").ResourcePatternType(kadm.ACLPatternLiteral))
		must(t, errors.Join(err, created[0].Err))
	}
	brokertest.Eventually(t, func() error {
		v, err := mirrors.Verify(t.Context(), "dr", []string{"jobs"}, admin.VerifyOptions{})
		if len(v.Notes) == 0 {
			return errors.Join(err, errors.New("verify does not say that groups may be hidden"))
		}
		return nil
	})
	result, err := mirrors.Promote(t.Context(), "dr", []string{"jobs"}, admin.PromoteOptions{})
	must(t, err)
	if warnings := fmt.Sprint(result.Warnings); !strings.Contains(warnings, "may be partial") || !strings.Contains(warnings, "2 group(s)") {
		t.Errorf("promote warns %s", warnings)
	}

	here := newClient(t, p.ours.Bootstrap(), kgo.TransactionalID("here"))
	must(t, here.BeginTransaction())
	writeValues(t, here, "jobs", "aborted")
	must(t, here.EndTransaction(t.Context(), kgo.TryAbort))
	writeValues(t, p.copied, "jobs", "j3")
	worker = newClient(t, p.ours.Bootstrap(), kgo.ShareGroup("workers"), kgo.ConsumeTopics("jobs"))
	if got := pollValues(t, worker, 1); !slices.Equal(got, []string{"j3"}) {
		t.Errorf("the share group got %q", got)
	}
}
