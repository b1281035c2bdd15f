// Package watch lets goroutines wait for something to change.
package watch

import "sync/atomic"

// A Signal gives out a channel that is closed at the next change. It has no lock of its own: the lock of whatever
// changes guards it too. The zero value is ready to use, and allocates nothing until someone waits.
type Signal struct{ changed chan struct{} }

// Changed returns a channel that the next Notify closes.
func (s *Signal) Changed() <-chan struct{} {
	if s.changed == nil {
		s.changed = make(chan struct{})
	}
	return s.changed
}

// Notify wakes everyone who waits.
func (s *Signal) Notify() {
	if s.changed != nil {
		close(s.changed)
		s.changed = nil
	}
}

// A Value is a value, and a channel that is closed when it is replaced. It is safe for concurrent use. The zero Value
// holds the zero T.
type Value[T any] struct {
	current atomic.Pointer[version[T]]
}

type version[T any] struct {
	value    T
	replaced chan struct{}
}

// Load returns the value. It takes no lock.
func (v *Value[T]) Load() T {
	value, _ := v.Watch()
	return value
}

// Watch returns the value, and a channel that the next Store closes.
func (v *Value[T]) Watch() (T, <-chan struct{}) {
	if v.current.Load() == nil {
		v.current.CompareAndSwap(nil, &version[T]{replaced: make(chan struct{})})
	}
	current := v.current.Load()
	return current.value, current.replaced
}

// Store replaces the value, even with an equal one.
func (v *Value[T]) Store(value T) {
	if old := v.current.Swap(&version[T]{value, make(chan struct{})}); old != nil {
		close(old.replaced)
	}
}
