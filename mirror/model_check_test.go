package mirror_test

// This file has what must hold after each step of a model.

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// check follows each step. It does not always wait for the standby, so that some steps meet it in the middle of its work.
func (m *model) check() {
	if m.IntN(3) > 0 && m.following() {
		m.leaveAlone()
	} else if !m.detached {
		_ = m.compareIfHealthy(m.view(m.primary), time.Now())
	}
	m.checkNothingIsGone()
}

// leaveAlone waits until the standby is healthy and verified, and then compares it with the primary.
func (m *model) leaveAlone() {
	want := m.view(m.primary)
	since := time.Now()
	m.until("the standby is healthy", func() error {
		err := m.compareIfHealthy(want, since)
		if errors.Is(err, errPrimaryChanged) {
			want = m.view(m.primary)
			since = time.Now()
		}
		return err
	})
}

var errPrimaryChanged = errors.New("retention has changed the primary")

// compareIfHealthy fails the test if the standby claims to hold what the primary did at since, which is want, and does not.
// It returns the reason if there is no such claim.
func (m *model) compareIfHealthy(want view, since time.Time) error {
	if err := m.healthy(want, since); err != nil {
		return err
	}
	verification, err := m.standby.Admin.Verify(m.t.Context(), "dr", modelTopics, admin.VerifyOptions{})
	if err != nil || len(verification.Differences) > 0 {
		return errors.Join(err, fmt.Errorf("verify finds %+v", verification.Differences))
	}
	if m.difference(want, m.view(m.standby)) == "" {
		return nil
	}
	if !cmp.Equal(want, m.view(m.primary)) {
		return errPrimaryChanged
	}
	m.checkSame(want, func() view { return m.view(m.standby) })
	return nil
}

// healthy returns nil if the standby has no cause, and has copied and synced since a moment.
func (m *model) healthy(want view, since time.Time) error {
	asked := time.Now()
	d, err := m.standby.Admin.Describe(m.t.Context(), "dr")
	if err != nil {
		return err
	}
	for _, p := range d.Partitions {
		if _, onPrimary := want.Logs[partitionID{p.Topic, p.Partition}.String()]; !onPrimary && p.State == admin.Stopped {
			continue
		}
		lost := slices.ContainsFunc(p.Causes, func(c admin.Cause) bool { return c.Kind == mirrormsg.CauseLost })
		if lost && m.following() {
			m.note("acknowledge %v of %s/%d", p.LostRanges, p.Topic, p.Partition)
			must(m.standby.Admin.Resume(m.t.Context(), "dr", []string{p.Topic}, admin.ResumeOptions{}))(m.t)
		}
		caughtUp := p.Lag() == 0 && !p.StartHeld && p.RPO >= 0 && asked.Add(-p.RPO-time.Millisecond).After(since)
		if p.State != admin.Mirroring || len(p.Causes) > 0 || !caughtUp {
			return fmt.Errorf("it has %+v", p)
		}
	}
	if len(d.Partitions) == 0 || len(d.Syncs) == 0 {
		return errors.New("it mirrors nothing")
	}
	// A round that ends after since may have begun before it, but the one after that has not.
	for _, s := range d.Syncs {
		if len(s.Causes) > 0 || s.LastSuccessMillis <= since.UnixMilli() {
			return fmt.Errorf("it has %+v", s)
		}
		if first := m.firstSyncs[s.Kind]; first <= since.UnixMilli() {
			m.firstSyncs[s.Kind] = s.LastSuccessMillis
		}
	}
	for _, s := range d.Syncs {
		if s.LastSuccessMillis <= m.firstSyncs[s.Kind] {
			return fmt.Errorf("it has yet to begin a round of %s", s.Kind)
		}
	}
	return nil
}

// A view is what applications see of a cluster.
type view struct {
	Logs    map[string]logView // By partition.
	Offsets map[string]int64   // By offsetName: where the group resumes.
	Grants  []string
}

