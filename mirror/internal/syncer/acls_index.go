package syncer

// This file answers which names an ACL covers, and which ACLs it overlaps, without a pass over all of them.

import (
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/metadata"
)

// sortedNames are the names of resources, in order.
type sortedNames []string

// anyCoveredBy reports whether acl is about a topic of one of these names.
func (s sortedNames) anyCoveredBy(acl metadata.ACL) bool {
	return acl.ResourceType == kmsg.ACLResourceTypeTopic && s.anyMatches(acl)
}

// anyMatches reports whether acl's resource pattern matches one of the names.
func (s sortedNames) anyMatches(acl metadata.ACL) bool {
	i, found := slices.BinarySearch(s, acl.ResourceName)
	if acl.PatternType == kmsg.ACLResourcePatternTypePrefixed {
		return i < len(s) && strings.HasPrefix(s[i], acl.ResourceName)
	}
	return found || acl.ResourceName == "*" && len(s) > 0
}

// resourcePatterns are those of some ACLs.
type resourcePatterns struct {
	names sortedNames // Of all the patterns, prefixes included.
	// prefixes has the prefixed patterns, and "" for the wildcard.
	prefixes map[string]bool
}

// overlaps reports whether some resource is matched both by acl's pattern and by one of these.
func (p *resourcePatterns) overlaps(acl metadata.ACL) bool {
	for length := range len(acl.ResourceName) + 1 {
		if p.prefixes[acl.ResourceName[:length]] {
			return true
		}
	}
	return p.names.anyMatches(acl)
}

// An aclIndex holds ACLs of one permission.
type aclIndex struct {
	permission kmsg.ACLPermissionType
	// patterns has each ACL twice: under its principal, and under anyPrincipal.
	patterns map[aclIndexKey]map[kmsg.ACLOperation]*resourcePatterns
}

type aclIndexKey struct {
	resourceType kmsg.ACLResourceType
	principal    string
	anyPrincipal bool
}

// indexACLs indexes those of acls that have a permission.
func indexACLs(acls []metadata.ACL, permission kmsg.ACLPermissionType) aclIndex {
	x := aclIndex{permission: permission, patterns: map[aclIndexKey]map[kmsg.ACLOperation]*resourcePatterns{}}
	for _, acl := range acls {
		if acl.Permission == permission {
			x.add(aclIndexKey{resourceType: acl.ResourceType, principal: acl.Principal}, acl)
			x.add(aclIndexKey{resourceType: acl.ResourceType, anyPrincipal: true}, acl)
		}
	}
	for _, byOperation := range x.patterns {
		for _, patterns := range byOperation {
			slices.Sort(patterns.names)
		}
	}
	return x
}

func (x aclIndex) add(key aclIndexKey, acl metadata.ACL) {
	if x.patterns[key] == nil {
		x.patterns[key] = map[kmsg.ACLOperation]*resourcePatterns{}
	}
	patterns := x.patterns[key][acl.Operation]
	if patterns == nil {
		patterns = &resourcePatterns{prefixes: map[string]bool{}}
		x.patterns[key][acl.Operation] = patterns
	}
	patterns.names = append(patterns.names, acl.ResourceName)
	if acl.PatternType == kmsg.ACLResourcePatternTypePrefixed {
		patterns.prefixes[acl.ResourceName] = true
	} else if acl.ResourceName == "*" {
		patterns.prefixes[""] = true
	}
}

// opposes reports whether acl and one in the index are a grant, and a denial that may take back some of what it allows.
func (x aclIndex) opposes(acl metadata.ACL) bool {
	if acl.Permission == x.permission {
		return false
	}
	keys := []aclIndexKey{{resourceType: acl.ResourceType, principal: acl.Principal}, {resourceType: acl.ResourceType, principal: everyone}}
	if acl.Principal == everyone {
		keys = []aclIndexKey{{resourceType: acl.ResourceType, anyPrincipal: true}}
	}
	for _, key := range keys {
		for operation, patterns := range x.patterns[key] {
			narrows := takesBack(operation, acl.Operation)
			if acl.Permission == kmsg.ACLPermissionTypeDeny {
				narrows = takesBack(acl.Operation, operation)
			}
			if narrows && patterns.overlaps(acl) {
				return true
			}
		}
	}
	return false
}

// takesBack reports whether denying one operation may take back some of what allowing another gives.
func takesBack(denied, allowed kmsg.ACLOperation) bool {
	implied := denied == kmsg.ACLOperationDescribe || denied == kmsg.ACLOperationDescribeConfigs
	return denied == allowed || denied == kmsg.ACLOperationAll || allowed == kmsg.ACLOperationAll || implied
}
