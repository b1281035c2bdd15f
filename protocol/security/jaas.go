package security

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"
)

// A login is one JAAS login module and its options.
type login struct {
	module  string
	options map[string]string
}

// A jaasReader reads the value of sasl.jaas.config. Its errors give a position, since any text may be part of a secret.
type jaasReader struct {
	text string
	at   int   // The index in text of the next byte to read.
	err  error // The first error. Reading goes on after it, to no effect.
}

// parseJAAS reads `module flag key=value ... ;`, where a value may be in single or double quotes. Empty text is an empty login.
func parseJAAS(text string) (login, error) {
	r := &jaasReader{text: text}
	l := login{options: map[string]string{}}
	r.skip()
	if r.at == len(text) {
		return l, r.err
	}
	l.module = r.word("=;", "the class of a login module")
	start := r.at
	flag := r.word("=;", "a flag such as required")
	if !slices.Contains([]string{"required", "requisite", "sufficient", "optional"}, strings.ToLower(flag)) {
		r.fail(start, "expected a flag such as required")
	}
	for r.err == nil && !r.take(';') {
		key := r.value("=;", "an option, or the final ;")
		if !r.take('=') {
			r.fail(r.at, "expected = (a value with spaces needs quotes)")
		}
		l.options[key] = r.value(";", "a value")
	}
	if r.at < len(text) {
		r.fail(r.at, "there is more after the final ; (a value with ; needs quotes, and only one module is allowed)")
	}
	if r.err != nil {
		return login{}, r.err
	}
	return l, nil
}

func (r *jaasReader) fail(at int, why string) {
	if r.err == nil {
		r.err = fmt.Errorf("sasl.jaas.config, at character %d: %s", utf8.RuneCountInString(r.text[:at])+1, why)
	}
}

// skip passes over white space and comments.
func (r *jaasReader) skip() {
	for {
		rest := strings.TrimLeftFunc(r.text[r.at:], unicode.IsSpace)
		r.at = len(r.text) - len(rest)
		if after, ok := strings.CutPrefix(rest, "/*"); ok {
			_, rest, _ = strings.Cut(after, "*/")
		} else if after, ok := strings.CutPrefix(rest, "//"); ok {
			_, rest, _ = strings.Cut(after, "\n")
		} else {
			return
		}
		r.at = len(r.text) - len(rest)
	}
}

func (r *jaasReader) take(c byte) bool {
	if r.at == len(r.text) || r.text[r.at] != c {
		return false
	}
	r.at++
	r.skip()
	return true
}

// word reads up to white space or one of stops.
func (r *jaasReader) word(stops, what string) string {
	rest := r.text[r.at:]
	if end := strings.IndexFunc(rest, func(c rune) bool { return unicode.IsSpace(c) || strings.ContainsRune(stops, c) }); end >= 0 {
		rest = rest[:end]
	}
	if i := strings.IndexAny(rest, "“”‘’„"); i >= 0 {
		r.fail(r.at+i, `a curly quote; write a straight one (")`)
	} else if i := strings.IndexAny(rest, `"'`); i >= 0 {
		r.fail(r.at+i, "a quote in the middle of a word")
	} else if rest == "" {
		r.fail(r.at, "expected "+what)
	}
	r.at += len(rest)
	r.skip()
	return rest
}

// value reads a word or a quoted string, which has Java's escapes.
func (r *jaasReader) value(stops, what string) string {
	if r.at == len(r.text) || r.text[r.at] != '"' && r.text[r.at] != '\'' {
		return r.word(stops, what)
	}
	var value []byte
	for i := r.at + 1; i < len(r.text); i++ {
		c := r.text[i]
		if c == r.text[r.at] {
			r.at = i + 1
			r.skip()
			return string(value)
		}
		if c == '\\' && i+1 < len(r.text) {
			i++
			if c = r.text[i]; strings.IndexByte("abfnrtv", c) >= 0 {
				c = "\a\b\f\n\r\t\v"[strings.IndexByte("abfnrtv", c)]
			}
		}
		value = append(value, c)
	}
	r.fail(r.at, "this quote is never closed")
	return ""
}

// loginFor parses sasl.jaas.config, whose module must be one whose part in a mechanism is built in.
func loginFor(mechanism, text string) (login, error) {
	l, err := parseJAAS(text)
	// Java takes either of these for PLAIN and SCRAM alike: all that they do is hold a name and password.
	modules := []string{kafkaSecurity + "plain.PlainLoginModule", kafkaSecurity + "scram.ScramLoginModule"}
	switch mechanism {
	case scram256Name, scram512Name:
		slices.Reverse(modules)
	case kerberosName:
		modules = []string{"com.sun.security.auth.module.Krb5LoginModule", "com.ibm.security.auth.module.Krb5LoginModule"}
	case bearerName:
		modules = []string{kafkaSecurity + "oauthbearer.OAuthBearerLoginModule"}
	case awsName:
		modules = []string{"software.amazon.msk.auth.iam.IAMLoginModule"}
	}
	if err != nil || l.module == "" || isClass(l.module, modules...) {
		return l, err
	}
	named := "the login module"
	if regexp.MustCompile(`^\w+(\.[\w$]+){2,}$`).MatchString(l.module) {
		named = l.module
	}
	return l, fmt.Errorf("sasl.jaas.config: %s is not supported for sasl.mechanism %s, which takes %s", named, mechanism, modules[0])
}

// refuse fails if the login has any of some options, other than as false. A trailing * matches any ending.
func (l login) refuse(instead string, names ...string) error {
	for key, value := range l.options {
		for _, name := range names {
			prefix, wild := strings.CutSuffix(name, "*")
			if (key == name || wild && strings.HasPrefix(key, prefix)) && !strings.EqualFold(value, "false") {
				return fmt.Errorf("sasl.jaas.config: the option %s is not supported; %s", key, instead)
			}
		}
	}
	return nil
}
