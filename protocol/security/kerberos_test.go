package security

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/jcmturner/gokrb5/v8/iana/etypeID"
	"github.com/jcmturner/gokrb5/v8/keytab"
	"github.com/jcmturner/gokrb5/v8/messages"
	"github.com/jcmturner/gokrb5/v8/types"

	"github.com/kmirror/kmirror/internal/securitytest"
)

// rhel9Conf has the defaults of Red Hat Enterprise Linux 9.
const rhel9Conf = `includedir /etc/krb5.conf.d/
[logging]
    default = FILE:/var/log/krb5libs.log
[libdefaults]
    dns_lookup_realm = false
    ticket_lifetime = 24h
    renew_lifetime = 7d
    forwardable = true
    rdns = false
    pkinit_anchors = FILE:/etc/pki/tls/certs/ca-bundle.crt
    spake_preauth_groups = edwards25519
    dns_canonicalize_hostname = fallback
    qualify_shortname = ""
    default_realm = A.TEST
    default_ccache_name = KEYRING:persistent:%{uid}
[realms]
 A.TEST = {
     kdc = 127.0.0.1:1
 }
`

func keysOf(t testing.TB, password string, principals ...string) (*keytab.Keytab, []byte) {
	keys := keytab.New()
	for _, p := range principals {
		if err := keys.AddEntry(p, "A.TEST", password, time.Now(), 1, etypeID.AES256_CTS_HMAC_SHA1_96); err != nil {
			t.Fatal(err)
		}
	}
	data, _ := keys.Marshal()
	return keys, data
}

func kerberosListener(t testing.TB, keytabPath string) *Listener {
	return listen(t, "SASL_PLAINTEXT", settings{
		krb5PathSetting: securitytest.WriteFile(t, "krb5.conf", []byte(rhel9Conf)),
		"listener.name.l.gssapi.sasl.jaas.config": `com.sun.security.auth.module.Krb5LoginModule required keyTab="` + keytabPath +
			`" principal="kafka/host@A.TEST";`,
	})
}

// holderOf returns a client that already has a ticket, as a KDC with these keys would give it, and so asks none.
func holderOf(t testing.TB, keys *keytab.Keytab, principal, service string, ends time.Time) *Client {
	name, realm, _ := strings.Cut(principal, "@")
	began := time.Now().Add(-2 * time.Hour)
	ticket, key, err := messages.NewTicket(types.NewPrincipalName(1, name), realm, types.NewPrincipalName(1, service), "A.TEST",
		types.NewKrbFlags(), keys, etypeID.AES256_CTS_HMAC_SHA1_96, 1, began, began, ends, ends)
	conf, confErr := parseKrb5Conf(rhel9Conf)
	if err != nil || confErr != nil {
		t.Fatal(err, confErr)
	}
	return &Client{mechanism: &kerberos{
		user: name, realm: realm, keytab: keytab.New(), config: conf, mu: newContextMutex(),
		tickets: map[string]serviceTicket{"host": {ticket: ticket, key: key, until: time.Now().Add(time.Hour)}},
	}}
}

func TestKerberosListenerTakesOnlyGoodTickets(t *testing.T) {
	keys, data := keysOf(t, "s3cret", "kafka/host", "HTTP/host")
	otherKeys, otherData := keysOf(t, "other", "kafka/host")
	path := securitytest.WriteFile(t, "keytab", data)
	l := kerberosListener(t, path)
	later := time.Now().Add(time.Hour)
	wantUser := func(c *Client) {
		t.Helper()
		if got, err := connect(t, c, l, "host"); got != "User:app" {
			t.Errorf("logged in as %q, %v", got, err)
		}
	}
	good := holderOf(t, keys, "app/node@A.TEST", "kafka/host", later)
	wantUser(good)
	wantUser(good)
	rotated := holderOf(t, otherKeys, "app@A.TEST", "kafka/host", later)
	for want, c := range map[string]*Client{
		`no key for the ticket, which is for "kafka/host@A.TEST"`: rotated,
		`no key for the ticket, which is for "HTTP/host@A.TEST"`:  holderOf(t, keys, "app@A.TEST", "HTTP/host", later),
		"expired":                 holderOf(t, keys, "app@A.TEST", "kafka/host", time.Now().Add(-time.Hour)),
		`applies to "app@B.TEST"`: holderOf(t, keys, "app@B.TEST", "kafka/host", later),
	} {
		_, err := connect(t, c, l, "host")
		wantError(t, err, want)
	}

	_, first, _ := good.mechanism.Authenticate(t.Context(), "host:1")
	attempt, _ := l.Begin(kerberosName)
	offer, session, err := attempt.Step(t.Context(), first)
	if session != nil || err != nil {
		t.Fatalf("after the ticket alone: %v, %v", session, err)
	}
	offer[2] = 0 // Our own message, passed off as the client's.
	_, _, err = attempt.Step(t.Context(), offer)
	wantError(t, err, "is not valid")
	attempt, _ = l.Begin(kerberosName)
	_, _, err = attempt.Step(t.Context(), first)
	wantError(t, err, "used to log in before")

	if err := os.WriteFile(path, otherData, 0o600); err != nil {
		t.Fatal(err)
	}
	wantUser(rotated)
}

