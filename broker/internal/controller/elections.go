package controller

import (
	"cmp"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/internal/replication"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

// needsLeader reports whether p has no leader whose log works.
func needsLeader(p metadata.Partition) bool {
	return p.Leader == metadata.NoLeader || slices.Contains(p.Offline, p.Leader)
}

// chooseLeader gives p a leader that is known to be whole, or none.
func (d *decision) chooseLeader(p *metadata.Partition) {
	if next := d.successor(*p); next != metadata.NoLeader {
		if !d.isEligible(*p, p.Leader) || !slices.Contains(p.ISR, p.Leader) {
			p.Leader = next
		}
		for _, id := range p.Offline { // One that stayed as the last member is no longer needed.
			d.leave(p, id)
			d.distrust(p, id)
		}
		return
	}
	// With no successor, a member that is stopping or whose log has failed leads: it serves what it can.
	if d.image.Brokers[p.Leader].Serving() && slices.Contains(p.ISR, p.Leader) {
		return
	}
	p.Leader = metadata.NoLeader
	for _, id := range p.Replicas {
		if d.active(id) && slices.Contains(p.ISR, id) {
			p.Leader = id
			return
		}
	}
	for _, id := range p.Replicas {
		if d.isEligible(*p, id) && slices.Contains(p.ELR, id) {
			d.install(p, []int32{id}, true)
			return
		}
	}
}

// fallBack gives p, if it has no leader, one that may still have the log which the last leader replaced.
func (d *decision) fallBack(t *metadata.Topic, index int32, p *metadata.Partition) {
	i := slices.IndexFunc(p.Fallback, func(id int32) bool { return slices.Contains(p.Replicas, id) && d.isEligible(*p, id) })
	if p.Leader != metadata.NoLeader || i < 0 {
		return
	}
	d.install(p, []int32{p.Fallback[i]}, false)
	d.risk(t, index, "its leader was lost before the others had its new log, and broker %d leads with the old one", p.Leader)
}

// install makes isr the ISR, and its first member the leader. Unless that one is known to be whole, the log may
// take another course from here on, so no earlier candidate leads again without a comparison.
func (d *decision) install(p *metadata.Partition, isr []int32, whole bool) {
	earlier := slices.Concat(p.ISR, p.ELR)
	p.Leader = isr[0]
	p.ISR = isr
	if !d.keepsEligible() {
		return
	}
	p.ELR = outsideISR(*p, earlier)
	p.LastKnownELR = outsideISR(*p, p.LastKnownELR)
	for _, id := range p.ELR {
		if !whole || slices.Contains(p.Offline, id) {
			d.distrust(p, id)
		}
	}
}

// current returns the reports that come from running replicas of p, in order of preference for leadership.
func (d *decision) current(p metadata.Partition, logs []metadata.LogReport) []metadata.LogReport {
	var kept []metadata.LogReport
	for _, id := range p.Replicas {
		i := slices.IndexFunc(logs, func(r metadata.LogReport) bool { return r.Broker == id })
		if i >= 0 && d.active(id) && d.image.Brokers[id].Epoch == logs[i].BrokerEpoch && len(logs[i].Epochs) > 0 {
			kept = append(kept, logs[i])
		}
	}
	return kept
}

func matching(logs []metadata.LogReport, keep func(metadata.LogReport) bool) []metadata.LogReport {
	return slices.DeleteFunc(slices.Clone(logs), func(r metadata.LogReport) bool { return !keep(r) })
}

func readable(r metadata.LogReport) bool { return !r.Unreadable }

// compareLogs orders logs by last epoch, then by end, and puts a sound one above a damaged one.
func compareLogs(a, b metadata.LogReport) int {
	order := cmp.Or(cmp.Compare(a.Last().Epoch, b.Last().Epoch), cmp.Compare(a.Last().End, b.Last().End))
	switch {
	case order != 0 || a.Damaged == b.Damaged:
		return order
	case a.Damaged:
		return -1
	}
	return 1
}

// bestLog picks from logs, which are readable and not empty. Any other replica outranks the candidates only by holding
// all that the best of them does: its last epoch may be that of a leader whose records were never committed.
func bestLog(p metadata.Partition, logs []metadata.LogReport) metadata.LogReport {
	candidates := matching(logs, func(r metadata.LogReport) bool { return slices.Contains(p.Candidates(), r.Broker) })
	if len(candidates) > 0 {
		best := slices.MaxFunc(candidates, compareLogs)
		logs = matching(logs, func(r metadata.LogReport) bool { return replication.Holds(r, best.Last()) })
	}
	return slices.MaxFunc(logs, compareLogs)
}

// installBest elects the best of logs. The sound replicas that hold just the same are in sync with it.
func (d *decision) installBest(p *metadata.Partition, logs []metadata.LogReport, whole bool) {
	best := bestLog(*p, logs)
	isr := []int32{best.Broker}
	for _, r := range logs {
		if r.Broker != best.Broker && r.Last() == best.Last() && !r.Damaged && d.isEligible(*p, r.Broker) {
			isr = append(isr, r.Broker)
		}
	}
	d.install(p, isr, whole)
	d.chooseLeader(p)
}

// electByLogs elects a leader where no running replica is known to be whole. docs/cluster.md says what that risks.
func (d *decision) electByLogs(c *metadata.ElectByLogs) error {
	t, p, err := d.partitionForLeader(c.Leadership)
	if err != nil {
		return err
	}
	if !needsLeader(p) {
		return protocol.Errorf(kerr.ElectionNotNeeded, "%s is led by broker %d already", c.PartitionID, p.Leader)
	}
	answers := d.current(p, c.Logs)
	for _, id := range p.Replicas {
		b := d.image.Brokers[id]
		if b != nil && b.State != metadata.Fenced && !answered(answers, id) {
			return protocol.Errorf(kerr.EligibleLeadersNotAvailable, "broker %d has yet to describe its log of %s", id, c.PartitionID)
		}
	}
	logs := matching(answers, readable)
	whole := matching(logs, func(r metadata.LogReport) bool { return p.Committed != nil && replication.Holds(r, *p.Committed) })
	switch {
	case p.Leader == metadata.NoLeader && len(whole) > 0:
		d.installBest(&p, whole, true)
	case p.Leader == metadata.NoLeader && len(p.Replicas) == 1 && len(logs) == 1 && logs[0].Last().End > 0:
		// Nothing is written without a leader, so this log was not on the directory that its broker lost, or has been put back.
		d.installBest(&p, logs, true)
	case p.Leader == metadata.NoLeader && d.enoughAnswered(p, answers, c.Waited):
		candidates := p.Candidates()
		d.installBest(&p, logs, false)
		d.risk(t, c.Index, "no replica was known to be whole, and broker %d has the best log of those that answered; "+
			"the last ones in sync were %v", p.Leader, candidates)
	case !d.allowsUnclean(t) || !d.electUncleanly(t, c.Index, &p, answers):
		return protocol.Errorf(kerr.EligibleLeadersNotAvailable,
			"%s waits for the brokers that were last in sync, %v", c.PartitionID, p.Candidates())
	}
	d.put(t, c.Index, p)
	return nil
}

func answered(answers []metadata.LogReport, id int32) bool {
	return slices.ContainsFunc(answers, func(r metadata.LogReport) bool { return r.Broker == id })
}

// enoughAnswered reports whether the best of the answers may lead, although none is known to be whole.
func (d *decision) enoughAnswered(p metadata.Partition, answers []metadata.LogReport, waited bool) bool {
	logs := matching(answers, readable)
	if len(logs) == 0 || len(p.Candidates()) == 0 {
		return false
	}
	// A log that does not open need not be waited for if another reaches as far as it did.
	bestEnd := bestLog(p, logs).Last().End
	compared := matching(answers, func(r metadata.LogReport) bool { return readable(r) || r.Last().End > 0 && r.Last().End <= bestEnd })
	absent := slices.DeleteFunc(p.Candidates(), func(id int32) bool { return answered(compared, id) })
	if len(absent) == 0 {
		return true
	}
	if p.Committed != nil {
		return false // Those that answered are known to lack committed records, which the others may hold.
	}
	for _, id := range absent {
		if b := d.image.Brokers[id]; b != nil && b.Stopped && !slices.Contains(p.LastKnownELR, id) {
			return false // It is known to be whole.
		}
	}
	return waited && 2*len(absent) <= len(p.Candidates())
}

// giveUpLog has an only replica whose log does not open start an empty one, by leading in a risk epoch. It reports
// whether p has such a replica.
func (d *decision) giveUpLog(t *metadata.Topic, index int32, p *metadata.Partition, logs []metadata.LogReport) bool {
	if len(p.Replicas) != 1 || len(logs) != 1 || readable(logs[0]) {
		return false
	}
	d.install(p, []int32{logs[0].Broker}, false)
	p.LeaderEpoch++
	p.RiskEpoch = p.LeaderEpoch
	d.risk(t, index, "broker %d, its only replica, cannot open its log, and was elected to start an empty one", p.Leader)
	return true
}

// electUncleanly elects the best eligible replica, whatever it lacks. With no logs to go by, that is the most preferred.
func (d *decision) electUncleanly(t *metadata.Topic, index int32, p *metadata.Partition, logs []metadata.LogReport) bool {
	isr := p.ISR
	logs = matching(logs, func(r metadata.LogReport) bool { return readable(r) && d.isEligible(*p, r.Broker) })
	first := slices.IndexFunc(p.Replicas, func(id int32) bool { return d.isEligible(*p, id) })
	switch {
	case len(logs) > 0:
		d.install(p, []int32{bestLog(*p, logs).Broker}, false)
	case first >= 0:
		d.install(p, []int32{p.Replicas[first]}, false)
	default:
		return false
	}
	d.risk(t, index, "broker %d was elected from outside the ISR %v; records that it lacks are lost", p.Leader, isr)
	return true
}
