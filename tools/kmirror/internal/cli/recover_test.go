package cli

import (
	"errors"
	"strings"
	"testing"

	"github.com/kmirror/kmirror/broker"
)

func TestTheReportLeavesOutOnlyInternalPartitionsWithNothingAtStake(t *testing.T) {
	var out strings.Builder
	printHoldings(&out, &broker.Survey{Partitions: []broker.SurveyedPartition{
		{Topic: "__idle", Internal: true},
		{Topic: "__idle", Index: 1, Internal: true},
		{Topic: "__used", Internal: true, EndOffset: 5},
		{Topic: "__behind", Internal: true, Fate: broker.Behind},
		{Topic: "__absent", Internal: true, Fate: broker.Emptied},
		{Topic: "__damaged", Internal: true, Err: errors.New("bad checksum")},
		{Topic: "empty"},
	}})
	for words, want := range map[string]bool{
		"__idle": false, "2 internal partition(s)": true, "__used": true, "__behind": true, "__absent": true, "__damaged": true, "\nempty": true,
	} {
		if strings.Contains(out.String(), words) != want {
			t.Errorf("%q in the report should be %v:\n%s", words, want, out.String())
		}
	}
}
