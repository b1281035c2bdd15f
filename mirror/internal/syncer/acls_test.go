package syncer

import (
	"slices"
	"testing"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/intent"
)

func TestAccessIsTakenAwayBeforeAnyIsGiven(t *testing.T) {
	pair := func(age string) []metadata.ACL {
		return []metadata.ACL{
			{Principal: age + " grant", Permission: kmsg.ACLPermissionTypeAllow},
			{Principal: age + " denial", Permission: kmsg.ACLPermissionTypeDeny},
		}
	}
	diff := ACLDiff{Missing: pair("new"), Stale: pair("old")}
	var got []string
	for _, c := range diff.changes(new(metadata.Image), new(intent.Mirror)) {
		if c.CreateACL != nil {
			got = append(got, "create "+c.CreateACL.Principal)
		} else {
			got = append(got, "delete "+c.DeleteACL.Principal)
		}
	}
	if want := []string{"create new denial", "delete old grant", "create new grant", "delete old denial"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
