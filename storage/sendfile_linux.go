package storage

import (
	"errors"
	"fmt"
	"net"
	"os"

	"golang.org/x/sys/unix"
)

// sendfile gives its own position, because the standard library's uses the
// file's, which readers share. It obeys the connection's write deadline.
func sendfile(conn *net.TCPConn, f *os.File, pos, size int64) (sent int64, err error) {
	socket, err := conn.SyscallConn()
	if err != nil {
		return 0, err
	}
	src := int(f.Fd())
	waitErr := socket.Write(func(dst uintptr) (done bool) {
		for sent < size && err == nil {
			at := pos + sent
			n, errno := unix.Sendfile(int(dst), src, &at, int(size-sent))
			switch {
			case errors.Is(errno, unix.EAGAIN):
				return false
			case errors.Is(errno, unix.EINTR):
			case errors.Is(errno, unix.EINVAL): // The filesystem cannot do it.
				err = errors.ErrUnsupported
			case errno != nil:
				err = os.NewSyscallError("sendfile", errno)
			case n == 0:
				err = fmt.Errorf("read %s: %w", f.Name(), errTruncated)
			default:
				sent += int64(n)
			}
		}
		return true
	})
	return sent, errors.Join(err, waitErr)
}
