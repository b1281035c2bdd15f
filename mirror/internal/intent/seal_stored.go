package intent

// This file encrypts the credentials that an earlier release has stored in the clear. Brokers get password.encoder.secret one
// restart at a time, and one that lacks it could no longer copy. So each first proves that it has the same one.

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/mirror/internal/stored"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/security"
)

// A keyProof shows which secret one start of a broker has, to those who have the same.
type keyProof struct {
	Incarnation protocol.UUID `json:"incarnation"`
	Sealed      []byte        `json:"sealed"`
}

// SealStored encrypts stored credentials as soon as every registered broker can decrypt them. It runs until ctx ends.
func (s *Store) SealStored(ctx context.Context) {
	if s.host.Settings().String(secretSetting) == "" {
		return
	}
	for {
		v, newer := s.Watch()
		if err := s.sealStoredOnce(ctx, v); err != nil {
			s.host.Logger().Debug("stored secrets are not encrypted yet", "error", err)
			newer = nil
		}
		if !sleep.For(ctx, 100*time.Millisecond) { // Each look passes over all mirrors, so many changes share one.
			return
		}
		select {
		case <-newer:
		case <-time.After(10 * time.Second):
		case <-ctx.Done():
			return
		}
	}
}

func (s *Store) sealStoredOnce(ctx context.Context, v *View) error {
	var names []string
	for name, m := range v.Mirrors {
		if s.vault.inTheClear(m) {
			names = append(names, name)
		}
	}
	self := v.Image.Brokers[s.host.ID()]
	if len(names) == 0 || self == nil {
		return nil
	}
	sealer, err := s.vault.sealer()
	if err != nil {
		return err
	}
	if !hasProved(v, self, sealer) {
		proof := keyProof{Incarnation: self.Incarnation, Sealed: sealer.Seal(self.Incarnation[:], keySpace)}
		return s.host.Change(ctx, *v.replace(keySpace, strconv.Itoa(int(self.ID)), stored.Encode(proof)))[0]
	}
	for _, b := range v.Image.Brokers {
		if !hasProved(v, b, sealer) {
			return nil
		}
	}
	failures := s.Change(ctx, names, func(v *View, name string) (*metadata.Change, error) {
		m := v.Mirrors[name]
		if m == nil || !s.vault.inTheClear(m) {
			return nil, nil
		}
		return s.putMirror(v, name, m.Entry, false)
	})
	if err := errors.Join(slices.Collect(maps.Values(failures))...); err != nil {
		return err
	}
	s.host.Logger().Warn("stored secrets are now encrypted; older parts of the metadata log still hold them, so change them on the source",
		"mirrors", len(names))
	return nil
}

func (v *vault) inTheClear(m *Mirror) bool {
	return m.Entry.Sealed == nil && len(v.credentialsIn(m.Entry.Settings)) > 0
}

// hasProved reports whether the latest start of b has the secret of sealer.
func hasProved(v *View, b *metadata.Broker, sealer *security.Sealer) bool {
	var proof keyProof
	if stored.Decode(v.entry(keySpace, strconv.Itoa(int(b.ID))).Value, &proof) != nil || proof.Incarnation != b.Incarnation {
		return false
	}
	_, err := sealer.Open(proof.Sealed, keySpace)
	return err == nil
}
