package consistency

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sort"
	"testing"

	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

var histories = flag.Int("histories", 8, "the number of seeds for each case of TestAFailoverKeepsItsGuarantee")

// An outcome is a standby after its failover.
type outcome struct {
	durable
	visible map[Partition][]entry
	ends    map[Partition]int64 // One past the last mirrored offset.
}

// failOver carries out the last plan that was stored before the source died.
func (s *standbySim) failOver(t *testing.T, died float64) outcome {
	d := s.history[sort.Search(len(s.history), func(i int) bool { return s.history[i].at > died })-1]
	o := outcome{durable: d, visible: map[Partition][]entry{}, ends: map[Partition]int64{}}
	o.offsets = maps.Clone(d.offsets)
	slowly := s.chance(0.3) // The source's brokers die one by one.
	for _, p := range dataLogs {
		last := died
		if slowly {
			last += s.between(0, 1000)
		}
		log := s.logs[p][:s.copyAt(p, last).end]
		plan := d.plans[p.Topic].Of(p.Index)
		o.ends[p] = int64(len(log))
		o.visible[p] = committedEntries(log)
		if !plan.Uncovered && !plan.Unproven {
			o.rollBack(t, p, log, plan)
		}
		for _, g := range plan.Offsets {
			o.offsets[OffsetKey{g.Group, p}] = g.Offset
		}
	}
	return o
}

func (o outcome) rollBack(t *testing.T, p Partition, log []entry, plan PartitionPlan) {
	scan := NewScan(plan)
	for _, e := range log[plan.From():] {
		scan.Note(e.Batch)
	}
	r := scan.Finish(int64(len(log)))
	if !r.Cuts() {
		return
	}
	if r.End != int64(len(log)) {
		t.Fatalf("%v: new batches begin at %d, and offsets up to %d have been used", p, r.End, len(log)-1)
	}
	kept := slices.Clone(log[:r.Offset])
	for _, c := range r.Commits {
		kept = append(kept, entry{Batch: batch.BuildMarker(batch.Marker{ProducerID: c.Producer, ProducerEpoch: c.Epoch, Commit: true}, 0)})
	}
	before := o.visible[p]
	o.visible[p] = committedEntries(kept)
	o.ends[p] = r.Offset
	if lost := int64(len(before) - len(o.visible[p])); lost != scan.Records {
		t.Fatalf("%v: %d records are rolled back, and the receipt says %d", p, lost, scan.Records)
	}
	for _, e := range before {
		first, undone := scan.Undone[e.ProducerID()]
		saved := e.BaseOffset() >= r.Offset || undone && e.BaseOffset() >= first
		isSame := func(v entry) bool { return &v.Batch[0] == &e.Batch[0] }
		if e.BaseOffset() >= plan.From() && !saved && !slices.ContainsFunc(o.visible[p], isSame) {
			t.Fatalf("%v: offset %d is dropped and not saved", p, e.BaseOffset())
		}
	}
}

// torn returns how G1 fails over some partitions, or "".
func (o outcome) torn(txns []*trueTransaction, partitions []Partition) string {
	seen := map[*trueTransaction]int{}
	for _, p := range partitions {
		for _, e := range o.visible[p] {
			seen[e.txn]++
		}
	}
	lostOne := map[int64]bool{}
	for _, txn := range txns {
		records := 0
		for _, p := range partitions {
			records += txn.records[p]
		}
		switch {
		case seen[txn] > 0 && (!txn.commit || seen[txn] != records):
			return fmt.Sprintf("%d of the %d records of a transaction of producer %d are visible", seen[txn], records, txn.producer)
		case seen[txn] > 0 && lostOne[txn.producer]:
			return fmt.Sprintf("producer %d keeps a transaction after one that is lost", txn.producer)
		case seen[txn] == 0 && txn.commit && records > 0:
			lostOne[txn.producer] = true
		}
	}
	return ""
}

