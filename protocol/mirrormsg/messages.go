// Package mirrormsg defines the mirror RPCs as kmsg.Request and kmsg.Response. It exists for the
// packages mirror and mirror/admin, and may change.
//
// A struct's declaration is its wire layout, in Kafka's flexible encoding: the fields in order, with embedded structs in line, and then
// the tagged fields. A message can gain a field in two ways:
//
//   - `wire:"since=1"` puts it in version 1 and later. Give the request and the response of each RPC that carries the struct
//     a method MaxVersion. The two ends agree on a version through ApiVersions, and CheckVersion keeps a request from being
//     sent without a field that it sets.
//   - `wire:"tag=0"` makes it a tagged field of every version. It is sent only if it is set, and an end that does not know it skips it.
//
// Either way a receiver takes a missing field for zero, so zero must mean what the message meant without the field.
//
// Invariants:
//
//   - A field is never moved, removed or given another type. docs/protocol.md lists the same fields, and a test holds it to that.
//   - These types are only for the wire. What is stored, and what mirror/admin promises, are types of their own.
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
	Versioned
	Mirror       string
	Settings     []Setting
	ValidateOnly bool
}

// CreateMirrorResponse says what the broker found at the source.
type CreateMirrorResponse struct {
	Versioned
	Status
	Unchanged       bool // The mirror was there already, with these settings.
	SourceClusterID string
	SourceBrokers   []string
	SourceCanMirror bool // The source serves these RPCs, so it can pull from us to fail back.
	Warnings        []string
	Pushes          bool `wire:"tag=8"` // The mirror writes to that cluster.
}

// Selection names topics of one mirror. Each of Topics is a name or a pattern for whole names.
type Selection struct {
	Mirror string
	Topics []string
}

// MirrorName returns Mirror, for code that takes any request with a Selection.
func (s Selection) MirrorName() string { return s.Mirror }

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
	// These are of a mirror that pushes. Forecasts has at most one, in a dry run.
	Conflicts []Conflict `wire:"tag=8"`
	Forecasts []Forecast `wire:"tag=9"`
	// These answer a drill.
	Outlines []Outline     `wire:"tag=4"`
	Offsets  []GroupOffset `wire:"tag=5"`
}

// Outline is what a failover now would leave of a partition's log: its batches from StartOffset up to EndOffset, nothing up to
// NextOffset, Commits, and an ABORT for each transaction that is then open.
type Outline struct {
	Partition   int32
	StartOffset int64
	EndOffset   int64
	NextOffset  int64
	Commits     []Commit
	// Generation changes whenever the log is cut or replaced.
	Generation   int64
	RPOMillis    int64
	OutageMillis int64 // The time that retention does not count.
}

// Commit is a COMMIT that a failover cuts, and writes again.
type Commit struct {
	ProducerID       int64
	ProducerEpoch    int16
	CoordinatorEpoch int32
}

// GroupOffset is a consumer group's offset, or a share group's start offset, in one partition.
type GroupOffset struct {
	Group     string
	Share     bool
	Partition int32
	Offset    int64
	Metadata  string
}

// Conflict is why a push cannot go on from the end of a partition on the target.
type Conflict struct {
	Partition int32
	Offset    int64 // From here on, the target's log is not known to be ours.
	Records   int64 // Those of the target that we lack.
	Reason    string
	Saved     string // Where they were saved before the topic was recreated, if it was.
}

// Forecast is what pushing a topic would take.
type Forecast struct {
	Bytes         int64
	FillerOffsets int64
	MarkerOffsets int64 // Those of FillerOffsets that get a marker, which makes a lookup by time early.
	Millis        int64
}

// Cut is the removal of a partition's tail, which the source does not have.
type Cut struct {
	Partition int32
	Offset    int64 // The first offset that is cut.
	Records   int64
	Reason    string
}

// Receipt accounts for one partition's failover.
type Receipt struct {
	Partition           int32
	LastMirroredOffset  int64
	LostRecords         int64 // Offsets that the source was seen to hold beyond the cut.
	AbortedTransactions int32
	ExpiringRecords     int64 // Offsets that retention deletes once it runs again.

	Guarantee         string `wire:"tag=0"` // Empty for GuaranteeNone.
	RolledBackRecords int64  `wire:"tag=1"` // Those that were here, and that consumers no longer get.
	Shortfall         string `wire:"tag=2"` // Why the plan could not be carried out in this partition, if so.
}

// AddTopicsToMirrorRequest starts to mirror topics of the source.
type AddTopicsToMirrorRequest struct {
	Versioned
	Selection
	ReplicationFactor int16 // For topics that are created; 0 or -1 for the broker's default.
	Truncate          bool
	ValidateOnly      bool
	LeadersOnly       bool // From brokers of format version 1: what the call PreviewCuts asks.
	TimeoutMillis     int32
	// Recreate lets a push delete a topic on its target that holds other records. A broker that does not know it has no pushes.
	Recreate bool `wire:"tag=8"`
	// Swap, from a cluster that mirrors this one, takes the place of all but TimeoutMillis.
	Swap SwapStep `wire:"since=1"`
}

