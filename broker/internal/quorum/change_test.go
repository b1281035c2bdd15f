package quorum

import (
	"context"
	"flag"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/hashicorp/raft"

	"github.com/kmirror/kmirror/broker/metadata"
)

var voterSeeds = flag.Uint64("voter-seeds", 0, "how many more schedules TestVotersChangeUnderCrashesAndPartitions tries")

const fleetSize = 5

// A fleet is nodes in memory, of which the first has formed a cluster of one. It checks each thing that a leader does.
type fleet struct {
	t      *testing.T
	random *rand.Rand
	stores [fleetSize]*Store

	mu      sync.Mutex
	running [fleetSize]*Quorum
	side    [fleetSize]bool // Only nodes on the same side reach each other.
	links   []net.Conn
	// leaders holds who has sent entries in each term, and so has acted as the controller.
	leaders map[uint64]int32

	acknowledged int // Each commit raises a counter in the image by one. This is its last value that was acknowledged.
	changes      int
	history      []string
}

func (f *fleet) reach(from, to int32) *Quorum {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.side[from] != f.side[to] {
		return nil
	}
	return f.running[to]
}

func (f *fleet) start(id int32) {
	opts := Options{
		NodeID: id, Store: f.stores[id], ElectionTimeout: time.Second, Logger: slog.New(slog.DiscardHandler),
		Ask: func(_ context.Context, address string) (Standing, error) {
			return standingOf(f.reach(id, nodeID(raft.ServerID(address))))
		},
		Dial: func(_ context.Context, to Target) (net.Conn, error) {
			conn, err := pipeTo(f.reach(id, to.Node))
			f.mu.Lock()
			defer f.mu.Unlock()
			if err == nil {
				f.links = append(f.links, conn)
			}
			return conn, err
		},
	}
	for other := range int32(fleetSize) {
		if other != id {
			opts.Bootstrap = append(opts.Bootstrap, fmt.Sprint(other))
		}
	}
	if id == 0 && f.acknowledged == 0 {
		opts.Voters = map[int32]string{0: "0"}
		opts.Bootstrap = nil
	}
	q, err := Open(opts)
	must(f.t, err)
	q.raft.RegisterObserver(raft.NewObserver(nil, false, func(o *raft.Observation) bool {
		if o.Data == raft.Leader {
			f.noteLeader(id, o.Raft.CurrentTerm())
		}
		return false
	}))
	f.mu.Lock()
	defer f.mu.Unlock()
	f.running[id] = q
}

func (f *fleet) noteLeader(id int32, term uint64) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if other, known := f.leaders[term]; known && other != id {
		f.t.Errorf("nodes %d and %d both lead in term %d", other, id, term)
	}
	f.leaders[term] = id
}

func (f *fleet) stop(id int32) {
	f.mu.Lock()
	q := f.running[id]
	f.running[id] = nil
	f.mu.Unlock()
	if q != nil {
		must(f.t, q.Close())
		must(f.t, q.Err())
	}
}

func (f *fleet) split(side [fleetSize]bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.side = side
	for _, conn := range f.links {
		_ = conn.Close()
	}
	f.links = nil
}

func counterIn(image *metadata.Image) int { return len(image.Entries("s")) }

// act has every node that takes itself for the leader commit, and returns one that could. Two controllers would each
// miss the other's commit.
func (f *fleet) act() (leader *Quorum) {
	for _, q := range f.running {
		if q == nil || q.raft.State() != raft.Leader || q.Barrier() != nil {
			continue
		}
		image := q.Image()
		records := []metadata.Record{{Entry: &metadata.Entry{Space: "s", Key: fmt.Sprint(counterIn(image)), Value: []byte(q.raft.String())}}}
		for id := range int32(fleetSize) {
			b := &metadata.Broker{ID: id, State: metadata.Active, ControllerAddress: fmt.Sprint(id)}
			records = append(records, metadata.Record{Broker: b})
		}
		records = append(records, metadata.Record{Cluster: &metadata.Cluster{ClusterID: "c", Format: metadata.NewestFormat}})
		if _, err := q.Commit(image, records); err != nil {
			continue
		}
		if counterIn(image) < f.acknowledged {
			f.t.Fatalf("node %d committed on %d entries, and %d had been acknowledged", q.opts.NodeID, counterIn(image), f.acknowledged)
		}
		f.acknowledged = counterIn(image) + 1
		if q.Admit(q.Image()) == nil {
			leader = q
		}
	}
	return leader
}

