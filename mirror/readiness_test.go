package mirror_test

import (
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/mirror/admin"
)

func TestADryRunAndAPromotionNameWhatWouldBreak(t *testing.T) {
	t.Parallel()
	source := startAuthorizingNode(t, 1, "min.insync.replicas=2")
	dr := startGuarded(t, "SASL_PLAINTEXT", "sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256")
	source.create("t", 1, "message.timestamp.type=LogAppendTime")
	source.create("forgotten", 1)
	source.commitAt("taken", "t", 0, -1)
	source.commitAt("batch-jobs", "t", 0, -1)
	must(source.adm.CreateACLs(t.Context(), aclsOn("t").Allow("User:dr", "User:scram", "User:locked").Operations(kadm.OpRead)))(t)
	must(source.adm.CreateACLs(t.Context(), aclsOn("forgotten").Allow("User:elsewhere").Operations(kadm.OpRead)))(t)
	user := kadm.UpsertSCRAM{User: "scram", Mechanism: kadm.ScramSha256, Iterations: 4096, Password: "s3cret"}
	must(dr.adm.AlterUserSCRAMs(t.Context(), nil, []kadm.UpsertSCRAM{user}))(t)
	dr.mirrorWith(source.endpoint, topicT, "mirror.groups.exclude=batch-.*")
	dr.awaitVerified()
	dryRun := must(dr.Admin.Remove(t.Context(), "dr", topicT, admin.RemoveOptions{DryRun: true}))(t)
	promoted := must(dr.Admin.Promote(t.Context(), "dr", topicT, admin.PromoteOptions{QuietPeriod: time.Millisecond}))(t)
	for _, result := range []admin.Result{dryRun, promoted} {
		mentions(t, result.Warnings, "1 principal(s) have grants and no way to log in", "User:locked")
		mentions(t, result.Warnings, `message.timestamp.type is "LogAppendTime" on the source and "CreateTime" here, in 1 topic(s): t`)
		mentions(t, result.Warnings, `min.insync.replicas is "2" on the source and "1" here`)
		mentions(t, result.Warnings, "1 topic(s) of the source are in no mirror", "forgotten")
		mentions(t, result.Warnings, "1 group(s) of the source get no offsets", "batch-jobs")
		equal(t, "findings", strings.Count(strings.Join(result.Warnings, "\n"), "readiness: "), 5)
	}
}

func TestADryRunNamesGroupsOfAKindThatIsNotServed(t *testing.T) {
	source, dr := startPair(t, kfake.NumBrokers(1))
	dr.follow(source.endpoint)
	source.ControlKey(kmsg.ListGroups.Int16(), func(req kmsg.Request) (kmsg.Response, error, bool) {
		source.KeepControl()
		resp := req.ResponseKind().(*kmsg.ListGroupsResponse)
		resp.Groups = []kmsg.ListGroupsResponseGroup{{Group: "counts", GroupType: "Streams"}, {Group: "plain", GroupType: "Classic"}}
		return resp, nil, true
	})
	result := must(dr.Admin.Remove(t.Context(), "dr", topicT, admin.RemoveOptions{DryRun: true}))(t)
	mentions(t, result.Warnings, "1 group(s) of the source are of a kind that is not served", "counts (streams)")
}

// awaitVerified waits until the whole mirror has no difference.
func (n *node) awaitVerified() {
	n.t.Helper()
	eventually(n.t, "the mirror has no difference", func() bool {
		verified, err := n.Admin.Verify(n.t.Context(), "dr", allTopics, admin.VerifyOptions{})
		return err == nil && len(verified.Differences) == 0
	})
}
