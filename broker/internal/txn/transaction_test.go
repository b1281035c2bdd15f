package txn

import (
	"errors"
	"math"
	"reflect"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
	"pgregory.net/rapid"

	"github.com/kmirror/kmirror/broker/coord"
)

var now = time.UnixMilli(1_000_000)

func idle(epoch int16) transaction {
	return transaction{producer: producer{1, epoch}, previous: nobody(), state: empty, timeoutMs: 1000, startedMs: -1}
}

func open(epoch int16) transaction {
	t, _ := idle(epoch).add(producer{1, epoch}, []partition{{"b", 0}, {"a", 1}, {"a", 0}}, now)
	return t
}

func ended(epoch int16, commit, raise bool) transaction {
	t, _ := open(epoch).end(producer{1, epoch}, commit, raise, -1, now)
	return t
}

func TestTransitions(t *testing.T) {
	const fresh, last = 2, math.MaxInt16 - 1
	type move func(transaction) (transaction, error)
	claim := func(id int64, epoch int16) move {
		return func(t transaction) (transaction, error) { return t.initialize(producer{id, epoch}, 1000, fresh, now) }
	}
	add := func(id int64, epoch int16) move {
		return func(t transaction) (transaction, error) {
			return t.add(producer{id, epoch}, []partition{{"c", 0}}, now)
		}
	}
	end := func(commit, raise bool) func(int16) move {
		return func(epoch int16) move {
			return func(t transaction) (transaction, error) { return t.end(producer{1, epoch}, commit, raise, fresh, now) }
		}
	}
	newcomer := claim(-1, -1)
	commit := end(true, false)
	abort := end(false, false)
	commit2 := end(true, true)
	abort2 := end(false, true)
	committed := ended(5, true, false).complete(now)
	committed2 := ended(5, true, true).complete(now)
	timedOut := open(5).abandon(now).complete(now)
	evicted, _ := newcomer(open(5))
	for name, tc := range map[string]struct {
		from  transaction
		move  move
		state kmsg.TransactionState
		owner producer
		err   error
	}{
		"a new id gets a new producer":          {unknown(), newcomer, empty, producer{fresh, 0}, nil},
		"a newcomer raises the epoch":           {idle(5), newcomer, empty, producer{1, 6}, nil},
		"and first aborts what is open":         {open(5), newcomer, prepareAbort, producer{1, 6}, kerr.ConcurrentTransactions},
		"whose producer cannot come back":       {evicted.complete(now), claim(1, 5), completeAbort, producer{1, 6}, kerr.ProducerFenced},
		"not even by aborting":                  {evicted.complete(now), abort2(5), completeAbort, producer{1, 6}, kerr.ProducerFenced},
		"one that timed out can":                {timedOut, claim(1, 5), empty, producer{1, 6}, nil},
		"also by aborting":                      {timedOut, abort2(5), completeAbort, producer{1, 6}, nil},
		"but cannot commit":                     {timedOut, commit(5), completeAbort, producer{1, 6}, kerr.ProducerFenced},
		"in either flow":                        {timedOut, commit2(5), completeAbort, producer{1, 6}, kerr.ProducerFenced},
		"the last epoch gives way to a new id":  {idle(last), claim(1, last), empty, producer{fresh, 0}, nil},
		"a stranger cannot add":                 {idle(5), add(9, 5), empty, producer{1, 5}, kerr.InvalidProducerIDMapping},
		"nor can an old epoch":                  {idle(5), add(1, 4), empty, producer{1, 5}, kerr.ProducerFenced},
		"adding waits for the markers":          {ended(5, true, false), add(1, 5), prepareCommit, producer{1, 5}, kerr.ConcurrentTransactions},
		"the older flow keeps the epoch":        {open(5), commit(5), prepareCommit, producer{1, 5}, nil},
		"and repeats its answer":                {committed, commit(5), completeCommit, producer{1, 5}, nil},
		"and never changes it":                  {committed, abort(5), completeCommit, producer{1, 5}, kerr.InvalidTxnState},
		"and cannot abort nothing":              {idle(5), abort(5), empty, producer{1, 5}, kerr.InvalidTxnState},
		"the newer flow raises the epoch":       {open(5), commit2(5), prepareCommit, producer{1, 6}, nil},
		"and knows a retry by the old one":      {committed2, commit2(5), completeCommit, producer{1, 6}, nil},
		"which cannot change its mind":          {committed2, abort2(5), completeCommit, producer{1, 6}, kerr.InvalidTxnState},
		"and aborts nothing":                    {committed2, abort2(6), prepareAbort, producer{1, 7}, nil},
		"but does not commit nothing":           {committed2, commit2(6), completeCommit, producer{1, 6}, kerr.InvalidTxnState},
		"its last epoch waits for the markers":  {open(last), commit2(last), prepareCommit, producer{1, last + 1}, kerr.ConcurrentTransactions},
		"and then gets a new id for its answer": {ended(last, true, true).complete(now), commit2(last), completeCommit, producer{fresh, 0}, nil},
	} {
		if got, err := tc.move(tc.from); got.state != tc.state || got.producer != tc.owner || !errors.Is(err, tc.err) {
			t.Errorf("%s: got %s, %v, %v; want %s, %v, %v", name, got.state, got.producer, err, tc.state, tc.owner, tc.err)
		}
	}
}

