package mirror

// Intent is what operators have asked for. It lives in the cluster's metadata, as entries whose JSON is the stored format.

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
	"github.com/kmirror/kmirror/protocol/props"
)

const (
	mirrorSpace = "mirror"       // By mirror: a mirrorEntry.
	topicSpace  = "mirror.topic" // By topic: a topicEntry.
	addSpace    = "mirror.add"   // By mirror: its last add, so that a delete cannot overtake one.
)

type mirrorEntry struct {
	SourceClusterID string            `json:"sourceClusterId"`
	Settings        map[string]string `json:"settings"`
	// Sealed holds the secret settings, encrypted, if the stored Settings have only their names.
	Sealed []byte `json:"sealed,omitempty"`
}

// A goal is what a topic's partitions are to do.
type goal string

const (
	follow goal = "follow"
	pause  goal = "pause"
	stop   goal = "stop"
)

// A topicEntry outlives the topic's failover, and is void once the topic is deleted.
type topicEntry struct {
	Mirror          string        `json:"mirror"`
	SourceClusterID string        `json:"sourceClusterId"`
	SourceTopicID   protocol.UUID `json:"sourceTopicId"` // Zero if the source has none.
	Creation        uint64        `json:"localId"`       // The local topic's LocalID.
	Goal            goal          `json:"goal"`
	// Request numbers the operator's last request, and Run the one that added the topic. Both only grow.
	Run     int64 `json:"run"`
	Request int64 `json:"request"`
	// SinceMillis is when the topic was added. An offset that a client has committed here since then is left alone.
	SinceMillis int64 `json:"sinceMillis"`
	// Truncate and Recopy hold for each partition only until it has answered Request.
	Truncate bool `json:"truncate,omitempty"`
	Recopy   bool `json:"recopy,omitempty"`
}

// A mirror is a mirrorEntry as one broker sees it.
type mirror struct {
	mirrorEntry
	name       string
	stored     []byte
	settings   props.Values
	connection connection
	sealed     error // Why its secrets are missing from its Settings, if they are.
}

// A topic is a local topic with its entry. It keeps its pointer from view to view while neither changes.
type topic struct {
	*metadata.Topic
	topicEntry
	stored []byte
}

// A view is the intent in one image. It is immutable.
type view struct {
	*metadata.Image
	mirrors map[string]*mirror
	topics  map[string]*topic
}

// view returns the current intent, and a channel that is closed when there may be a newer one.
func (e *Extension) view() (*view, <-chan struct{}) {
	e.viewMu.Lock()
	defer e.viewMu.Unlock()
	image, newer := e.host.Watch()
	old := e.lastView
	if old.Image == image {
		return old, newer
	}
	v := &view{Image: image, mirrors: map[string]*mirror{}, topics: make(map[string]*topic, len(old.topics))}
	for name, stored := range image.Entries(mirrorSpace) {
		if m := (&mirror{name: name, stored: stored}); e.decode(name, stored, &m.mirrorEntry) {
			m.sealed = e.unseal(name, &m.mirrorEntry)
			m.settings = settingsOf(e.schema, m.Settings, e.host.Settings())
			m.connection = connectionOf(m.settings, m.mirrorEntry)
			if err := cmp.Or(m.sealed, e.checkURL(m.Settings)); err != nil {
				m.connection.source.Refusal = err.Error()
			}
			v.mirrors[name] = m
		}
	}
	for name, stored := range image.Entries(topicSpace) {
		t, was := &topic{Topic: image.Topics[name], stored: stored}, old.topics[name]
		if was != nil && bytes.Equal(was.stored, stored) {
			if t.topicEntry = was.topicEntry; was.Topic == t.Topic {
				t = was
			}
		} else if !e.decode(name, stored, &t.topicEntry) {
			continue
		}
		if t.Topic != nil && t.LocalID == t.Creation && v.mirrors[t.Mirror] != nil {
			v.topics[name] = t
		}
	}
	e.lastView = v
	return v, newer
}

func (e *Extension) decode(name string, stored []byte, entry any) bool {
	err := json.Unmarshal(stored, entry)
	if err != nil {
		e.log.Error("skipping a metadata entry that does not parse", "name", name, "error", err)
	}
	return err == nil
}

