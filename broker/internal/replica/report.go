package replica

import (
	"github.com/kmirror/kmirror/broker/internal/replication"
	"github.com/kmirror/kmirror/broker/metadata"
)

// Report describes our log of a partition for an election. It returns nil unless we are in that leader epoch, since
// in an earlier one we may still be following.
func (s *Set) Report(in metadata.Leadership) *metadata.LogReport {
	p, err := s.Partition(in.Topic, in.Index)
	if err != nil || p.id != in.PartitionID {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.meta.LeaderEpoch != in.LeaderEpoch {
		return nil
	}
	report := metadata.LogReport{Unreadable: true, Epochs: []metadata.EpochEnd{{Epoch: -1}}}
	report.Epochs[0].End = p.dir.CheckpointedEnd(logID(p.id))
	if p.log != nil {
		o := p.log.Offsets()
		report = replication.Report(p.log, o.Start, metadata.EpochEnd{Epoch: p.log.LastEpoch(), End: o.End})
		report.Damaged = len(p.log.Damage()) > 0
	}
	report.Broker = s.opts.NodeID
	report.BrokerEpoch = s.opts.BrokerEpoch
	return &report
}
