package security

import (
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"net"
	"strings"
	"time"

	"github.com/jcmturner/gokrb5/v8/client"
	"github.com/jcmturner/gokrb5/v8/config"
	"github.com/jcmturner/gokrb5/v8/gssapi"
	"github.com/jcmturner/gokrb5/v8/iana/keyusage"
	"github.com/jcmturner/gokrb5/v8/keytab"
	"github.com/jcmturner/gokrb5/v8/messages"
	"github.com/jcmturner/gokrb5/v8/spnego"
	"github.com/jcmturner/gokrb5/v8/types"
	"github.com/twmb/franz-go/pkg/sasl"

	"github.com/kmirror/kmirror/protocol/props"
)

// kerberos is GSSAPI with a keytab. It renews by logging in afresh whenever its ticket for a broker is
// older than sasl.kerberos.min.time.before.relogin, so it never holds one that is near its end.
type kerberos struct {
	user, realm, service string
	keytab               *keytab.Keytab
	config               *config.Config
	reuse                time.Duration // How long a ticket is used.

	mu      contextMutex             // Guards tickets, and is held while the KDC is asked.
	tickets map[string]serviceTicket // By host.
}

// A serviceTicket is the outcome of asking the KDC for one broker's ticket.
type serviceTicket struct {
	ticket  messages.Ticket
	key     types.EncryptionKey
	failure error     // If set, there is no ticket.
	until   time.Time // When to ask again.
}

func newKerberos(v props.Values, l login) (sasl.Mechanism, error) {
	settings := props.Decode[kerberosSettings](v)
	k := &kerberos{
		service: cmp.Or(settings.Service, l.options["serviceName"]),
		keytab:  keytab.New(),
		reuse:   time.Duration(settings.ReloginMillis) * time.Millisecond,
		mu:      newContextMutex(),
		tickets: map[string]serviceTicket{},
	}
	k.user, k.realm, _ = strings.Cut(cmp.Or(settings.Principal, l.options["principal"]), "@")
	data, err := base64.StdEncoding.DecodeString(settings.KeytabBase64)
	switch {
	case len(data) == 0 || !v.IsSet(krb5Setting):
		return nil, cmp.Or(l.refuse("name a keytab with the option keyTab", "useTicketCache"),
			fmt.Errorf("GSSAPI needs %s and %s, which kafka-mirrors.sh fills in from the JAAS option keyTab and krb5.conf",
				keytabSetting, krb5Setting))
	case err != nil || k.keytab.Unmarshal(data) != nil: // Its errors quote the keys.
		return nil, errors.New("the keytab is damaged, or is no keytab")
	case k.user == "" || k.service == "":
		return nil, errors.New("GSSAPI needs the JAAS option principal, and sasl.kerberos.service.name")
	}
	if k.config, err = parseKrb5Conf(settings.Krb5Conf); err != nil {
		return nil, err
	}
	k.realm = cmp.Or(k.realm, k.config.LibDefaults.DefaultRealm)
	return k, nil
}

func (*kerberos) Name() string { return kerberosName }

func (k *kerberos) client() *client.Client {
	// Active Directory does not answer the probe for FAST.
	return client.NewWithKeytab(k.user, k.realm, k.keytab, k.config, client.DisablePAFXFAST(true))
}

// Authenticate implements sasl.Mechanism. The library gives each KDC five seconds, and cannot be interrupted.
func (k *kerberos) Authenticate(ctx context.Context, address string) (sasl.Session, []byte, error) {
	if err := k.mu.lock(ctx); err != nil {
		return nil, nil, err
	}
	defer k.mu.unlock()
	host, _, _ := net.SplitHostPort(address)
	t := k.tickets[host]
	if !time.Now().Before(t.until) {
		t = k.obtain(k.service + "/" + strings.ToLower(host))
		k.tickets[host] = t
	}
	if t.failure != nil {
		return nil, nil, t.failure
	}
	token, err := spnego.NewKRB5TokenAPREQ(k.client(), t.ticket, t.key, []int{gssapi.ContextFlagInteg, gssapi.ContextFlagConf}, nil)
	if err != nil {
		return nil, nil, err
	}
	message, err := token.Marshal()
	return kerberosSession{t.key}, message, err
}

func (k *kerberos) obtain(service string) (t serviceTicket) {
	c := k.client()
	defer c.Destroy()
	if t.failure = c.Login(); t.failure == nil {
		t.ticket, t.key, t.failure = c.GetServiceTicket(service)
	}
	t.until = time.Now().Add(k.reuse)
	if t.failure != nil {
		t.failure = fmt.Errorf("get a ticket for %s as %s@%s: %w", service, k.user, k.realm, t.failure)
		t.until = time.Now().Add(retryPause)
	}
	return t
}

type kerberosSession struct{ key types.EncryptionKey }

// Challenge checks the broker's offer of security layers, which proves that it could read our ticket, and takes none (RFC 4752).
func (s kerberosSession) Challenge(challenge []byte) (bool, []byte, error) {
	var offer gssapi.WrapToken
	if err := offer.Unmarshal(challenge, true); err != nil {
		return false, nil, err
	}
	if _, err := offer.Verify(s.key, keyusage.GSSAPI_ACCEPTOR_SEAL); err != nil {
		return false, nil, err
	}
	choice, err := gssapi.NewInitiatorWrapToken([]byte{noSecurityLayer, 0, 0, 0}, s.key)
	if err != nil {
		return false, nil, err
	}
	message, err := choice.Marshal()
	return true, message, err
}
