package main

// The link delays IP packets between two veth pairs. A delaying proxy would end TCP, and so hide that a
// connection carries only one window per round trip.

import (
	"context"
	"encoding/binary"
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

const (
	linkMTU      = 9000
	socketBuffer = 32 << 20
)

// inNamespace runs f on a thread that is in a network namespace. The sockets and devices that f makes stay there.
// The thread comes back afterwards: if it ended, so would every server that it had started.
func inNamespace(name string, f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, homeErr := os.Open("/proc/thread-self/ns/net")
	away, awayErr := os.Open("/run/netns/" + name)
	defer func() { _, _ = home.Close(), away.Close() }()
	if err := errors.Join(homeErr, awayErr); err != nil {
		return err
	}
	if err := unix.Setns(int(away.Fd()), unix.CLONE_NEWNET); err != nil {
		return err
	}
	err := f()
	return errors.Join(err, unix.Setns(int(home.Fd()), unix.CLONE_NEWNET))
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

// openEnd makes a namespace whose only way out is a veth pair. The other half, called port, is in the wire's
// namespace, and the file that is returned reads and writes its frames.
func openEnd(namespace, address, wire, port string) (frames *os.File, err error) {
	for _, args := range [][]string{
		{"netns", "add", namespace},
		// One segment to a frame, so that the router drops packets and not whole bursts.
		{"-n", namespace, "link", "add", linkDevice, "mtu", fmt.Sprint(linkMTU), "gso_max_segs", "1",
			"type", "veth", "peer", "name", port, "netns", wire},
		{"-n", wire, "link", "set", port, "mtu", fmt.Sprint(linkMTU), "up"},
		{"-n", namespace, "address", "add", address + "/30", "dev", linkDevice},
		{"-n", namespace, "link", "set", linkDevice, "up"},
		{"-n", namespace, "link", "set", "lo", "up"},
		// Linux's default, whatever this machine's is.
		{"-n", namespace, "route", "replace", linkNetwork, "dev", linkDevice, "congctl", "cubic"},
	} {
		if err := ip(args...); err != nil {
			return nil, err
		}
	}
	err = inNamespace(wire, func() error {
		device, err := net.InterfaceByName(port)
		if err != nil {
			return err
		}
		fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
		if err != nil {
			return err
		}
		frames = os.NewFile(uintptr(fd), port)
		everyProtocol := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ALL))
		return errors.Join(
			unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_VNET_HDR, 1), // The header says that a checksum was left to the device.
			unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, socketBuffer),
			unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, socketBuffer),
			unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: everyProtocol, Ifindex: device.Index}))
	})
	return frames, err
}

// openLink joins two new namespaces by way of a third. Even with an error, it returns what removes them.
func openLink(sourceSpace, copySpace string) (closeLink func(), err error) {
	wire := sourceSpace + "-wire"
	if err := ip("netns", "add", wire); err != nil {
		return func() {}, err
	}
	sourceEnd, sourceErr := openEnd(sourceSpace, sourceIP, wire, "source")
	copyEnd, copyErr := openEnd(copySpace, copyIP, wire, "copy")
	var wg sync.WaitGroup
	if err = errors.Join(sourceErr, copyErr); err == nil {
		wg.Go(func() { relay(copyEnd, sourceEnd) })
		wg.Go(func() { relay(sourceEnd, copyEnd) })
	}
	return func() {
		_, _ = sourceEnd.Close(), copyEnd.Close()
		wg.Wait()
		for _, namespace := range []string{sourceSpace, copySpace, wire} {
			_ = ip("netns", "delete", namespace)
		}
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
	defer func() {
		close(wire)
		wg.Wait()
	}()
	wg.Go(func() {
		for p := range wire {
			time.Sleep(time.Until(p.arrives))
			_, _ = to.Write(p.data) // A packet that cannot be delivered is lost, as on any link.
		}
	})
	buf := make([]byte, 2*linkMTU)
	drained := time.Now()
	for n, err := from.Read(buf); err == nil; n, err = from.Read(buf) {
		if queued := max(0, time.Until(drained)); queued <= linkRoundTrip {
			drained = time.Now().Add(queued + time.Duration(n)*time.Second/linkRate)
			wire <- packet{slices.Clone(buf[:n]), drained.Add(linkRoundTrip / 2)}
		}
	}
}
