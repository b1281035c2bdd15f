// Package report lays out the answer to DescribeMirrors for people: by partition, by topic and by cause.
// It exists for mirror/admin and the status page. A number that is unknown is negative.
//
// Its structs are apart from those of the wire, because mirror/admin promises them under names of its own.
package report

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// A Description is the state of some mirrors, sorted by mirror, topic and partition.
type Description struct {
	Partitions   []Partition
	Syncs        []MirrorSync
	MovedOffsets []MirrorMovedOffset
	Plans        []Plan // For each mirror that holds topics, and whose sync broker has answered.
}

// A Plan says what a failover of one mirror would guarantee now.
type Plan struct {
	Mirror string
	// Guarantee holds in the topics that are covered.
	Guarantee string
	// Joining are the topics that are not covered yet, and Uncovered those that will not be.
	Joining, Uncovered []string
	// Notes say what would raise the guarantee, and what else is not protected although nothing is wrong.
	Notes []string
}

// GuaranteeOf returns the guarantee of one of the mirror's topics.
func (p Plan) GuaranteeOf(topic string) string {
	_, joining := slices.BinarySearch(p.Joining, topic)
	_, uncovered := slices.BinarySearch(p.Uncovered, topic)
	if joining || uncovered {
		return mirrormsg.GuaranteeNone
	}
	return p.Guarantee
}

// Lines tell all of it.
func (p Plan) Lines() []string {
	lines := []string{"a failover now guarantees: " + p.Guarantee}
	if len(p.Joining) > 0 {
		lines = append(lines, "not covered by that until caught up: "+firstFew(p.Joining))
	}
	if len(p.Uncovered) > 0 {
		lines = append(lines, "not covered by that: "+firstFew(p.Uncovered))
	}
	return append(lines, p.Notes...)
}

// mostNames is how many topics or partitions a line names.
const mostNames = 5

func firstFew(names []string) string {
	if len(names) > mostNames {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:mostNames], ", "), len(names)-mostNames)
	}
	return strings.Join(names, ", ")
}

// A Partition is the state of one mirrored partition.
type Partition struct {
	Mirror, Topic string
	Partition     int32
	Leader        int32
	State         mirrormsg.State
	// SourceOffset and DestinationOffset are high watermarks.
	SourceOffset, DestinationOffset int64
	// RPO is the time since the copy last held all that the source had, or since the oldest commit that a failover would roll back.
	RPO        time.Duration
	Causes     []Cause
	LostRanges []LostRange
	// StartHeld says that the log's start is yet to follow the source's.
	StartHeld bool
}

// Lag is the number of offsets by which the copy is behind, or -1 if that is unknown.
func (p Partition) Lag() int64 {
	if p.SourceOffset < 0 || p.DestinationOffset < 0 {
		return -1
	}
	return max(0, p.SourceOffset-p.DestinationOffset)
}

// A Cause is one reason why something is unhealthy.
type Cause struct {
	Kind        string `json:"kind"` // A stable word, for programs and metric labels.
	Message     string `json:"message"`
	SinceMillis int64  `json:"sinceMillis"`
}

// A LostRange holds offsets that the source deleted before they were copied.
type LostRange struct {
	StartOffset int64 `json:"startOffset"`
	EndOffset   int64 `json:"endOffset"` // Exclusive.
	FoundMillis int64 `json:"foundMillis"`
}

// A Sync is the health of one kind of sync: topics, settings, groups, share groups, ACLs or quotas.
type Sync struct {
	Kind              string
	Errors            int64 // Rounds that have failed.
	LastSuccessMillis int64
	Causes            []Cause // Empty if the last round succeeded.
}

// A MirrorSync is a Sync of one mirror.
type MirrorSync struct {
	Mirror string
	Sync
}

// A MovedOffset is a group's offset that a client has committed here, and that sync leaves alone.
type MovedOffset struct {
	Group      string
	Topic      string
	Partitions []int32
}

// A MirrorMovedOffset is a MovedOffset in one mirror.
type MirrorMovedOffset struct {
	Mirror string
	MovedOffset
}

// Of flattens mirrors.
func Of(mirrors ...mirrormsg.DescribedMirror) (d Description) {
	for _, m := range mirrors {
		for _, t := range m.Topics {
			for _, p := range t.Partitions {
				d.Partitions = append(d.Partitions, partitionOf(m.Mirror, t.Topic, p))
			}
		}
		if m.Guarantee != "" {
			d.Plans = append(d.Plans, Plan{Mirror: m.Mirror, Guarantee: m.Guarantee, Joining: m.Joining, Uncovered: m.Uncovered, Notes: m.Notes})
		}
		for _, s := range m.Syncs {
			sync := Sync{Kind: s.Kind, Errors: s.Errors, LastSuccessMillis: s.LastSuccessMillis, Causes: causesOf(s.Causes)}
			d.Syncs = append(d.Syncs, MirrorSync{Mirror: m.Mirror, Sync: sync})
		}
		for _, o := range m.MovedOffsets {
			moved := MovedOffset{Group: o.Group, Topic: o.Topic, Partitions: o.Partitions}
			d.MovedOffsets = append(d.MovedOffsets, MirrorMovedOffset{Mirror: m.Mirror, MovedOffset: moved})
		}
	}
	return d
}

