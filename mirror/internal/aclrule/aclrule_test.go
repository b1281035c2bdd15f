package aclrule

import (
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/metadata"
)

func sample() metadata.ACL {
	return metadata.ACL{
		ResourceType: kmsg.ACLResourceTypeTransactionalId, ResourceName: "orders-12", Principal: "User:alice",
		Operation: kmsg.ACLOperationWrite, Permission: kmsg.ACLPermissionTypeAllow,
	}
}

func TestRulesMatchWholeFields(t *testing.T) {
	for list, want := range map[string]bool{
		"*": true, "": false, "TOPIC": false, "transactional_id": true, "TransactionalId;": true, "any;*;any": true,
		"*;orders": false, "*;orders-.*": true, `*;orders-\d{1,2};write`: true, "*;*;READ": false, "*;*;*;deny": false,
		"TOPIC;x , * ; * ; * ; Allow ; User:alice": true, "*;*;*;*;User:ali": false, "*;*;*;*;User:(alice|bob)": true,
	} {
		if rules, err := Parse(list); err != nil || rules.Match(sample()) != want {
			t.Errorf("%q: error %v, want a match of %v", list, err, want)
		}
	}
}

func TestBadRulesNameTheirField(t *testing.T) {
	for list, want := range map[string]string{
		"TOPICS": "resource type", "*;(": "regular expression", "*;;READ": "a name", "*;*;PEEK": "operation", "*;*;*;maybe": "ALLOW or DENY",
		"*;*;*;*;*;*": "five fields",
	} {
		if _, err := Parse(list); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", list, err, want)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add(`TOPIC;a{1,2};read;allow;User:.*,GROUP`)
	f.Fuzz(func(t *testing.T, list string) {
		rules, err := Parse(list)
		// A rule put in front leaves the rest as they were, and can only add matches.
		more, moreErr := Parse("GROUP," + list)
		if (err == nil) != (moreErr == nil) || err == nil && (len(more) != len(rules)+1 || rules.Match(sample()) != more.Match(sample())) {
			t.Errorf("%q parses as %d rules (%v), and after another as %d (%v)", list, len(rules), err, len(more), moreErr)
		}
	})
}
