package intent

// This file holds the standby's part of a swap. The primary's, which decides the outcome, is in yields.go.

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/stored"
	"github.com/kmirror/kmirror/protocol"
)

// swapSpace has a Swap by mirror.
const swapSpace = "mirror.swap"

// A Swap says that a mirror's source may have closed topics for us. It is stored before the source is asked to, and dropped once the
// source has opened them again or follows us.
type Swap struct {
	ID     int64    `json:"id"`
	Topics []string `json:"topics"`          // In order.
	Pause  bool     `json:"pause,omitempty"` // The source is to be left paused.
	// Broker runs the swap. Any other may settle it from DeadlineMillis on.
	Broker         int32          `json:"broker"`
	SinceMillis    int64          `json:"sinceMillis"`
	DeadlineMillis int64          `json:"deadlineMillis"`
	Unknown        stored.Unknown `json:"-"`
}

// NewSwap returns a swap that this broker is to run until a deadline. It is not stored yet.
func (s *Store) NewSwap(pause bool, deadline time.Time) Swap {
	return Swap{
		ID:             1 + rand.Int64N(1<<62),
		Pause:          pause,
		Broker:         s.host.ID(),
		SinceMillis:    time.Now().UnixMilli(),
		DeadlineMillis: deadline.UnixMilli(),
	}
}

// HasSwap reports whether a mirror's unfinished swap is the one with the id.
func (v *View) HasSwap(mirror string, id int64) bool {
	return v.Swaps[mirror] != nil && v.Swaps[mirror].ID == id
}

// PutSwap stores a swap, or its new list of topics. A mirror has one at a time.
func (s *Store) PutSwap(ctx context.Context, mirror string, swap Swap) error {
	return s.changeOne(ctx, mirror, func(v *View, _ string) (*metadata.Change, error) {
		if _, err := v.Mirror(mirror); err != nil {
			return nil, err
		}
		if v.Swaps[mirror] != nil && !v.HasSwap(mirror, swap.ID) {
			return nil, protocol.Errorf(kerr.PolicyViolation, "another swap of mirror %q has begun meanwhile", mirror)
		}
		change := v.replace(swapSpace, mirror, stored.Encode(swap))
		change.Require = append(change.Require, v.entry(mirrorSpace, mirror))
		return change, nil
	})
}

// DropSwap forgets a swap that has been finished or undone.
func (s *Store) DropSwap(ctx context.Context, mirror string, id int64) error {
	return s.changeOne(ctx, mirror, func(v *View, _ string) (*metadata.Change, error) {
		if !v.HasSwap(mirror, id) {
			return nil, nil
		}
		return v.replace(swapSpace, mirror, nil), nil
	})
}

// parseEntries leaves out those that do not parse.
func parseEntries[E any](s *Store, image *metadata.Image, space string) map[string]*E {
	entries := map[string]*E{}
	for key, encoded := range image.Entries(space) {
		if entry := new(E); s.decode(key, encoded, entry) {
			entries[key] = entry
		}
	}
	return entries
}
