package security

// This file is a listener's end of GSSAPI (RFC 4752 and RFC 4121). The library's own acceptor is for HTTP, and keeps global state.

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/asn1"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/jcmturner/gokrb5/v8/crypto"
	"github.com/jcmturner/gokrb5/v8/gssapi"
	"github.com/jcmturner/gokrb5/v8/iana"
	"github.com/jcmturner/gokrb5/v8/iana/etypeID"
	"github.com/jcmturner/gokrb5/v8/iana/flags"
	"github.com/jcmturner/gokrb5/v8/iana/keyusage"
	"github.com/jcmturner/gokrb5/v8/iana/msgtype"
	"github.com/jcmturner/gokrb5/v8/keytab"
	"github.com/jcmturner/gokrb5/v8/messages"
	"github.com/jcmturner/gokrb5/v8/spnego"
	"github.com/jcmturner/gokrb5/v8/types"

	"github.com/kmirror/kmirror/protocol/props"
)

// noSecurityLayer is the one choice that Kafka has: TLS protects the connection, or nothing does.
const noSecurityLayer = 1

// A kerberosServer checks tickets against a keytab. It never calls a KDC.
type kerberosServer struct {
	keytabPath string
	// service is the principal that tickets must be for, or nil for any in the keytab.
	service      *types.PrincipalName
	defaultRealm string
	skew         time.Duration
	rules        []nameRule
	replays      replayCache
}

func newKerberosServer(v props.Values, l login) (*kerberosServer, error) {
	settings := props.Decode[kerberosSettings](v)
	s := &kerberosServer{keytabPath: strings.TrimPrefix(l.options["keyTab"], "file:")}
	name, realm, _ := strings.Cut(l.options["principal"], "@")
	if s.keytabPath == "" || name == "" {
		return nil, errors.New("the listener's gssapi.sasl.jaas.config needs the options keyTab and principal; " +
			"for another mechanism set sasl.enabled.mechanisms to some of PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 and OAUTHBEARER")
	}
	conf, err := parseKrb5Conf(settings.Krb5Conf)
	if err != nil {
		return nil, err
	}
	s.defaultRealm = cmp.Or(conf.LibDefaults.DefaultRealm, realm)
	s.skew = conf.LibDefaults.Clockskew
	if s.rules, err = parseNameRules(v.String(nameRulesSetting)); err != nil {
		return nil, err
	}
	keys, err := s.readKeytab()
	if err != nil || name == "*" {
		return s, err
	}
	s.service = &types.PrincipalName{NameString: strings.Split(name, "/")}
	for _, e := range keys.Entries {
		if slices.Equal(e.Principal.Components, s.service.NameString) {
			return s, nil
		}
	}
	return nil, fmt.Errorf("the keytab %s has no key for %s", s.keytabPath, l.options["principal"])
}

// readKeytab is called at each login, so that new keys need no restart.
func (s *kerberosServer) readKeytab() (*keytab.Keytab, error) {
	data, err := props.ReadFile(s.keytabPath)
	if err != nil {
		return nil, fmt.Errorf("read the keytab: %w", err)
	}
	keys := keytab.New()
	if keys.Unmarshal(data) != nil { // Its errors quote the keys.
		return nil, fmt.Errorf("the keytab %s is damaged, or is no keytab", s.keytabPath)
	}
	return keys, nil
}

// step takes the client's ticket. A client that wants proof of who we are gets that first.
func (s *kerberosServer) step(_ context.Context, a *Attempt, message []byte) ([]byte, error) {
	keys, err := s.readKeytab()
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrUndecided, err)
	}
	req, err := s.accept(keys, message)
	if err != nil {
		return nil, err
	}
	ticket := req.Ticket.DecryptedEncPart
	if a.user, err = localName(s.rules, ticket.CName.NameString, ticket.CRealm, s.defaultRealm); err != nil {
		return nil, err
	}
	exchange := layerExchange{key: ticket.Key, sequence: uint32(req.Authenticator.SeqNumber)}
	if len(req.Authenticator.SubKey.KeyValue) > 0 {
		exchange.key = req.Authenticator.SubKey
	}
	if req.APOptions.At(flags.APOptionMutualRequired) == 0 {
		return exchange.offer(a)
	}
	a.next = func(_ context.Context, a *Attempt, _ []byte) ([]byte, error) { return exchange.offer(a) }
	return mutualReply(req, exchange.sequence)
}

// accept returns a request whose ticket and authenticator are decrypted, and hold.
func (s *kerberosServer) accept(keys *keytab.Keytab, message []byte) (_ *messages.APReq, err error) {
	malformed := errors.New("the GSSAPI message is no Kerberos ticket")
	defer func() {
		if recover() != nil { // The library slices by lengths that it does not check.
			err = malformed
		}
	}()
	var token spnego.KRB5Token
	if token.Unmarshal(message) != nil || !token.IsAPReq() {
		return nil, malformed
	}
	req := &token.APReq
	if req.Ticket.DecryptEncPart(keys, s.service) != nil {
		return nil, fmt.Errorf("the broker has no key for the ticket, which is for %.200q with key version %d",
			req.Ticket.SName.PrincipalNameString()+"@"+req.Ticket.Realm, req.Ticket.EncPart.KVNO)
	}
	ticket := req.Ticket.DecryptedEncPart
	if valid, _ := req.Ticket.Valid(s.skew); !valid {
		return nil, errors.New("the ticket has expired, or is not valid yet")
	}
	now := time.Now()
	switch {
	case req.DecryptAuthenticator(ticket.Key) != nil,
		!req.Authenticator.CName.Equal(ticket.CName) || req.Authenticator.CRealm != ticket.CRealm:
		return nil, errors.New("the ticket is not the client's own")
	case now.Sub(req.Authenticator.CTime).Abs() > s.skew:
		return nil, fmt.Errorf("the client's clock is more than %v from the broker's", s.skew)
	case !s.replays.isNew(req.EncryptedAuthenticator.Cipher, now, 2*s.skew):
		return nil, errors.New("the same message has been used to log in before")
	}
	return req, nil
}

