//go:build !linux && !darwin

package monitor

func diskSpace(string) (free, size int64, ok bool) { return 0, 0, false }
