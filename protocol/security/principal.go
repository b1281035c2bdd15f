package security

import (
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// A rule turns the subjects that it matches into a user's name. The zero rule is DEFAULT, which keeps any subject as it is.
type rule struct {
	pattern     *regexp.Regexp
	replacement string // In the syntax of regexp.Expand.
	caseFlag    string // L for lower case, U for upper case, or empty.
}

var (
	ruleSyntax  = regexp.MustCompile(`^\s*(?:DEFAULT|RULE:((?:\\.|[^\\/])*)/((?:\\.|[^\\/])*)/([LU]?))\s*(?:,|$)`)
	replacePart = regexp.MustCompile(`\\.|\$\d`)
)

// parseRules reads ssl.principal.mapping.rules: DEFAULT and RULE:pattern/replacement/[L|U], separated by commas.
func parseRules(text string) (rules []rule, err error) {
	for text != "" {
		m := ruleSyntax.FindStringSubmatch(text)
		if m == nil {
			return nil, fmt.Errorf("rule %d is neither DEFAULT nor RULE:pattern/replacement/ with an optional L or U", len(rules)+1)
		}
		var r rule
		text = text[len(m[0]):]
		if strings.HasPrefix(strings.TrimSpace(m[0]), "RULE:") {
			if r.pattern, err = regexp.Compile("^(?:" + m[1] + ")$"); err != nil {
				return nil, fmt.Errorf("rule %d: %w", len(rules)+1, err)
			}
			r.caseFlag = m[3]
			r.replacement = goReplacement(m[2])
		}
		rules = append(rules, r)
	}
	if len(rules) == 0 {
		return nil, errors.New("there is no rule; write DEFAULT")
	}
	return rules, nil
}

// goReplacement translates one of Java's. To Go, $1x would be a group named 1x.
func goReplacement(java string) string {
	return replacePart.ReplaceAllStringFunc(java, func(part string) string {
		if part[0] == '$' {
			return "${" + part[1:] + "}"
		}
		return strings.ReplaceAll(part[1:], "$", "$$")
	})
}

func withCase(name, flag string) string {
	switch flag {
	case "L":
		return strings.ToLower(name)
	case "U":
		return strings.ToUpper(name)
	}
	return name
}

// userOf applies the first rule that matches a subject.
func userOf(rules []rule, subject string) (string, error) {
	for _, r := range rules {
		if r.pattern == nil {
			return subject, nil
		}
		if !r.pattern.MatchString(subject) {
			continue
		}
		return withCase(r.pattern.ReplaceAllString(subject, r.replacement), r.caseFlag), nil
	}
	return "", fmt.Errorf("no rule in ssl.principal.mapping.rules matches %q", subject)
}

// The name's ending tells encoding/asn1 that it is a SET.
type rawAttributeSET []struct {
	Type  asn1.ObjectIdentifier
	Value asn1.RawValue
}

// subjectOf spells a certificate's subject as Java does, which is how existing ACLs have it. Go's
// own form reorders the parts and lacks DC and UID.
func subjectOf(c *x509.Certificate) string {
	keywords := map[string]string{
		"2.5.4.3": "CN", "2.5.4.6": "C", "2.5.4.7": "L", "2.5.4.8": "ST", "2.5.4.9": "STREET", "2.5.4.10": "O", "2.5.4.11": "OU",
		"0.9.2342.19200300.100.1.25": "DC", "0.9.2342.19200300.100.1.1": "UID",
	}
	var sets []rawAttributeSET
	_, _ = asn1.Unmarshal(c.RawSubject, &sets) // It parsed when the certificate did.
	var parts []string
	for _, set := range slices.Backward(sets) {
		var attributes []string
		for _, a := range set {
			var value string
			_, err := asn1.Unmarshal(a.Value.FullBytes, &value)
			if keyword := keywords[a.Type.String()]; keyword != "" && err == nil {
				escaped := strings.TrimPrefix(pkix.Name{CommonName: value}.String(), "CN=")
				attributes = append(attributes, keyword+"="+strings.ReplaceAll(escaped, "=", `\=`))
			} else {
				attributes = append(attributes, fmt.Sprintf("%s=#%x", a.Type, a.Value.FullBytes))
			}
		}
		parts = append(parts, strings.Join(attributes, "+"))
	}
	return strings.Join(parts, ",")
}
