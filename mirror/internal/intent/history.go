package intent

// This file keeps the history of what was done to mirrors. It is in the metadata, so every broker has it, and it outlives them.

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/stored"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

const (
	// historySpace has a storedEvent under a key that sorts by time.
	historySpace = "mirror.history"
	// The oldest events go when there are more than maxEvents, or they take more than maxHistoryBytes. Those of the mirror's own
	// doing go first while they are more than half.
	maxEvents       = 1000
	maxHistoryBytes = 4 << 20
	// An event names at most maxEventTopics, and keeps maxEventPartitions receipts and as many cuts.
	maxEventTopics     = 200
	maxEventPartitions = 1000
	maxEventText       = 1000
	recordTimeout      = 5 * time.Second
	// unaskedSuffix ends the key of an event that no operator has asked for.
	unaskedSuffix = " unasked"
)

// A storedEvent has its topics as a mirrormsg.Outcome in the wire's encoding, which is a fifth of the size of JSON.
type storedEvent struct {
	Millis    int64          `json:"millis"`
	Principal string         `json:"principal,omitempty"`
	Host      string         `json:"host,omitempty"`
	Mirror    string         `json:"mirror"`
	Action    string         `json:"action"`
	Notes     []string       `json:"notes,omitempty"`
	Topics    []byte         `json:"topics,omitempty"`
	Unknown   stored.Unknown `json:"-"`
}

// Record adds an event to the history, at the time of the call. What it tells of has happened, so a failure is only logged.
func (s *Store) Record(ctx context.Context, e mirrormsg.Event) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), recordTimeout)
	defer cancel()
	now := time.Now()
	e = bounded(e)
	topics := mirrormsg.RemoveTopicsFromMirrorResponse{Outcome: mirrormsg.Outcome{Topics: e.Topics}}
	added := metadata.Entry{
		Space: historySpace,
		Key:   fmt.Sprintf("%016x-%08x", now.UnixNano(), rand.Uint32()),
		Value: stored.Encode(storedEvent{
			Millis:    now.UnixMilli(),
			Principal: e.Principal,
			Host:      e.Host,
			Mirror:    e.Mirror,
			Action:    e.Action,
			Notes:     e.Notes,
			Topics:    topics.AppendTo(nil),
		}),
	}
	if e.Principal == "" {
		added.Key += unaskedSuffix
	}
	change := metadata.Change{Put: []metadata.Entry{added}}
	for _, key := range expiredEvents(s.host.Image().Entries(historySpace), len(added.Value)) {
		change.Put = append(change.Put, metadata.Entry{Space: historySpace, Key: key})
	}
	if err := s.host.Change(ctx, change)[0]; err != nil {
		s.host.Logger().Warn("an event is missing from the history", "mirror", e.Mirror, "action", e.Action, "by", e.Principal, "error", err)
	}
}

// expiredEvents returns the keys that must go to make room for one more event.
func expiredEvents(events map[string][]byte, addedBytes int) (expired []string) {
	var asked, unasked []string
	size := addedBytes
	for key, event := range events {
		size += len(event)
		if strings.HasSuffix(key, unaskedSuffix) {
			unasked = append(unasked, key)
		} else {
			asked = append(asked, key)
		}
	}
	for count := len(events); count > 0 && (count >= maxEvents || size > maxHistoryBytes); count-- {
		from := &asked
		if len(unasked) > len(asked) || len(unasked) > 0 && slices.Min(unasked) < slices.Min(asked) {
			from = &unasked
		}
		oldest := slices.Min(*from) // Mostly one goes, so nothing is sorted.
		expired = append(expired, oldest)
		size -= len(events[oldest])
		*from = slices.DeleteFunc(*from, func(key string) bool { return key == oldest })
	}
	return expired
}

