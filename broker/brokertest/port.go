package brokertest

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// A port is held for the cluster's life by a socket that is bound but does not listen. So while its broker is
// down, connections are refused as they would be in life, and yet nothing else can take the port.
type port struct {
	addr   string
	holder *os.File

	mu       sync.Mutex
	listener net.Listener
	accepted []net.Conn
}

func share(fd int) error { return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEPORT, 1) }

func reserve() (*port, error) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM, 0)
	if err != nil {
		return nil, fmt.Errorf("reserve a port: %w", err)
	}
	unix.CloseOnExec(fd)
	holder := os.NewFile(uintptr(fd), "reserved port")
	// Sharing is allowed only after the bind, so that the port chosen is nobody else's.
	err = errors.Join(unix.Bind(fd, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}), share(fd))
	bound, nameErr := unix.Getsockname(fd)
	if err = errors.Join(err, nameErr); err != nil {
		return nil, errors.Join(fmt.Errorf("reserve a port: %w", err), holder.Close())
	}
	return &port{addr: fmt.Sprint("127.0.0.1:", bound.(*unix.SockaddrInet4).Port), holder: holder}, nil
}

// listen opens the port for one run of its broker.
func (p *port) listen() (net.Listener, error) {
	config := net.ListenConfig{Control: func(_, _ string, c syscall.RawConn) (err error) {
		return errors.Join(c.Control(func(fd uintptr) { err = share(int(fd)) }), err)
	}}
	config.SetMultipathTCP(false)
	l, err := config.Listen(context.Background(), "tcp4", p.addr)
	if err != nil {
		return nil, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.listener = l
	p.accepted = nil
	return recorder{l, p}, nil
}

// A recorder tells its port of the connections that it accepts.
type recorder struct {
	net.Listener
	port *port
}

func (r recorder) Accept() (net.Conn, error) {
	conn, err := r.Listener.Accept()
	if err != nil {
		return nil, err
	}
	r.port.mu.Lock()
	defer r.port.mu.Unlock()
	if r.port.listener != r.Listener {
		return nil, errors.Join(net.ErrClosed, conn.Close())
	}
	r.port.accepted = append(r.port.accepted, conn)
	return conn, nil
}

// hangUp closes the broker's connections, and gives it no more.
func (p *port) hangUp() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.listener != nil {
		_ = p.listener.Close()
	}
	for _, conn := range p.accepted {
		_ = conn.Close()
	}
	p.listener = nil
	p.accepted = nil
}