type logView struct {
	Start, End int64
	Contents   map[string]string // Values with their offsets: by key if the topic is compacted, and else by offset.
}

func offsetName(group string, p partitionID) string { return fmt.Sprint(group, " ", p) }

// withoutRetained leaves out what depends on when retention has run.
func (v view) withoutRetained() view {
	for name, log := range v.Logs {
		if strings.HasPrefix(name, retainedTopic) {
			v.Logs[name] = logView{End: log.End}
		}
	}
	for name := range v.Offsets {
		if strings.Contains(name, retainedTopic) {
			v.Offsets[name] = 0
		}
	}
	return v
}

// checkSame reads a standby that differs once more, since a read that its cleaner overtakes can miss a tombstone.
func (m *model) checkSame(want view, standby func() view) {
	if m.difference(want, standby()) == "" {
		return
	}
	if diff := m.difference(want, standby()); diff != "" {
		m.t.Fatalf("%s is said to hold all, but differs (-primary +standby):\n%s", m.names[m.standby], diff)
	}
}

// difference leaves out what the standby may have of its own: topics and grants that it never passed on.
func (m *model) difference(want, got view) string {
	topics := map[string]bool{}
	for name := range want.Logs {
		topics[topicOf(name)] = true
	}
	maps.DeleteFunc(got.Logs, func(name string, _ logView) bool { return !topics[topicOf(name)] })
	maps.DeleteFunc(got.Offsets, func(name string, _ int64) bool {
		_, partition, _ := strings.Cut(name, " ")
		_, onPrimary := want.Offsets[name]
		ownOffset := m.ownOffsets[m.standby][name] // An offset that the other cluster never had is the standby's own, and stays.
		return !topics[topicOf(partition)] || !onPrimary && ownOffset
	})
	got.Grants = slices.DeleteFunc(got.Grants, func(grant string) bool {
		return slices.Contains(m.unshared, grant) && !slices.Contains(want.Grants, grant)
	})
	return cmp.Diff(want, got)
}

func topicOf(partition string) string {
	topic, _, _ := strings.Cut(partition, "/")
	return topic
}

func (m *model) view(n *node) view {
	v := view{Logs: map[string]logView{}, Offsets: map[string]int64{}, Grants: m.grants(n)}
	for _, p := range m.partitions(n) {
		log := m.readLog(n, p)
		contents := log.table()
		if !p.is(compactedTopic) {
			clear(contents)
			for _, r := range log.records {
				contents[fmt.Sprint(r.Offset)] = string(r.Value)
			}
		}
		v.Logs[p.String()] = logView{Start: log.start, End: log.end, Contents: contents}
	}
	for _, group := range modelGroups {
		m.until("the offsets are read", func() error {
			fetched, err := n.adm.FetchOffsets(m.t.Context(), group)
			for _, o := range fetched.Sorted() {
				p := partitionID{o.Topic, o.Partition}
				v.Offsets[offsetName(group, p)] = max(o.At, v.Logs[p.String()].Start)
			}
			if errors.Is(err, kerr.GroupIDNotFound) {
				return nil
			}
			return errors.Join(err, fetched.Error())
		})
	}
	return v
}

// grants returns them as "principal topic", once all brokers agree.
func (m *model) grants(n *node) (grants []string) {
	m.until("the brokers agree on the grants", func() error {
		grants = m.grantsOn(n, 1)
		for _, id := range n.IDs()[1:] {
			if others := m.grantsOn(n, id); !slices.Equal(others, grants) {
				return fmt.Errorf("broker 1 has %q, and broker %d has %q", grants, id, others)
			}
		}
		return nil
	})
	return grants
}

