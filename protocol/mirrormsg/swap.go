package mirrormsg

// The values of RemoveTopicsFromMirrorRequest.Reverse.
const (
	ReverseAndStart = "start"
	ReverseAndPause = "pause"
	ReverseUndo     = "undo"
)

// SwapStep is what a standby asks of its primary during a swap. Every step can be repeated.
type SwapStep struct {
	Step      string
	ClusterID string // The standby's.
	ID        int64  // The same in all steps of one swap.
	Topics    []SwapTopic
	// LeaseMillis, with SwapClose, is how long the topics stay closed unless they are handed over.
	LeaseMillis int32
	Pause       bool // With SwapFollow: the topics are added as paused.
}

// The values of SwapStep.Step.
const (
	// SwapCheck changes nothing, and fails if the primary could not close the topics or follow the standby.
	SwapCheck = "check"
	// SwapClose refuses writes to the topics.
	SwapClose = "close"
	// SwapDrain fails until the closed logs stand still. SwapAbort first aborts the transactions that are open in them.
	SwapDrain = "drain"
	SwapAbort = "abort"
	// SwapHandOver decides the swap, if the logs end where the standby's do. The topics then stay closed.
	SwapHandOver = "hand-over"
	// SwapReopen undoes the swap, unless it has been decided.
	SwapReopen = "reopen"
	// SwapFollow adds the topics that were handed over to the primary's mirror of the standby.
	SwapFollow = "follow"
)

// SwapTopic is one topic of a swap.
type SwapTopic struct {
	Topic   string
	TopicID [16]byte
	Ends    []int64 // With SwapHandOver: where each partition's log ends on the standby.
}

// SwapStanding is where a swap stands on the primary after a step.
type SwapStanding struct {
	// HandedOver names the topics that are the standby's to write to, and that the primary does not follow yet.
	HandedOver []string
}

// SyncSwap is the Kind of the Sync that a mirror has while it is part of an unfinished swap.
const SyncSwap = "swap"

// MaxVersion is 1, which adds Swap.
func (*AddTopicsToMirrorRequest) MaxVersion() int16 { return 1 }

// MaxVersion is that of the request.
func (*AddTopicsToMirrorResponse) MaxVersion() int16 { return 1 }

// MaxVersion is 1, which adds Reverse.
func (*RemoveTopicsFromMirrorRequest) MaxVersion() int16 { return 1 }

// MaxVersion is that of the request.
func (*RemoveTopicsFromMirrorResponse) MaxVersion() int16 { return 1 }