// processed runs the applications to their end, and reports whether some input is then missing from their output, or there twice.
func (o outcome) processed() (skipped, repeated bool) {
	counts := map[int]int{}
	for _, e := range slices.Concat(o.visible[out0], o.visible[out1]) {
		counts[e.input]++
	}
	for _, task := range tasks {
		from := max(o.starts[task], min(o.offsets[taskKey(task)], o.ends[task]))
		for _, e := range o.visible[task] {
			if e.BaseOffset() >= from {
				counts[e.input]++
			}
		}
	}
	for _, e := range slices.Concat(o.visible[in0], o.visible[in1]) {
		skipped = skipped || counts[e.input] == 0
		repeated = repeated || counts[e.input] > 1
	}
	return skipped || min(o.offsets[copier], o.ends[in0]) > int64(len(o.visible[plain])), repeated
}

// check holds an outcome to what its plan claims, and returns that claim.
func (s *standbySim) check(t *testing.T, o outcome, died float64) string {
	var proven []Partition
	appCovered := true
	for _, p := range dataLogs {
		plan := o.plans[p.Topic].Of(p.Index)
		if !plan.Uncovered && !plan.Unproven {
			proven = append(proven, p)
		}
		if plan.Uncovered && p != bulk && p != led1 {
			appCovered = false
		}
	}
	if s.flow == flowV2 && len(o.summary.UnprovenProducers) > 0 {
		t.Fatalf("at %.0f: producers %v of transaction version 2 are unproven", died, o.summary.UnprovenProducers)
	}
	claim := o.summary.Guarantee()
	if how := o.torn(s.txns, proven); how != "" {
		t.Fatalf("at %.0f: %s", died, how)
	}
	if !appCovered {
		return mirrormsg.GuaranteeNone
	}
	skipped, repeated := o.processed()
	if skipped || repeated && claim == mirrormsg.GuaranteeExactlyOnce {
		t.Fatalf("at %.0f, with the guarantee %s: input is skipped: %t; repeated: %t", died, claim, skipped, repeated)
	}
	if s.longOpen && died-o.offsetsAt > 30_000 {
		t.Fatalf("at %.0f the groups still have their offsets of %.0f", died, o.offsetsAt)
	}
	return claim
}

func TestAFailoverKeepsItsGuarantee(t *testing.T) {
	for _, tc := range []struct {
		flow   flow
		grants grants
		// Of all failovers, at least the share often must have the guarantee usual.
		usual string
		often float64
	}{
		{flowV2, grants{}, mirrormsg.GuaranteeWholeTransactions, 0.8},
		{flowV2, grants{commits: true}, mirrormsg.GuaranteeExactlyOnce, 0.7},
		{flowOld, grants{}, mirrormsg.GuaranteeWholeTransactions, 0.1},
		{flowOld, grants{commits: true}, mirrormsg.GuaranteeExactlyOnce, 0.1},
		{flowOld, grants{commits: true, states: true}, mirrormsg.GuaranteeExactlyOnce, 0.7},
		{flowMixed, grants{commits: true}, mirrormsg.GuaranteeExactlyOnce, 0.1},
		{flowMixed, grants{commits: true, states: true}, mirrormsg.GuaranteeExactlyOnce, 0.7},
	} {
		t.Run(fmt.Sprintf("%s %+v", tc.flow, tc.grants), func(t *testing.T) {
			const deaths = 12
			claims := map[string]float64{}
			seed := 0
			defer func() { t.Logf("up to seed %d: %v", seed, claims) }()
			seeds := []int{14} // In this one a transaction that is otherwise whole has read what is dropped, which is rare.
			for n := range *histories {
				seeds = append(seeds, n)
			}
			for _, seed = range seeds {
				ends := 9000.0
				if seed%8 == 7 { // Long enough for a transaction that stays open.
					ends = 50_000
				}
				s := simulateStandby(simulateSource(rand.New(rand.NewPCG(uint64(seed), 0)), tc.flow, ends), tc.grants)
				for range deaths {
					died := s.between(3000, ends-1000)
					claims[s.check(t, s.failOver(t, died), died)]++
				}
			}
			if share := claims[tc.usual] / float64(len(seeds)*deaths); share < tc.often {
				t.Errorf("%.0f%% of the failovers have the guarantee %s", 100*share, tc.usual)
			}
		})
	}
}
