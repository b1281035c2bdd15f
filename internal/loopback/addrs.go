// Package loopback holds what the harnesses need to run servers as child processes on this machine.
//
// It exists for kmirror's own tests and benchmarks.
package loopback

import (
	"fmt"
	"math/rand/v2"
	"net"
	"sync/atomic"
)

// Ports come from below the range that kernels give to outgoing connections, so that none is taken while its server restarts.
const firstPort, portCount = 10_000, 22_000

// cursor makes a process hand out no port twice. It starts at random, to keep apart from other processes.
var cursor atomic.Int64

// FreeAddrs returns n distinct loopback addresses that nothing listens on.
func FreeAddrs(n int) (addrs []string, err error) {
	cursor.CompareAndSwap(0, 1+rand.Int64N(portCount))
	for range portCount {
		if len(addrs) == n {
			return addrs, nil
		}
		var l net.Listener
		if l, err = net.Listen("tcp", fmt.Sprint("127.0.0.1:", firstPort+cursor.Add(1)%portCount)); err == nil {
			addrs = append(addrs, l.Addr().String())
			_ = l.Close()
		}
	}
	return nil, fmt.Errorf("find %d free ports: %w", n, err)
}
