package tests

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

// prose is a page without its blocks of code.
func prose(t *testing.T, page string) string {
	return regexp.MustCompile("(?ms)^ *```.*?^ *```").ReplaceAllString(read(t, page), "")
}

// anchors returns those that GitHub gives to a page's headings.
func anchors(t *testing.T, page string) map[string]bool {
	found := map[string]bool{}
	punctuation := regexp.MustCompile(`[^\pL\pN _-]`)
	for _, heading := range regexp.MustCompile(`(?m)^#+ (.*)`).FindAllStringSubmatch(prose(t, page), -1) {
		base := strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(heading[1]), ""), " ", "-")
		anchor := base
		for n := 1; found[anchor]; n++ {
			anchor = fmt.Sprint(base, "-", n)
		}
		found[anchor] = true
	}
	return found
}

func TestEveryLinkResolvesAndEveryPageIsLinked(t *testing.T) {
	pages, err := filepath.Glob("../docs/*.md")
	if err != nil || len(pages) == 0 {
		t.Fatalf("found no pages: %v", err)
	}
	linked := map[string]bool{}
	code := regexp.MustCompile("`[^`\n]*`")
	for _, page := range append(pages, "../README.md") {
		for _, link := range regexp.MustCompile(`\]\(([^)\s]+)`).FindAllStringSubmatch(code.ReplaceAllString(prose(t, page), ""), -1) {
			if strings.Contains(link[1], ":") {
				continue // Not a relative one.
			}
			file, anchor, _ := strings.Cut(link[1], "#")
			target := page
			if file != "" {
				target = filepath.Join(filepath.Dir(page), file)
				linked[target] = true
			}
			if _, err := os.Stat(target); err != nil {
				t.Errorf("%s links to %s: %v", page, link[1], err)
			} else if anchor != "" && !anchors(t, target)[anchor] {
				t.Errorf("%s links to %s, which has no such heading", page, link[1])
			}
		}
	}
	for _, page := range pages {
		if !linked[page] {
			t.Errorf("nothing links to %s", page)
		}
	}
}

func TestTheEmbeddingPageShowsTheExampleAsItIs(t *testing.T) {
	example := read(t, "../examples/failover/failover_test.go")
	if !strings.Contains(read(t, "../docs/embedding.md"), "```go\n"+example+"```") {
		t.Error("docs/embedding.md does not show examples/failover/failover_test.go")
	}
	if lines := strings.Count(example, "\n"); lines >= 30 {
		t.Errorf("the example has grown to %d lines", lines)
	}
}
