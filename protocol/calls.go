package protocol

// The API keys of the calls that only kmirror's own nodes send each other. They count down from below the mirror RPCs. A key is never
// reused, since nodes of two releases talk during an upgrade. docs/protocol.md lists each, and a test holds it to that.
const (
	CallChangeMetadata    int16 = 12789
	CallRaftStream        int16 = 12788
	CallGroupShards       int16 = 12787
	CallMark              int16 = 12786
	CallPreviewCuts       int16 = 12785
	CallBrokerStatus      int16 = 12784
	CallReportLogs        int16 = 12783
	CallAbortTransactions int16 = 12782
	CallCheckLogs         int16 = 12781
	CallReadCopy          int16 = 12780
	CallCommitLogs        int16 = 12779
	CallFailOver          int16 = 12778
	CallPushStatus        int16 = 12776
	CallInspectPush       int16 = 12775
	CallAuditCopy         int16 = 12768
	CallStillLogs         int16 = 12760
	CallQuorumStanding    int16 = 12772
	CallVoters            int16 = 12771
)
