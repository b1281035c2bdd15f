// Package mirrormsg defines the mirror RPCs as kmsg.Request and kmsg.Response. It exists for the
// packages mirror and mirror/admin, and may change.
//
// Invariants:
//
//   - Every message is version 0 and flexible. Its declaration is its wire layout, so a field may never
//     be moved, removed or given another type. docs/protocol.md lists the same fields, and a test holds it to that.
//   - Offsets called "end" are exclusive. Times are Unix milliseconds, 0 for never. Unknown counts and offsets are -1.
//   - ReadFrom takes any bytes: it returns an error or a message, and allocates in proportion to its input.
package mirrormsg

// Setting is one of a mirror's settings.
type Setting struct {
	Name  string
	Value string
}

// CreateMirrorRequest creates a mirror, once the broker has reached each broker of the source.
type CreateMirrorRequest struct {
	V0
	Mirror       string
	Settings     []Setting
	ValidateOnly bool
}

// CreateMirrorResponse says what the broker found at the source.
type CreateMirrorResponse struct {
	V0
	Status
	Unchanged       bool // The mirror was there already, with these settings.
	SourceClusterID string
	SourceBrokers   []string
	SourceCanMirror bool // The source serves these RPCs, so it can pull from us to fail back.
	Warnings        []string
}

// Selection names topics of one mirror. Each of Topics is a name or a pattern for whole names.
type Selection struct {
	Mirror string
	Topics []string
}

// Outcome is the answer to a request that changes topics. Each topic succeeds or fails alone.
type Outcome struct {
	Status
	Topics   []TopicResult
	Warnings []string
}

// TopicResult is what a request did to one topic, or would do.
type TopicResult struct {
	Topic string
	Status
	Unchanged  bool // The topic was already as asked.
	Partitions int32
	Cuts       []Cut
	Receipts   []Receipt
}

// Cut is the removal of a partition's tail, which the source does not have.
type Cut struct {
	Partition int32  `json:"partition"`
	Offset    int64  `json:"offset"` // The first offset that is cut.
	Records   int64  `json:"records"`
	Reason    string `json:"reason"`
}

// Receipt accounts for one partition's failover.
type Receipt struct {
	Partition           int32 `json:"partition"`
	LastMirroredOffset  int64 `json:"lastMirroredOffset"`
	LostRecords         int64 `json:"lostRecords"` // Offsets that the source was seen to hold beyond the cut.
	AbortedTransactions int32 `json:"abortedTransactions"`
	ExpiringRecords     int64 `json:"expiringRecords"` // Offsets that retention deletes once it runs again.
}

// AddTopicsToMirrorRequest starts to mirror topics of the source.
type AddTopicsToMirrorRequest struct {
	V0
	Selection
	ReplicationFactor int16 // For topics that are created; 0 or -1 for the broker's default.
	Truncate          bool
	ValidateOnly      bool
	LeadersOnly       bool // Between brokers: only find the cuts of the partitions that the receiver leads.
	TimeoutMillis     int32
}

// AddTopicsToMirrorResponse has the cuts of topics that held data.
type AddTopicsToMirrorResponse struct {
	V0
	Outcome
}

// RemoveTopicsFromMirrorRequest fails topics over or, with Promote, cuts them over without loss.
type RemoveTopicsFromMirrorRequest struct {
	V0
	Selection
	Promote           bool
	QuietPeriodMillis int32
	ValidateOnly      bool
	TimeoutMillis     int32
}

// RemoveTopicsFromMirrorResponse has a receipt for each partition that takes writes.
type RemoveTopicsFromMirrorResponse struct {
	V0
	Outcome
}

// PauseMirrorTopicsRequest stops fetching and sync, and leaves the topics read-only.
type PauseMirrorTopicsRequest struct {
	V0
	Selection
	TimeoutMillis int32
}

// PauseMirrorTopicsResponse is sent once no partition fetches.
type PauseMirrorTopicsResponse struct {
	V0
	Outcome
}

// ResumeMirrorTopicsRequest restarts paused and failed partitions.
type ResumeMirrorTopicsRequest struct {
	V0
	Selection
	Truncate      bool
	Recopy        bool
	TimeoutMillis int32
}

