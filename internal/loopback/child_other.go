//go:build !linux

package loopback

import "os/exec"

func DieWithParent(*exec.Cmd) {}