// Any producer that was ever given an epoch may send anything at any time.
func TestADecisionIsNeverRevised(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		txn := idle(rapid.SampledFrom([]int16{0, math.MaxInt16 - 3}).Draw(t, "epoch"))
		given := []producer{txn.producer}
		for freshID := range int64(60) {
			p := given[max(0, len(given)-1-rapid.IntRange(0, 2).Draw(t, "age"))]
			next := txn
			var err error
			op := rapid.IntRange(0, 6).Draw(t, "op")
			commit := rapid.Bool().Draw(t, "commit")
			switch {
			case op == 0:
				next, err = txn.initialize(rapid.SampledFrom([]producer{p, nobody()}).Draw(t, "claim"), 1000, freshID+2, now)
			case op <= 2:
				next, err = txn.end(p, commit, op == 2, freshID+2, now)
				if committing := next.state == prepareCommit || next.state == completeCommit; err == nil && commit != committing {
					t.Fatalf("end(commit=%v) succeeded, leaving %s", commit, next.state)
				}
			case op == 3 && txn.state == ongoing:
				next = txn.abandon(now)
			case op >= 5 && txn.ending():
				txn = txn.complete(now)
				continue
			default:
				next, err = txn.add(p, []partition{{"t", int32(op)}}, now)
			}
			if op <= 2 && err == nil {
				given = append(given, next.producer)
			}
			checkStep(t, txn, next, given[len(given)-1])
			txn = next
		}
	})
}

func checkStep(t *rapid.T, before, after transaction, latest producer) {
	_, parsed, err := parse(after.record("id"))
	switch {
	case err != nil || !reflect.DeepEqual(parsed, after):
		t.Fatalf("%+v was read back as %+v: %v", after, parsed, err)
	case before.ending() && !reflect.DeepEqual(before, after):
		t.Fatalf("%+v became %+v before its markers were written", before, after)
	case len(after.partitions) < len(before.partitions):
		t.Fatalf("%+v lost partitions that have no marker: %+v", before, after)
	case after.producer.id == before.producer.id && after.producer.epoch < before.producer.epoch || latest.epoch == math.MaxInt16:
		t.Fatalf("the producer went from %v to %v, and a client has %v", before.producer, after.producer, latest)
	}
}

func FuzzRecord(f *testing.F) {
	for _, r := range []coord.Record{open(1).record("id"), ended(1, true, true).record(""), tombstone("id")} {
		f.Add(r.Key, r.Value)
	}
	f.Fuzz(func(t *testing.T, key, value []byte) {
		_, _, err := parse(coord.Record{Key: key, Value: value})
		if text, ok := Describe(key, value); ok != (err == nil) || ok == (text == "") {
			t.Fatalf("parse: %v; Describe: %q, %v", err, text, ok)
		}
	})
}
