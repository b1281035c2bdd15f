//go:build interop

package interop

import (
	"os"
	"strings"
	"testing"

	"github.com/kmirror/kmirror/internal/process"
)

// TestTheExamplePassesInAFreshModule does as docs/embedding.md says. It needs a module proxy.
func TestTheExamplePassesInAFreshModule(t *testing.T) {
	checkout, err := process.Root()
	must(t, err)
	dir := t.TempDir()
	must(t, os.CopyFS(dir, os.DirFS("../../examples/failover")))
	output := process.NewShell(t, dir, "CHECKOUT="+checkout, "GOWORK=off").Run(`
		go mod init example.com/app
		go mod edit -replace "github.com/kmirror/kmirror=$CHECKOUT"
		go mod tidy
		go test -v .`)
	if !strings.Contains(output(), "--- PASS: TestGroupResumesAfterFailover") {
		t.Error("the example did not run")
	}
}
