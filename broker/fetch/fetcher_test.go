package fetch

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"
	"go.uber.org/goleak"
	"golang.org/x/sync/semaphore"

	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/batch"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// rig is one kfake broker with the topic "t".
type rig struct {
	*kfake.Cluster
	t        *testing.T
	producer *kgo.Client
	dials    atomic.Int32
}

func newRig(t *testing.T, partitions int32, opts ...kfake.Opt) *rig {
	t.Parallel()
	r := &rig{t: t, Cluster: kfake.MustCluster(append(opts, kfake.NumBrokers(1), kfake.SeedTopics(partitions, "t"))...)}
	t.Cleanup(r.Close)
	var err error
	r.producer, err = kgo.NewClient(kgo.SeedBrokers(r.ListenAddrs()...),
		kgo.RecordPartitioner(kgo.ManualPartitioner()), kgo.ProducerLinger(0))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(r.producer.Close)
	return r
}

func (r *rig) fetcher(cfg Config) *Fetcher {
	cfg.Dial = func(ctx context.Context) (*protocol.Conn, error) {
		r.dials.Add(1)
		return protocol.Dial(ctx, r.ListenAddrs()[0], protocol.ConnOptions{})
	}
	f := New(cfg)
	r.t.Cleanup(f.Close)
	return f
}

func (r *rig) partition(i int32) Partition { return Partition{"t", r.TopicInfo("t").TopicID, i} }

// produce writes n batches of one record.
func (r *rig) produce(partition int32, n int) {
	for range n {
		record := &kgo.Record{Topic: "t", Partition: partition, Value: []byte("v")}
		if err := r.producer.ProduceSync(r.t.Context(), record).FirstErr(); err != nil {
			r.t.Fatal(err)
		}
	}
}

// onFetch shows fn every fetch request. A non-nil response replaces kfake's.
func (r *rig) onFetch(fn func(*kmsg.FetchRequest) (kmsg.Response, error)) {
	r.ControlKey(kmsg.Fetch.Int16(), func(req kmsg.Request) (kmsg.Response, error, bool) {
		r.KeepControl()
		resp, err := fn(req.(*kmsg.FetchRequest))
		return resp, err, resp != nil || err != nil
	})
}

func (r *rig) await(what string, done func() bool) {
	r.t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !done(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			r.t.Fatalf("timed out waiting for %s", what)
		}
	}
}

func at(offset int64) Position {
	return Position{Offset: offset, CurrentLeaderEpoch: -1, LastFetchedEpoch: -1}
}

// sink keeps the base offsets and errors that its handler was given.
type sink struct {
	mu      sync.Mutex
	offsets []int64
	errs    []error
	answers atomic.Int32
}

func (s *sink) handle(r Result) Next {
	s.mu.Lock()
	defer s.mu.Unlock()
	for b := range batch.All(r.Batches) {
		s.offsets = append(s.offsets, b.BaseOffset())
	}
	if r.Err != nil {
		s.errs = append(s.errs, r.Err)
	}
	s.answers.Add(1)
	return Next{Position: r.Position}
}

func (s *sink) holds(want ...int64) func() bool {
	return func() bool {
		s.mu.Lock()
		defer s.mu.Unlock()
		return slices.Equal(s.offsets, want)
	}
}

func (s *sink) failedWith(want error) func() bool {
	return func() bool {
		s.mu.Lock()
		defer s.mu.Unlock()
		return len(s.errs) > 0 && errors.Is(s.errs[0], want)
	}
}

func TestEveryVersionDeliversEachBatchOnceAndInOrder(t *testing.T) {
	for _, version := range []int16{4, 7, 10, 12, 13, 18} {
		t.Run(fmt.Sprint("v", version), func(t *testing.T) {
			versions := kversion.Stable()
			versions.SetMaxKeyVersion(kmsg.Fetch.Int16(), version)
			r := newRig(t, 3, kfake.MaxVersions(versions))
			f := r.fetcher(Config{Limits: Limits{MaxBytes: 100, MaxWait: 20 * time.Millisecond}})
			var sinks [3]sink
			for i := range int32(3) {
				r.produce(i, 3)
				f.Add(r.partition(i), at(1), sinks[i].handle)
				r.produce(i, 2)
			}
			for i := range sinks {
				r.await("offsets 1 to 4", sinks[i].holds(1, 2, 3, 4))
			}
		})
	}
}

