// Package golden holds what each release wrote, a directory under testdata/ apiece, and checks that the code still
// reads all of it: some data directories, and the bytes of every mirror RPC.
//
// Before a release, add its directory. One that exists is never rewritten:
//
//	go test ./tests/golden -add v1.2.0
package golden

import (
	"errors"
	"flag"
	"os"
	"path/filepath"
	"testing"
)

var add = flag.String("add", "", "first write testdata/`RELEASE`, which must not exist")

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestEveryReleaseIsStillRead(t *testing.T) {
	if *add != "" && !t.Run("add", func(t *testing.T) { addRelease(t, filepath.Join("testdata", *add)) }) {
		return
	}
	releases, err := filepath.Glob("testdata/*")
	must(t, err)
	covered := map[string]bool{}
	for _, release := range releases {
		t.Run(filepath.Base(release)+"/data", func(t *testing.T) { checkData(t, release) })
		for _, name := range checkRPCs(t, release) {
			covered[name] = true
		}
	}
	for name := range messages() {
		if !covered[name] {
			t.Errorf("no release has the bytes of %s; add the coming one with -add", name)
		}
	}
}

func addRelease(t *testing.T, release string) {
	if _, err := os.Lstat(release); !errors.Is(err, os.ErrNotExist) {
		t.Fatalf("%s exists. Delete it first, but only if that version has never been released", release)
	}
	staged := t.TempDir()
	writeRPCs(t, staged)
	writeData(t, staged)
	must(t, os.CopyFS(release, os.DirFS(staged)))
}
