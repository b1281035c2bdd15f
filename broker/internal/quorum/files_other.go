//go:build !linux

package quorum

import "os"

func dropCache(*os.File) {}

func allocateAhead(*os.File, int64, int64) bool { return false }
