package quorum

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"maps"
	"slices"

	"github.com/hashicorp/raft"
)

// The keys of the stable values. The first three are Raft's.
const (
	termKey          = "CurrentTerm"
	voteTermKey      = "LastVoteTerm"
	voteCandidateKey = "LastVoteCand"
	cleanEpochKey    = "CleanBrokerEpoch"
	// snapshotKey names the one snapshot that counts, and holds the checksum of its meta.json.
	snapshotKey = "Snapshot"
	// recoveringKey has a value from when a node has lost its copy of the log until it has caught up.
	recoveringKey = "Recovering"
)

// contents is all that a store holds. It is never modified once it is shared.
type contents struct {
	// logs is in the order of index. It has no gap after the snapshot, but may have one before.
	logs     []*heldLog
	values   map[string][]byte
	snapshot *heldSnapshot // Nil if there is none.
}

// A heldLog is an entry and the checksum of its index, term, type and data.
type heldLog struct {
	raft.Log
	checksum uint32
}

func updateCRC(crc uint32, data []byte) uint32 {
	return crc32.Update(crc, crc32.MakeTable(crc32.Castagnoli), data)
}

func hold(log *raft.Log) *heldLog {
	var head []byte
	for _, field := range []uint64{log.Index, log.Term, uint64(log.Type), uint64(len(log.Data))} {
		head = binary.BigEndian.AppendUint64(head, field)
	}
	return &heldLog{*log, updateCRC(updateCRC(updateCRC(0, head), log.Data), log.Extensions)}
}

// checksum covers every entry and value, and through its value the snapshot. It also shows any that is missing.
func (c *contents) checksum() uint32 {
	data := binary.BigEndian.AppendUint64(make([]byte, 0, 4*len(c.logs)+512), uint64(len(c.logs)))
	for _, log := range c.logs {
		data = binary.BigEndian.AppendUint32(data, log.checksum)
	}
	for _, key := range slices.Sorted(maps.Keys(c.values)) {
		data = fmt.Appendf(data, "%s=%x\n", key, c.values[key])
	}
	return updateCRC(0, data)
}

// position is where in logs the entry with an index is, or would be.
func (c *contents) position(index uint64) (int, bool) {
	return slices.BinarySearchFunc(c.logs, index, func(log *heldLog, index uint64) int { return cmp.Compare(log.Index, index) })
}

func (c *contents) lastIndex() uint64 {
	if len(c.logs) == 0 {
		return 0
	}
	return c.logs[len(c.logs)-1].Index
}

// lastTerm is the term of the newest entry, which may be in the snapshot.
func (c *contents) lastTerm() uint64 {
	if c.snapshotIndex() > c.lastIndex() {
		return c.snapshot.meta.Term
	}
	if len(c.logs) > 0 {
		return c.logs[len(c.logs)-1].Term
	}
	return 0
}

// snapshotDue is how many bytes of new entries are worth a snapshot. It is as much as the last one cost to write,
// with the entries that were kept behind it, so that the cost of snapshots grows no faster than the log.
func (c *contents) snapshotDue() int {
	cost := 0
	if c.snapshot != nil {
		cost = len(c.snapshot.state)
	}
	kept, _ := c.position(c.snapshotIndex() + 1)
	for _, log := range c.logs[:kept] {
		cost += len(log.Data)
	}
	return min(max(cost, minSnapshotBytes), maxSnapshotBytes)
}

func (c *contents) snapshotIndex() uint64 {
	if c.snapshot == nil {
		return 0
	}
	return c.snapshot.meta.Index
}

// setValue is for a copy that is not yet shared. A nil value removes the key.
func (c *contents) setValue(key string, value []byte) {
	values := map[string][]byte{}
	maps.Copy(values, c.values)
	if value == nil {
		delete(values, key)
	} else {
		values[key] = slices.Clone(value)
	}
	c.values = values
}

// extends reports whether c's entries begin with all of earlier's.
func (c *contents) extends(earlier *contents) bool {
	last := len(earlier.logs) - 1
	return last < 0 || last < len(c.logs) && c.logs[last] == earlier.logs[last]
}

// check finds what Raft would panic on or be misled by. For a store without checksums it is all the checking there is.
func (c *contents) check() error {
	next := c.snapshotIndex() + 1
	for _, log := range c.logs {
		if log.Index > next {
			return fmt.Errorf("entry %d is missing", next)
		}
		next = max(next, log.Index+1)
		if log.Type == raft.LogConfiguration && decodeMsgpack(log.Data, new(raft.Configuration)) < 0 {
			return fmt.Errorf("entry %d is no list of nodes", log.Index)
		}
		if !slices.Contains([]raft.LogType{raft.LogCommand, raft.LogNoop, raft.LogBarrier, raft.LogConfiguration}, log.Type) {
			return fmt.Errorf("entry %d has the unknown type %d", log.Index, log.Type)
		}
	}
	for key, value := range c.values {
		isNumber := key == termKey || key == voteTermKey || key == cleanEpochKey
		isOther := key == voteCandidateKey || key == snapshotKey || key == recoveringKey
		if isNumber && len(value) != 8 || !isNumber && !isOther {
			return fmt.Errorf("the stable value %.40q is unknown or has the wrong size", key)
		}
	}
	if len(c.logs) > 0 && c.values[termKey] == nil {
		return fmt.Errorf("the stable value %q is missing", termKey)
	}
	return nil
}