func TestAddEndsALongPollAndThousandsNeedFewConnections(t *testing.T) {
	r := newRig(t, 2000)
	var polling atomic.Bool
	var largest atomic.Int32
	r.onFetch(func(req *kmsg.FetchRequest) (kmsg.Response, error) {
		polling.Store(req.MaxWaitMillis == 3_600_000)
		for _, topic := range req.Topics {
			largest.Store(max(largest.Load(), int32(len(topic.Partitions))))
		}
		return nil, nil
	})
	f := r.fetcher(Config{Limits: Limits{MaxWait: time.Hour}})
	sinks := make([]sink, 2000)
	p := r.partition(0)
	f.Add(p, at(0), sinks[0].handle)
	r.await("a long poll", polling.Load)
	for p.Index = 1; p.Index < 2000; p.Index++ {
		f.Add(p, at(0), sinks[p.Index].handle)
	}
	for i := range sinks {
		r.await("a first answer", func() bool { return sinks[i].answers.Load() > 0 })
	}
	if n := r.dials.Load(); n > 5 {
		t.Errorf("%d connections for 2000 Adds", n)
	}
	largest.Store(0)
	r.produce(7, 2)
	r.await("new records", sinks[7].holds(0, 1))
	if n := largest.Load(); n != 1 {
		t.Errorf("one partition changed, and a request named %d", n)
	}
}

func TestRemoveWaitsForTheHandlerAndIsFinal(t *testing.T) {
	r := newRig(t, 2)
	f := r.fetcher(Config{})
	var calls atomic.Int32
	var finished atomic.Bool
	release := make(chan struct{})
	f.Add(r.partition(0), at(0), func(res Result) Next {
		calls.Add(1)
		<-release
		finished.Store(true)
		return Next{Position: res.Position}
	})
	r.await("the handler", func() bool { return calls.Load() == 1 })
	time.AfterFunc(20*time.Millisecond, func() { close(release) })
	f.Remove(r.partition(0))
	if !finished.Load() {
		t.Error("Remove returned while the handler ran")
	}
	var other sink
	f.Add(r.partition(1), at(0), other.handle)
	r.produce(0, 1)
	r.produce(1, 1)
	r.await("the other partition", other.holds(0))
	if calls.Load() != 1 {
		t.Error("the handler ran after Remove")
	}
}

func TestRewindVoidsTheOverlappedAnswer(t *testing.T) {
	r := newRig(t, 1)
	r.produce(0, 4)
	var s sink
	rewound := false
	r.fetcher(Config{Limits: Limits{MaxBytes: 1}}).Add(r.partition(0), at(0), func(res Result) Next {
		next := s.handle(res)
		if res.Position.Offset == 2 && !rewound {
			rewound = true
			next.Position.Offset = 0
		}
		return next
	})
	r.await("a clean replay", s.holds(0, 1, 0, 1, 2, 3))
}

func TestTroubleInOnePartitionLeavesTheOthersAlone(t *testing.T) {
	r := newRig(t, 2)
	f := r.fetcher(Config{Limits: Limits{Backoff: 40 * time.Millisecond}})
	var ahead, healthy sink
	f.Add(r.partition(0), at(2), ahead.handle)
	f.Add(r.partition(1), at(0), healthy.handle)
	r.await("the error", ahead.failedWith(kerr.OffsetOutOfRange))
	r.produce(1, 2)
	r.await("the healthy partition", healthy.holds(0, 1))
	r.produce(0, 3)
	r.await("recovery", ahead.holds(2))
}

func TestBrokenConnectionAndLostSessionLoseNothing(t *testing.T) {
	r := newRig(t, 1)
	fetches := 0
	r.onFetch(func(req *kmsg.FetchRequest) (kmsg.Response, error) {
		fetches++
		switch fetches {
		case 2:
			return nil, errors.New("hang up")
		case 4:
			return &kmsg.FetchResponse{Version: req.Version, ErrorCode: kerr.FetchSessionIDNotFound.Code}, nil
		}
		return nil, nil
	})
	r.produce(0, 5)
	var downs atomic.Int32
	var s sink
	r.fetcher(Config{Limits: Limits{MaxBytes: 1}, Down: func(error) { downs.Add(1) }}).Add(r.partition(0), at(0), s.handle)
	r.await("all five", s.holds(0, 1, 2, 3, 4))
	if downs.Load() != 1 {
		t.Errorf("Down was called %d times, want 1", downs.Load())
	}
}