func partitionOf(mirror, topic string, p mirrormsg.DescribedPartition) Partition {
	var lost []LostRange
	for _, l := range p.LostRanges {
		lost = append(lost, LostRange{StartOffset: l.StartOffset, EndOffset: l.EndOffset, FoundMillis: l.FoundMillis})
	}
	return Partition{
		Mirror:            mirror,
		Topic:             topic,
		Partition:         p.Partition,
		Leader:            p.Leader,
		State:             p.State,
		SourceOffset:      p.SourceOffset,
		DestinationOffset: p.DestinationOffset,
		RPO:               time.Duration(p.RPOMillis) * time.Millisecond,
		Causes:            causesOf(p.Causes),
		LostRanges:        lost,
		StartHeld:         p.StartHeld,
	}
}

func causesOf(wire []mirrormsg.Cause) []Cause {
	var causes []Cause
	for _, c := range wire {
		causes = append(causes, Cause{Kind: c.Kind, Message: c.Message, SinceMillis: c.SinceMillis})
	}
	return causes
}

// A Total sums up partitions. Those that have stopped, or whose source topic is gone, count for neither Lag nor RPO.
type Total struct {
	Mirror, Topic         string
	Partitions, Unhealthy int
	Copied, Lag           int64         // The lag is unknown if that of any partition is.
	KnownLag              int64         // That of the partitions where it is known.
	RPO                   time.Duration // The worst; unknown likewise.
	States                []string
}

// Add counts one more partition.
func (t *Total) Add(p Partition) {
	t.Partitions++
	t.Unhealthy += min(1, len(p.Causes))
	t.Copied += max(0, p.DestinationOffset)
	if !slices.Contains(t.States, p.State.String()) {
		t.States = append(t.States, p.State.String())
	}
	if p.State == mirrormsg.Stopped || slices.ContainsFunc(p.Causes, func(c Cause) bool { return mirrormsg.SourceIsGone(c.Kind) }) {
		return
	}
	t.KnownLag += max(0, p.Lag())
	if t.Lag < 0 || p.Lag() < 0 {
		t.Lag = -1
	} else {
		t.Lag = t.KnownLag
	}
	if t.RPO >= 0 && (p.RPO < 0 || p.RPO > t.RPO) {
		t.RPO = p.RPO
	}
}

// Topics sums up each topic.
func (d Description) Topics() (topics []Total) {
	for _, p := range d.Partitions {
		if n := len(topics); n == 0 || topics[n-1].Topic != p.Topic {
			topics = append(topics, Total{Mirror: p.Mirror, Topic: p.Topic})
		}
		topics[len(topics)-1].Add(p)
	}
	return topics
}

// A Trouble is one cause in one mirror, and the partitions and kinds of sync that it affects.
type Trouble struct {
	Mirror string
	What   string // The first few partitions, and the kinds of sync.
	Cause
}

func (d Description) partitionTroubles() (troubles []Trouble) {
	type key struct{ mirror, message string }
	index := map[key]int{} // Into troubles, as are the keys of the next two.
	names := map[int][]string{}
	counts := map[int]int{}
	for _, p := range d.Partitions {
		for _, cause := range p.Causes {
			i, seen := index[key{p.Mirror, cause.Message}]
			if !seen {
				i = len(troubles)
				index[key{p.Mirror, cause.Message}] = i
				troubles = append(troubles, Trouble{Mirror: p.Mirror, Cause: cause})
			}
			troubles[i].SinceMillis = min(troubles[i].SinceMillis, cause.SinceMillis)
			counts[i]++
			if counts[i] <= mostNames {
				names[i] = append(names[i], fmt.Sprintf("%s-%d", p.Topic, p.Partition))
			}
		}
	}
	for i := range troubles {
		troubles[i].What = strings.Join(names[i], ", ")
		if counts[i] > mostNames {
			troubles[i].What += fmt.Sprintf(" and %d more", counts[i]-mostNames)
		}
	}
	return troubles
}

// SyncTroubles tells each cause once for each mirror, however many kinds of sync it fails.
func (d Description) SyncTroubles() (troubles []Trouble) {
	for _, s := range d.Syncs {
		for _, cause := range s.Causes {
			what := "sync of " + s.Kind
			if s.Kind == mirrormsg.SyncSwap {
				what = "unfinished swap"
			}
			troubles = merge(troubles, Trouble{s.Mirror, what, cause}, ", "+s.Kind)
		}
	}
	return troubles
}

// Troubles tells each cause once for each mirror, whether partitions have it, or sync, or both.
func (d Description) Troubles() []Trouble {
	troubles := d.partitionTroubles()
	for _, t := range d.SyncTroubles() {
		troubles = merge(troubles, t, ", and "+t.What)
	}
	return troubles
}

// merge appends t or, if its cause is already told, adds more to what has it.
func merge(troubles []Trouble, t Trouble, more string) []Trouble {
	i := slices.IndexFunc(troubles, func(told Trouble) bool { return told.Mirror == t.Mirror && told.Message == t.Message })
	if i < 0 {
		return append(troubles, t)
	}
	troubles[i].What += more
	return troubles
}

func (t Trouble) String() string {
	if t.SinceMillis == 0 {
		return fmt.Sprintf("%s: %s: %s", t.Mirror, t.What, t.Message)
	}
	return fmt.Sprintf("%s: %s, since %s: %s", t.Mirror, t.What, Moment(t.SinceMillis), t.Message)
}

// Moment writes a time in UTC.
func Moment(millis int64) string { return time.UnixMilli(millis).UTC().Format(time.RFC3339) }

// Span writes a length of time briefly.
func Span(d time.Duration) string {
	switch {
	case d < 0:
		return "-"
	case d < time.Minute:
		return fmt.Sprintf("%.1fs", d.Seconds())
	}
	return d.Round(time.Second).String()
}
