package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kgo"
)

// TestMain lets the test binary be the bare copy, as the program is.
func TestMain(m *testing.M) {
	if os.Getenv(bareJobVariable) != "" {
		main()
	}
	os.Exit(m.Run())
}

func TestRunsWithoutJavaAndWritesItsResults(t *testing.T) {
	out := t.TempDir()
	var stdout, stderr strings.Builder
	args := []string{"-kfake", "-cases=lz4,tls,longlink", "--backlog-mb=20", "--rounds=1", "--out", out}
	if err := run(t.Context(), args, &stdout, &stderr); err != nil {
		t.Fatalf("%v\n%s", err, &stderr)
	}
	var got report
	text, _ := os.ReadFile(filepath.Join(out, "results.json"))
	err := json.Unmarshal(text, &got)
	if err != nil || len(got.Results) != 3 || got.Results[0].Contender != "kmirror" || got.Results[1].Contender != "bare" {
		t.Errorf("results: %v\n%s", err, text)
	}
	if !strings.Contains(stderr.String(), "skipping longlink") {
		t.Errorf("it does not say what it skips:\n%s", &stderr)
	}
}

func TestChartScalesBarsAndEscapesNames(t *testing.T) {
	var svg strings.Builder
	err := drawChart(&svg, []result{
		{Case: "a<b", Contender: "kmirror", Figures: figures{rate: 900}},
		{Case: "a<b", Contender: "bare", Figures: figures{rate: 450}},
	})
	for _, want := range []string{"a&lt;b", `width="451"`, `width="226"`} {
		if err != nil || !strings.Contains(svg.String(), want) {
			t.Errorf("the chart lacks %s: %v\n%s", want, err, &svg)
		}
	}
}

func TestSoakFailsOnALeakOrASlowdown(t *testing.T) {
	for want, last := range map[string]figures{
		"":           {"goroutines": 109, throughput: 2000},
		"goroutines": {"goroutines": 111, throughput: 1000},
		throughput:   {"goroutines": 50, throughput: 890},
	} {
		_, err := judge([]figures{{"goroutines": 1, throughput: 1}, {"goroutines": 100, throughput: 1000}, last})
		if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%v: got %v", last, err)
		}
	}
}

func TestSoakFailsOnALostTornOrAbortedTransaction(t *testing.T) {
	counts := ledgerCounts{outcomes: map[int]bool{1: true, 2: false}}
	for values, sound := range map[string]bool{"1 1": true, "1 1 3 3": true, "": false, "1": false, "1 1 2 2": false, "1 1 3": false} {
		var read []*kgo.Record
		for value := range strings.FieldsSeq(values) {
			read = append(read, &kgo.Record{Value: []byte(value)})
		}
		if err := counts.check(read); (err == nil) != sound {
			t.Errorf("records %q: %v", values, err)
		}
	}
}
