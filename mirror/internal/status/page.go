package status

// This file renders the status page. It is one HTML document with no script and no outside asset, so that it works on a network
// that is cut off, and its policy forbids both, so that text from a source can only be text.

import (
	"bytes"
	"cmp"
	_ "embed"
	"fmt"
	"html/template"
	"math"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/kmirror/kmirror/protocol/mirrormsg"
	"github.com/kmirror/kmirror/protocol/mirrormsg/report"
)

const (
	topicsPerPage = 50
	maxTroubles   = 20
	// A plot's coordinates, and the time that it spans.
	plotWidth, plotHeight = 600, 100
	plotSpan              = 5 * time.Minute
)

//go:embed status.html
var source string

var page = sync.OnceValue(func() *template.Template {
	return template.Must(template.New("status").Funcs(template.FuncMap{
		"span": report.Span, "count": count, "number": func(n int) string { return count(int64(n)) }, "lag": lag, "lower": strings.ToLower,
	}).Parse(source))
})

// A Cluster is what the page shows.
type Cluster struct {
	ID        string
	Broker    int32
	Now       time.Time
	Listed    []mirrormsg.ListedMirror
	Described []mirrormsg.DescribedMirror
}

type view struct {
	Cluster      Cluster
	Mirrors      []mirror
	Troubles     []report.Trouble
	MoreTroubles int

	Filter                         string
	Topics                         []report.Total
	Matching, Page, Previous, Next int // A page number of 0 stands for none.
}

type mirror struct {
	mirrormsg.ListedMirror
	Active int // Topics that have not stopped.
	Total  report.Total
	Syncs  []mirrormsg.Sync
	Plan   report.Plan
	Plots  []plot
}

// A plot's Points are its line, and Area the outline of what lies under that.
type plot struct{ Title, Now, Top, Points, Area string }

// Since is how long ago something was.
func (v view) Since(millis int64) string {
	if millis == 0 {
		return "-"
	}
	return report.Span(max(0, v.Cluster.Now.Sub(time.UnixMilli(millis))))
}

// Serve writes the page. The query's q filters the topics by a part of their name, and page picks a page of them.
func Serve(w http.ResponseWriter, r *http.Request, c Cluster) {
	v := view{Cluster: c, Filter: strings.TrimSpace(r.URL.Query().Get("q"))}
	all := report.Of(c.Described...)
	for _, listed := range c.Listed {
		if i := slices.IndexFunc(c.Described, func(d mirrormsg.DescribedMirror) bool { return d.Mirror == listed.Mirror }); i >= 0 {
			v.Mirrors = append(v.Mirrors, mirrorOf(listed, c.Described[i], all, c.Now))
		}
	}
	troubles := all.Troubles()
	v.Troubles = troubles[:min(len(troubles), maxTroubles)]
	v.MoreTroubles = max(0, len(troubles)-maxTroubles)
	number, _ := strconv.Atoi(r.URL.Query().Get("page")) // Anything else is the first page.
	v.paginate(all.Topics(), number)
	var html bytes.Buffer
	if err := page().Execute(&html, v); err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.Header().Set("Content-Security-Policy", "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'")
	w.Header().Set("Cache-Control", "no-store")
	_, _ = html.WriteTo(w) // The browser may have gone.
}

// paginate puts the worst topics first.
func (v *view) paginate(topics []report.Total, number int) {
	topics = slices.DeleteFunc(topics, func(t report.Total) bool {
		return !strings.Contains(strings.ToLower(t.Topic), strings.ToLower(v.Filter))
	})
	slices.SortStableFunc(topics, func(a, b report.Total) int {
		// An unknown lag is the largest.
		return cmp.Or(cmp.Compare(min(1, b.Unhealthy), min(1, a.Unhealthy)), cmp.Compare(uint64(b.Lag), uint64(a.Lag)))
	})
	pages := max(1, (len(topics)+topicsPerPage-1)/topicsPerPage)
	v.Matching = len(topics)
	v.Page = min(max(number, 1), pages)
	v.Topics = topics[(v.Page-1)*topicsPerPage : min(len(topics), v.Page*topicsPerPage)]
	v.Previous = v.Page - 1
	v.Next = (v.Page + 1) % (pages + 1)
}

func mirrorOf(listed mirrormsg.ListedMirror, d mirrormsg.DescribedMirror, all report.Description, now time.Time) mirror {
	m := mirror{ListedMirror: listed, Active: int(listed.Topics), Syncs: d.Syncs}
	for _, p := range all.Partitions {
		if p.Mirror == listed.Mirror {
			m.Total.Add(p)
		}
	}
	if i := slices.IndexFunc(all.Plans, func(p report.Plan) bool { return p.Mirror == listed.Mirror }); i >= 0 {
		m.Plan = all.Plans[i]
	}
	m.Plots = []plot{
		plotOf("Lag", d.History, now, func(s mirrormsg.Sample) int64 { return s.Lag }, func(n int64) string { return count(n) + " records" }),
		plotOf("Throughput", d.History, now, func(s mirrormsg.Sample) int64 { return s.BytesPerSecond }, perSecond),
	}
	return m
}

func plotOf(title string, samples []mirrormsg.Sample, now time.Time, value func(mirrormsg.Sample) int64, format func(int64) string) plot {
	samples = slices.DeleteFunc(slices.Clone(samples), func(s mirrormsg.Sample) bool { return now.Sub(time.UnixMilli(s.Millis)) > plotSpan })
	p := plot{Title: title, Now: "no samples yet"}
	top := int64(0)
	for _, s := range samples {
		top = max(top, value(s))
		p.Now = format(value(s))
	}
	var points []string
	for _, s := range samples {
		x := plotWidth * (1 - now.Sub(time.UnixMilli(s.Millis)).Seconds()/plotSpan.Seconds())
		points = append(points, fmt.Sprintf("%.1f,%.1f", x, plotHeight-2-(plotHeight-4)*float64(value(s))/float64(max(1, top))))
	}
	p.Top = format(top)
	p.Points = strings.Join(points, " ")
	if len(points) > 0 {
		left, _, _ := strings.Cut(points[0], ",")
		p.Area = fmt.Sprintf("M%s V%d H%s Z", p.Points, plotHeight, left)
	}
	return p
}

// count writes a number with its thousands apart.
func count(n int64) string {
	if n < 0 {
		return "unknown"
	} else if n < 1000 {
		return strconv.FormatInt(n, 10)
	}
	return fmt.Sprintf("%s,%03d", count(n/1000), n%1000)
}

func lag(t report.Total) string {
	if t.Lag < 0 && t.KnownLag > 0 {
		return "≥ " + count(t.KnownLag)
	}
	return count(t.Lag)
}

func perSecond(bytes int64) string {
	unit := min(3, int(math.Log10(float64(max(1, bytes))))/3)
	return fmt.Sprintf("%.*f %s/s", min(1, unit), float64(bytes)/math.Pow(1000, float64(unit)), []string{"B", "kB", "MB", "GB"}[unit])
}
