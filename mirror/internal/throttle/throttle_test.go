package throttle

import (
	"context"
	"math"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

const mb = 1_000_000

// A wire records when bytes arrived, for each flow.
type wire struct {
	*Limiter
	t     *testing.T
	began time.Time
	mu    sync.Mutex
	seen  []arrival
}

type arrival struct {
	flow  int
	at    time.Duration
	bytes int
}

// fetch runs a connection that always has data, in whole batches, until the test ends.
func (w *wire) fetch(ctx context.Context, id, weight, batchBytes int) {
	f := w.NewFlow()
	defer f.Close()
	for ctx.Err() == nil {
		allowed, _, spend := f.Wait(ctx, 10*mb, weight)
		time.Sleep(5 * time.Millisecond)
		bytes := max(1, allowed/batchBytes) * batchBytes
		w.mu.Lock()
		w.seen = append(w.seen, arrival{id, time.Since(w.began), bytes})
		w.mu.Unlock()
		if spend != nil {
			spend(bytes)
		}
	}
}

// rate is the bytes a second of one flow, or with -1 of all, from one moment up to another.
func (w *wire) rate(flow int, from, to time.Duration) float64 {
	w.mu.Lock()
	defer w.mu.Unlock()
	total := 0
	for _, a := range w.seen {
		if (flow < 0 || a.flow == flow) && a.at >= from && a.at < to {
			total += a.bytes
		}
	}
	return float64(total) / (to - from).Seconds()
}

func (w *wire) near(what string, got, want, tolerance float64) {
	w.t.Helper()
	if math.Abs(got-want) > tolerance*want {
		w.t.Errorf("%s: got %.0f, want %.0f", what, got, want)
	}
}

// play runs a flow of each weight beside script.
func play(t *testing.T, rate int64, batchBytes int, weights []int, script func(*wire)) {
	synctest.Test(t, func(t *testing.T) {
		w := &wire{Limiter: new(Limiter), t: t, began: time.Now()}
		w.SetRate(rate)
		ctx, stop := context.WithCancel(t.Context())
		var flows sync.WaitGroup
		for id, weight := range weights {
			flows.Go(func() { w.fetch(ctx, id, weight, batchBytes) })
		}
		script(w)
		stop()
		flows.Wait()
	})
}

func TestRateHoldsOverTimeAndInEverySecond(t *testing.T) {
	for _, rate := range []int64{mb, 10 * mb, 50 * mb} {
		for _, batchBytes := range []int{1000, 130_000, 900_000} {
			for _, weights := range [][]int{{1}, {1, 1, 1, 1, 1, 1}} {
				play(t, rate, batchBytes, weights, func(w *wire) {
					time.Sleep(31 * time.Second)
					w.near("20 s", w.rate(-1, 10*time.Second, 30*time.Second), float64(rate), 0.05)
					for from := time.Second; from < 29*time.Second; from += 20 * time.Millisecond {
						if got := w.rate(-1, from, from+time.Second); got > 2*float64(rate) {
							w.t.Fatalf("rate %d, batches of %d, %d flows: %.0f bytes in the second from %v", rate, batchBytes, len(weights), got, from)
						}
					}
				})
			}
		}
	}
}

func TestFlowsShareByWeight(t *testing.T) {
	play(t, mb, 100_000, []int{1, 3, 6}, func(w *wire) {
		time.Sleep(time.Minute)
		for flow, want := range []float64{0.1 * mb, 0.3 * mb, 0.6 * mb} {
			w.near("share", w.rate(flow, 0, time.Minute), want, 0.1)
		}
	})
}

func TestChangeTakesEffectWithinTwoSeconds(t *testing.T) {
	play(t, 50*mb, 10_000, []int{1, 1}, func(w *wire) {
		for i, rate := range []int64{mb, 10 * mb} {
			time.Sleep(10 * time.Second)
			w.SetRate(rate)
			time.Sleep(10 * time.Second)
			from := time.Duration(20*i+11) * time.Second
			w.near("the rate after a change", w.rate(-1, from, from+4*time.Second), float64(rate), 0.1)
		}
	})
}

func TestBatchAboveASecondsAllowanceGetsThroughAndLiftingEndsItsWait(t *testing.T) {
	play(t, 1000, 5*mb, []int{1}, func(w *wire) {
		time.Sleep(time.Minute)
		w.near("bytes", w.rate(-1, 0, time.Minute)*60, 5*mb, 0.001)
		w.SetRate(0)
		time.Sleep(time.Second)
		if w.rate(-1, time.Minute, time.Minute+time.Second) == 0 {
			w.t.Error("nothing moved after the limit was lifted")
		}
	})
}
