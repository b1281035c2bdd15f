package security

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// A nameRule is one of sasl.kerberos.principal.to.local.rules. The zero rule is DEFAULT.
type nameRule struct {
	components  int            // It applies to principals with so many, apart from the realm.
	format      string         // Where $0 is the realm, and $1 and $2 are the components.
	match       *regexp.Regexp // Nil for any.
	from        *regexp.Regexp // Nil for no substitution.
	replacement string         // In the syntax of regexp.Expand.
	global      bool
	caseFlag    string
}

var (
	nameRuleSyntax = regexp.MustCompile(`^RULE:\[([1-9]):([^\]]*)\](?:\(([^)]*)\))?(?:s/([^/]*)/([^/]*)/(g)?)?/?([LU])?$`)
	formatPart     = regexp.MustCompile(`\$\d*`)
)

// parseNameRules reads DEFAULT and RULE:[n:format](pattern)s/from/to/g/L, separated by commas.
func parseNameRules(text string) (rules []nameRule, err error) {
	for item := range strings.SplitSeq(text, ",") {
		var r nameRule
		switch item = strings.TrimSpace(item); item {
		case "":
			continue
		case "DEFAULT":
		default:
			r, err = parseNameRule(item)
		}
		if err != nil {
			return nil, fmt.Errorf("rule %d: %w", len(rules)+1, err)
		}
		rules = append(rules, r)
	}
	return rules, nil
}

func parseNameRule(text string) (r nameRule, err error) {
	m := nameRuleSyntax.FindStringSubmatch(text)
	if m == nil {
		return r, errors.New("it is neither DEFAULT nor RULE:[n:format](pattern)s/from/to/ with an optional g, and /L or /U")
	}
	r = nameRule{components: int(m[1][0] - '0'), format: m[2], replacement: goReplacement(m[5]), global: m[6] != "", caseFlag: m[7]}
	for _, part := range formatPart.FindAllString(r.format, -1) {
		if n, err := strconv.Atoi(part[1:]); err != nil || n > r.components {
			return r, fmt.Errorf("its format has %s, and can have only $0 to $%d", part, r.components)
		}
	}
	var fromErr error
	if m[3] != "" {
		r.match, err = regexp.Compile("^(?:" + m[3] + ")$")
	}
	if m[4] != "" {
		r.from, fromErr = regexp.Compile(m[4])
	}
	return r, cmp.Or(err, fromErr)
}

// apply takes the realm and then the components.
func (r nameRule) apply(parts []string, defaultRealm string) (name string, applies bool) {
	if r.components == 0 {
		return parts[1], parts[0] == defaultRealm
	}
	if r.components != len(parts)-1 {
		return "", false
	}
	name = formatPart.ReplaceAllStringFunc(r.format, func(part string) string {
		n, _ := strconv.Atoi(part[1:]) // Checked by parseNameRule.
		return parts[n]
	})
	switch {
	case r.match != nil && !r.match.MatchString(name):
		return "", false
	case r.from != nil && r.global:
		name = r.from.ReplaceAllString(name, r.replacement)
	case r.from != nil:
		if at := r.from.FindStringSubmatchIndex(name); at != nil {
			name = name[:at[0]] + string(r.from.ExpandString(nil, r.replacement, name, at)) + name[at[1]:]
		}
	}
	return withCase(name, r.caseFlag), true
}

// localName applies the first rule that fits a Kerberos principal.
func localName(rules []nameRule, components []string, realm, defaultRealm string) (string, error) {
	principal := strings.Join(components, "/") + "@" + realm
	parts := slices.Concat([]string{realm}, components)
	if len(components) == 0 || len(components) > 2 || strings.ContainsAny(strings.Join(parts, ""), "/@") {
		return "", fmt.Errorf("the principal %.200q is neither name@REALM nor name/host@REALM", principal)
	}
	for _, r := range rules {
		switch name, applies := r.apply(parts, defaultRealm); {
		case !applies:
		case name == "" || strings.ContainsAny(name, "/@"):
			return "", fmt.Errorf("sasl.kerberos.principal.to.local.rules turns %.200q into %.200q, which is no simple name", principal, name)
		default:
			return name, nil
		}
	}
	return "", fmt.Errorf("no rule in sasl.kerberos.principal.to.local.rules applies to %.200q", principal)
}
