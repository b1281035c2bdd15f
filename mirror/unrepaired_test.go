package mirror_test

import (
	"slices"
	"testing"

	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

func TestAFailbackFromACopyWhoseRepairNeverEndedSavesWhatThatLacks(t *testing.T) {
	home, dr := startTwo(t)
	home.write(numbered(10)...)
	home.backlog("t", 1, 20, 50_000)
	dr.follow(home.endpoint)
	dr.FailOver(t, "dr", "t")
	dr.trimTo(7)
	dr.SlowLink(0, 1_000_000, home.addrs...)
	must(dr.add(home.endpoint, admin.AddOptions{}))(t)
	_ = dr.awaitCause(admin.Mirroring, mirrormsg.CauseHeadMissing)
	dr.FailOver(t, "dr", "t")
	dr.HealLinks()
	home.failBack(dr.endpoint)
	home.sameAs(dr.endpoint, "t", 1)
	equal(t, "the head is saved", slices.Contains(home.saved(), "0"), true)
}
