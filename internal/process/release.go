package process

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/gofrs/flock"
)

// ErrNoHistory is wrapped when the checkout's git history lacks a commit.
var ErrNoHistory = errors.New("the git history is absent")

// ReleaseBin builds the programs of an earlier commit, unless they are in the cache, and returns their directory.
func ReleaseBin(commit string) (string, error) {
	root, err := Root()
	if err != nil {
		return "", err
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	dir := filepath.Join(cache, "kmirror", "release-"+commit)
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return "", err
	}
	lock := flock.New(filepath.Join(dir, ".lock"))
	if err := lock.Lock(); err != nil {
		return "", err
	}
	defer func() { _ = lock.Close() }()
	bin := filepath.Join(dir, "bin")
	if _, err := os.Stat(bin); err == nil {
		return bin, nil
	}
	if _, err := output(exec.Command("git", "-C", root, "cat-file", "-e", commit+"^{commit}")); err != nil {
		return "", fmt.Errorf("%w, so commit %s cannot be built; use a full clone: %w", ErrNoHistory, commit, err)
	}
	return bin, buildRelease(root, commit, bin)
}

// buildRelease makes bin appear whole or not at all.
func buildRelease(root, commit, bin string) error {
	source, err := os.MkdirTemp(filepath.Dir(bin), "source")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(source) }()
	archive := filepath.Join(source, "source.tar")
	built := filepath.Join(source, "bin")
	for _, args := range [][]string{
		{"git", "-C", root, "archive", "--output", archive, commit},
		{"tar", "-C", source, "-xf", archive},
		{"make", "-C", source, "build", "BIN=" + built},
	} {
		if _, err := output(exec.Command(args[0], args[1:]...)); err != nil {
			return err
		}
	}
	return os.Rename(built, bin)
}
