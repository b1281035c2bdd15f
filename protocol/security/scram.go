package security

import (
	"context"
	"crypto/hmac"
	"crypto/pbkdf2"
	"crypto/rand"
	"crypto/sha256"
	"crypto/sha512"
	"crypto/subtle"
	"encoding/base64"
	"errors"
	"fmt"
	"hash"
	"regexp"
	"strings"
)

// The bounds that Kafka sets on a SCRAM credential's iterations.
const (
	MinIterations = 4096
	MaxIterations = 16384
)

// A Credential is what a broker keeps of a SCRAM password.
type Credential struct {
	Salt       []byte `json:"salt"`
	Iterations int    `json:"iterations"`
	StoredKey  []byte `json:"storedKey"`
	ServerKey  []byte `json:"serverKey"`
}

// Users are the SCRAM users in a cluster's metadata.
type Users struct {
	// Ready is closed once Lookup knows them all.
	Ready  <-chan struct{}
	Lookup func(mechanism, user string) (Credential, bool)
}

type scramHash func() hash.Hash

func hashOf(mechanism string) scramHash {
	if mechanism == scram256Name {
		return sha256.New
	}
	return sha512.New
}

func (h scramHash) mac(key []byte, text string) []byte {
	m := hmac.New(h, key)
	m.Write([]byte(text))
	return m.Sum(nil)
}

func (h scramHash) sum(data []byte) []byte {
	d := h()
	d.Write(data)
	return d.Sum(nil)
}

// NewCredential derives a credential from the salted password that an admin client sends.
func NewCredential(mechanism string, salt, saltedPassword []byte, iterations int) Credential {
	h := hashOf(mechanism)
	return Credential{salt, iterations, h.sum(h.mac(saltedPassword, "Client Key")), h.mac(saltedPassword, "Server Key")}
}

// scramServer checks passwords against the cluster's users and then those of the listener's own JAAS options.
// It is not a library's because librdkafka before 2.6.1 repeats its nonce, which Kafka lets pass and they do not.
type scramServer struct {
	name   string
	users  *Users                // Nil on a listener that must work before there is any metadata.
	static map[string]Credential // The users in the JAAS options.
	decoy  []byte                // Gives an unknown user a steady salt, so that it looks like a known one.
}

func newSCRAMServer(name string, l login, users *Users) (*scramServer, error) {
	s := &scramServer{name: name, users: users, static: map[string]Credential{}, decoy: []byte(rand.Text())}
	passwords := l.passwords()
	if l.options["username"] != "" && l.options["password"] != "" {
		passwords[l.options["username"]] = l.options["password"]
	}
	for user, password := range passwords {
		salt := s.saltOf(user)
		h := hashOf(name)
		salted, err := pbkdf2.Key(h, password, salt, MinIterations, h().Size())
		if err != nil {
			return nil, err
		}
		s.static[user] = NewCredential(name, salt, salted, MinIterations)
	}
	if users == nil && len(s.static) == 0 {
		return nil, errors.New("a controller listener knows only the users in its sasl.jaas.config, which has none")
	}
	return s, nil
}

func (s *scramServer) saltOf(user string) []byte { return hashOf(s.name).mac(s.decoy, user)[:24] }

func (s *scramServer) credential(ctx context.Context, user string) (Credential, error) {
	c, static := s.static[user]
	if s.users != nil {
		if !static { // Brokers' own users must get in before there is metadata.
			select {
			case <-s.users.Ready:
			case <-ctx.Done():
				return c, ErrUndecided
			}
		}
		if stored, ok := s.users.Lookup(s.name, user); ok {
			return stored, nil
		}
	}
	if !static {
		c = Credential{Salt: s.saltOf(user), Iterations: MinIterations} // No proof matches its empty key.
	}
	return c, nil
}

var (
	// scramFirst captures the GS2 header, the authorization id, the bare message, the user and the client's nonce.
	scramFirst = regexp.MustCompile(`^([ny],(?:a=([^,]*))?,)(n=([^,]+),r=([^,]+)(?:,.*)?)$`)
	// scramFinal captures the message without its proof, the encoded GS2 header, the nonce and the proof.
	scramFinal = regexp.MustCompile(`^(c=([^,]+),r=([^,]+)(?:,.*)?),p=([^,]+)$`)
)

// step takes the client's first message.
func (s *scramServer) step(ctx context.Context, a *Attempt, message []byte) ([]byte, error) {
	first := scramFirst.FindStringSubmatch(string(message))
	if first == nil {
		return nil, errors.New("the first SCRAM message is malformed")
	}
	if first[2] != "" && first[2] != first[4] {
		return nil, errImpersonation
	}
	a.user = strings.NewReplacer("=2C", ",", "=3D", "=").Replace(first[4])
	c, err := s.credential(ctx, a.user)
	if err != nil {
		return nil, err
	}
	nonce := first[5] + rand.Text()
	h := hashOf(s.name)
	encode := base64.StdEncoding.EncodeToString
	challenge := fmt.Sprintf("r=%s,s=%s,i=%d", nonce, encode(c.Salt), c.Iterations)
	a.next = func(_ context.Context, _ *Attempt, message []byte) ([]byte, error) {
		final := scramFinal.FindStringSubmatch(string(message))
		if final == nil || final[2] != encode([]byte(first[1])) || !strings.HasSuffix(final[3], nonce) {
			return nil, errors.New("the final SCRAM message is malformed, or of another exchange")
		}
		transcript := first[3] + "," + challenge + "," + final[1]
		proof, _ := base64.StdEncoding.DecodeString(final[4])
		key := h.mac(c.StoredKey, transcript)
		if len(proof) != len(key) {
			return nil, errCredentials
		}
		subtle.XORBytes(key, key, proof)
		if !hmac.Equal(h.sum(key), c.StoredKey) {
			return nil, errCredentials
		}
		return []byte("v=" + encode(h.mac(c.ServerKey, transcript))), nil
	}
	return []byte(challenge), nil
}

func (s *scramServer) knows(user string) bool {
	_, found := s.static[user]
	if !found && s.users != nil {
		_, found = s.users.Lookup(s.name, user)
	}
	return found
}
