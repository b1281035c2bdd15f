package tests

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/internal/manual"
)

func TestManualListsExactlyTheAPIsThatAreServed(t *testing.T) {
	const page = "../docs/compatibility.md"
	resp, err := brokertest.Start(t, brokertest.Options{}).Request(t.Context(), 1, kmsg.NewPtrApiVersionsRequest())
	if err != nil {
		t.Fatal(err)
	}
	served, missing := describeAPIs(resp.(*kmsg.ApiVersionsResponse))
	manual.Check(t, page, "APIs", served)
	_, notServed, _ := strings.Cut(read(t, page), "## APIs that are not served")
	notServed, _, _ = strings.Cut(notServed, "\n## ")
	for key := range int16(kmsg.MaxKey + 1) {
		name := kmsg.NameForKey(key)
		if listed := regexp.MustCompile(`(?i)\b` + name + `\b`).MatchString(notServed); listed != missing[key] && kmsg.RequestForKey(key) != nil {
			t.Errorf("%s: listed as not served: %v; served: %v", name, listed, !missing[key])
		}
	}
}

// describeAPIs renders what is served, and returns the keys of what is not.
func describeAPIs(resp *kmsg.ApiVersionsResponse) (text string, missing map[int16]bool) {
	missing = map[int16]bool{}
	for key := range int16(kmsg.MaxKey + 1) {
		missing[key] = true
	}
	lines := []string{"| Key | API | Versions |", "|---|---|---|"}
	for _, api := range resp.ApiKeys {
		delete(missing, api.ApiKey)
		lines = append(lines, fmt.Sprintf("| %d | %s | %d-%d |", api.ApiKey, kmsg.NameForKey(api.ApiKey), api.MinVersion, api.MaxVersion))
	}
	var features []string
	for _, f := range resp.FinalizedFeatures {
		features = append(features, fmt.Sprintf("`%s=%d`", f.Name, f.MaxVersionLevel))
	}
	return strings.Join(lines, "\n") + "\n\nFeatures, which are fixed: " + strings.Join(features, ", ") + ".\n", missing
}
