package budget

import (
	"testing"
	"testing/synctest"
)

func TestWorkNeverWaitsForRequests(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := New(100, 10)
		first, err := b.Request(t.Context(), 1000)
		if err != nil {
			t.Fatal(err)
		}
		admitted := false
		go func() {
			release, _ := b.Request(t.Context(), 1)
			admitted = true
			release()
		}()
		synctest.Wait()
		if admitted {
			t.Error("requests hold more than half of the budget")
		}
		work := b.Work(1000)
		if _, ok := b.TryWork(1); ok {
			t.Error("more than the budget is held")
		}
		work()
		first()
		synctest.Wait()
		if !admitted {
			t.Error("a request still waits")
		}
	})
}
