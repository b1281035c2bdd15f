package drill

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// A Report is the outcome of a drill. Its JSON is promised to keep working.
type Report struct {
	Date             time.Time `json:"date"` // When the drill's cut was taken.
	Mirror           string    `json:"mirror"`
	StandbyClusterID string    `json:"standbyClusterId"`
	Bootstrap        string    `json:"bootstrap"` // Where the drill serves.
	// Since is that of the drill's Config.
	Since time.Time `json:"since,omitzero"`

	// RecoveryPoint is the moment up to which every partition holds all that the source had. It lies RPOMillis before Date.
	// They are zero and -1 if that is not known.
	RecoveryPoint time.Time `json:"recoveryPoint,omitzero"`
	RPOMillis     int64     `json:"rpoMillis"`
	// Guarantee is the weakest of the partitions'.
	Guarantee         string `json:"guarantee"`
	LostRecords       int64  `json:"lostRecords"` // Over the partitions in which that is known.
	RolledBackRecords int64  `json:"rolledBackRecords"`

	// TimeToWritableMillis counts from the start of the drill, and so includes a copy that a real failover does not make.
	TimeToWritableMillis int64 `json:"timeToWritableMillis"`
	CopiedBytes          int64 `json:"copiedBytes"`

	Partitions int           `json:"partitions"`
	Groups     int           `json:"groups"`
	ACLs       int           `json:"acls"`
	Topics     []TopicReport `json:"topics"`
	Findings   []string      `json:"findings"`
}

// A TopicReport has the receipts that a failover would have given.
type TopicReport struct {
	Topic    string          `json:"topic"`
	Receipts []admin.Receipt `json:"receipts"`
}

func (c *copier) report(ctx context.Context, at cut, began time.Time, readiness []string) Report {
	r := Report{
		Date:                 at.at.UTC().Truncate(time.Millisecond),
		Mirror:               c.cfg.Mirror,
		StandbyClusterID:     c.from.clusterID,
		Since:                c.cfg.Since.UTC().Truncate(time.Millisecond),
		Guarantee:            mirrormsg.GuaranteeExactlyOnce,
		TimeToWritableMillis: time.Since(began).Milliseconds(),
		CopiedBytes:          c.bytes.Load(),
		Groups:               len(c.groups),
		ACLs:                 len(c.host.Image().ACLs),
		Findings:             []string{},
	}
	for _, t := range at.topics {
		r.add(t)
	}
	if r.RPOMillis >= 0 {
		r.RecoveryPoint = r.Date.Add(-time.Duration(r.RPOMillis) * time.Millisecond)
	}
	r.Findings = append(r.Findings, slices.Concat(c.from.troubles(ctx), at.warnings, readiness, c.findings)...)
	return r
}

func (r *Report) add(t mirrormsg.TopicResult) {
	rising := []string{admin.GuaranteeNone, admin.GuaranteeAtLeastOnce, admin.GuaranteeWholeTransactions, admin.GuaranteeExactlyOnce}
	topic := TopicReport{Topic: t.Topic}
	for _, wire := range t.Receipts {
		receipt := admin.Receipt{
			Partition:           wire.Partition,
			LastMirroredOffset:  wire.LastMirroredOffset,
			LostRecords:         wire.LostRecords,
			AbortedTransactions: wire.AbortedTransactions,
			ExpiringRecords:     wire.ExpiringRecords,
			Guarantee:           cmp.Or(wire.Guarantee, admin.GuaranteeNone),
			RolledBackRecords:   wire.RolledBackRecords,
		}
		topic.Receipts = append(topic.Receipts, receipt)
		r.LostRecords += max(0, receipt.LostRecords)
		r.RolledBackRecords += receipt.RolledBackRecords
		if slices.Index(rising, receipt.Guarantee) < slices.Index(rising, r.Guarantee) {
			r.Guarantee = receipt.Guarantee
		}
	}
	for _, outline := range t.Outlines {
		r.Partitions++
		if outline.RPOMillis < 0 || r.RPOMillis < 0 {
			r.RPOMillis = -1
		} else {
			r.RPOMillis = max(r.RPOMillis, outline.RPOMillis)
		}
	}
	r.Topics = append(r.Topics, topic)
}
