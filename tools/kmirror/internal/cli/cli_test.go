package cli

import (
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
