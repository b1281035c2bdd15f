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
		{Millis: now.Add(-time.Hour).UnixMilli(), Lag: 9e9, Answered: true},
		{Millis: now.UnixMilli(), Lag: 1234567, BytesPerSecond: 2_500_000, Answered: true},
	}}
	for i := range 1000 {
		p := mirrormsg.DescribedPartition{State: mirrormsg.Mirroring, SourceOffset: int64(i)}
		m.Topics = append(m.Topics, mirrormsg.DescribedTopic{Topic: fmt.Sprint("t", i), Partitions: []mirrormsg.DescribedPartition{p}})
	}
	m.Topics[0].Topic, m.Topics[0].Partitions[0].Causes = markup, []mirrormsg.Cause{{Message: markup}}
	w := httptest.NewRecorder()
	Serve(w, httptest.NewRequest("GET", "/?"+query, nil), Cluster{
		Now:       now,
		Listed:    []mirrormsg.ListedMirror{{Mirror: "dr", Topics: 1000, SourceClusterID: markup}},
		Described: []mirrormsg.DescribedMirror{m},
	})
	return w.Body.String()
}

func TestTextStaysTextAndNothingComesFromOutside(t *testing.T) {
	page := render("q=%22%3E%3Cscript%3E") + render("")
	page = strings.ReplaceAll(page, "<script>"+script+"</script>", "") // The policy allows no other.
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
		rows := regexp.MustCompile(`<tr class="topic"><td class="text"><a .*?>(.*?)</a>`).FindAllStringSubmatch(render(query), -1)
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

func TestTheLagIsNotDrawnWhileItIsUnknownAndItsFallGivesTheTimeLeft(t *testing.T) {
	now := time.Now()
	at := func(secondsAgo, lag int64, answered bool) mirrormsg.Sample {
		return mirrormsg.Sample{Millis: now.UnixMilli() - 1000*secondsAgo, Lag: lag, Answered: answered}
	}
	samples := []mirrormsg.Sample{at(8, 0, true), at(6, 0, false), at(4, 900, true), at(2, 800, true), at(0, 700, true)}
	if p := plotsOf(samples, false, now)[0]; len(p.Stretches) != 2 || p.Now != "700 records" {
		t.Errorf("the plot is %+v", p)
	}
	if p := plotsOf(samples[:2], false, now)[0]; p.Now != "unknown" {
		t.Errorf("in the outage the lag is %s", p.Now)
	}
	if left := timeLeft(samples); left != 14*time.Second {
		t.Errorf("the time left is %v", left)
	}
}

func TestLikeCausesAreGroupedBelowAFailureAndDeadBrokersAreNamed(t *testing.T) {
	m := mirrormsg.DescribedMirror{Mirror: "dr"}
	add := func(topic string, state mirrormsg.State, kind string) {
		p := mirrormsg.DescribedPartition{State: state, Causes: []mirrormsg.Cause{{Kind: kind, Message: "about " + topic}}}
		m.Topics = append(m.Topics, mirrormsg.DescribedTopic{Topic: topic, Partitions: []mirrormsg.DescribedPartition{p}})
	}
	for i := range 30 {
		add(fmt.Sprint("a", i), mirrormsg.Mirroring, mirrormsg.CauseLost)
	}
	add("z", mirrormsg.Failed, mirrormsg.CauseFork)
	w := httptest.NewRecorder()
	Serve(w, httptest.NewRequest("GET", "/", nil), Cluster{
		Down: []int32{2, 3}, Listed: []mirrormsg.ListedMirror{{Mirror: "dr"}}, Described: []mirrormsg.DescribedMirror{m},
	})
	if page := w.Body.String(); !regexp.MustCompile(`(?s)down: 2 3.*about z.*about a0.*29 more of this kind`).MatchString(page) {
		t.Errorf("the page is:\n%s", page)
	}
}

func TestASwapIsNoFailover(t *testing.T) {
	stopped := []mirrormsg.DescribedPartition{{State: mirrormsg.Stopped}}
	m := mirrormsg.DescribedMirror{Mirror: "dr", Topics: []mirrormsg.DescribedTopic{{Topic: "t", Partitions: stopped, Swapped: true}}}
	w := httptest.NewRecorder()
	Serve(w, httptest.NewRequest("GET", "/", nil), Cluster{
		Listed: []mirrormsg.ListedMirror{{Mirror: "dr"}}, Described: []mirrormsg.DescribedMirror{m},
	})
	if page := w.Body.String(); strings.Contains(page, "ailed over") || !strings.Contains(page, "the primary of 1 topic(s)") {
		t.Errorf("the page is:\n%s", page)
	}
}
