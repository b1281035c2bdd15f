package protocol

import (
	"crypto/rand"
	"encoding/base64"
	"fmt"
)

// A UUID is a topic or cluster id. Its text form is Kafka's: 22 characters of URL-safe base64.
type UUID [16]byte

// NewUUID draws an id. Like Kafka's, it never starts with a dash, which a command line would take for a flag.
func NewUUID() UUID {
	for {
		var id UUID
		rand.Read(id[:])
		if id.String()[0] != '-' {
			return id
		}
	}
}

func (id UUID) String() string { return base64.RawURLEncoding.EncodeToString(id[:]) }

// MarshalText implements encoding.TextMarshaler.
func (id UUID) MarshalText() ([]byte, error) { return []byte(id.String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (id *UUID) UnmarshalText(text []byte) error {
	raw, err := base64.RawURLEncoding.DecodeString(string(text))
	if err != nil || len(raw) != len(id) {
		return fmt.Errorf("%q is not an id: want 22 characters of URL-safe base64", text)
	}
	copy(id[:], raw)
	return nil
}
