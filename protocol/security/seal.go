package security

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/pbkdf2"
	"crypto/sha256"
	"errors"
)

// sealIterations makes a guess at the secret cost a fraction of a second, as OWASP advises for PBKDF2 with SHA-256.
const sealIterations = 600_000

// A Sealer encrypts secrets for storage, with AES-256-GCM.
type Sealer struct{ aead cipher.AEAD }

// NewSealer derives a key from a secret and a salt, which is slow on purpose.
func NewSealer(secret, salt string) (*Sealer, error) {
	key, err := pbkdf2.Key(sha256.New, secret, []byte("kmirror "+salt), sealIterations, 32)
	if err != nil {
		return nil, err
	}
	block, err := aes.NewCipher(key)
	if err != nil {
		return nil, err
	}
	aead, err := cipher.NewGCMWithRandomNonce(block)
	return &Sealer{aead}, err
}

// Seal encrypts data so that it opens only under the same label.
func (s *Sealer) Seal(data []byte, label string) []byte {
	return s.aead.Seal(nil, nil, data, []byte(label))
}

// Open reverses Seal.
func (s *Sealer) Open(sealed []byte, label string) ([]byte, error) {
	data, err := s.aead.Open(nil, nil, sealed, []byte(label))
	if err != nil {
		return nil, errors.New("it was encrypted under another secret")
	}
	return data, nil
}