// A replayCache remembers the authenticators that have been accepted, in two generations.
type replayCache struct {
	mu           sync.Mutex
	newer, older map[[sha256.Size]byte]bool
	began        time.Time // When newer did.
}

// isNew reports whether an authenticator has not been seen before. It is then remembered for at least keep.
func (c *replayCache) isNew(authenticator []byte, now time.Time, keep time.Duration) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if now.Sub(c.began) > keep {
		c.older = c.newer
		c.newer = map[[sha256.Size]byte]bool{}
		c.began = now
	}
	sum := sha256.Sum256(authenticator)
	seen := c.newer[sum] || c.older[sum]
	c.newer[sum] = true
	return !seen
}

// mutualReply is an AP-REP in GSSAPI's framing. The library can only read one.
func mutualReply(req *messages.APReq, sequence uint32) ([]byte, error) {
	plain, err := asn1.MarshalWithParams(struct {
		Time     time.Time `asn1:"generalized,explicit,tag:0"`
		Micros   int       `asn1:"explicit,tag:1"`
		Sequence int64     `asn1:"explicit,tag:3"`
	}{req.Authenticator.CTime.UTC(), req.Authenticator.Cusec, int64(sequence)}, "application,explicit,tag:27")
	if err != nil {
		return nil, err
	}
	sealed, err := crypto.GetEncryptedData(plain, req.Ticket.DecryptedEncPart.Key, keyusage.AP_REP_ENCPART, 0)
	if err != nil {
		return nil, err
	}
	reply, err := asn1.MarshalWithParams(struct {
		Version int                 `asn1:"explicit,tag:0"`
		Type    int                 `asn1:"explicit,tag:1"`
		Sealed  types.EncryptedData `asn1:"explicit,tag:2"`
	}{iana.PVNO, msgtype.KRB_AP_REP, sealed}, "application,explicit,tag:15")
	if err != nil {
		return nil, err
	}
	mechanism, _ := asn1.Marshal(asn1.ObjectIdentifier(gssapi.OIDKRB5.OID())) // It is a constant.
	const replyToken = 2
	return asn1.Marshal(asn1.RawValue{
		Class: asn1.ClassApplication, IsCompound: true, Bytes: slices.Concat(mechanism, []byte{replyToken, 0}, reply),
	})
}

// A layerExchange is the end of a login, in which the two sides agree on no security layer.
type layerExchange struct {
	key      types.EncryptionKey
	sequence uint32 // Ours starts where the client's does.
}

func (x layerExchange) offer(a *Attempt) ([]byte, error) {
	cipher, err := crypto.GetEtype(x.key.KeyType)
	if err != nil || x.key.KeyType < etypeID.AES128_CTS_HMAC_SHA1_96 || x.key.KeyType > etypeID.AES256_CTS_HMAC_SHA384_192 {
		return nil, fmt.Errorf("the session key has encryption type %d, and must be one of AES", x.key.KeyType)
	}
	const sentByAcceptor = 1
	token := gssapi.WrapToken{
		Flags: sentByAcceptor, EC: uint16(cipher.GetHMACBitLength() / 8), SndSeqNum: uint64(x.sequence),
		Payload: []byte{noSecurityLayer, 0, 0, 0},
	}
	if err := token.SetCheckSum(x.key, keyusage.GSSAPI_ACCEPTOR_SEAL); err != nil {
		return nil, err
	}
	a.next = x.takeChoice
	return token.Marshal()
}

// takeChoice ignores any name that follows the choice, as Kafka does: the ticket says who the client is.
func (x layerExchange) takeChoice(_ context.Context, _ *Attempt, message []byte) ([]byte, error) {
	var choice gssapi.WrapToken
	err := choice.Unmarshal(message, false)
	if body := len(message) - gssapi.HdrLen; err == nil && choice.RRC > 0 && body > 0 { // Heimdal and Windows rotate the body.
		split := gssapi.HdrLen + int(choice.RRC)%body
		err = choice.Unmarshal(slices.Concat(message[:gssapi.HdrLen], message[split:], message[gssapi.HdrLen:split]), false)
	}
	if err == nil {
		_, err = choice.Verify(x.key, keyusage.GSSAPI_INITIATOR_SEAL) // Its error gives the right checksum away.
	}
	if err != nil || len(choice.Payload) < 4 || choice.Payload[0] != noSecurityLayer {
		return nil, errors.New("the client's last GSSAPI message is not valid, or asks for a security layer")
	}
	return nil, nil
}