// bounded keeps the topics and partitions that lost the most, and notes the totals if it leaves any out.
func bounded(e mirrormsg.Event) mirrormsg.Event {
	lossOf := func(r mirrormsg.Receipt) int64 { return max(0, r.LostRecords) + r.RolledBackRecords }
	losses := map[string]int64{}
	var lost, rolledBack, cut int64
	for _, t := range e.Topics {
		for _, r := range t.Receipts {
			losses[t.Topic] += lossOf(r)
			lost += max(0, r.LostRecords)
			rolledBack += r.RolledBackRecords
		}
		for _, c := range t.Cuts {
			losses[t.Topic] += c.Records
			cut += c.Records
		}
	}
	all := slices.SortedStableFunc(slices.Values(e.Topics), func(a, b mirrormsg.TopicResult) int {
		return cmp.Compare(losses[b.Topic], losses[a.Topic])
	})
	e.Topics = all[:min(len(all), maxEventTopics)]
	abridged := len(e.Topics) < len(all)
	receiptsLeft, cutsLeft := maxEventPartitions, maxEventPartitions
	for i := range e.Topics {
		t := &e.Topics[i]
		t.ErrorMessage = fmt.Sprintf("%.*s", maxEventText, t.ErrorMessage)
		abridged = abridged || len(t.Receipts) > receiptsLeft || len(t.Cuts) > cutsLeft
		t.Receipts = slices.SortedStableFunc(slices.Values(t.Receipts), func(a, b mirrormsg.Receipt) int {
			return cmp.Compare(lossOf(b), lossOf(a))
		})[:min(len(t.Receipts), receiptsLeft)]
		t.Cuts = t.Cuts[:min(len(t.Cuts), cutsLeft)]
		t.Conflicts = t.Conflicts[:min(len(t.Conflicts), cutsLeft)]
		receiptsLeft -= len(t.Receipts)
		cutsLeft -= max(len(t.Cuts), len(t.Conflicts))
	}
	notes := e.Notes
	e.Notes = nil
	for _, note := range notes[:min(len(notes), maxEventTopics)] {
		e.Notes = append(e.Notes, fmt.Sprintf("%.*s", maxEventText, note))
	}
	if abridged {
		const format = "only the worst are listed; in all %d topic(s), %d offsets were known lost, %d records rolled back and %d cut"
		e.Notes = append(e.Notes, fmt.Sprintf(format, len(all), lost, rolledBack, cut))
	}
	return e
}

// History returns the events of all mirrors, those that have been deleted too, oldest first.
func (v *View) History() (events []mirrormsg.Event, _ error) {
	entries := v.Image.Entries(historySpace)
	for _, key := range slices.Sorted(maps.Keys(entries)) {
		var e storedEvent
		var topics mirrormsg.RemoveTopicsFromMirrorResponse
		err := stored.Decode(entries[key], &e)
		if err == nil {
			err = topics.ReadFrom(e.Topics)
		}
		if err != nil {
			return nil, fmt.Errorf("event %s of the history does not parse: %w", key, err)
		}
		events = append(events, mirrormsg.Event{
			Millis:    e.Millis,
			Principal: e.Principal,
			Host:      e.Host,
			Mirror:    e.Mirror,
			Action:    e.Action,
			Notes:     e.Notes,
			Topics:    topics.Topics,
		})
	}
	return events, nil
}

// DescribeChanges says how two sets of a mirror's settings differ, without the values of secrets.
func (s *Store) DescribeChanges(old, next map[string]string) (changes []string) {
	names := slices.Concat(slices.Collect(maps.Keys(old)), slices.Collect(maps.Keys(next)))
	slices.Sort(names)
	secrets := s.vault.secretsIn(next)
	for _, name := range slices.Compact(names) {
		was, wasSet := old[name]
		is, isSet := next[name]
		_, secret := secrets[name]
		switch {
		case wasSet == isSet && was == is:
		case !isSet:
			changes = append(changes, "unset "+name)
		case secret:
			changes = append(changes, "set "+name)
		default:
			changes = append(changes, "set "+name+"="+is)
		}
	}
	return changes
}
