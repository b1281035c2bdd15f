//go:build !linux

package apache

import "os/exec"

func dieWithParent(*exec.Cmd) {}
