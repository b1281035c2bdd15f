// Package process runs kmirror as operators do: real processes on loopback, started from a server.properties,
// and driven with kafka-mirrors.sh. It builds the programs from the checkout that it is run in.
//
// It exists for kmirror's own tests and benchmarks.
package process

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"

	"github.com/gofrs/flock"

	"github.com/kmirror/kmirror/internal/loopback"
)

// Root returns the directory of the checkout.
func Root() (string, error) {
	out, err := output(exec.Command("go", "env", "GOMOD"))
	return filepath.Dir(strings.TrimSpace(out)), err
}

var built = sync.OnceValues(func() (string, error) {
	root, err := Root()
	if err != nil {
		return "", err
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	// One place for each checkout, so that test packages share a build and an unchanged program is not linked again.
	dir := filepath.Join(cache, "kmirror", fmt.Sprintf("bin-%.8x", sha256.Sum256([]byte(root))))
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return "", err
	}
	lock := flock.New(filepath.Join(dir, ".lock"))
	if err := lock.Lock(); err != nil {
		return "", err
	}
	defer func() { _ = lock.Close() }()
	_, err = output(exec.Command("make", "-C", root, "build", "BIN="+dir))
	return dir, err
})

// Bin builds the programs, once, and returns their directory.
func Bin() (string, error) { return built() }

// Command prepares one of the programs: kmirror, kafka-mirrors or kafka-mirrors.sh.
func Command(ctx context.Context, name string, args ...string) (*exec.Cmd, error) {
	dir, err := Bin()
	if err != nil {
		return nil, err
	}
	cmd := exec.CommandContext(ctx, filepath.Join(dir, name), args...)
	loopback.DieWithParent(cmd)
	return cmd, nil
}

// Run runs one of the programs and returns its standard output. An error wraps the exit status and holds both outputs.
func Run(ctx context.Context, name string, args ...string) (string, error) {
	cmd, err := Command(ctx, name, args...)
	if err != nil {
		return "", err
	}
	return output(cmd)
}

func output(cmd *exec.Cmd) (string, error) {
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); err != nil {
		return stdout.String(), fmt.Errorf("%s: %w\n%s%s", cmd, err, &stdout, &stderr)
	}
	return stdout.String(), nil
}
