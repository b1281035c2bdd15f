package loopback

import (
	"os/exec"
	"syscall"
)

// DieWithParent keeps a test that times out or panics from leaving a server behind.
func DieWithParent(cmd *exec.Cmd) { cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL} }
