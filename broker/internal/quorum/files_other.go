//go:build !linux

package quorum

import "os"

func dropCache(*os.File) {}
