package txn

import "sync"

// A gate orders one producer's writes and markers in one partition.
type gate struct {
	sync.Mutex
	markers int // How many markers have gone through since the gate was made. Guarded by the Mutex.
	users   int // The gate is removed when this falls to 0. Guarded by gates.mu.
}

type gateKey struct {
	partition
	producerID int64
}

// gates holds a gate only while someone uses it.
type gates struct {
	mu    sync.Mutex
	inUse map[gateKey]*gate
}

func (gs *gates) use(key gateKey) (g *gate, done func()) {
	gs.mu.Lock()
	defer gs.mu.Unlock()
	if gs.inUse == nil {
		gs.inUse = map[gateKey]*gate{}
	}
	if g = gs.inUse[key]; g == nil {
		g = new(gate)
		gs.inUse[key] = g
	}
	g.users++
	return g, func() {
		gs.mu.Lock()
		defer gs.mu.Unlock()
		g.users--
		if g.users == 0 {
			delete(gs.inUse, key)
		}
	}
}
