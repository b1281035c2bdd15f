package cli

import (
	"cmp"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kfake"

	"github.com/kmirror/kmirror/mirror/mirrortest"
)

func TestDumpLogPrintsMirrorStatesAsText(t *testing.T) {
	dir := t.TempDir()
	source := mirrortest.StartSource(t, kfake.SeedTopics(1, "t"))
	dr := mirrortest.Start(t, mirrortest.Options{Dir: dir})
	dr.Mirror(t, "dr", source, "t")
	dr.AwaitCaughtUp(t)
	dr.FailOver(t, "dr", "t")
	shards, _ := filepath.Glob(filepath.Join(dir, "*", "__mirror_state-*"))
	var out strings.Builder
	code := Run(t.Context(), append([]string{"dump-log", "--records"}, shards...), &out, t.Output())
	want := regexp.MustCompile(`\{"key":\{"sourceClusterId":"kfake","topicId":"[\w-]{22}","partition":0\},` +
		`"value":\{.*"state":"STOPPED".*"lastMirroredOffset":-1`)
	if code != 0 || !want.MatchString(out.String()) {
		t.Errorf("exit %d after:\n%s", code, &out)
	}
}

func TestADrillPrintsItsReportAndLeavesNothing(t *testing.T) {
	source := mirrortest.StartSource(t, kfake.SeedTopics(2, "t", "forgotten"))
	dr := mirrortest.Start(t, mirrortest.Options{})
	dr.Mirror(t, "dr", source, "t")
	dr.AwaitCaughtUp(t)
	dir := t.TempDir()
	args := []string{"drill", "--bootstrap-server", dr.ListenAddrs()[0], "--mirror", "dr", "--listen", "127.0.0.1:0"}
	args = append(args, "--dir", dir, "--report-only")
	for _, tc := range []struct {
		flag string
		code int
		want string
	}{
		{"--since=2h", 0, `(?s)^Drill of mirror dr on cluster .*, 20.*an RPO of .*Time to writable.*2 partition\(s\).*in no mirror.*forgotten`},
		{"--json", 0, `(?s)^\{\s+"date": "20.*"rpoMillis": \d+,.*"timeToWritableMillis".*"findings": \[.*forgotten.*\}\n$`},
		{"--since=2026-01-31", 2, "zone"},
		{"--topic=typo", 1, `no topic in mirror "dr" matches "typo"`},
	} {
		var stdout, stderr strings.Builder
		code := Run(t.Context(), append(args, tc.flag), &stdout, &stderr)
		if code != tc.code || !regexp.MustCompile(tc.want).MatchString(cmp.Or(stdout.String(), stderr.String())) {
			t.Errorf("with %s, exit %d after:\n%s%s", tc.flag, code, &stdout, &stderr)
		}
		if left, _ := filepath.Glob(filepath.Join(dir, "*")); len(left) > 0 {
			t.Errorf("with %s, it has left %v", tc.flag, left)
		}
	}
}
