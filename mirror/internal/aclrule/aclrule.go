// Package aclrule reads mirror.acl.include: rules separated by commas, each of the form
//
//	resourceType;resourceName;operation;permissionType;principal
//
// A field that is * or is left off the end matches anything. The name and the principal are patterns that must
// match the whole text, and the rest are Kafka's enum names in any case.
//
// A grant that gives power over the cluster itself is matched only by a rule that names the resource type CLUSTER.
package aclrule

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/pattern"
)

// A List matches the ACLs that any of its rules does.
type List []rule

// A rule's nil fields match anything.
type rule struct {
	resourceType    *kmsg.ACLResourceType
	operation       *kmsg.ACLOperation
	permission      *kmsg.ACLPermissionType
	name, principal *pattern.Pattern
}

// Parse reads a list of rules.
func Parse(list string) (List, error) {
	var rules List
	for _, text := range pattern.Split(list) {
		r, err := parseRule(text)
		if err != nil {
			return nil, fmt.Errorf("rule %q: %w", text, err)
		}
		rules = append(rules, r)
	}
	return rules, nil
}

// Check is Parse for a list that is being set. It also refuses a name or a principal that cannot be what was meant.
func Check(list string) error {
	rules, err := Parse(list)
	for _, r := range rules {
		err = cmp.Or(err, r.check())
	}
	return err
}

func (r rule) check() (err error) {
	if r.name != nil {
		err = pattern.CheckText(*r.name)
	}
	if r.principal == nil {
		return err
	}
	err = cmp.Or(err, pattern.CheckText(*r.principal))
	if err == nil && r.principal.IsName() && !strings.Contains(r.principal.String(), ":") {
		return fmt.Errorf("%q matches no principal: write User:%[1]s", r.principal)
	}
	return err
}

func parseRule(text string) (r rule, err error) {
	fields := strings.Split(strings.TrimRight(text, "; "), ";")
	if len(fields) > 5 {
		return r, errors.New("a rule has at most the five fields resourceType;resourceName;operation;permissionType;principal")
	}
	fields = append(fields, "*", "*", "*", "*")
	err = errors.Join(
		field(&r.resourceType, fields[0], kmsg.ParseACLResourceType, "a resource type, such as TOPIC, GROUP, CLUSTER or TRANSACTIONAL_ID"),
		field(&r.name, fields[1], pattern.Compile, "a name or a regular expression"),
		field(&r.operation, fields[2], kmsg.ParseACLOperation, "an operation, such as READ, WRITE, DESCRIBE or ALL"),
		field(&r.permission, fields[3], kmsg.ParseACLPermissionType, "ALLOW or DENY"),
		field(&r.principal, fields[4], pattern.Compile, "a principal or a regular expression"),
	)
	return r, err
}

func field[T any](to **T, text string, parse func(string) (T, error), want string) error {
	if text = strings.TrimSpace(text); text == "*" {
		return nil
	}
	value, err := parse(text)
	if err != nil || text == "" {
		return fmt.Errorf("%q is not * or %s", text, want)
	}
	*to = &value
	return nil
}

// Match reports whether some rule selects a.
func (l List) Match(a metadata.ACL) bool {
	return slices.ContainsFunc(l, func(r rule) bool { return r.fits(a) && (r.namesCluster() || !rulesCluster(a)) })
}

// LeavesOut reports whether a is not selected only because it gives power over the cluster.
func (l List) LeavesOut(a metadata.ACL) bool {
	return rulesCluster(a) && !l.Match(a) && slices.ContainsFunc(l, func(r rule) bool { return r.fits(a) })
}

func (r rule) fits(a metadata.ACL) bool {
	return is(r.resourceType, a.ResourceType) && is(r.operation, a.Operation) && is(r.permission, a.Permission) &&
		(r.name == nil || r.name.Match(a.ResourceName)) && (r.principal == nil || r.principal.Match(a.Principal))
}

func (r rule) namesCluster() bool {
	return r.resourceType != nil && *r.resourceType == kmsg.ACLResourceTypeCluster
}

// rulesCluster reports whether a lets its principal act as a broker, or change ACLs, mirrors or brokers' settings.
func rulesCluster(a metadata.ACL) bool {
	if a.ResourceType != kmsg.ACLResourceTypeCluster || a.Permission != kmsg.ACLPermissionTypeAllow {
		return false
	}
	switch a.Operation {
	case kmsg.ACLOperationClusterAction, kmsg.ACLOperationAlter, kmsg.ACLOperationAlterConfigs, kmsg.ACLOperationAll:
		return true
	}
	return false
}

// is compares enums, in each of which 1 is ANY.
func is[T ~int8](want *T, have T) bool { return want == nil || *want == 1 || *want == have }