// changeVoter begins to add or remove a voter. A fault may strike before that has ended.
func (f *fleet) changeVoter(q *Quorum, id int32, wg *sync.WaitGroup) {
	_, votes := q.logged()[id]
	wg.Go(func() {
		ctx, cancel := context.WithTimeout(f.t.Context(), 3*time.Second)
		defer cancel()
		b := q.Image().Brokers[id]
		if votes && q.RemoveVoter(id) == nil || !votes && q.AwaitFit(ctx, b) == nil && q.AddVoter(b) == nil {
			f.changes++
		}
	})
}

// mayWipe reports whether one more disk may be lost: all the others are sound, and the node is not the only voter anywhere.
// Nor is it one of two, if the latest of the other logs cannot show that they still are. That would take kmirror recover.
func (f *fleet) mayWipe(id int32) bool {
	var latest Standing
	for i, s := range f.stores {
		held := s.held.Load()
		this := Standing{LastTerm: held.lastTerm(), LastIndex: held.lastIndex(), Voters: votersOf(held.nodes()), Settled: held.settled()}
		if _, votes := this.Voters[int32(i)]; votes && int32(i) != id && this.ahead(latest) {
			latest = this
		}
		if held.values[recoveringKey] != nil || held.lastIndex() == 0 || onlyVoter(votersOf(held.nodes()), id) {
			return false
		}
	}
	_, votes := latest.Voters[id]
	return !votes || len(latest.Voters) > 2 || latest.Settled
}

func (f *fleet) strike() {
	id := f.random.Int32N(fleetSize)
	switch f.random.IntN(8) {
	case 0:
		f.stop(id)
	case 1:
		var side [fleetSize]bool
		for i := range side {
			side[i] = f.random.IntN(3) == 0
		}
		f.split(side)
	case 2:
		f.stop(id)
		if f.mayWipe(id) {
			f.stores[id] = NewMemoryStore()
		}
	case 3, 4:
		f.heal()
	}
}

func (f *fleet) heal() {
	f.split([fleetSize]bool{})
	for id, q := range f.running {
		if q == nil {
			f.start(int32(id))
		}
	}
}

// note keeps how each node stands, for when the test fails.
func (f *fleet) note() {
	var nodes []string
	for id, q := range f.running {
		if q != nil {
			s := q.Standing()
			nodes = append(nodes, fmt.Sprintf("%d: side %t %v term %d log %d/%d %v settled %t recovering %t",
				id, f.side[id], q.raft.State(), s.Term, s.LastTerm, s.LastIndex, q.Voters(), s.Settled, s.Recovering))
		}
	}
	f.history = append(f.history, strings.Join(nodes, " | "))
}

func (f *fleet) await(what string, done func() bool) {
	for deadline := time.Now().Add(5 * time.Minute); !done(); time.Sleep(200 * time.Millisecond) {
		if time.Now().After(deadline) {
			f.t.Fatalf("still waiting for %s", what)
		}
	}
}

