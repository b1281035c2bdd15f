package metadata

// The cluster's format versions.
const (
	// FormatEligibleReplicas adds eligible leader replicas.
	FormatEligibleReplicas = 2
	// NewestFormat is the highest version that this build reads and writes.
	NewestFormat = 2
)
