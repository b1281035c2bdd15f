package intent

// This file creates, alters and deletes mirrors.

import (
	"context"
	"maps"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/text"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// maxMirrors bounds the metadata and the goroutines that mirrors cost every broker.
const maxMirrors = 1000

// AcceptSettings checks a mirror's settings that have come over the wire. It returns those that mean something, and a warning
// that names the rest.
func (s *Store) AcceptSettings(given map[string]string) (kept map[string]string, warnings []string, err error) {
	if given, err = withOurNames(given); err != nil {
		return nil, nil, err
	}
	kept, warnings, err = checkSettings(s.schema, given)
	if err == nil {
		err = s.vault.checkAllowed(kept)
	}
	if err == nil {
		err = s.SettingsOf(MirrorEntry{Settings: kept}).Connection.Source.Check()
	}
	return kept, warnings, err
}

// CheckStorable refuses the settings of a new mirror if its credentials would be stored unencrypted.
func (s *Store) CheckStorable(settings map[string]string) error {
	return s.vault.requireSealer(settings)
}

// SettingsOf returns the settings that a mirror with this entry would have on this broker.
func (s *Store) SettingsOf(entry MirrorEntry) Settings {
	return parseSettings(s.schema, entry, inheritedSettings(s.host.Settings()))
}

// OwnSettings returns the settings that a mirror has been given, secrets included.
func (s *Store) OwnSettings(name string) (map[string]string, error) {
	m, err := s.View().Mirror(name)
	if err != nil {
		return nil, err
	}
	return m.Entry.Settings, nil
}

// RequireSettings returns DUPLICATE_RESOURCE unless creating m with these settings would change nothing.
func (m *Mirror) RequireSettings(settings map[string]string) error {
	if !maps.Equal(m.Entry.Settings, settings) {
		return protocol.Errorf(kerr.DuplicateResource, "mirror %q already exists with other settings; --alter changes them", m.Name)
	}
	return nil
}

// CreateMirror stores a new mirror, whose settings have passed AcceptSettings and CheckStorable. One that exists with the same
// settings is no error.
func (s *Store) CreateMirror(ctx context.Context, name string, entry MirrorEntry, validateOnly bool) error {
	return s.changeOne(ctx, name, func(v *View, name string) (*metadata.Change, error) {
		if old := v.Mirrors[name]; old != nil {
			return nil, old.RequireSettings(entry.Settings)
		}
		if len(v.Mirrors) >= maxMirrors {
			return nil, protocol.Errorf(kerr.PolicyViolation, "the cluster has its limit of %d mirrors", maxMirrors)
		}
		return s.putMirror(v, name, entry, validateOnly)
	})
}

func (s *Store) putMirror(v *View, name string, entry MirrorEntry, validateOnly bool) (*metadata.Change, error) {
	encoded, err := s.vault.seal(name, entry)
	if err != nil {
		return nil, err
	}
	change := v.replace(mirrorSpace, name, encoded)
	change.ValidateOnly = validateOnly
	return change, nil
}

// AlterMirror edits a mirror's settings, unless check refuses the entry that it would then have.
func (s *Store) AlterMirror(
	ctx context.Context, name string, edit metadata.Edit, validateOnly bool, check func(*Mirror, MirrorEntry) error,
) (err error) {
	if edit.Set, err = withOurNames(edit.Set); err != nil {
		return err
	}
	return s.changeOne(ctx, name, func(v *View, name string) (*metadata.Change, error) {
		m, err := v.Mirror(name)
		if err != nil {
			return nil, err
		}
		if err := edit.CheckBase(m.Entry.Settings); err != nil {
			return nil, err
		}
		if err := s.vault.requireSecrets(m, edit); err != nil {
			return nil, err
		}
		given := map[string]string{}
		if !edit.Replace {
			maps.Copy(given, m.Entry.Settings)
		}
		for _, setting := range edit.Delete {
			setting = mirrormsg.SettingName(setting)
			if _, defined := s.schema.Lookup(setting); !defined {
				return nil, protocol.Errorf(kerr.InvalidConfig, "%w", s.schema.Check(setting, ""))
			}
			delete(given, setting)
		}
		maps.Copy(given, edit.Set)
		entry := m.Entry
		if entry.Settings, _, err = s.AcceptSettings(given); err != nil {
			return nil, err
		}
		if err := s.keepDirection(m, entry); err != nil {
			return nil, err
		}
		if err := s.vault.requireGivenAgain(m, edit, entry.Settings); err != nil {
			return nil, err
		}
		if err := s.vault.requireSealer(edit.Set); err != nil {
			return nil, err
		}
		if err := check(m, entry); err != nil {
			return nil, err
		}
		return s.putMirror(v, name, entry, validateOnly)
	})
}

// DeleteMirror deletes a mirror whose topics have all stopped, with their entries. One that does not exist is no error.
func (s *Store) DeleteMirror(ctx context.Context, name string) error {
	return s.changeOne(ctx, name, func(v *View, name string) (*metadata.Change, error) {
		if v.Mirrors[name] == nil {
			return nil, nil
		}
		if active := slices.DeleteFunc(v.TopicsOf(name), (*Topic).Stopped); len(active) > 0 {
			const format = "mirror %q still has %d topic(s) that have not stopped: %s; --remove them first"
			return nil, protocol.Errorf(kerr.PolicyViolation, format, name, len(active), text.Some(Names(active)))
		}
		if y := v.Yields[name]; y != nil {
			return nil, protocol.Errorf(kerr.PolicyViolation, "mirror %q is part of an unfinished swap: %s", name, y.Describe())
		}
		change := v.replace(mirrorSpace, name, nil)
		change.Require = append(change.Require, v.entry(yieldSpace, name))
		if err := v.deletePushes(change, v.Mirrors[name]); err != nil {
			return nil, err
		}
		deleteToo := func(space, key string) {
			change.Require = append(change.Require, v.entry(space, key))
			change.Put = append(change.Put, metadata.Entry{Space: space, Key: key})
		}
		deleteToo(addSpace, name)
		deleteToo(swapSpace, name)
		deleteToo(surveySpace, name)
		for topic, encoded := range v.Image.Entries(topicSpace) { // Those of deleted topics too.
			var entry TopicEntry
			if s.decode(topic, encoded, &entry) && entry.Mirror == name {
				deleteToo(topicSpace, topic)
				change.Put = append(change.Put, rememberFailover(topic, encoded))
			}
		}
		return change, nil
	})
}
