package gather

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func TestCallsThatWaitGoTogetherAndKeysDoNotWaitForEachOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var sizes []int
		g := New(func(ctx context.Context, key string, ins []int) ([]int, error) {
			if key == "stuck" {
				<-ctx.Done()
				return nil, ctx.Err()
			}
			sizes = append(sizes, len(ins))
			time.Sleep(time.Second)
			return ins, nil
		})
		defer g.Close()
		go func() { _, _ = g.Do(t.Context(), "stuck", 0) }()
		for i := range 100 {
			go func() {
				if got, err := g.Do(t.Context(), "k", i); got != i || err != nil {
					t.Errorf("call %d got %d, %v", i, got, err)
				}
			}()
			synctest.Wait()
		}
		time.Sleep(time.Minute)
		synctest.Wait()
		if want := []int{1, 99}; !slices.Equal(sizes, want) {
			t.Errorf("requests held %v calls, want %v", sizes, want)
		}
	})
}