// AddTopicsToMirrorResponse has the cuts of topics that held data.
type AddTopicsToMirrorResponse struct {
	Versioned
	Outcome
	Swap SwapStanding `wire:"since=1"`
}

// RemoveTopicsFromMirrorRequest fails topics over or, with Promote, cuts them over without loss.
type RemoveTopicsFromMirrorRequest struct {
	Versioned
	Selection
	Promote           bool
	QuietPeriodMillis int32
	ValidateOnly      bool
	TimeoutMillis     int32
	Consistency       string `wire:"tag=0"` // Overrides mirror.failover.consistency.
	// Reverse asks for a swap. It is no tagged field, since a broker that skipped it would fail over.
	Reverse string `wire:"since=1"`
	// Drill, with ValidateOnly, asks for each topic's Outlines and Offsets in the place of the findings on readiness.
	Drill bool `wire:"tag=4"`
}

// RemoveTopicsFromMirrorResponse has a receipt for each partition that takes writes.
type RemoveTopicsFromMirrorResponse struct {
	Versioned
	Outcome
	// Addresses are, in a dry run, those that the cluster's brokers advertise on any listener, whether they are up or not.
	Addresses []string `wire:"tag=4"`
}

// PauseMirrorTopicsRequest stops fetching and sync, and leaves the topics read-only.
type PauseMirrorTopicsRequest struct {
	Versioned
	Selection
	TimeoutMillis int32
}

// PauseMirrorTopicsResponse is sent once no partition fetches.
type PauseMirrorTopicsResponse struct {
	Versioned
	Outcome
}

// ResumeMirrorTopicsRequest restarts paused and failed partitions.
type ResumeMirrorTopicsRequest struct {
	Versioned
	Selection
	Truncate      bool
	Recopy        bool
	TimeoutMillis int32
}

// ResumeMirrorTopicsResponse has the cuts that were made.
type ResumeMirrorTopicsResponse struct {
	Versioned
	Outcome
}

// DeleteMirrorRequest deletes a mirror whose topics are all stopped.
type DeleteMirrorRequest struct {
	Versioned
	Mirror string
}

// DeleteMirrorResponse is the answer to DeleteMirrorRequest.
type DeleteMirrorResponse struct {
	Versioned
	Status
	Unchanged bool // There was no such mirror.
}

// LastMirroredOffsetsRequest asks how far the receiver had copied the asking cluster when it failed over.
type LastMirroredOffsetsRequest struct {
	Versioned
	ClusterID string
	Topics    []string
	Access    bool `wire:"tag=0"` // Fill in SharedACLs and Mirrored.
	// FormerSources are clusters that the asking one no longer mirrors, and still holds ACLs of. SharedACLs then also has those that
	// the receiver has shared with one of them, and has removed since.
	FormerSources []string `wire:"tag=1"`
}

// LastMirroredOffsetsResponse has one entry for each topic asked about, in order.
type LastMirroredOffsetsResponse struct {
	Versioned
	Status
	Topics []LastMirroredTopic
	// SharedACLs are those that the receiver has held together with the asking cluster, while it mirrored that one. Unless it
	// still mirrors some topic, they are only those that it has removed since.
	SharedACLs []ACL `wire:"tag=0"`
	// Mirrored names the topics of the asking cluster that the receiver mirrors, and has not been told to remove.
	Mirrored []string `wire:"tag=1"`
}

// ACL is an ACL, with Kafka's numbers for its enums.
type ACL struct {
	ResourceType int8
	ResourceName string
	PatternType  int8
	Principal    string
	Host         string
	Operation    int8
	Permission   int8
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
	Groups        []string `wire:"tag=0"` // Those whose offsets it had copied.
}

// ListMirrorsRequest lists all mirrors.
type ListMirrorsRequest struct {
	Versioned
	History bool `wire:"tag=0"` // Fill in Events.
}

// ListMirrorsResponse is sorted by name.
type ListMirrorsResponse struct {
	Versioned
	Status
	Mirrors []ListedMirror
	Events  []Event `wire:"tag=0"` // Oldest first.
}

// Event is one thing that was done to a mirror.
type Event struct {
	Millis    int64
	Principal string // Empty if the mirror did it by itself.
	Host      string
	Mirror    string
	Action    string
	Topics    []TopicResult
	Notes     []string
}

// The actions of events. They are stored, so none may be renamed.
const (
	ActionCreate  = "create"
	ActionAlter   = "alter"
	ActionAdd     = "add"
	ActionPause   = "pause"
	ActionResume  = "resume"
	ActionRemove  = "remove"
	ActionPromote = "promote"
	ActionCut     = "cut"
	ActionDelete  = "delete"
	ActionReverse = "reverse"
	ActionUndo    = "reverse-undo"
)

// ListedMirror sums up one mirror.
type ListedMirror struct {
	Mirror          string
	Topics          int32 // Those not stopped.
	SourceBootstrap string
	SourceClusterID string
	Pushes          bool `wire:"tag=8"` // The mirror writes to that cluster.
}

