package intent

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

func TestTheHistoryIsBoundedAndAFloodOfDiscoveriesDoesNotEraseAFailover(t *testing.T) {
	events := map[string][]byte{"0000": nil}
	for i := 1; i < maxEvents; i++ {
		events[fmt.Sprintf("%04d%s", i, unaskedSuffix)] = nil
	}
	if got := expiredEvents(events, 1); !slices.Equal(got, []string{"0001" + unaskedSuffix}) {
		t.Errorf("by count, %q go", got)
	}
	large := make([]byte, maxHistoryBytes/2)
	if got := expiredEvents(map[string][]byte{"a": large, "b": large}, 1); !slices.Equal(got, []string{"a"}) {
		t.Errorf("by size, %q go", got)
	}
}

func TestALargeEventKeepsItsWorstReceiptsAndTheTotals(t *testing.T) {
	var e mirrormsg.Event
	for i := range 1000 {
		e.Topics = append(e.Topics, mirrormsg.TopicResult{Topic: fmt.Sprint("t", i), Receipts: make([]mirrormsg.Receipt, 100)})
	}
	e.Topics[900].Receipts[99].LostRecords = 7
	kept := bounded(e)
	receipts := 0
	for _, topic := range kept.Topics {
		receipts += len(topic.Receipts)
	}
	worst := kept.Topics[0]
	if receipts != maxEventPartitions || worst.Topic != "t900" || worst.Receipts[0].LostRecords != 7 {
		t.Errorf("%d receipts are kept, and the first is %+v of %s", receipts, worst.Receipts[0], worst.Topic)
	}
	if !strings.Contains(kept.Notes[0], "1000 topic(s), 7 offsets") {
		t.Errorf("the notes are %q", kept.Notes)
	}
}
