package cli

import "testing"

func TestTheLargerTheHeapTheSmallerItsShareOfGarbage(t *testing.T) {
	for live, want := range map[uint64]int{0: 400, 2 << 20: 400, 16 << 20: 100, 32 << 20: 100, 160 << 20: 50, 400 << 20: 40} {
		if got := gcPercent(live); got != want {
			t.Errorf("with %d MiB live: got %d%%, want %d%%", live>>20, got, want)
		}
	}
}