// encode is for our own types, which always have a JSON form.
func encode(v any) []byte {
	stored, err := json.Marshal(v)
	if err != nil {
		panic(fmt.Sprintf("encode %T: %v", v, err))
	}
	return stored
}

// currentView returns a view that holds every change completed before the call, on whichever broker.
func (e *Extension) currentView(ctx context.Context) (*view, error) {
	if err := e.host.CatchUp(ctx); err != nil {
		return nil, fmt.Errorf("reach the controller: %w", err)
	}
	v, _ := e.view()
	return v, nil
}

func (e *Extension) currentMirror(ctx context.Context, name string) (*view, *mirror, error) {
	v, err := e.currentView(ctx)
	if err != nil {
		return nil, nil, err
	}
	m, err := v.mirror(name)
	return v, m, err
}

// recentView is currentView for those who only look, and would rather have an old view than none.
func (e *Extension) recentView(ctx context.Context) *view {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	_ = e.host.CatchUp(ctx)
	v, _ := e.view()
	return v
}

func (v *view) mirror(name string) (*mirror, error) {
	if m := v.mirrors[name]; m != nil {
		return m, nil
	}
	return nil, protocol.Errorf(kerr.ResourceNotFound, "mirror %q does not exist", name)
}

// topicsOf lists a mirror's topics, the stopped ones too, by name.
func (v *view) topicsOf(mirror string) []*topic {
	var topics []*topic
	for _, name := range slices.Sorted(maps.Keys(v.topics)) {
		if t := v.topics[name]; t.Mirror == mirror {
			topics = append(topics, t)
		}
	}
	return topics
}

// nextRequest numbers a request above all earlier ones, even those for a deleted topic of the same name.
func (v *view) nextRequest() int64 { return int64(v.Index) + 1 }

// entry is an entry as it stands, for a Change to require.
func (v *view) entry(space, key string) metadata.Entry {
	return metadata.Entry{Space: space, Key: key, Value: v.Entries(space)[key]}
}

// rewrite is the change that replaces a topic's entry, unless someone else has.
func (v *view) rewrite(topic string, entry topicEntry) *metadata.Change {
	return &metadata.Change{
		Require: []metadata.Entry{v.entry(topicSpace, topic)},
		Put:     []metadata.Entry{{Space: topicSpace, Key: topic, Value: encode(entry)}},
	}
}

// stopped reports whether every partition of t takes writes.
func (t *topic) stopped() bool { return t.Fence == nil }

func (t *topic) stateKey() mirrormsg.StateKey {
	return mirrormsg.StateKey{SourceClusterID: t.SourceClusterID, TopicID: t.ID}
}

func namesOf(topics []*topic) []string {
	names := make([]string, len(topics))
	for i, t := range topics {
		names[i] = t.Name
	}
	return names
}

// owner is the name under which a mirror holds fences and writes to the broker.
func (m *mirror) owner() string { return ownerOf(m.name) }

func ownerOf(mirror string) string { return "mirror " + mirror }

func (m *mirror) fence() *metadata.Fence {
	return &metadata.Fence{
		Owner:     m.owner(),
		Reason:    fmt.Sprintf("while mirror %q copies it; remove it from the mirror to write", m.name),
		Sets:      map[string]string{nameSetting: m.name},
		Alterable: append(m.settings.List("mirror.topic.properties.exclude"), "mirror.*"),
	}
}

// change makes the change that decide returns for each of names, if any, and returns each one's error.
// If someone else got there first, it decides again.
func (e *Extension) change(ctx context.Context, names []string, decide func(v *view, name string) (*metadata.Change, error)) map[string]error {
	const maxAttempts = 10
	failures := map[string]error{}
	for attempt := 1; len(names) > 0; attempt++ {
		v, newer := e.view()
		var changes []metadata.Change
		var changed []string
		for _, name := range names {
			c, err := decide(v, name)
			if failures[name] = err; err == nil && c != nil {
				changes, changed = append(changes, *c), append(changed, name)
			}
		}
		if names = nil; len(changes) == 0 {
			break
		}
		for i, err := range e.host.Change(ctx, changes...) {
			if failures[changed[i]] = err; errors.Is(err, metadata.ErrConflict) && attempt < maxAttempts {
				names = append(names, changed[i])
			}
		}
		if len(names) > 0 {
			wait(ctx, time.Second, newer)
		}
	}
	return failures
}
