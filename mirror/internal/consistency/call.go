package consistency

// This file has what a mirror's sync broker and the other brokers say to each other for a mark.

// A Call asks a broker for a mark in the partitions that it leads, and tells it how the plan stands. It is repeated until every
// partition that is waited for has reached the mark.
type Call struct {
	Mirror string
	// Run names a sequence of marks. In a new one, every partition gives a fresh report.
	Run uint64
	// Layout is a checksum of the partitions and their leaders. A broker that knows others refuses the call.
	Layout uint64
	// Floor and Kept are as in Window, for the plan that is stored.
	Mark, Floor, Kept int64
	// KeptMillis is a time by which the stored plan keeps every COMMIT, or 0. It is for a broker that did not see Kept.
	KeptMillis int64
}

// An Answer is a broker's part of a mark.
type Answer struct {
	Reports []Report `json:",omitempty"`
	// Behind has the partitions that have not reached the mark, by topic.
	Behind map[string][]int32 `json:",omitempty"`
	// Gone has those of the topics in Behind that the source no longer has.
	Gone map[string]bool `json:",omitempty"`
	// Waiting says that a log's start waits for the floor.
	Waiting bool `json:",omitempty"`
}
