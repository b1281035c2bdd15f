package cli

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strings"
	"text/tabwriter"
	"unicode"

	"golang.org/x/term"
)

func isTerminal(w io.Writer) bool {
	file, ok := w.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}

// plain keeps a terminal from obeying text that came from elsewhere.
func plain(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return ' '
		}
		return r
	}, text)
}

func (c *command) say(format string, args ...any) {
	fmt.Fprintln(c.stdout, plain(fmt.Sprintf(format, args...)))
}

func (c *command) warn(warnings ...string) {
	for _, w := range warnings {
		fmt.Fprintln(c.stderr, "Warning:", plain(w))
	}
}

func (c *command) printJSON(v any) error {
	e := json.NewEncoder(c.stdout)
	e.SetIndent("", "  ")
	return e.Encode(v)
}

// printTable prints n rows under a header of words separated by spaces.
func (c *command) printTable(header string, n int, row func(i int) []any) error {
	var text strings.Builder // One write, however many cells.
	w := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprintln(w, strings.ReplaceAll(header, " ", "\t"))
	for i := range n {
		var cells []string
		for _, cell := range row(i) {
			cells = append(cells, plain(fmt.Sprint(cell)))
		}
		fmt.Fprintln(w, strings.Join(cells, "\t"))
	}
	_ = w.Flush() // A Builder takes every write.
	_, err := io.WriteString(c.stdout, text.String())
	return err
}

// known shows a negative number as unknown.
func known(n int64) any {
	if n < 0 {
		return "-"
	}
	return n
}

func (c *command) printRows(header string, rows [][]any) error {
	if len(rows) == 0 {
		return nil
	}
	return c.printTable(header, len(rows), func(i int) []any { return rows[i] })
}

func (c *command) printNotes(notes []string) {
	if len(notes) > 0 {
		c.say("")
	}
	for _, note := range notes {
		c.say("%s", note)
	}
}
