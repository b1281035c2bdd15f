// Package txn coordinates transactions, and guards the partitions that they write to.
//
// A transactional id goes round Empty or Complete, Ongoing, Prepare, Complete. Two flows share that
// cycle. In the older one the client names each partition before writing to it, and keeps its epoch. In
// KIP-890's the leader adds the partition at the first write, and every end raises the epoch.
//
// Invariants:
//
//   - A Prepare record is the decision. No marker is sent before it is committed, and it is never revised.
//   - Complete is written only once every partition has committed its marker, or is deleted or read-only.
//   - A leader opens a transaction in a log only if the coordinator has that partition in the Ongoing
//     transaction, and no marker has passed since. So every open transaction gets its marker.
//   - No client is given the highest epoch, so an abort can always raise it.
package txn

import (
	"cmp"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

const (
	empty          = kmsg.TransactionStateEmpty
	ongoing        = kmsg.TransactionStateOngoing
	prepareCommit  = kmsg.TransactionStatePrepareCommit
	prepareAbort   = kmsg.TransactionStatePrepareAbort
	completeCommit = kmsg.TransactionStateCompleteCommit
	completeAbort  = kmsg.TransactionStateCompleteAbort
)

// errNeedID asks for a step to be taken again with a fresh producer id, which the core cannot fetch.
var errNeedID = errors.New("a new producer id is needed")

// A producer is one incarnation of a transactional id's owner.
type producer struct {
	id    int64
	epoch int16
}

func nobody() producer { return producer{-1, -1} }

type partition struct {
	Topic string
	Index int32
}

func comparePartitions(a, b partition) int {
	return cmp.Or(cmp.Compare(a.Topic, b.Topic), cmp.Compare(a.Index, b.Index))
}

// A transaction is all that is known of a transactional id. It is a value: a step returns the next one,
// which counts only once it has been written. A step can both change it and fail.
type transaction struct {
	producer producer
	// previous is the id and epoch before the last epoch bump, if the producer asked for that bump or a timeout caused it.
	// The producer may not know its new epoch, so a request with previous is not fenced. If another producer took over
	// the transactional id, previous is nobody.
	previous   producer
	state      kmsg.TransactionState
	partitions []partition // In order, and never changed in place.
	raised     bool        // The markers have a higher epoch than the data.
	timeoutMs  int32

	startedMs, updatedMs int64
}

// unknown stands for an id that has no record.
func unknown() transaction {
	return transaction{producer: nobody(), previous: nobody(), state: empty, startedMs: -1}
}

func (t transaction) exists() bool { return t.producer != nobody() }
func (t transaction) ending() bool { return t.state == prepareCommit || t.state == prepareAbort }

func (t transaction) has(p partition) bool {
	_, ok := slices.BinarySearchFunc(t.partitions, p, comparePartitions)
	return ok
}

func (t transaction) checkOwner(p producer) error {
	if !t.exists() || p.id != t.producer.id {
		return kerr.InvalidProducerIDMapping
	}
	if p.epoch != t.producer.epoch || p.epoch == math.MaxInt16 {
		return kerr.ProducerFenced
	}
	return nil
}

// initialize serves InitProducerId. If claim is nobody, a new producer takes over the transactional id; otherwise the
// producer in claim gets a new epoch. An open transaction is aborted first, and the caller must then ask again.
func (t transaction) initialize(claim producer, timeoutMs int32, freshID int64, now time.Time) (transaction, error) {
	retry := claim != nobody() && claim == t.previous
	switch {
	case t.exists() && claim != nobody() && claim != t.producer && !retry:
		return t, kerr.ProducerFenced
	case t.ending():
		return t, kerr.ConcurrentTransactions
	case t.state == ongoing:
		return t.prepare(false, true, claim, now), kerr.ConcurrentTransactions
	}
	next := transaction{producer: t.producer, previous: claim, state: empty, timeoutMs: timeoutMs, startedMs: -1, updatedMs: now.UnixMilli()}
	if !retry && next.producer.epoch < math.MaxInt16 {
		next.producer.epoch++
	}
	if !t.exists() || next.producer.epoch == math.MaxInt16 {
		if freshID < 0 {
			return t, errNeedID
		}
		next.producer = producer{freshID, 0}
	}
	return next, nil
}

// add puts partitions in the transaction, which begins if none is open.
func (t transaction) add(p producer, partitions []partition, now time.Time) (transaction, error) {
	if err := t.checkOwner(p); err != nil {
		return t, err
	}
	if t.ending() {
		return t, kerr.ConcurrentTransactions
	}
	if !slices.ContainsFunc(partitions, func(p partition) bool { return !t.has(p) }) {
		return t, nil
	}
	if t.state != ongoing {
		t.state = ongoing
		t.previous = nobody()
		t.startedMs = now.UnixMilli()
	}
	all := slices.Concat(t.partitions, partitions)
	slices.SortFunc(all, comparePartitions)
	t.partitions = slices.Compact(all)
	t.updatedMs = now.UnixMilli()
	return t, nil
}

// end commits or aborts. With raise, as in KIP-890, the producer must go on with the id and epoch in the result.
func (t transaction) end(p producer, commit, raise bool, freshID int64, now time.Time) (transaction, error) {
	retry := raise && p != nobody() && p == t.previous && t.state != empty
	if err := t.checkOwner(p); err != nil && !retry {
		return t, err
	}
	// With raise, the current epoch never refers to the transaction that was decided last.
	repeats := t.state != empty && (retry || !raise)
	switch {
	case t.state == ongoing:
	case retry && commit && t.state == completeAbort: // Most likely it timed out.
		return t, kerr.ProducerFenced
	case repeats && commit != (t.state == prepareCommit || t.state == completeCommit):
		return t, kerr.InvalidTxnState
	case t.ending():
		return t, kerr.ConcurrentTransactions
	case repeats && t.producer.epoch < math.MaxInt16:
		return t, nil
	case repeats && freshID < 0:
		return t, errNeedID
	case repeats:
		t.producer = producer{freshID, 0}
		t.updatedMs = now.UnixMilli()
		return t, nil
	case commit || !raise:
		return t, kerr.InvalidTxnState
	}
	// An abort is taken even with nothing open: the producer cannot know whether a write is still on its way.
	if !raise {
		return t.prepare(commit, false, nobody(), now), nil
	}
	if t = t.prepare(commit, true, p, now); t.producer.epoch == math.MaxInt16 {
		return t, kerr.ConcurrentTransactions // The retry gets a new id, once the old one's markers are written.
	}
	return t, nil
}

func (t transaction) prepare(commit, raise bool, previous producer, now time.Time) transaction {
	t.state = prepareAbort
	t.raised = raise
	t.previous = previous
	t.updatedMs = now.UnixMilli()
	if commit {
		t.state = prepareCommit
	}
	if raise {
		t.producer.epoch++
	}
	return t
}

// abandon aborts an ongoing transaction without its producer's request, and fences the producer until it asks for a new epoch.
func (t transaction) abandon(now time.Time) transaction {
	return t.prepare(false, true, t.producer, now)
}

// complete ends a transaction whose markers have all been written.
func (t transaction) complete(now time.Time) transaction {
	next := completeAbort
	if t.state == prepareCommit {
		next = completeCommit
	}
	t.state = next
	t.partitions = nil
	t.updatedMs = now.UnixMilli()
	return t
}

func (t transaction) timedOut(now time.Time) bool {
	return t.state == ongoing && now.UnixMilli()-t.startedMs > int64(t.timeoutMs)
}

func (t transaction) expired(idle time.Duration, now time.Time) bool {
	return t.state != ongoing && !t.ending() && now.UnixMilli()-t.updatedMs >= idle.Milliseconds()
}