func TestUnusedConnectionIsClosedBeforeTheBrokerClosesIt(t *testing.T) {
	r := newRig(t, 1)
	r.produce(0, 1)
	var outages atomic.Int32
	f := r.fetcher(Config{Limits: Limits{Timeout: 200 * time.Millisecond}, Down: func(error) { outages.Add(1) }})
	f.Add(r.partition(0), at(0), func(Result) Next { return Next{Position: at(0), Backoff: true} })
	r.await("a new connection that no outage explains", func() bool { return r.dials.Load() > 1+outages.Load() })
}

func TestThrottleTimeIsObeyed(t *testing.T) {
	r := newRig(t, 1)
	times := make(chan time.Time, 2)
	r.onFetch(func(req *kmsg.FetchRequest) (kmsg.Response, error) {
		select {
		case times <- time.Now():
		default:
		}
		return &kmsg.FetchResponse{Version: req.Version, ThrottleMillis: 100}, nil
	})
	r.fetcher(Config{}).Add(r.partition(0), at(0), new(sink).handle)
	if first, second := <-times, <-times; second.Sub(first) < 100*time.Millisecond {
		t.Errorf("asked again after %v", second.Sub(first))
	}
}

func TestReplicaSendsWhatItsHandlerReturnedAndNothingBefore(t *testing.T) {
	r := newRig(t, 1)
	p := r.partition(0)
	requests := make(chan *kmsg.FetchRequest, 2)
	r.onFetch(func(req *kmsg.FetchRequest) (kmsg.Response, error) {
		select {
		case requests <- req:
		default:
		}
		rp := kmsg.NewFetchResponseTopicPartition()
		rp.DivergingEpoch.Epoch = 2
		rp.DivergingEpoch.EndOffset = 0
		return &kmsg.FetchResponse{Version: req.Version, Topics: []kmsg.FetchResponseTopic{
			{TopicID: p.TopicID, Partitions: []kmsg.FetchResponseTopicPartition{rp}},
		}}, nil
	})
	f := r.fetcher(Config{Replica: &Replica{ID: 3, ClusterID: "c", BrokerEpoch: func() int64 { return 9 }}})
	f.Add(p, at(50), func(res Result) Next {
		return Next{Position: Position{res.Diverging.EndOffset, 5, res.Diverging.Epoch, 1}}
	})
	<-requests
	req := <-requests
	rp := req.Topics[0].Partitions[0]
	got := Position{rp.FetchOffset, rp.CurrentLeaderEpoch, rp.LastFetchedEpoch, rp.LogStartOffset}
	if want := (Position{0, 5, 2, 1}); got != want {
		t.Errorf("second request is at %+v, want %+v", got, want)
	}
	if req.ReplicaState.ID != 3 || req.ReplicaState.Epoch != 9 || *req.ClusterID != "c" {
		t.Errorf("request is from %+v of %q", req.ReplicaState, *req.ClusterID)
	}
}

func TestSparesAreDialedAheadOnlyForALargeBacklogOnAFarLink(t *testing.T) {
	for name, tc := range map[string]struct {
		roundTrip time.Duration
		offsets   int64
		want      int
	}{
		"far and large": {farRoundTrip, 1e6, 8},
		"far and small": {farRoundTrip, 1000, 0},
		"near":          {farRoundTrip / 2, 1e6, 0},
	} {
		t.Run(name, func(t *testing.T) {
			f := New(Config{
				Spare: &Spare{Connections: semaphore.NewWeighted(8)},
				Dial: func(ctx context.Context) (*protocol.Conn, error) {
					<-ctx.Done()
					return nil, ctx.Err()
				},
			})
			defer f.Close()
			f.mu.Lock()
			f.plan.roundTrip = tc.roundTrip
			f.mu.Unlock()
			f.Expect(tc.offsets)
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			f.dialAhead(ctx)
			f.mu.Lock()
			defer f.mu.Unlock()
			if f.pool.dialing != tc.want {
				t.Errorf("%d connections are being opened, want %d", f.pool.dialing, tc.want)
			}
		})
	}
}
