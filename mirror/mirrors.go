package mirror

// The RPCs here are about whole mirrors.

import (
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kerr"
	"golang.org/x/sync/errgroup"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/source"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// maxMirrors bounds the metadata and the goroutines that mirrors cost every broker.
const maxMirrors = 1000

// createMirror serves CreateMirror. It pins the cluster id that it finds at the source.
func (e *Extension) createMirror(ctx context.Context, req *mirrormsg.CreateMirrorRequest, resp *mirrormsg.CreateMirrorResponse) (err error) {
	ctx, cancel := within(ctx, 0)
	defer cancel()
	if err := metadata.CheckName(req.Mirror); err != nil {
		return protocol.Errorf(kerr.InvalidRequest, "mirror %w", err)
	}
	given := map[string]string{}
	for _, s := range req.Settings {
		given[s.Name] = s.Value
	}
	var entry mirrorEntry
	if entry.Settings, resp.Warnings, err = e.accept(given); err != nil {
		return err
	}
	v, err := e.currentView(ctx)
	if err != nil {
		return err
	}
	if old := v.mirrors[req.Mirror]; old != nil {
		resp.Unchanged, resp.SourceClusterID = true, old.SourceClusterID
		return old.requireSettings(entry.Settings)
	}
	found, err := source.Probe(ctx, connectionOf(settingsOf(e.schema, entry.Settings, e.host.Settings()), entry).source, e.host.Dialer())
	if err != nil {
		return protocol.Errorf(kerr.BrokerNotAvailable, "%w", err)
	} else if found.ClusterID == v.ClusterID {
		return protocol.Errorf(kerr.InvalidConfig, "bootstrap.servers leads to this very cluster; give the source's brokers")
	}
	entry.SourceClusterID, resp.SourceClusterID, resp.SourceBrokers, resp.SourceCanMirror = found.ClusterID, found.ClusterID, found.Brokers, found.CanMirror
	if resp.Warnings = append(resp.Warnings, found.Warnings...); !req.ValidateOnly {
		if _, err := e.store.shards.Topic(ctx); err != nil { // Now, since a failover may come when brokers are missing.
			return err
		}
	}
	return e.changeOne(ctx, req.Mirror, func(v *view) (*metadata.Change, error) {
		if old := v.mirrors[req.Mirror]; old != nil {
			return nil, old.requireSettings(entry.Settings)
		} else if len(v.mirrors) >= maxMirrors {
			return nil, protocol.Errorf(kerr.PolicyViolation, "the cluster has its limit of %d mirrors", maxMirrors)
		}
		stored, err := e.seal(req.Mirror, entry)
		return v.rewriteMirror(req.Mirror, stored, req.ValidateOnly), err
	})
}

func (m *mirror) requireSettings(settings map[string]string) error {
	if !maps.Equal(m.Settings, settings) {
		return protocol.Errorf(kerr.DuplicateResource, "mirror %q already exists with other settings; --alter changes them", m.name)
	}
	return nil
}

func (v *view) rewriteMirror(name string, entry []byte, validateOnly bool) *metadata.Change {
	return &metadata.Change{
		Require: []metadata.Entry{v.entry(mirrorSpace, name)}, Put: []metadata.Entry{{Space: mirrorSpace, Key: name, Value: entry}},
		ValidateOnly: validateOnly,
	}
}

func (e *Extension) changeOne(ctx context.Context, name string, decide func(*view) (*metadata.Change, error)) error {
	return e.change(ctx, []string{name}, func(v *view, _ string) (*metadata.Change, error) { return decide(v) })[name]
}

func (e *Extension) settingsOfMirror(name string) (map[string]string, error) {
	v, _ := e.view()
	m, err := v.mirror(name)
	if err != nil {
		return nil, err
	}
	return m.Settings, nil
}

// alterMirror does not reach the source: an operator must be able to mend a mirror whose source is down.
func (e *Extension) alterMirror(ctx context.Context, name string, edit metadata.Edit, validateOnly bool) error {
	return e.changeOne(ctx, name, func(v *view) (*metadata.Change, error) {
		m, err := v.mirror(name)
		if err != nil {
			return nil, err
		}
		if err := e.requireSecrets(m, func(setting string) bool {
			_, set := edit.Set[setting]
			return set || edit.Replace || slices.Contains(edit.Delete, setting)
		}); err != nil {
			return nil, err
		}
		entry, given := m.mirrorEntry, map[string]string{}
		if !edit.Replace {
			maps.Copy(given, m.Settings)
		}
		for _, setting := range edit.Delete {
			if _, defined := e.schema.Lookup(setting); !defined {
				return nil, protocol.Errorf(kerr.InvalidConfig, "%w", e.schema.Check(setting, ""))
			}
			delete(given, setting)
		}
		maps.Copy(given, edit.Set)
		if entry.Settings, _, err = e.accept(given); err != nil {
			return nil, err
		}
		stored, err := e.seal(name, entry)
		return v.rewriteMirror(name, stored, validateOnly), err
	})
}

// deleteMirror serves DeleteMirror. The records in __mirror_state stay, for a failback.
func (e *Extension) deleteMirror(ctx context.Context, req *mirrormsg.DeleteMirrorRequest, resp *mirrormsg.DeleteMirrorResponse) error {
	ctx, cancel := within(ctx, 0)
	defer cancel()
	v, err := e.currentView(ctx)
	if err != nil {
		return err
	}
	resp.Unchanged = v.mirrors[req.Mirror] == nil
	return e.changeOne(ctx, req.Mirror, func(v *view) (*metadata.Change, error) {
		if v.mirrors[req.Mirror] == nil {
			return nil, nil
		}
		if active := slices.DeleteFunc(v.topicsOf(req.Mirror), (*topic).stopped); len(active) > 0 {
			return nil, protocol.Errorf(kerr.PolicyViolation, "mirror %q still has %d topic(s) that have not stopped: %s; --remove them first",
				req.Mirror, len(active), some(namesOf(active)))
		}
		c := v.rewriteMirror(req.Mirror, nil, false)
		c.Require, c.Put = append(c.Require, v.entry(addSpace, req.Mirror)), append(c.Put, metadata.Entry{Space: addSpace, Key: req.Mirror})
		for name, stored := range v.Entries(topicSpace) { // Those of deleted topics too.
			var entry topicEntry
			if e.decode(name, stored, &entry) && entry.Mirror == req.Mirror {
				c.Require, c.Put = append(c.Require, v.entry(topicSpace, name)), append(c.Put, metadata.Entry{Space: topicSpace, Key: name})
			}
		}
		return c, nil
	})
}

// some lists the first few of items.
func some(items []string) string {
	const most = 10
	if len(items) > most {
		return strings.Join(items[:most], ", ") + ", ..."
	}
	return strings.Join(items, ", ")
}

// listMirrors serves ListMirrors.
func (e *Extension) listMirrors(ctx context.Context, _ *mirrormsg.ListMirrorsRequest, resp *mirrormsg.ListMirrorsResponse) error {
	v, active := e.recentView(ctx), map[string]int32{}
	for _, t := range v.topics {
		if !t.stopped() {
			active[t.Mirror]++
		}
	}
	for _, name := range slices.Sorted(maps.Keys(v.mirrors)) {
		m := v.mirrors[name]
		resp.Mirrors = append(resp.Mirrors, mirrormsg.ListedMirror{
			Mirror: name, Topics: active[name], SourceBootstrap: m.connection.source.Bootstrap, SourceClusterID: m.SourceClusterID,
		})
	}
	return nil
}

// lastMirroredOffsets serves LastMirroredOffsets. It goes by the asking cluster's id, and never by a mirror's name.
func (e *Extension) lastMirroredOffsets(ctx context.Context, req *mirrormsg.LastMirroredOffsetsRequest, resp *mirrormsg.LastMirroredOffsetsResponse) error {
	ctx, cancel := within(ctx, 0)
	defer cancel()
	v := e.recentView(ctx)
	resp.Topics = make([]mirrormsg.LastMirroredTopic, len(req.Topics))
	var group errgroup.Group
	group.SetLimit(maxWorkers)
	for i, name := range req.Topics {
		answer, local := &resp.Topics[i], v.Topics[name]
		if answer.Topic = name; local == nil || v.Topics[stateTopic] == nil {
			continue
		}
		if t := v.topics[name]; t != nil && !t.stopped() && t.SourceClusterID == req.ClusterID {
			answer.Mirror = t.Mirror
		}
		group.Go(func() error {
			records, err := e.store.read(ctx, mirrormsg.StateKey{SourceClusterID: req.ClusterID, TopicID: local.ID})
			answer.TopicID, answer.Status = local.ID, mirrormsg.StatusOf(err)
			for _, r := range records {
				if r.StoppedMillis > 0 {
					answer.Partitions = append(answer.Partitions,
						mirrormsg.LastMirrored{Partition: r.Partition, Offset: r.Receipt.LastMirroredOffset, StoppedMillis: r.StoppedMillis})
				}
			}
			return nil
		})
	}
	return group.Wait()
}
