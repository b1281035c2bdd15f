package mirror_test

import (
	"errors"
	"fmt"
	"maps"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/mirror/internal/rig"
)

// setUserQuota removes the quota if rate is 0.
func setUserQuota(t *testing.T, c *rig.Cluster, user string, rate float64) {
	t.Helper()
	altered, err := kadm.NewClient(c.Client(t)).AlterClientQuotas(t.Context(), []kadm.AlterClientQuotaEntry{{
		Entity: kadm.ClientQuotaEntity{{Type: "user", Name: &user}},
		Ops:    []kadm.AlterClientQuotaOp{{Key: "producer_byte_rate", Value: rate, Remove: rate == 0}},
	}})
	if err != nil || altered[0].Err != nil {
		t.Fatal(altered, err)
	}
}

func awaitUserQuotas(t *testing.T, c *rig.Cluster, want map[string]float64) {
	t.Helper()
	client := kadm.NewClient(c.Client(t))
	brokertest.Eventually(t, func() error {
		described, err := client.DescribeClientQuotas(t.Context(), false, nil)
		got := map[string]float64{}
		for _, q := range described {
			got[*q.Entity[0].Name] = q.Values[0].Value
		}
		if !maps.Equal(got, want) {
			return errors.Join(err, fmt.Errorf("the quotas are %v, want %v", got, want))
		}
		return err
	})
}

func wantVerifyNote(t *testing.T, c *rig.Cluster, mirror, want string) {
	t.Helper()
	verified, err := c.Admin.Verify(t.Context(), mirror, []string{"b"}, admin.VerifyOptions{})
	if err != nil || len(verified.Differences) > 0 || !strings.Contains(fmt.Sprint(verified.Notes), want) {
		t.Errorf("verify: %+v, %v; want only the note %q", verified, err, want)
	}
}

func TestQuotasFollowTheSourceUntilATopicFailsOver(t *testing.T) {
	t.Parallel()
	quick := rig.Options{Settings: map[string]string{"mirror.metadata.refresh.interval.ms": "50"}}
	source, dr := rig.Start(t, quick), rig.Start(t, quick)
	_, err := kadm.NewClient(source.Client(t)).CreateTopics(t.Context(), 1, 1, nil, "a", "b")
	_, backErr := kadm.NewClient(dr.Client(t)).CreateTopic(t.Context(), 1, 1, nil, "back")
	if err != nil || backErr != nil {
		t.Fatal(err, backErr)
	}
	setUserQuota(t, source, "changed", 1)
	setUserQuota(t, source, "removed", 2)
	setUserQuota(t, source, "both", 3)
	setUserQuota(t, dr, "both", 4)
	dr.Mirror(t, "dr", source.Addrs(), "a", "b")
	awaitUserQuotas(t, dr, map[string]float64{"changed": 1, "removed": 2, "both": 4})

	// A mirror the other way must not bring back what is removed.
	source.Mirror(t, "back", dr.Addrs(), "back")
	setUserQuota(t, dr, "theirs", 5)
	awaitUserQuotas(t, source, map[string]float64{"changed": 1, "removed": 2, "both": 3, "theirs": 5})
	setUserQuota(t, source, "changed", 6)
	setUserQuota(t, source, "removed", 0)
	awaitUserQuotas(t, dr, map[string]float64{"changed": 6, "both": 4, "theirs": 5})
	dr.AwaitCaughtUp(t)
	wantVerifyNote(t, dr, "dr", `producer_byte_rate of user "both" is 3 on the source, and stays 4`)

	dr.FailOver(t, "dr", "a")
	setUserQuota(t, source, "changed", 7)
	wantVerifyNote(t, dr, "dr", `user "changed" differs, and is left as it is`)
	awaitUserQuotas(t, dr, map[string]float64{"changed": 6, "both": 4, "theirs": 5})
}
