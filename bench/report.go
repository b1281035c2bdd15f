package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"html/template"
	"io"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"text/tabwriter"
	"time"
)

// figures are measurements by name. Each name ends with its unit.
type figures map[string]float64

// A result is one contender's figures in one case: the median of each over its turns.
type result struct {
	Case      string    `json:"case"`
	Contender string    `json:"contender"`
	Figures   figures   `json:"figures"`
	Turns     []figures `json:"turns"`
}

const rate = "MB/s"

func quantile(values []float64, q float64) float64 {
	if len(values) == 0 {
		return 0
	}
	return slices.Sorted(slices.Values(values))[int(q*float64(len(values)-1))]
}

func (f figures) String() string {
	var parts []string
	for _, name := range slices.Sorted(maps.Keys(f)) {
		parts = append(parts, fmt.Sprintf("%.4g %s", f[name], name))
	}
	return strings.Join(parts, ", ")
}

func (b *bench) record(name, contender string, f figures) {
	b.say("%s, %s: %s", name, contender, f)
	i := slices.IndexFunc(b.results, func(r result) bool { return r.Case == name && r.Contender == contender })
	if i < 0 {
		i = len(b.results)
		b.results = append(b.results, result{Case: name, Contender: contender, Figures: figures{}})
	}
	r := &b.results[i]
	r.Turns = append(r.Turns, f)
	for figure := range f {
		var values []float64
		for _, turn := range r.Turns {
			values = append(values, turn[figure])
		}
		r.Figures[figure] = quantile(values, 0.5)
	}
}

type report struct {
	Time    time.Time `json:"time"`
	System  string    `json:"system"`
	Cores   int       `json:"cores"`
	Kfake   bool      `json:"kfakeSource"`
	Results []result  `json:"results"`
}

func (b *bench) report(stdout io.Writer) error {
	table := tabwriter.NewWriter(stdout, 0, 0, 2, ' ', 0)
	for _, r := range b.results {
		fmt.Fprintf(table, "%s\t%s\t%s\n", r.Case, r.Contender, r.Figures)
	}
	text, err := json.MarshalIndent(report{b.started, runtime.GOOS + "/" + runtime.GOARCH, runtime.NumCPU(), b.kfake, b.results}, "", "  ")
	var svg strings.Builder
	if err = errors.Join(err, table.Flush(), drawChart(&svg, b.results), os.MkdirAll(b.out, 0o755)); err != nil {
		return err
	}
	return errors.Join(os.WriteFile(filepath.Join(b.out, "results.json"), append(text, '\n'), 0o644),
		os.WriteFile(filepath.Join(b.out, "chart.svg"), []byte(svg.String()), 0o644))
}

const chart = `<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{{.Height}}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
{{- range .Rows}}
{{if .Heading}}<text x="10" y="{{.Y}}" dy="16" font-weight="bold">{{.Heading}}</text>
{{- else}}<text x="150" y="{{.Y}}" dy="13" text-anchor="end">{{.Name}}</text>
<rect x="160" y="{{.Y}}" width="{{.Width}}" height="17" fill="{{.Colour}}"/>
<text x="{{.Width}}" dx="166" y="{{.Y}}" dy="13">{{.Label}}</text>
{{- end}}{{end}}
</svg>
`

// drawChart draws the copy rates as bars, each case to its own scale.
func drawChart(w io.Writer, results []result) error {
	type row struct {
		Heading, Name, Label, Colour string
		Y, Width                     int
	}
	results = slices.DeleteFunc(slices.Clone(results), func(r result) bool { return r.Figures[rate] == 0 })
	best := map[string]float64{}
	for _, r := range results {
		best[r.Case] = max(best[r.Case], r.Figures[rate])
	}
	var rows []row
	y := 4
	for i, r := range results {
		if i == 0 || results[i-1].Case != r.Case {
			rows = append(rows, row{Heading: r.Case, Y: y})
			y += 24
		}
		bar := row{
			Name:   r.Contender,
			Label:  fmt.Sprintf("%.4g %s", r.Figures[rate], rate),
			Colour: "#9aa5b1",
			Y:      y,
			Width:  1 + int(450*r.Figures[rate]/best[r.Case]),
		}
		if strings.HasPrefix(r.Contender, "kmirror") {
			bar.Colour = "#1565c0"
		}
		rows = append(rows, bar)
		y += 21
	}
	return template.Must(template.New("chart").Parse(chart)).Execute(w, map[string]any{"Height": y + 6, "Rows": rows})
}
