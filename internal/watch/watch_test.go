package watch

import "testing"

func closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func TestAChannelIsClosedByTheNextChangeOnly(t *testing.T) {
	var v Value[int]
	var s Signal
	for want := range 3 {
		got, replaced := v.Watch()
		changed := s.Changed()
		if got != want || closed(replaced) || closed(changed) {
			t.Fatalf("before change %d: the value is %d, and the channels are closed: %v, %v", want, got, closed(replaced), closed(changed))
		}
		v.Store(want + 1)
		s.Notify()
		if !closed(replaced) || !closed(changed) {
			t.Fatalf("after change %d the channels are closed: %v, %v", want, closed(replaced), closed(changed))
		}
	}
}
