package intent

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/retry"
	"github.com/kmirror/kmirror/mirror/internal/stored"
	"github.com/kmirror/kmirror/protocol/props"
)

// A Store reads and changes the intent through one broker.
type Store struct {
	host   *broker.Host
	schema *props.Schema // Of a mirror's settings.
	vault  *vault

	mu        sync.Mutex
	last      *View             // The newest that was built. What has not changed since is not parsed again.
	inherited map[string]string // The broker's settings over which the mirrors of last are layered.
}

// NewStore may be called before the broker has metadata.
func NewStore(host *broker.Host) *Store {
	schema := MirrorSchema()
	return &Store{host: host, schema: schema, vault: newVault(host, schema), last: new(View)}
}

// Schema defines a mirror's settings.
func (s *Store) Schema() *props.Schema { return s.schema }

// View returns the intent in this broker's current image.
func (s *Store) View() *View {
	v, _ := s.Watch()
	return v
}

// Watch returns View, and a channel that is closed when there may be a newer one.
func (s *Store) Watch() (*View, <-chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	image, newer := s.host.Watch()
	if s.last.Image == image {
		return s.last, newer
	}
	settings := s.host.Settings()
	inherited := inheritedSettings(settings)
	reusable := s.last.Mirrors
	if !maps.Equal(inherited, s.inherited) {
		reusable = nil
	}
	v := &View{
		Image:   image,
		Broker:  ParseBrokerSettings(settings),
		Mirrors: make(map[string]*Mirror, len(s.last.Mirrors)),
		Topics:  make(map[string]*Topic, len(s.last.Topics)),
		Pushes:  s.parsePushes(image, s.last.Pushes),
		Swaps:   parseEntries[Swap](s, image, swapSpace),
		Yields:  parseEntries[Yield](s, image, yieldSpace),
		inUse:   make(map[string]bool, len(s.last.inUse)),

		lastRequests: make(map[string]int64, len(s.last.lastRequests)),
	}
	for name, encoded := range image.Entries(mirrorSpace) {
		m := reusable[name]
		if m == nil || m.encoded != string(encoded) {
			m = s.parseMirror(name, encoded, inherited)
		}
		if m != nil {
			v.Mirrors[name] = m
		}
	}
	for name, encoded := range image.Entries(topicSpace) {
		t := s.parseTopic(name, encoded, image.Topics[name], s.last.Topics[name])
		if t != nil && t.Topic != nil && t.LocalID == t.Entry.LocalID && v.Mirrors[t.Entry.Mirror] != nil {
			v.Topics[name] = t
			v.noteRequest(t.Entry.Mirror, t.Entry.Request)
			if !t.Removed() {
				v.inUse[t.Entry.Mirror] = true
			}
		}
	}
	for _, p := range v.Pushes {
		v.noteRequest(p.Entry.Mirror, p.Entry.Request)
	}
	s.last = v
	s.inherited = inherited
	return v, newer
}

// parseMirror returns nil if the entry does not parse.
func (s *Store) parseMirror(name string, encoded []byte, inherited map[string]string) *Mirror {
	m := &Mirror{Name: name, encoded: string(encoded)}
	if !s.decode(name, encoded, &m.Entry) {
		return nil
	}
	m.secretsErr = s.vault.unseal(name, &m.Entry)
	m.Settings = parseSettings(s.schema, m.Entry, inherited)
	m.FilterErr = checkFilters(s.schema, m.Entry.Settings)
	if err := cmp.Or(m.secretsErr, s.vault.checkAllowed(m.Entry.Settings)); err != nil {
		m.Settings.Connection.Source.Refusal = err.Error()
	}
	return m
}

// parseTopic returns nil if the entry does not parse, and old if nothing has changed. Local and old may be nil.
func (s *Store) parseTopic(name string, encoded []byte, local *metadata.Topic, old *Topic) *Topic {
	sameEntry := old != nil && bytes.Equal(old.encoded, encoded)
	if sameEntry && old.Topic == local {
		return old
	}
	t := &Topic{Topic: local, encoded: encoded}
	if sameEntry {
		t.Entry = old.Entry
	} else if !s.decode(name, encoded, &t.Entry) {
		return nil
	}
	return t
}

func (s *Store) decode(name string, encoded []byte, entry any) bool {
	err := stored.Decode(encoded, entry)
	if err != nil {
		s.host.Logger().Error("skipping a metadata entry that does not parse", "name", name, "error", err)
	}
	return err == nil
}

// Current returns a view that holds every change completed before the call, on whichever broker.
func (s *Store) Current(ctx context.Context) (*View, error) {
	if err := s.host.CatchUp(ctx); err != nil {
		return nil, fmt.Errorf("reach the controller: %w", err)
	}
	return s.View(), nil
}

// CurrentMirror returns Current, and a mirror in it.
func (s *Store) CurrentMirror(ctx context.Context, name string) (*View, *Mirror, error) {
	v, err := s.Current(ctx)
	if err != nil {
		return nil, nil, err
	}
	m, err := v.Mirror(name)
	return v, m, err
}

// Recent is Current for those who only read, and would rather have an old view than none.
func (s *Store) Recent(ctx context.Context) *View {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	_ = s.host.CatchUp(ctx)
	return s.View()
}

// MirrorNames lists the mirrors, in order.
func (s *Store) MirrorNames() []string {
	return slices.Sorted(maps.Keys(s.host.Image().Entries(mirrorSpace)))
}

// A Decider returns the change to make for one name in a view, or nil if there is none.
type Decider func(v *View, name string) (*metadata.Change, error)

// Change makes the change that decide returns for each of names, and returns each one's error. If someone else got there first,
// it decides again on a newer view.
func (s *Store) Change(ctx context.Context, names []string, decide Decider) map[string]error {
	const maxAttempts = 10
	failures := map[string]error{}
	for attempt := 1; len(names) > 0; attempt++ {
		v, newer := s.Watch()
		var changes []metadata.Change
		var changed, conflicted []string
		for _, name := range names {
			change, err := decide(v, name)
			failures[name] = err
			if err == nil && change != nil {
				changes = append(changes, *change)
				changed = append(changed, name)
			}
		}
		if len(changes) == 0 {
			break
		}
		for i, err := range s.host.Change(ctx, changes...) {
			failures[changed[i]] = err
			if errors.Is(err, metadata.ErrConflict) && attempt < maxAttempts {
				conflicted = append(conflicted, changed[i])
			}
		}
		if len(conflicted) > 0 {
			retry.Wait(ctx, time.Second, newer)
		}
		names = conflicted
	}
	return failures
}

func (s *Store) changeOne(ctx context.Context, name string, decide Decider) error {
	return s.Change(ctx, []string{name}, decide)[name]
}

// ForgetDeleted drops the entries of deleted topics, for the mirrors that this broker syncs.
func (s *Store) ForgetDeleted(ctx context.Context) error {
	v := s.View()
	var changes []metadata.Change
	for name, encoded := range v.Image.Entries(topicSpace) {
		var entry TopicEntry
		if v.Topics[name] != nil || !s.decode(name, encoded, &entry) || v.SyncBroker(entry.Mirror) != s.host.ID() {
			continue
		}
		if local := v.Image.Topics[name]; local == nil || local.LocalID != entry.LocalID {
			change := v.replace(topicSpace, name, nil)
			change.Put = append(change.Put, rememberFailover(name, encoded))
			changes = append(changes, *change)
		}
	}
	return errors.Join(s.host.Change(ctx, changes...)...)
}