// ResumeMirrorTopicsResponse has the cuts that were made.
type ResumeMirrorTopicsResponse struct {
	V0
	Outcome
}

// DeleteMirrorRequest deletes a mirror whose topics are all stopped.
type DeleteMirrorRequest struct {
	V0
	Mirror string
}

// DeleteMirrorResponse is the answer to DeleteMirrorRequest.
type DeleteMirrorResponse struct {
	V0
	Status
	Unchanged bool // There was no such mirror.
}

// LastMirroredOffsetsRequest asks how far the receiver had copied the asking cluster when it failed over.
type LastMirroredOffsetsRequest struct {
	V0
	ClusterID string
	Topics    []string
}

// LastMirroredOffsetsResponse has one entry for each topic asked about, in order.
type LastMirroredOffsetsResponse struct {
	V0
	Status
	Topics []LastMirroredTopic
}

// LastMirroredTopic holds the last mirrored offsets of one topic.
type LastMirroredTopic struct {
	Topic string
	Status
	TopicID    [16]byte
	Mirror     string // Set while the receiver still mirrors the topic from the asking cluster.
	Partitions []LastMirrored
}

// LastMirrored is the last offset that a partition had copied, -1 for none, when it stopped.
type LastMirrored struct {
	Partition     int32
	Offset        int64
	StoppedMillis int64
}

// ListMirrorsRequest lists all mirrors.
type ListMirrorsRequest struct{ V0 }

// ListMirrorsResponse is sorted by name.
type ListMirrorsResponse struct {
	V0
	Status
	Mirrors []ListedMirror
}

// ListedMirror sums up one mirror.
type ListedMirror struct {
	Mirror          string `json:"mirror"`
	Topics          int32  `json:"topics"` // Those not stopped.
	SourceBootstrap string `json:"sourceBootstrap"`
	SourceClusterID string `json:"sourceClusterId"`
}

// DescribeMirrorsRequest asks for the state of partitions. An empty Mirror or Topics selects all.
type DescribeMirrorsRequest struct {
	V0
	Selection
	Receipts    bool // Include the partitions' receipts.
	History     bool // Include the mirrors' last minutes.
	LeadersOnly bool // Between brokers: only what the receiver leads or syncs. Topics are then names.
}

// DescribeMirrorsResponse is sorted by mirror, topic and partition.
type DescribeMirrorsResponse struct {
	V0
	Status
	Mirrors []DescribedMirror
}

// DescribedMirror is the state of one mirror.
type DescribedMirror struct {
	Mirror       string
	Topics       []DescribedTopic
	Syncs        []Sync
	MovedOffsets []MovedOffset
	History      []Sample // Oldest first.
}

// Sample is a mirror's flow at one moment, over all brokers.
type Sample struct {
	Millis         int64
	Lag            int64
	BytesPerSecond int64
}

// DescribedTopic is the state of one topic.
type DescribedTopic struct {
	Topic      string
	Partitions []DescribedPartition
}

// DescribedPartition is the state of one partition, as its leader sees it.
type DescribedPartition struct {
	Partition         int32
	Leader            int32 // -1 if no leader answered.
	State             State
	SinceMillis       int64
	Request           int64 // The last request of an operator that has had its effect.
	SourceOffset      int64 // The source's high watermark.
	DestinationOffset int64 // Ours.
	RPOMillis         int64
	Causes            []Cause
	LostRanges        []LostRange
	Cuts              []Cut     // The cut that Request led to, if any.
	Receipts          []Receipt // The failover's receipt or, before one, what it would be now.
}

// Cause is one reason why something is unhealthy.
type Cause struct {
	Kind        string `json:"kind"` // A stable word, for programs and metric labels.
	Message     string `json:"message"`
	SinceMillis int64  `json:"sinceMillis"`
}

// LostRange holds offsets that the source deleted before they were copied.
type LostRange struct {
	StartOffset int64 `json:"startOffset"`
	EndOffset   int64 `json:"endOffset"`
	FoundMillis int64 `json:"foundMillis"`
}

