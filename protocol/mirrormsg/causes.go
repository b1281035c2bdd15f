package mirrormsg

// The kinds of Cause. They are stored, and label metrics, so none may be renamed.
const (
	CauseUnreachable    = "source-unreachable"
	CauseSourceError    = "source-error"
	CauseAuthentication = "source-authentication"
	CauseDenied         = "source-denied"
	CauseOtherCluster   = "source-other-cluster"
	CauseDeleted        = "source-topic-deleted"
	CauseRecreated      = "source-topic-recreated"
	CauseFork           = "fork"
	CauseOldFormat      = "old-format"
	CauseCorrupt        = "corrupt-batch"
	CauseLost           = "records-lost"
	CauseStale          = "tombstones-missed"
	CauseHeadMissing    = "head-missing"
	CauseDiffers        = "differs"
	CauseInDoubt        = "in-doubt"
	CauseRepairing      = "repairing"
	CauseUnaligned      = "unaligned"
	CausePaused         = "paused"
	CauseReplicas       = "replicas"
	CauseCannotFailOver = "cannot-fail-over"
	CauseNoLeader       = "no-leader"
	CauseLocalError     = "local-error"
	CauseThrottled      = "throttled"
	CauseQuota          = "source-quota"
	CauseDisk           = "disk"
	CauseDamaged        = "damaged"
	CausePlanHeld       = "plan-held"
	CauseSync           = "sync"
	CauseSwap           = "swap"

	// These are of a mirror that pushes.
	CauseTargetUnreachable = "target-unreachable"
	CauseTargetError       = "target-error"
	CauseTargetDiffers     = "target-differs"
	CauseUnheld            = "hold-ended"
)

// SourceIsGone reports whether a kind of cause says that the source no longer has the topic. The source then takes no writes that
// a failover could lose, so the partition's RPO is not its mirror's.
func SourceIsGone(kind string) bool { return kind == CauseDeleted || kind == CauseRecreated }
