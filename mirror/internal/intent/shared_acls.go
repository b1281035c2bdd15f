package intent

// A cluster remembers which ACLs it has held together with each source. When the source later mirrors this cluster, that tells an
// ACL which was revoked here from one which only the source ever had. The memory outlives the mirror, as a failback may.

import (
	"encoding/json"

	"github.com/kmirror/kmirror/broker/metadata"
)

// SharedACLs returns the ACLs that this cluster has held together with a source, and has not since seen that source drop.
// The caller owns the map. An ACL's value is false if it has no entry yet, as when an earlier release copied it.
func (v *View) SharedACLs(clusterID string) map[metadata.ACL]bool {
	shared := map[metadata.ACL]bool{}
	for acl, owner := range v.Image.ACLs {
		if isMirrorOf(owner, clusterID) {
			shared[acl] = false
		}
	}
	for key := range v.Image.Entries(sharedSpace + clusterID) {
		var acl metadata.OwnedACL
		if json.Unmarshal([]byte(key), &acl) == nil {
			shared[acl.ACL] = true
		}
	}
	return shared
}

// SharedACLEntry returns the entry to put so that an ACL is remembered as shared with a source, or is forgotten.
func SharedACLEntry(clusterID string, acl metadata.ACL, shared bool) metadata.Entry {
	key, _ := json.Marshal(&metadata.OwnedACL{ACL: acl}) // Strings and numbers always have a JSON form.
	entry := metadata.Entry{Space: sharedSpace + clusterID, Key: string(key)}
	if shared {
		entry.Value = []byte("{}")
	}
	return entry
}
