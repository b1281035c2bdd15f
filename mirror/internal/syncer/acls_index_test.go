package syncer

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/aclrule"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/remote"
)

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

func randomACL(r *rand.Rand) metadata.ACL {
	acl := metadata.ACL{
		ResourceType: pick(r, kmsg.ACLResourceTypeTopic, kmsg.ACLResourceTypeGroup),
		ResourceName: pick(r, "a", "ab", "abc", "b", "ba", "*"),
		PatternType:  pick(r, kmsg.ACLResourcePatternTypeLiteral, kmsg.ACLResourcePatternTypePrefixed),
		Principal:    pick(r, "User:x", "User:y", everyone),
		Operation:    pick(r, kmsg.ACLOperationRead, kmsg.ACLOperationWrite, kmsg.ACLOperationDescribe, kmsg.ACLOperationAll),
		Permission:   pick(r, kmsg.ACLPermissionTypeAllow, kmsg.ACLPermissionTypeDeny),
	}
	if acl.ResourceName == "*" {
		acl.PatternType = kmsg.ACLResourcePatternTypeLiteral
	}
	return acl
}

// narrows is the definition that the index must agree with.
func narrows(denial, grant metadata.ACL) bool {
	return denial.Permission == kmsg.ACLPermissionTypeDeny && grant.Permission == kmsg.ACLPermissionTypeAllow &&
		(denial.Principal == grant.Principal || denial.Principal == everyone || grant.Principal == everyone) &&
		takesBack(denial.Operation, grant.Operation) &&
		(denial.Covers(grant.ResourceType, grant.ResourceName) || grant.Covers(denial.ResourceType, denial.ResourceName))
}

func TestIndexesAgreeWithAPassOverEverything(t *testing.T) {
	for seed := range uint64(5000) {
		r := rand.New(rand.NewPCG(seed, 0))
		acl := randomACL(r)
		held := []metadata.ACL{randomACL(r), randomACL(r), randomACL(r)}
		want := slices.ContainsFunc(held, func(other metadata.ACL) bool { return narrows(acl, other) || narrows(other, acl) })
		got := indexACLs(held, kmsg.ACLPermissionTypeAllow).opposes(acl) || indexACLs(held, kmsg.ACLPermissionTypeDeny).opposes(acl)
		if got != want {
			t.Fatalf("seed %d: %v opposes one of %v: got %v", seed, acl, held, got)
		}
		topics := slices.DeleteFunc(sortedNames{"a", "ab", "abc", "b", "ba"}, func(string) bool { return r.IntN(3) > 0 })
		want = slices.ContainsFunc(topics, func(name string) bool { return acl.Covers(kmsg.ACLResourceTypeTopic, name) })
		if got := topics.anyCoveredBy(acl); got != want {
			t.Fatalf("seed %d: %v covers one of %v: got %v", seed, acl, topics, got)
		}
	}
}

// BenchmarkDiffACLs has ten ACLs for each topic, of which half are new, and every other topic stopped.
func BenchmarkDiffACLs(b *testing.B) {
	for _, count := range []int{6_000, 60_000} {
		rules, _ := aclrule.Parse("*")
		m := &intent.Mirror{Name: "dr", Settings: intent.Settings{ACLs: rules}}
		v := &intent.View{Image: &metadata.Image{ACLs: map[metadata.ACL]string{}}, Topics: map[string]*intent.Topic{}}
		var theirs remote.Access
		for i := range count {
			name := fmt.Sprint("topic-", i/10)
			goal := []lifecycle.Goal{lifecycle.Follow, lifecycle.Stop}[i/10%2]
			v.Topics[name] = &intent.Topic{Topic: &metadata.Topic{Name: name}, Entry: intent.TopicEntry{Mirror: "dr", Goal: goal}}
			acl := metadata.ACL{
				ResourceType: kmsg.ACLResourceTypeTopic,
				ResourceName: name,
				Principal:    fmt.Sprint("User:", i),
				Host:         "*",
				Permission:   []kmsg.ACLPermissionType{kmsg.ACLPermissionTypeAllow, kmsg.ACLPermissionTypeDeny}[i/2%2],
			}
			if i%2 == 0 {
				theirs.ACLs = append(theirs.ACLs, acl)
			} else {
				v.Image.ACLs[acl] = m.ACLOwner()
			}
		}
		b.Run(fmt.Sprint(count), func(b *testing.B) {
			for b.Loop() {
				DiffACLs(v, m, theirs, false)
			}
		})
	}
}
