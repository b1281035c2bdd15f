package quorum

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/hashicorp/raft"
)

func startTrio(t *testing.T) *trio {
	t.Parallel()
	c := &trio{t: t}
	for id := range int32(3) {
		c.start(id)
	}
	c.put("first", []byte("first"))
	c.awaitEverywhere("first")
	return c
}

func (c *trio) leader() (leader int32) {
	c.await("a leader", func() bool {
		for leader = range 3 {
			if q := c.get(leader); q != nil && q.raft.State() == raft.Leader {
				return true
			}
		}
		return false
	})
	return leader
}

// awaitEverywhere waits until every running node is a full member, and has keys that are their own values.
func (c *trio) awaitEverywhere(keys ...string) {
	c.t.Helper()
	for id := range int32(3) {
		for _, key := range keys {
			c.await(fmt.Sprintf("%s on node %d", key, id), func() bool {
				q := c.get(id)
				return q == nil || !q.Recovering() && string(q.Image().Entries("s")[key]) == key
			})
		}
	}
}

// damage flips a bit in each copy of a text in a node's raft.db, and returns the file as it is then.
func (c *trio) damage(id int32, text string) []byte {
	path := filepath.Join(c.dirs[id], dbName)
	data, err := os.ReadFile(path)
	must(c.t, err)
	flipped := []byte(text)
	flipped[0] ^= 1
	data = bytes.ReplaceAll(data, []byte(text), flipped)
	must(c.t, os.WriteFile(path, data, 0o600))
	return data
}

func TestDamagedVoterKeepsItsCopyAndRecovers(t *testing.T) {
	c := startTrio(t)
	for _, fromLeader := range []int32{0, 1} {
		id := (c.leader() + fromLeader) % 3
		c.stop(id)
		damaged := c.damage(id, "first")
		c.start(id)
		c.awaitEverywhere("first")
		kept, err := filepath.Glob(filepath.Join(c.dirs[id], asidePrefix+"*", dbName))
		must(t, err)
		isKept := false
		for _, path := range kept {
			data, _ := os.ReadFile(path)
			isKept = isKept || bytes.Equal(data, damaged)
		}
		if !isKept {
			t.Errorf("the damaged file is not among %v", kept)
		}
	}
}

func TestDamagedVoterElectsNoLeaderThatLacksCommittedEntries(t *testing.T) {
	c := startTrio(t)
	c.stop(2)
	c.put("precious", []byte("precious"))
	c.stop(0)
	c.stop(1)
	c.damage(0, "precious")
	c.start(2)
	for range 2 { // The second start finds a store that is sound, and empty.
		c.stop(0)
		c.start(0)
		for end := time.Now().Add(time.Second); time.Now().Before(end); time.Sleep(5 * time.Millisecond) {
			if leader := c.get(2).Term().Leader; leader >= 0 {
				t.Fatalf("node %d was elected without the entry", leader)
			}
		}
	}
	c.start(1)
	c.awaitEverywhere("precious")
	c.stop(1)
	c.put("last", []byte("last")) // This takes the vote of the node that has recovered.
	c.awaitEverywhere("precious", "last")
}

func TestVoterWhoseStoreIsGoneRecovers(t *testing.T) {
	c := startTrio(t)
	for id := range int32(3) {
		c.stop(id)
	}
	must(t, os.RemoveAll(c.dirs[0]))
	c.cluster = "known"
	c.start(0)
	if !c.get(0).Recovering() {
		t.Error("it passes for a new node")
	}
	c.start(1)
	c.start(2)
	c.awaitEverywhere("first")
}

func TestRecoveringVoterRefusesDeposedLeaders(t *testing.T) {
	r := &recovery{}
	r.active.Store(true)
	admits := func(command any) bool {
		return r.admits(raft.RPC{Command: command, RespChan: make(chan raft.RPCResponse, 1)})
	}
	if admits(&raft.AppendEntriesRequest{Term: 9}) {
		t.Error("entries were taken before the floor was known")
	}
	r.floor.Store(5)
	if admits(&raft.RequestVoteRequest{Term: 6}) {
		t.Error("a vote may be given")
	}
	if admits(&raft.AppendEntriesRequest{Term: 4}) || !admits(&raft.AppendEntriesRequest{Term: 5}) {
		t.Error("only entries of term 5 or later may be taken")
	}
}

func TestQuorumOutlivesFlippedBits(t *testing.T) {
	c := startTrio(t)
	c.put("large", make([]byte, minSnapshotBytes)) // So that there is a snapshot to damage.
	keys := []string{"first"}
	for seed := range uint64(16) {
		id := (c.leader() + int32(seed%2)) % 3
		running := seed%4 < 2
		if !running {
			c.stop(id)
		}
		c.await("a snapshot", func() bool { return !running || c.get(id).opts.Store.held.Load().snapshot != nil })
		path, bit := randomBit(t, rand.New(rand.NewPCG(seed, 4)), c.dirs[id])
		flipBit(t, path, bit)
		if !running {
			c.start(id)
		}
		key := fmt.Sprint("seed ", seed)
		keys = append(keys, key)
		c.put(key, []byte(key))
		c.awaitEverywhere(keys...)
		q := c.get(id)
		must(t, errors.Join(q.Scrub(), q.Err()))
	}
}
