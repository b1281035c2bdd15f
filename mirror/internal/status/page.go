package status

// This file renders the status page. It is one HTML document with no outside asset, so that it works on a network that is cut off.
// Its policy allows only its own script, which refreshes it, so that text from a source can only be text.

import (
	"bytes"
	"crypto/sha256"
	_ "embed"
	"encoding/base64"
	"fmt"
	"html/template"
	"math"
	"net/http"
	"strconv"
	"strings"
	"sync"

	"github.com/kmirror/kmirror/protocol/mirrormsg/report"
)

var (
	//go:embed status.html
	source string
	//go:embed refresh.js
	script string
)

var page = sync.OnceValue(func() *template.Template {
	return template.Must(template.New("status").Funcs(template.FuncMap{
		"span":   report.Span,
		"moment": report.Moment,
		"count":  count,
		"number": func(n int) string { return count(int64(n)) },
		"lag":    lag,
		"lower":  strings.ToLower,
		"script": func() template.JS { return template.JS(script) }, //nolint:gosec // It is our own file.
	}).Parse(source))
})

// Serve writes the page. In the query, q filters the topics by a part of their name and state by that of a partition, topic and mirror
// open one of them, and page picks a page of topics or partitions.
func Serve(w http.ResponseWriter, r *http.Request, c Cluster) {
	var html bytes.Buffer
	if err := page().Execute(&html, newView(c, r.URL.Query())); err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	hash := sha256.Sum256([]byte(script))
	const policy = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'; connect-src 'self'; " +
		"script-src 'sha256-%s'"
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.Header().Set("Content-Security-Policy", fmt.Sprintf(policy, base64.StdEncoding.EncodeToString(hash[:])))
	w.Header().Set("Cache-Control", "no-store")
	_, _ = html.WriteTo(w) // The browser may have gone.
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
