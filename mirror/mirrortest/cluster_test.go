package mirrortest_test

import (
	"fmt"
	"log/slog"
	"os"
	"runtime"
	"runtime/debug"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kfake"
	"go.uber.org/goleak"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/mirror/mirrortest"
)

func TestFailOverAndBack(t *testing.T) {
	t.Parallel()
	main := mirrortest.Start(t, mirrortest.Options{Topics: map[string]int32{"t": 1}, Dir: t.TempDir()})
	dr := mirrortest.Start(t, mirrortest.Options{Brokers: 3})
	write(t, main, "copied")
	dr.Mirror(t, "dr", main, "t")
	dr.AwaitCaughtUp(t)
	dr.CutLink(main)
	write(t, main, "never copied")
	main.Kill(t)
	dr.FailOver(t, "dr", "t")
	write(t, dr, "on dr")
	ok(t, kadm.NewClient(mirrortest.NewClient(t, dr)).CommitAllOffsets(t.Context(), "app",
		kadm.Offsets{"t": {0: {Topic: "t", At: 2, LeaderEpoch: -1}}}))

	main.Restart(t)
	equal(t, "cuts", len(main.FailBack(t, "back", dr, "t").Topics[0].Cuts), 1)
	equal(t, "the group's offset", must(kadm.NewClient(mirrortest.NewClient(t, main)).FetchOffsets(t.Context(), "app"))(t)["t"][0].At, 2)
	write(t, main, "home")
	dr.HealLinks()
	dr.Mirror(t, "dr", main, "t")
	dr.AwaitCaughtUp(t)
	holds(t, main, "copied", "on dr", "home")
	holds(t, dr, "copied", "on dr", "home")
}

func startPair(t *testing.T, o mirrortest.Options) (*kfake.Cluster, *mirrortest.Cluster) {
	source, dr := mirrortest.StartSource(t, kfake.SeedTopics(1, "t")), mirrortest.Start(t, o)
	dr.Mirror(t, "dr", source, "t")
	dr.AwaitCaughtUp(t)
	return source, dr
}

func TestCaughtUpIncludesTheLatestCommit(t *testing.T) {
	t.Parallel()
	source, dr := startPair(t, mirrortest.Options{})
	there, here := kadm.NewClient(clientOf(t, source)), kadm.NewClient(mirrortest.NewClient(t, dr))
	for offset := int64(1); offset < 4; offset++ {
		write(t, source, "v")
		ok(t, there.CommitAllOffsets(t.Context(), "app", kadm.Offsets{"t": {0: {Topic: "t", At: offset, LeaderEpoch: -1}}}))
		dr.AwaitCaughtUp(t, "t")
		equal(t, "the group's offset", must(here.FetchOffsets(t.Context(), "app"))(t)["t"][0].At, offset)
	}
}

func TestNothingCrossesABrokenLinkUntilItHeals(t *testing.T) {
	for name, fault := range map[string]func(*mirrortest.Cluster, mirrortest.Source){
		"cut":       (*mirrortest.Cluster).CutLink,
		"blackhole": (*mirrortest.Cluster).BlackholeLink,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			source, dr := startPair(t, mirrortest.Options{})
			fault(dr, source)
			write(t, source, "late")
			stale := dr.Await(t, func(p admin.Partition) bool { return p.RPO > 500*time.Millisecond })
			equal(t, "the copy's end", stale[0].DestinationOffset, 0)
			dr.HealLinks()
			dr.AwaitCaughtUp(t)
			holds(t, dr, "late")
		})
	}
}

// Only lower bounds are checked, which a busy machine cannot break.
func TestASlowLinkTakesItsTime(t *testing.T) {
	for name, speed := range map[string]mirrortest.Speed{"delay": {Delay: 600 * time.Millisecond}, "bandwidth": {BytesPerSecond: 200_000}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			source, dr := startPair(t, mirrortest.Options{})
			began := time.Now()
			dr.SlowLink(source, speed)
			for i := range int64(2) { // A fetch that was sent before may bring the first.
				write(t, source, strings.Repeat("x", 200_000))
				dr.Await(t, func(p admin.Partition) bool { return p.DestinationOffset == i+1 })
			}
			if took := time.Since(began); took < 600*time.Millisecond {
				t.Errorf("the copy took only %v", took)
			}
			dr.SlowLink(source, mirrortest.Speed{Delay: time.Hour})
			write(t, source, "v")
			dr.Await(t, func(p admin.Partition) bool { return p.RPO > 300*time.Millisecond })
			dr.Restart(t) // Neither this nor healing waits the hour out.
			dr.HealLinks()
			dr.AwaitCaughtUp(t)
		})
	}
}

