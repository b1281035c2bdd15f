package intent

// A cluster remembers which ACLs it has held together with each source. When the source later mirrors this cluster, that tells an
// ACL which was revoked here from one which only the source ever had. The memory outlives the mirror, as a failback may.

import (
	"encoding/json"
	"iter"
	"maps"
	"slices"

	"github.com/kmirror/kmirror/broker/metadata"
)

// RememberedACLs yields the ACLs that this cluster has held together with a source, and has not since seen that source drop.
func (v *View) RememberedACLs(clusterID string) iter.Seq[metadata.ACL] {
	return func(yield func(metadata.ACL) bool) {
		for key := range v.Image.Entries(sharedSpace + clusterID) {
			var acl metadata.OwnedACL
			if json.Unmarshal([]byte(key), &acl) == nil && !yield(acl.ACL) {
				return
			}
		}
	}
}

// SharedACLs returns RememberedACLs, each with the value true. With false it adds the copies that are not remembered yet, as when
// an earlier release made them. The caller owns the map.
func (v *View) SharedACLs(clusterID string) map[metadata.ACL]bool {
	shared := make(map[metadata.ACL]bool, len(v.Image.ACLs))
	for acl, owner := range v.Image.ACLs {
		if source, copied := sourceOfACL(owner); copied && source == clusterID {
			shared[acl] = false
		}
	}
	for acl := range v.RememberedACLs(clusterID) {
		shared[acl] = true
	}
	return shared
}

// FormerSources returns the ids of the clusters from which ACLs here were copied, and of which no topic is mirrored any more.
func (v *View) FormerSources() []string {
	former := map[string]bool{}
	for _, owner := range v.Image.ACLs {
		if source, copied := sourceOfACL(owner); copied {
			former[source] = true
		}
	}
	for name := range v.inUse {
		delete(former, v.Mirrors[name].Entry.SourceClusterID)
	}
	return slices.Sorted(maps.Keys(former))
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