// DescribeMirrorsRequest asks for the state of partitions. An empty Mirror or Topics selects all.
type DescribeMirrorsRequest struct {
	Versioned
	Selection
	Receipts    bool // Include the partitions' receipts.
	History     bool // Include the mirrors' last minutes.
	LeadersOnly bool // From brokers of format version 1: what the call BrokerStatus asks.
}

// DescribeMirrorsResponse is sorted by mirror, topic and partition.
type DescribeMirrorsResponse struct {
	Versioned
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

	// Guarantee is what a failover now would give in the covered partitions. It is empty if the mirror's sync broker has not said.
	Guarantee string `wire:"tag=8"`
	// Notes say what would raise it, and what else a failover would not protect although nothing is wrong.
	Notes []string `wire:"tag=9"`
	// Joining names the topics that have partitions which are not covered yet, and Uncovered those that will not be.
	Joining   []string `wire:"tag=10"`
	Uncovered []string `wire:"tag=11"`
}

// Sample is a mirror's flow at one moment, over all brokers.
type Sample struct {
	Millis         int64
	Lag            int64
	BytesPerSecond int64
	Answered       bool `wire:"tag=0"` // The source has answered a fetch since the sample before. If not, Lag says nothing.
}

// DescribedTopic is the state of one topic.
type DescribedTopic struct {
	Topic      string
	Partitions []DescribedPartition
	Swapped    bool `wire:"tag=4"` // It has stopped by a swap, and not by a failover.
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
	StartHeld         bool      `wire:"tag=8"` // The log's start is yet to follow the source's.
	Outlines          []Outline `wire:"tag=4"` // One, between brokers, for a drill.
}

// Cause is one reason why something is unhealthy.
type Cause struct {
	Kind        string // A stable word, for programs and metric labels.
	Message     string
	SinceMillis int64
}

// LostRange holds offsets that the source deleted before they were copied.
type LostRange struct {
	StartOffset int64
	EndOffset   int64
	FoundMillis int64
}

// Sync is the health of one kind of sync: topics, settings, groups, share groups, ACLs or quotas.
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
	SourceClusterID string
	TopicID         [16]byte
}

// PartitionState is a partition's record in __mirror_state. Of two records, the one with the greater
// Run, LeaderEpoch and Revision, in that order, is the newer.
type PartitionState struct {
	Partition   int32
	Run         int64 // The add epoch: the request that added the topic.
	LeaderEpoch int32
	Revision    int64

	State       State
	SinceMillis int64
	Request     int64 // The last request that has had its effect.
	Aligned     bool  // This run has got through PREPARING.
	Afresh      bool  // The log was emptied, so what lies below the source's start is no loss.

	SourceEpoch    int32 // The highest seen.
	SourceOffset   int64 // As last seen, while copying is interrupted; else 0.
	CaughtUpMillis int64 // Likewise.

	Causes     []Cause
	LostRanges []LostRange
	Cuts       []Cut

	StoppedMillis int64 // When Receipt was made. Both outlive the Run.
	Receipt       Receipt
	StopEpoch     int32 // The leader epoch that the failover must reach.

	// Stored is the whole record as it is stored, if it holds more than the fields above. It then stands in their place.
	Stored []byte `wire:"tag=0"`
}

// TopicStates holds records of one topic.
type TopicStates struct {
	StateKey
	States []PartitionState
}

// ReadMirrorStatesRequest reads records from their coordinator.
type ReadMirrorStatesRequest struct {
	Versioned
	Topics []StateQuery
}

// StateQuery selects records of one topic: all of them if Partitions is empty.
type StateQuery struct {
	StateKey
	Partitions []int32
}

// ReadMirrorStatesResponse has one entry for each query, in order.
type ReadMirrorStatesResponse struct {
	Versioned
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
	Versioned
	Topics []TopicStates
}

// WriteMirrorStatesResponse has one entry for each topic, in order, with the newer records that stood in the way.
type WriteMirrorStatesResponse struct {
	Versioned
	Status
	Topics []StateResult
}

// VerifyMirrorRequest compares a bounded slice of the source and the copy.
type VerifyMirrorRequest struct {
	Versioned
	Selection
	Cursor   []byte // Empty at first, then as last returned.
	MaxBytes int32
}

// VerifyMirrorResponse reports on one slice.
type VerifyMirrorResponse struct {
	Versioned
	Status
	Cursor       []byte // Empty when all is compared.
	OffsetsDone  int64
	OffsetsTotal int64
	Ranges       []ComparedRange
	Differences  []Difference
	Notes        []string `wire:"tag=0"` // What is left out of the copy on purpose, or could not be compared.
}

// ComparedRange holds offsets that were found equal.
type ComparedRange struct {
	Topic       string
	Partition   int32
	StartOffset int64
	EndOffset   int64
}

// Difference is one way in which the copy is not the source. Partition and Offset are -1 where they do not apply.
type Difference struct {
	Kind      string
	Topic     string
	Partition int32
	Offset    int64
	Message   string
}
