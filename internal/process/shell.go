package process

import (
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
)

// A Shell runs the manual's blocks of commands.
type Shell struct {
	t   testing.TB
	dir string
	env []string
}

// NewShell returns a shell that works in dir, with some more variables.
func NewShell(t testing.TB, dir string, env ...string) Shell {
	return Shell{t, dir, append(os.Environ(), env...)}
}

// Run fails the test at a block's first command that fails. What a block leaves running ends with the test.
// It returns a function that reads the block's output so far.
func (s Shell) Run(block string) (output func() string) {
	s.t.Helper()
	out, err := os.CreateTemp(s.dir, "output")
	if err != nil {
		s.t.Fatal(err)
	}
	defer func() { _ = out.Close() }()
	output = func() string {
		text, _ := os.ReadFile(out.Name())
		return string(text)
	}
	cmd := exec.Command("sh", "-eux", "-c", block)
	cmd.Dir = s.dir
	cmd.Env = s.env
	cmd.Stdout = out
	cmd.Stderr = out
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	err = cmd.Run()
	if cmd.Process != nil && strings.Contains(block, " &\n") {
		s.t.Cleanup(func() { _ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) })
	}
	s.t.Log(output())
	if err != nil {
		s.t.Fatal(err)
	}
	return output
}
