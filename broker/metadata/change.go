package metadata

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/protocol"
)

// ErrConflict is the code of a Change whose Require did not hold. Read the image again and decide afresh.
var ErrConflict = kerr.InvalidUpdateVersion

// ErrUndecided is wrapped when the call that carried a Change failed, as for want of credentials, and so says nothing of the Change.
var ErrUndecided = errors.New("the controller gave no decision")

// A Change is a request to the controller: at most one operation, and any number of entries. It happens
// whole or not at all. It is sent again until a controller answers, and still takes effect once and gets its true outcome.
type Change struct {
	// Serial numbers the changes of one run of a broker, in the order in which they are sent. The node sets it.
	Serial uint64 `json:",omitempty"`
	// Require lists entries that must have exactly these values, and Put those to store.
	Require []Entry `json:",omitempty"`
	Put     []Entry `json:",omitempty"`
	// ValidateOnly reports what would happen and changes nothing.
	ValidateOnly bool `json:",omitempty"`

	CreateTopic *CreateTopic `json:",omitempty"`
	AlterTopic  *AlterTopic  `json:",omitempty"`
	DeleteTopic *DeleteTopic `json:",omitempty"`
	SetConfigs  *SetConfigs  `json:",omitempty"`
	// CreateACL leaves an ACL that exists with the owner it has, unless a client writes it: then it is the client's.
	CreateACL *OwnedACL `json:",omitempty"`
	// DeleteACL with an owner deletes the ACL only if that owner wrote it.
	DeleteACL *OwnedACL `json:",omitempty"`
	// MustExist makes a DeleteACL that finds nothing to delete fail with RESOURCE_NOT_FOUND.
	MustExist bool `json:",omitempty"`

	Elect    *Elect    `json:",omitempty"`
	Reassign *Reassign `json:",omitempty"`

	// The rest are sent by a broker about itself and its replicas.

	Register         *Register         `json:",omitempty"`
	SetBrokerState   *SetBrokerState   `json:",omitempty"`
	Unregister       *int32            `json:",omitempty"`
	ClaimProducerIDs *ClaimProducerIDs `json:",omitempty"`
	AlterPartition   *AlterPartition   `json:"SetISR,omitempty"`
	LeaveISR         *LeaveISR         `json:",omitempty"`
	RestoreReplica   *RestoreReplica   `json:",omitempty"`
	ElectByLogs      *ElectByLogs      `json:",omitempty"`
	RaiseEpoch       *RaiseEpoch       `json:",omitempty"`
	MakeWritable     *MakeWritable     `json:"ReleaseFence,omitempty"`
}

// CreateTopic makes a topic. The controller does not check its settings.
type CreateTopic struct {
	Name    string
	ID      protocol.UUID // Drawn at random if zero.
	LocalID uint64        // Drawn at random if zero.
	// Either Partitions and ReplicationFactor, where -1 stands for the broker's default, or Assignment.
	Partitions, ReplicationFactor int
	Assignment                    [][]int32
	Configs                       map[string]string
	Internal                      bool
	ReadOnly                      *ReadOnly `json:"Fence"` // Makes every partition read-only from the start.
}

// AlterTopic changes a topic. Fields left at zero change nothing.
type AlterTopic struct {
	Name    string
	LocalID uint64 // If not zero, the topic must be this creation of the name.
	// Owner may change a topic that it holds read-only. If set, it must hold the topic, or take it by ReadOnly.
	Owner string
	Edit
	// Partitions raises the partition count. New partitions are read-only if the topic is, unless that is ending.
	Partitions int
	Assignment [][]int32 // Of the new partitions, if not left to the controller.
	// ReadOnly replaces the topic's. Unless it is Ending, it makes every partition read-only.
	ReadOnly *ReadOnly `json:"Fence"`
	// ID gives the topic another topic id. It needs Owner.
	ID protocol.UUID
}

// An Edit changes a set of settings.
type Edit struct {
	Replace bool              `json:",omitempty"` // Delete all that Set does not name.
	Set     map[string]string `json:",omitempty"`
	Delete  []string          `json:",omitempty"`
	// Base, unless empty, is the Digest of the settings on which the edit was worked out and checked.
	Base string `json:",omitempty"`
}

// Digest stands for a set of settings in an Edit's Base. It is never empty.
func Digest(settings map[string]string) string {
	hash := sha256.New()
	for _, name := range slices.Sorted(maps.Keys(settings)) {
		_, _ = fmt.Fprintf(hash, "%q=%q\n", name, settings[name]) // A hash takes every write.
	}
	return hex.EncodeToString(hash.Sum(nil)[:16])
}

// CheckBase fails with ErrConflict if the edit was worked out on other settings than these.
func (e Edit) CheckBase(settings map[string]string) error {
	if e.Base != "" && e.Base != Digest(settings) {
		return protocol.Errorf(ErrConflict, "the settings were changed at the same time; try again")
	}
	return nil
}

// Applied returns the edited settings as a new map, which is never nil.
func (e Edit) Applied(settings map[string]string) map[string]string {
	next := map[string]string{}
	if !e.Replace {
		maps.Copy(next, settings)
	}
	for _, name := range e.Delete {
		delete(next, name)
	}
	maps.Copy(next, e.Set)
	return next
}

// DeleteTopic deletes a topic that is not read-only.
type DeleteTopic struct {
	Name    string
	LocalID uint64
}

// SetConfigs changes the dynamic settings of a broker or group.
type SetConfigs struct {
	Resource
	Edit
}

// Register announces a new start of a broker.
type Register struct {
	Broker
	// NewestFormat is the highest format version that this start of the broker reads. Zero stands for 1.
	NewestFormat int `json:",omitempty"`
	// CleanEpoch is the broker's epoch when it last stopped with all its data on disk, or 0.
	CleanEpoch int64
	// Lost are the partitions whose logs have gone from directories that the broker still has.
	Lost []PartitionID `json:",omitempty"`
}

// SetBrokerState moves a registered broker to another state.
type SetBrokerState struct {
	Broker int32
	Epoch  int64
	State  BrokerState
}

// ClaimProducerIDs takes Count ids, if First is still the next one.
type ClaimProducerIDs struct{ First, Count int64 }
