package mirrortest

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol"
)

const (
	anyKey = -1
	// controlExitTimeout is how long the end of a test waits for control functions to return.
	controlExitTimeout = 10 * time.Second
)

// Control is ControlKey for requests of every key.
func (c *Cluster) Control(fn func(kmsg.Request) (kmsg.Response, error, bool)) {
	c.ControlKey(anyKey, fn)
}

// ControlKey shows fn the requests with a key, or with any key if that is -1, before a broker serves them.
// It behaves as kfake's does.
//
// If fn returns false, the request goes on to the next function and at last to the broker, with any changes made
// to it. Those for its own key come first, oldest first. If fn returns true, it has handled the request: an error
// closes the connection, a response is sent, and with neither the client hears nothing. It is then removed,
// unless it has called KeepControl.
//
// One control function runs at a time in the whole cluster, and may add others for later requests.
// They see what every client sends, including this package's own methods and other clusters' mirrors,
// but neither SASL nor the traffic between this cluster's brokers.
func (c *Cluster) ControlKey(key int16, fn func(kmsg.Request) (kmsg.Response, error, bool)) {
	c.controls.mu.Lock()
	defer c.controls.mu.Unlock()
	c.controls.all = append(c.controls.all, &control{key: key, fn: fn})
}

// KeepControl, called in a control function, keeps it from then on, although it handles requests.
func (c *Cluster) KeepControl() { c.controls.inCall(func(now *call) { now.control.kept = true }) }

// DropControl, called in a control function, removes it whatever it returns, and in spite of KeepControl.
func (c *Cluster) DropControl() { c.controls.inCall(func(now *call) { now.control.dropped = true }) }

// CurrentNode, called in a control function, returns the id of the broker that has the request.
// It returns -1 while no control function runs.
func (c *Cluster) CurrentNode() int32 {
	node := int32(-1)
	c.controls.inCall(func(now *call) { node = now.node })
	return node
}

// SleepControl, called in a control function, lets other connections' requests through, to this function too,
// until wakeup returns or the broker stops. Later requests on the same connection wait, since answers keep their order.
func (c *Cluster) SleepControl(wakeup func()) {
	var sleeper *call
	c.controls.inCall(func(now *call) { sleeper = now })
	if sleeper == nil {
		return
	}
	c.controls.leave()
	defer c.controls.enter(sleeper)
	woken := make(chan struct{})
	go func() { // Nobody waits for it, since wakeup need never return.
		defer close(woken)
		wakeup()
	}()
	select {
	case <-woken:
	case <-sleeper.stopped:
	}
}

type control struct {
	key           int16
	fn            func(kmsg.Request) (kmsg.Response, error, bool)
	kept, dropped bool // Guarded by controls.mu.
}

// A call is one request's way through the control functions.
type call struct {
	node    int32
	stopped <-chan struct{} // Closed when that broker stops.
	control *control        // The one that has it now.
}

type verdict struct {
	resp    kmsg.Response
	err     error
	handled bool
}

// controls are a cluster's control functions.
type controls struct {
	turn    chan struct{} // Full while one runs.
	running sync.WaitGroup

	mu      sync.Mutex
	all     []*control // Oldest first.
	current *call      // The one whose turn it is.
}

func (cs *controls) enter(now *call) {
	cs.turn <- struct{}{}
	cs.mu.Lock()
	defer cs.mu.Unlock()
	cs.current = now
}

func (cs *controls) leave() {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	cs.current = nil
	<-cs.turn
}

func (cs *controls) inCall(do func(*call)) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	if cs.current != nil {
		do(cs.current)
	}
}

// matching returns the functions for a key, in the order in which they get a request.
func (cs *controls) matching(key int16) (found []*control) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	for _, key := range []int16{key, anyKey} {
		for _, c := range cs.all {
			if c.key == key {
				found = append(found, c)
			}
		}
	}
	return found
}

func (cs *controls) interceptor(node int32) func(context.Context, kmsg.Request, func() kmsg.Response) (kmsg.Response, error) {
	return func(ctx context.Context, req kmsg.Request, serve func() kmsg.Response) (kmsg.Response, error) {
		if len(cs.matching(req.Key())) == 0 || strings.HasPrefix(protocol.CallerOf(ctx).ClientID, protocol.PeerClientID) {
			return serve(), nil
		}
		if produce, ok := req.(*kmsg.ProduceRequest); ok { // Its bytes will be reused, and a function may keep them.
			if err := produce.ReadFrom(produce.AppendTo(nil)); err != nil {
				return nil, err
			}
		}
		// The broker waits for its handlers when it stops, so a function that stops it cannot run in one.
		decided := make(chan verdict, 1)
		cs.running.Go(func() {
			v := verdict{err: errors.New("a control function ended its goroutine"), handled: true}
			defer func() { decided <- v }()
			v = cs.consult(ctx, node, req)
		})
		select {
		case v := <-decided:
			if v.handled {
				return v.resp, v.err
			}
			return serve(), nil
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// consult shows a request to one function after another, until one handles it.
func (cs *controls) consult(ctx context.Context, node int32, req kmsg.Request) (v verdict) {
	now := &call{node: node, stopped: ctx.Done()}
	cs.enter(now)
	defer cs.leave()
	for _, c := range cs.matching(req.Key()) {
		if ctx.Err() != nil {
			return verdict{err: ctx.Err(), handled: true}
		}
		var gone bool // It may have gone while an earlier one slept.
		cs.inCall(func(*call) { now.control, gone = c, c.dropped })
		if gone {
			continue
		}
		v.resp, v.err, v.handled = c.fn(req)
		cs.inCall(func(*call) {
			c.dropped = c.dropped || v.handled && !c.kept
			cs.all = slices.DeleteFunc(cs.all, func(c *control) bool { return c.dropped })
		})
		if v.handled {
			break
		}
	}
	return v
}

// wait is called once the brokers have stopped.
func (cs *controls) wait() error {
	returned := make(chan struct{})
	go func() {
		defer close(returned)
		cs.running.Wait()
	}()
	select {
	case <-returned:
		return nil
	case <-time.After(controlExitTimeout):
		return errors.New("a control function is still running; let it wait in SleepControl, or for the test's context")
	}
}
