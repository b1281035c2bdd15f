package metadata

// The cluster's format versions.
const (
	// FormatEligibleReplicas adds eligible leader replicas, and the calls by which replicas compare, check and mend their logs.
	FormatEligibleReplicas = 2
	// FormatChangingVoters lets the voters change.
	FormatChangingVoters = 2
	// FormatQuotas adds client quotas, which an older release would not enforce.
	FormatQuotas = 2
	// FormatGroupMetadata adds Kafka's record of a classic group to __consumer_offsets, which an older release would refuse.
	FormatGroupMetadata = 2
	// NewestFormat is the highest version that this build reads and writes.
	NewestFormat = 2
)

// FormatVersion is the format version in force, which is at least 1.
func (c Cluster) FormatVersion() int { return max(c.Format, 1) }