func TestKerberosPrincipalsBecomeUsers(t *testing.T) {
	for _, tc := range [][3]string{
		{"DEFAULT", "app/host@A.TEST", "app"},
		{`RULE:[1:$1@$0](.*@B\.TEST)s/@.*//, DEFAULT`, "App@B.TEST", "App"},
		{`RULE:[1:$1@$0](.*@B\.TEST)s/@.*///L`, "App@B.TEST", "app"},
		{`RULE:[1:$1](x),RULE:[2:$2-$1]/U`, "app/host@B.TEST", "HOST-APP"},
		{`RULE:[1:$1]s/a/b/`, "aa@A.TEST", "ba"},
		{`RULE:[1:$1]s/(a)/$1x/g`, "aa@A.TEST", "axax"},
		{`RULE:[1:$1](pp)`, "app@A.TEST", "no rule"},
		{`RULE:[1:$1@$0]`, "app@A.TEST", "no simple name"},
		{"DEFAULT", "a/b/c@A.TEST", "is neither"},
		{`RULE:[1:$2]`, "", "only $0 to $1"},
		{`DEFAULT,RULE:^CN=(.*)/$1/`, "", "rule 2"},
	} {
		name, realm, _ := strings.Cut(tc[1], "@")
		got := ""
		rules, err := parseNameRules(tc[0])
		if err == nil {
			got, err = localName(rules, strings.Split(name, "/"), realm, "A.TEST")
		}
		if got != tc[2] && (err == nil || !strings.Contains(tc[2], " ") || !strings.Contains(err.Error(), tc[2])) {
			t.Errorf("%s turns %s into %q, %v; want %s", tc[0], tc[1], got, err, tc[2])
		}
	}
}

func FuzzKerberos(f *testing.F) {
	keys, data := keysOf(f, "s3cret", "kafka/host")
	l := kerberosListener(f, securitytest.WriteFile(f, "keytab", data))
	_, first, _ := holderOf(f, keys, "app@A.TEST", "kafka/host", time.Now()).mechanism.Authenticate(f.Context(), "host:1")
	f.Add(first, `RULE:[1:$1@$0](.*)s/@.*//g/L,DEFAULT`)
	f.Add([]byte("\x05\x04\x00\xff\x00\x0c\x00\x0c0123456789abcdefghijklmn"), rhel9Conf)
	key := keys.Entries[0].Key
	f.Fuzz(func(t *testing.T, message []byte, text string) {
		attempt, _ := l.Begin(kerberosName)
		if _, session, _ := attempt.Step(t.Context(), message); session != nil {
			t.Error("one message logged in")
		}
		if _, err := (layerExchange{key: key}).takeChoice(t.Context(), nil, message); err == nil {
			t.Error("a choice was taken without the key")
		}
		_, _ = parseKrb5Conf(text)
		rules, _ := parseNameRules(text)
		if name, err := localName(rules, []string{"app"}, "A.TEST", "A.TEST"); err == nil && (name == "" || strings.ContainsAny(name, "/@")) {
			t.Errorf("%q gives the user %q", text, name)
		}
	})
}