func (f *fleet) run() {
	for id := range f.stores {
		f.stores[id] = NewMemoryStore()
	}
	defer func() {
		f.note()
		if f.t.Failed() {
			f.t.Log(strings.Join(f.history, "\n"))
		}
		for id := range int32(fleetSize) {
			f.stop(id)
		}
	}()
	f.heal()
	f.await("the first commit", func() bool { return f.act() != nil })
	for range 40 {
		f.note()
		var wg sync.WaitGroup
		if leader := f.act(); leader != nil {
			f.changeVoter(leader, f.random.Int32N(fleetSize), &wg)
		}
		time.Sleep(time.Duration(f.random.IntN(150)) * time.Millisecond)
		f.strike()
		wg.Wait()
		time.Sleep(time.Duration(f.random.IntN(1500)) * time.Millisecond)
	}
	f.heal()
	var leader *Quorum
	f.await("a last commit", func() bool {
		leader = f.act()
		return leader != nil
	})
	for _, q := range f.running {
		f.await("every node to agree", func() bool { return cmp.Equal(q.Image().Entries("s"), leader.Image().Entries("s")) })
	}
	f.t.Logf("%d changes of voters, %d commits, %d terms with a leader", f.changes, f.acknowledged, len(f.leaders))
}

func TestVotersChangeUnderCrashesAndPartitions(t *testing.T) {
	t.Parallel()
	seeds := []uint64{46, 120, 174} // These elect two leaders if a voter on an empty disk is too free with its vote.
	for seed := range *voterSeeds {
		seeds = append(seeds, seed)
	}
	for _, seed := range seeds {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				f := &fleet{t: t, random: rand.New(rand.NewPCG(seed, 20)), leaders: map[uint64]int32{}}
				f.run()
			})
		})
	}
}

func TestWhenANodeWithNoLogFormsACluster(t *testing.T) {
	static := Options{NodeID: 1, Voters: map[int32]string{1: "a", 2: "b", 3: "c"}}
	dynamic := Options{NodeID: 1, InBootstrap: "a", Bootstrap: []string{"b", "c"}}
	outsider := Options{NodeID: 4, Bootstrap: []string{"b", "c"}}
	single := Options{NodeID: 1, Voters: map[int32]string{1: "a"}}
	grown := Options{NodeID: 1, Voters: map[int32]string{1: "a"}, Bootstrap: []string{"b"}}
	empty := func(o Options, ids ...int32) map[string]Standing {
		answers := map[string]Standing{}
		for _, id := range ids {
			answers[string('a'+id-1)] = Standing{NodeID: id, Founders: o.founders()}
		}
		return answers
	}
	oneFormed := empty(static, 2)
	oneFormed["c"] = Standing{NodeID: 3, Formed: true, Founders: static.founders()}
	for name, tc := range map[string]struct {
		founding
		voters int
	}{
		"at once if all the first voters are empty":     {founding{static, empty(static, 2, 3), 0}, 3},
		"not at once with only a majority":              {founding{static, empty(static, 2), time.Second}, 0},
		"with a majority that has waited":               {founding{static, empty(static, 2), time.Hour}, 3},
		"never with a minority":                         {founding{static, nil, time.Hour}, 0},
		"never if one knows of a cluster":               {founding{static, oneFormed, time.Hour}, 0},
		"never with nodes that name other voters":       {founding{static, empty(single, 2, 3), time.Hour}, 0},
		"if all the bootstrap servers are empty":        {founding{dynamic, empty(dynamic, 2, 3), 0}, 3},
		"never with only most bootstrap servers":        {founding{dynamic, empty(dynamic, 2), time.Hour}, 0},
		"never if it is not a bootstrap server":         {founding{outsider, empty(outsider, 2, 3), time.Hour}, 0},
		"not alone before others could have called":     {founding{single, nil, time.Second}, 0},
		"alone once nobody has called":                  {founding{single, nil, time.Hour}, 1},
		"never alone if a bootstrap server is not seen": {founding{grown, nil, time.Hour}, 0},
	} {
		tc.ElectionTimeout = time.Second
		tc.Patience = 9 * time.Second
		if got := tc.firstVoters(); len(got) != tc.voters {
			t.Errorf("%s: the first voters are %v, want %d", name, got, tc.voters)
		}
	}
}
