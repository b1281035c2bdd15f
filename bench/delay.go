package main

// A proxy delays bytes without root. It hides the limit of TCP's window, so it suits only small requests that wait for their answers.

import (
	"context"
	"net"
	"slices"
	"sync"
	"time"
)

// serveDelayed passes the connections of a listener on to an address, with a delay each way, until stop is called.
func serveDelayed(listener net.Listener, address string, delay time.Duration) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var serving sync.WaitGroup
	serving.Go(func() {
		for near, err := listener.Accept(); err == nil; near, err = listener.Accept() {
			far, err := net.Dial("tcp", address)
			if err != nil {
				_ = near.Close()
				continue
			}
			context.AfterFunc(ctx, func() { _, _ = near.Close(), far.Close() })
			serving.Go(func() { copyDelayed(far, near, delay) })
			serving.Go(func() { copyDelayed(near, far, delay) })
		}
	})
	return func() {
		_ = listener.Close()
		cancel()
		serving.Wait()
	}
}

func copyDelayed(to, from net.Conn, delay time.Duration) {
	type piece struct {
		data    []byte
		arrives time.Time
	}
	wire := make(chan piece, 1024)
	var delivering sync.WaitGroup
	delivering.Go(func() {
		for p := range wire {
			time.Sleep(time.Until(p.arrives))
			_, _ = to.Write(p.data) // The other direction notices a broken connection.
		}
		_ = to.Close()
	})
	buf := make([]byte, 64<<10)
	for n, err := from.Read(buf); err == nil; n, err = from.Read(buf) {
		wire <- piece{slices.Clone(buf[:n]), time.Now().Add(delay)}
	}
	close(wire)
	delivering.Wait()
}