// A failing test ends its goroutine at Fatalf, and keeps the message.
type failing struct {
	testing.TB
	message chan string
}

func (f failing) Fatalf(format string, args ...any) {
	f.message <- fmt.Sprintf(format, args...)
	runtime.Goexit()
}

func TestMistakesFailTheTestByName(t *testing.T) {
	source, c, closed := mirrortest.StartSource(t), mirrortest.Start(t, mirrortest.Options{}), mirrortest.Start(t, mirrortest.Options{})
	closed.Close()
	for want, mistake := range map[string]func(testing.TB){
		"has brokers [0]":  func(t testing.TB) { c.Kill(t, 1) },
		"is closed":        func(t testing.TB) { closed.Restart(t) },
		`matches "absent"`: func(t testing.TB) { c.Mirror(t, "dr", source, "absent") },
		"did you mean": func(t testing.TB) {
			mirrortest.Start(t, mirrortest.Options{Settings: map[string]string{"num.partition": "2"}})
		},
		`create topic "/"`: func(t testing.TB) { mirrortest.Start(t, mirrortest.Options{Topics: map[string]int32{"/": 1}}) },
	} {
		f := failing{t, make(chan string, 1)}
		var wg sync.WaitGroup
		wg.Go(func() { mistake(f) })
		wg.Wait()
		close(f.message)
		if got := <-f.message; !strings.Contains(got, want) {
			t.Errorf("the test failed with %q, want %q in it", got, want)
		}
	}
}

func TestFiftyClustersAtOnceLeakNothing(t *testing.T) {
	defer debug.SetGCPercent(debug.SetGCPercent(-1)) // A finalizer would hide a file that was left open.
	defer debug.SetMemoryLimit(debug.SetMemoryLimit(2 << 30))
	openFiles := func() int { return len(must(os.ReadDir("/dev/fd"))(t)) }
	run := func(clusters int) {
		var wg, started sync.WaitGroup
		started.Add(clusters)
		for i := range clusters {
			wg.Go(func() { // Not t.Parallel, which runs only as many as there are cores.
				t.Run(fmt.Sprint(i), func(t *testing.T) {
					arrive := sync.OnceFunc(started.Done)
					defer arrive()
					o := mirrortest.Options{Settings: map[string]string{"mirror.metadata.refresh.interval.ms": "1000", "replica.fetch.wait.max.ms": "500"}}
					if i%5 == 0 {
						o.Dir = t.TempDir()
					}
					source, dr := mirrortest.StartSource(t, kfake.SeedTopics(1, "t")), mirrortest.Start(t, o)
					write(t, source, "v")
					dr.Mirror(t, "dr", source, "t")
					holds(t, dr, "v")
					arrive()
					started.Wait()
				})
			})
		}
		wg.Wait()
	}
	run(1) // The runtime opens its poller once.
	files, goroutines := openFiles(), goleak.IgnoreCurrent()
	run(50)
	goleak.VerifyNone(t, goroutines)
	brokertest.Eventually(t, func() error {
		if now := openFiles(); now > files {
			return fmt.Errorf("%d files are open, and %d were before", now, files)
		}
		return nil
	})
}

// BenchmarkStart times Start alone: until every broker serves.
func BenchmarkStart(b *testing.B) {
	for _, tc := range []struct {
		name    string
		brokers int
		onDisk  bool
	}{{"memory", 1, false}, {"disk", 1, true}, {"three brokers", 3, false}} {
		b.Run(tc.name, func(b *testing.B) {
			for b.Loop() {
				o := mirrortest.Options{Brokers: tc.brokers, Logger: slog.New(slog.DiscardHandler)}
				if tc.onDisk {
					o.Dir = b.TempDir()
				}
				c := mirrortest.Start(b, o)
				b.StopTimer()
				c.Close()
				b.StartTimer()
			}
		})
	}
}
