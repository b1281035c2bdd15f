package status

import (
	"fmt"
	"net/http/httptest"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

const markup = `<script>alert("x")</script>`

func render(query string) string {
	now := time.Now()
	m := mirrormsg.DescribedMirror{Mirror: "dr", History: []mirrormsg.Sample{
		{Millis: now.Add(-time.Hour).UnixMilli(), Lag: 9e9}, {Millis: now.UnixMilli(), Lag: 1234567, BytesPerSecond: 2_500_000},
	}}
	for i := range 1000 {
		p := mirrormsg.DescribedPartition{State: mirrormsg.Mirroring, SourceOffset: int64(i)}
		m.Topics = append(m.Topics, mirrormsg.DescribedTopic{Topic: fmt.Sprint("t", i), Partitions: []mirrormsg.DescribedPartition{p}})
	}
	m.Topics[0].Topic, m.Topics[0].Partitions[0].Causes = markup, []mirrormsg.Cause{{Message: markup}}
	w := httptest.NewRecorder()
	Serve(w, httptest.NewRequest("GET", "/?"+query, nil), Cluster{
		Now: now, Listed: []mirrormsg.ListedMirror{{Mirror: "dr", SourceClusterID: markup}}, Described: []mirrormsg.DescribedMirror{m},
	})
	return w.Body.String()
}

func TestTextStaysTextAndNothingComesFromOutside(t *testing.T) {
	page := render("q=%22%3E%3Cscript%3E") + render("")
	if strings.Contains(page, "<script") || strings.Contains(page, "//") || strings.Count(page, "&lt;script&gt;alert") != 7 {
		t.Errorf("markup or an outside address in:\n%s", page)
	}
}

func TestTopicsComeWorstFirstInPages(t *testing.T) {
	for query, want := range map[string]string{
		"":             "&lt;script&gt;alert(&#34;x&#34;)&lt;/script&gt; t951",
		"page=2":       "t950 t901",
		"page=999":     "t50 t1",
		"page=x&q=T99": "t999 t99",
	} {
		rows := regexp.MustCompile(`<tr class="topic"><td class="text">(.*?)</td>`).FindAllStringSubmatch(render(query), -1)
		if got := rows[0][1] + " " + rows[len(rows)-1][1]; got != want {
			t.Errorf("%q: first and last topics are %s, want %s", query, got, want)
		}
	}
}

func TestPlotsShowOnlyTheLastMinutes(t *testing.T) {
	if page := render(""); !strings.Contains(page, "peak 1,234,567 records") || !strings.Contains(page, "now: 2.5 MB/s") {
		t.Errorf("wrong figures in:\n%s", page)
	}
}