func (m *model) grantsOn(n *node, id int32) []string {
	req := &kmsg.DescribeACLsRequest{
		ResourceType:        kmsg.ACLResourceTypeAny,
		ResourcePatternType: kmsg.ACLResourcePatternTypeAny,
		Operation:           kmsg.ACLOperationAny,
		PermissionType:      kmsg.ACLPermissionTypeAny,
	}
	resp := must(n.Request(m.t.Context(), id, req))(m.t).(*kmsg.DescribeACLsResponse)
	ok(m.t, kerr.ErrorForCode(resp.ErrorCode))
	grants := []string{}
	for _, resource := range resp.Resources {
		for _, acl := range resource.ACLs {
			grants = append(grants, acl.Principal+" "+resource.ResourceName)
		}
	}
	slices.Sort(grants)
	return grants
}

// A modelLog is a partition's records from its start on.
type modelLog struct {
	start, end int64
	records    []batch.Record
}

func (m *model) readLog(n *node, p partitionID) modelLog {
	var read logCopy
	m.until(fmt.Sprint(p, " is read on ", m.names[n]), func() (err error) {
		read, err = n.tryRead(m.t.Context(), p.topic, p.index)
		return err
	})
	records := slices.DeleteFunc(recordsOf(m.t, read.batches), func(r batch.Record) bool { return r.Offset < read.start })
	return modelLog{start: read.start, end: read.end, records: records}
}

// table returns the last value of each key that has not been deleted.
func (l modelLog) table() map[string]string {
	table := map[string]string{}
	for _, r := range l.records {
		table[string(r.Key)] = fmt.Sprint(string(r.Value), "@", r.Offset)
		if r.Value == nil {
			delete(table, string(r.Key))
		}
	}
	return table
}

// An owedRecord was acknowledged, and no application has since done what may delete it.
type owedRecord struct {
	partition  partitionID
	offset     int64
	key, value string
	place      place
	followedBy int // Batches.
}

// A place says which cluster's applications can release a record.
type place int

const (
	onPrimary   place = iota
	onStandby         // The primary never had it.
	inTruncated       // It was cut, and only an operator may delete it.
)

func (m *model) placeOf(n *node) place {
	if n == m.primary {
		return onPrimary
	}
	return onStandby
}

// owe takes in a batch that n has acknowledged.
func (m *model) owe(n *node, p partitionID, offset int64, records []batch.Record) {
	m.release(n, p, func(r *owedRecord) bool {
		r.followedBy++
		return p.is(retainedTopic) && r.followedBy >= retainedBatches
	})
	for i, record := range records {
		key := string(record.Key)
		m.release(n, p, func(r *owedRecord) bool { return p.is(compactedTopic) && r.key == key })
		if record.Value != nil {
			r := &owedRecord{partition: p, offset: offset + int64(i), key: key, value: string(record.Value), place: m.placeOf(n)}
			m.owed = append(m.owed, r)
		}
	}
}

// release forgets those of n's own records in p that may now be deleted.
func (m *model) release(n *node, p partitionID, mayGo func(*owedRecord) bool) {
	m.owed = slices.DeleteFunc(m.owed, func(r *owedRecord) bool { return r.partition == p && r.place == m.placeOf(n) && mayGo(r) })
}

// checkNothingIsGone looks further only for what it has not found, and in truncated/ last, since records move there.
func (m *model) checkNothingIsGone() {
	missing := map[string]*owedRecord{}
	for _, r := range m.owed {
		missing[r.value] = r
	}
	for _, n := range []*node{m.primary, m.standby} {
		for _, p := range m.partitions(n) {
			if !slices.ContainsFunc(m.owed, func(r *owedRecord) bool { return r.partition == p && missing[r.value] != nil }) {
				continue
			}
			for _, r := range m.readLog(n, p).records {
				delete(missing, string(r.Value))
			}
		}
	}
	if len(missing) > 0 {
		for _, value := range slices.Concat(m.primary.saved(), m.standby.saved()) {
			delete(missing, value)
		}
	}
	for _, r := range missing {
		m.t.Errorf("%s=%s, at offset %d of %s, is gone from both clusters", r.key, r.value, r.offset, r.partition)
	}
	if len(missing) > 0 {
		m.t.FailNow()
	}
}