// Sync is the health of one kind of sync: topics, settings, groups, share groups or ACLs.
type Sync struct {
	Kind              string
	Errors            int64
	LastSuccessMillis int64
	Causes            []Cause // Empty if the last round succeeded.
}

// MovedOffset is a group's offset that a client has committed here, and that sync leaves alone.
type MovedOffset struct {
	Group      string
	Topic      string
	Partitions []int32
}

// StateKey names the records of one topic in __mirror_state.
type StateKey struct {
	SourceClusterID string   `json:"sourceClusterId"`
	TopicID         [16]byte `json:"-"`
}

// PartitionState is a partition's record in __mirror_state. Of two records, the one with the greater
// Run, LeaderEpoch and Revision, in that order, is the newer.
type PartitionState struct {
	Partition   int32 `json:"-"`
	Run         int64 `json:"run"` // The request that added the topic.
	LeaderEpoch int32 `json:"leaderEpoch"`
	Revision    int64 `json:"revision"`

	State       State `json:"state"`
	SinceMillis int64 `json:"sinceMillis"`
	Request     int64 `json:"request,omitzero"` // The last request that has had its effect.
	Aligned     bool  `json:"aligned,omitzero"` // This run has got through PREPARING.
	Afresh      bool  `json:"afresh,omitzero"`  // The log was emptied, so what lies below the source's start is no loss.

	SourceEpoch    int32 `json:"sourceEpoch,omitzero"`    // The highest seen.
	SourceOffset   int64 `json:"sourceOffset,omitzero"`   // As last seen, while copying stands still; else 0.
	CaughtUpMillis int64 `json:"caughtUpMillis,omitzero"` // Likewise.

	Causes     []Cause     `json:"causes,omitempty"`
	LostRanges []LostRange `json:"lostRanges,omitempty"`
	Cuts       []Cut       `json:"cuts,omitempty"`

	StoppedMillis int64   `json:"stoppedMillis,omitzero"` // When Receipt was made. Both outlive the run.
	Receipt       Receipt `json:"receipt,omitzero"`
	StopEpoch     int32   `json:"stopEpoch,omitzero"` // The leader epoch that this run's failover must reach.
}

// TopicStates holds records of one topic.
type TopicStates struct {
	StateKey
	States []PartitionState
}

// ReadMirrorStatesRequest reads records from their coordinator.
type ReadMirrorStatesRequest struct {
	V0
	Topics []StateQuery
}

// StateQuery selects records of one topic: all of them if Partitions is empty.
type StateQuery struct {
	StateKey
	Partitions []int32
}

// ReadMirrorStatesResponse has one entry for each query, in order.
type ReadMirrorStatesResponse struct {
	V0
	Status
	Topics []StateResult
}

// StateResult holds those of the selected records that exist.
type StateResult struct {
	Status
	States []PartitionState
}

// WriteMirrorStatesRequest stores records, each unless a newer one is there.
type WriteMirrorStatesRequest struct {
	V0
	Topics []TopicStates
}

// WriteMirrorStatesResponse has one entry for each topic, in order, with the newer records that stood in the way.
type WriteMirrorStatesResponse struct {
	V0
	Status
	Topics []StateResult
}

// VerifyMirrorRequest compares a bounded slice of the source and the copy.
type VerifyMirrorRequest struct {
	V0
	Selection
	Cursor   []byte // Empty at first, then as last returned.
	MaxBytes int32
}

// VerifyMirrorResponse reports on one slice.
type VerifyMirrorResponse struct {
	V0
	Status
	Cursor       []byte // Empty when all is compared.
	OffsetsDone  int64
	OffsetsTotal int64
	Ranges       []ComparedRange
	Differences  []Difference
}

// ComparedRange holds offsets that were found equal.
type ComparedRange struct {
	Topic       string `json:"topic"`
	Partition   int32  `json:"partition"`
	StartOffset int64  `json:"startOffset"`
	EndOffset   int64  `json:"endOffset"`
}

// Difference is one way in which the copy is not the source. Partition and Offset are -1 where they do not apply.
type Difference struct {
	Kind      string `json:"kind"`
	Topic     string `json:"topic"`
	Partition int32  `json:"partition"`
	Offset    int64  `json:"offset"`
	Message   string `json:"message"`
}
