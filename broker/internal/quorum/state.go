package quorum

import (
	"bufio"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"sync"

	"github.com/hashicorp/raft"
	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/internal/watch"
	"github.com/kmirror/kmirror/protocol"
)

// An entry is the JSON of one log entry. A snapshot is an entry with no records, whose Base is the
// image's index, followed by one record a line.
type entry struct {
	// Version is the cluster's format version. A node refuses a newer one than it knows rather than misread it.
	Version int               `json:"version"`
	Base    uint64            `json:"base"`
	Records []metadata.Record `json:"records,omitempty"`
}

// coalescedFormat is the format version from which one record may stand for several partitions.
const coalescedFormat = 2

// encodeEntry gives the entry that raises the format the new version already, since an older node would drop that field.
func encodeEntry(base *metadata.Image, records []metadata.Record) ([]byte, error) {
	version := base.FormatVersion()
	if version >= coalescedFormat {
		records = metadata.Coalesce(records)
	}
	for _, r := range records {
		if r.Cluster != nil {
			version = max(version, r.Cluster.Format)
		}
	}
	return json.Marshal(entry{version, base.Index, records})
}

func (e entry) checkVersion() error {
	if e.Version > metadata.NewestFormat {
		return fmt.Errorf("it has format version %d, and this kmirror reads up to %d; upgrade it", e.Version, metadata.NewestFormat)
	}
	return nil
}

// state is Raft's state machine.
type state struct {
	grown       chan struct{} // Signalled when a snapshot is due.
	snapshotDue func() int    // In bytes of entries.
	bytes       int           // Since the last signal. Only Apply uses it.

	mu      sync.Mutex
	image   *metadata.Image
	changed watch.Signal
	err     error // Once it is set, Apply skips every entry.
}

func newState(snapshotDue func() int) *state {
	return &state{snapshotDue: snapshotDue, grown: make(chan struct{}, 1), image: &metadata.Image{}}
}

func (s *state) watch() (*metadata.Image, <-chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.image, s.changed.Changed()
}

func (s *state) failure() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.err
}

func (s *state) publish(image *metadata.Image) { s.change(func() { s.image = image }) }

// fail stops the image for good. The first cause stands.
func (s *state) fail(err error) { s.change(func() { s.err = cmp.Or(s.err, err) }) }

func (s *state) change(do func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	do()
	s.changed.Notify()
}

// Apply implements raft.FSM. It returns nil or an error.
func (s *state) Apply(log *raft.Log) any {
	if err := s.failure(); err != nil {
		return err
	}
	base, _ := s.watch()
	var e entry
	err := errors.Join(json.Unmarshal(log.Data, &e), e.checkVersion())
	if err == nil && e.Base != base.Index {
		return protocol.Errorf(kerr.NotController, "another controller wrote in the meantime")
	}
	draft := base.Draft()
	for i := 0; i < len(e.Records) && err == nil; i++ {
		err = draft.Apply(e.Records[i])
	}
	if err != nil {
		err = fmt.Errorf("apply entry %d of the metadata log: %w", log.Index, err)
		s.fail(err)
		return err
	}
	image := draft.Image
	image.Index = log.Index
	s.publish(&image)
	s.bytes += len(log.Data)
	if s.bytes >= minSnapshotBytes && s.bytes >= s.snapshotDue() {
		s.bytes = 0
		select {
		case s.grown <- struct{}{}:
		default:
		}
	}
	return nil
}

// Snapshot implements raft.FSM. After a failure it refuses, or Raft would drop the entries that were skipped.
func (s *state) Snapshot() (raft.FSMSnapshot, error) {
	image, _ := s.watch()
	return snapshot{image}, s.failure()
}

// Restore implements raft.FSM.
func (s *state) Restore(r io.ReadCloser) error {
	defer func() { _ = r.Close() }()
	decoder := json.NewDecoder(r)
	draft := new(metadata.Image).Draft()
	var head entry
	err := errors.Join(decoder.Decode(&head), head.checkVersion())
	for err == nil && decoder.More() {
		var record metadata.Record
		if err = decoder.Decode(&record); err == nil {
			err = draft.Apply(record)
		}
	}
	if err != nil {
		return fmt.Errorf("read the metadata snapshot: %w", err)
	}
	image := draft.Image
	image.Index = head.Base
	s.publish(&image)
	return nil
}

type snapshot struct{ image *metadata.Image }

func (s snapshot) Persist(sink raft.SnapshotSink) error {
	w := bufio.NewWriter(sink)
	encoder := json.NewEncoder(w)
	err := encoder.Encode(entry{Version: s.image.FormatVersion(), Base: s.image.Index})
	for record := range s.image.Records() {
		if err == nil {
			err = encoder.Encode(record)
		}
	}
	if err = errors.Join(err, w.Flush()); err != nil {
		return errors.Join(err, sink.Cancel())
	}
	return sink.Close()
}

func (snapshot) Release() {}
