// Package descriptors shares out the process's limit on open files. Segments get a quarter and clients' connections
// half. The rest is the reserve: for the metadata log, other brokers, mirrors' sources, and files in use for a moment.
package descriptors

import (
	"math"

	"golang.org/x/sys/unix"
)

// ForSegments is how many segment files may stay open.
func ForSegments() int { return limit() / 4 }

// ForClients is how many connections clients may have.
func ForClients() int { return limit() / 2 }

func limit() int {
	var files unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &files) != nil {
		return math.MaxInt32
	}
	return int(min(files.Cur, math.MaxInt32))
}
