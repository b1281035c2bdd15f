package apache

import (
	"os/exec"
	"syscall"
)

// dieWithParent keeps a test that times out or panics from leaving a JVM behind.
func dieWithParent(cmd *exec.Cmd) { cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL} }
