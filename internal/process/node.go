package process

import (
	"context"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/kmirror/kmirror/internal/loopback"
	"github.com/kmirror/kmirror/protocol/props"
)

// A Node is one kmirror serve.
type Node struct {
	ID      int32
	Addr    string
	DataDir string
	// Bin is the directory of the kmirror that the next Start runs. Empty stands for the checkout's.
	Bin string

	dir    string
	prefix []string
	cmd    *exec.Cmd  // Nil while it is down.
	exited chan error // Gets the result of cmd.Wait.
}

// SettingsFile is the node's server.properties.
func (n *Node) SettingsFile() string { return filepath.Join(n.dir, "server.properties") }

// Set changes settings for the node's next start.
func (n *Node) Set(changed map[string]string) error {
	settings, err := props.Load(n.SettingsFile())
	if err != nil {
		return err
	}
	maps.Copy(settings, changed)
	return WriteProperties(n.SettingsFile(), settings)
}

// OutputFile holds all that the node has logged, over all its runs.
func (n *Node) OutputFile() string { return filepath.Join(n.dir, "output.log") }

// Output returns the end of OutputFile.
func (n *Node) Output() string {
	text, _ := os.ReadFile(n.OutputFile())
	return string(text[max(0, len(text)-16<<10):])
}

// Start starts a node that is down, and waits until it serves, which takes a majority of the voters.
func (n *Node) Start(ctx context.Context) error {
	bin := n.Bin
	if bin == "" {
		var err error
		if bin, err = Bin(); err != nil {
			return err
		}
	}
	before, _ := os.ReadFile(n.OutputFile())
	out, err := os.OpenFile(n.OutputFile(), os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600)
	if err != nil {
		return err
	}
	defer func() { _ = out.Close() }()
	args := slices.Concat(n.prefix, []string{filepath.Join(bin, "kmirror"), "serve", n.SettingsFile()})
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Stdout, cmd.Stderr = out, out
	loopback.DieWithParent(cmd)
	if err := cmd.Start(); err != nil {
		return err
	}
	exited := make(chan error, 1)
	n.cmd = cmd
	n.exited = exited
	go func() { exited <- cmd.Wait() }()
	for {
		if text, _ := os.ReadFile(n.OutputFile()); strings.Contains(string(text[min(len(before), len(text)):]), "broker is ready") {
			return nil
		}
		select {
		case err := <-exited:
			n.cmd = nil
			return fmt.Errorf("node %d exited: %w\n%s", n.ID, err, n.Output())
		case <-ctx.Done():
			return fmt.Errorf("node %d is not ready: %w\n%s", n.ID, ctx.Err(), n.Output())
		case <-time.After(20 * time.Millisecond):
		}
	}
}

// PID is the process id of the running node.
func (n *Node) PID() int { return n.cmd.Process.Pid }

// Signal sends the running node a signal, such as SIGSTOP.
func (n *Node) Signal(s syscall.Signal) error { return n.cmd.Process.Signal(s) }

func (n *Node) end(s syscall.Signal) error {
	if n.cmd == nil {
		return nil
	}
	_ = n.Signal(s) // If it has exited already, its status says why.
	n.cmd = nil
	return <-n.exited
}

// Stop sends SIGTERM and waits. It fails unless the node exits with status 0.
func (n *Node) Stop() error { return n.end(syscall.SIGTERM) }

// Kill is kill -9.
func (n *Node) Kill() { _ = n.end(syscall.SIGKILL) }
