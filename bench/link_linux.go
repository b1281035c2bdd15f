package main

// The link delays IP packets between two TUN devices. A delaying proxy would end TCP, and so hide that a
// connection carries only one window per round trip.

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kmirror/kmirror/protocol"
)

const linkMTU = 9000

// inNamespace runs f on a thread that is in a network namespace. The sockets and devices that f makes stay there.
func inNamespace(name string, f func() error) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread() // Never unlocked, so the thread ends with this goroutine.
		space, err := os.Open("/run/netns/" + name)
		if err == nil {
			err = errors.Join(unix.Setns(int(space.Fd()), unix.CLONE_NEWNET), space.Close())
		}
		if err == nil {
			err = f()
		}
		done <- err
	}()
	return <-done
}

func dialIn(namespace string) protocol.Dialer {
	return func(ctx context.Context, network, address string) (conn net.Conn, err error) {
		err = inNamespace(namespace, func() (err error) {
			conn, err = new(net.Dialer).DialContext(ctx, network, address)
			return err
		})
		return conn, err
	}
}

func ip(args ...string) error {
	if out, err := exec.Command("ip", args...).CombinedOutput(); err != nil {
		return fmt.Errorf("ip %v: %w: %s", args, err, out)
	}
	return nil
}

// openEnd makes a namespace whose only way out is the device that it returns.
func openEnd(namespace, address string) (device *os.File, err error) {
	if err := ip("netns", "add", namespace); err != nil {
		return nil, err
	}
	err = inNamespace(namespace, func() error {
		fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
		request, nameErr := unix.NewIfreq(linkDevice)
		if err = errors.Join(err, nameErr); err != nil {
			return err
		}
		request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI)
		err = unix.IoctlIfreq(fd, unix.TUNSETIFF, request)
		device = os.NewFile(uintptr(fd), linkDevice)
		return err
	})
	return device, errors.Join(err, ip("-n", namespace, "link", "set", "lo", "up"), ip("-n", namespace, "address", "add", address+"/30", "dev", linkDevice),
		ip("-n", namespace, "link", "set", linkDevice, "up", "mtu", fmt.Sprint(linkMTU), "txqueuelen", "10000"))
}

// openLink joins two new namespaces. Even with an error, it returns what removes them.
func openLink(sourceSpace, copySpace string) (closeLink func(), err error) {
	sourceEnd, sourceErr := openEnd(sourceSpace, sourceIP)
	copyEnd, copyErr := openEnd(copySpace, copyIP)
	var wg sync.WaitGroup
	if err = errors.Join(sourceErr, copyErr); err == nil {
		wg.Go(func() { relay(copyEnd, sourceEnd) })
		wg.Go(func() { relay(sourceEnd, copyEnd) })
	}
	return func() {
		_, _ = sourceEnd.Close(), copyEnd.Close()
		wg.Wait()
		_, _ = ip("netns", "delete", sourceSpace), ip("netns", "delete", copySpace)
	}, err
}

// relay is one direction: a router with a buffer of one round trip, which drops what does not fit, and then the wire.
func relay(to, from *os.File) {
	type packet struct {
		data    []byte
		arrives time.Time
	}
	wire := make(chan packet, 1<<16)
	var wg sync.WaitGroup
	defer func() { close(wire); wg.Wait() }()
	wg.Go(func() {
		for p := range wire {
			time.Sleep(time.Until(p.arrives))
			_, _ = to.Write(p.data) // A packet that cannot be delivered is lost, as on any link.
		}
	})
	buf, drained := make([]byte, linkMTU), time.Now()
	for n, err := from.Read(buf); err == nil; n, err = from.Read(buf) {
		if queued := max(0, time.Until(drained)); queued <= linkRoundTrip {
			drained = time.Now().Add(queued + time.Duration(n)*time.Second/linkRate)
			wire <- packet{slices.Clone(buf[:n]), drained.Add(linkRoundTrip / 2)}
		}
	}
}
