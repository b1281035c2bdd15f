package status

// This file decides what the status page shows, and in which order.

import (
	"cmp"
	"maps"
	"math"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/kmirror/kmirror/protocol/mirrormsg"
	"github.com/kmirror/kmirror/protocol/mirrormsg/report"
)

const (
	rowsPerPage = 50
	// maxListed bounds the messages of one group of causes, and the topics that have failed over.
	maxListed = 20
)

// A Cluster is what the page shows.
type Cluster struct {
	ID      string
	Broker  int32
	Address string // Of that broker, for clients.
	Down    []int32
	Now     time.Time
	Listed  []mirrormsg.ListedMirror
	// Described needs receipts if any partition has stopped or has a cause.
	Described []mirrormsg.DescribedMirror
}

type view struct {
	Cluster  Cluster
	Mirrors  []mirror
	Troubles []troubleGroup
	// Failovers are the worst of the topics that have failed over, and AllFailovers sums up all FailedOver of them.
	Failovers    []failover
	AllFailovers failover
	FailedOver   int

	Filter, State string
	Topics        []topic
	// Opened is the topic whose partitions are shown in place of Topics, if any.
	Opened     string
	Partitions []report.Partition
	Matching   int
	Page       int
	// Previous and Next are the addresses of those pages, or empty.
	Previous, Next string
}

type mirror struct {
	mirrormsg.ListedMirror
	Total report.Total
	// Paused, Failed and Stopped count the topics that have such a partition.
	Paused, Failed, Stopped int
	Swapped                 int           // Those that a swap has made this cluster the primary of.
	TimeLeft                time.Duration // Negative unless the lag is falling.
	Syncs                   []mirrormsg.Sync
	Plan                    report.Plan
	Plots                   []plot
}

type topic struct {
	Total report.Total
	rank  int
	// knownLost is how far behind it was when its source was last seen.
	knownLost int64
}

// A troubleGroup is one kind of cause in one mirror.
type troubleGroup struct {
	ID    string
	First report.Trouble
	// Others has some of the Like other messages.
	Others []report.Trouble
	Like   int
}

type failover struct {
	Mirror, Topic string
	Millis        int64
	// Lost counts the offsets that are known to be. LostUnknown says that some partition does not know.
	Lost, RolledBack, Aborted int64
	LostUnknown               bool
}

func newView(c Cluster, query url.Values) view {
	v := view{Cluster: c, Filter: strings.TrimSpace(query.Get("q")), State: strings.ToUpper(query.Get("state")), Opened: query.Get("topic")}
	all := report.Of(c.Described...)
	v.Troubles = groupTroubles(all.Troubles())
	var topics []topic
	for _, listed := range c.Listed {
		i := slices.IndexFunc(c.Described, func(d mirrormsg.DescribedMirror) bool { return d.Mirror == listed.Mirror })
		if i < 0 {
			continue
		}
		m, its := mirrorOf(listed, c.Described[i], c.Now)
		v.Mirrors = append(v.Mirrors, m)
		topics = append(topics, its...)
		if !listed.Pushes {
			v.Failovers = append(v.Failovers, failoversOf(c.Described[i])...)
		}
	}
	v.sumFailovers()
	if v.Opened != "" {
		v.Partitions = pageOf(&v, query, partitionsOf(all, query.Get("mirror"), v.Opened))
		return v
	}
	topics = slices.DeleteFunc(topics, func(t topic) bool {
		return !strings.Contains(strings.ToLower(t.Total.Topic), strings.ToLower(v.Filter)) ||
			v.State != "" && !slices.Contains(t.Total.States, v.State)
	})
	slices.SortStableFunc(topics, worstTopicFirst)
	v.Topics = pageOf(&v, query, topics)
	return v
}

// Since is how long ago something was.
func (v view) Since(millis int64) string {
	if millis == 0 {
		return "-"
	}
	return report.Span(max(0, v.Cluster.Now.Sub(time.UnixMilli(millis))))
}

// States are those that topics can be filtered by.
func (view) States() (states []string) {
	for state := mirrormsg.Preparing; state <= mirrormsg.Stopped; state++ {
		states = append(states, state.String())
	}
	return states
}

// NeedsAttention reports whether anything is wrong.
func (v view) NeedsAttention() bool { return len(v.Troubles)+len(v.Cluster.Down) > 0 }

// pageOf returns the rows that the query asks for, and notes in v where they stand.
func pageOf[T any](v *view, query url.Values, rows []T) []T {
	number, _ := strconv.Atoi(query.Get("page")) // Anything else is the first page.
	pages := max(1, (len(rows)+rowsPerPage-1)/rowsPerPage)
	v.Matching = len(rows)
	v.Page = min(max(number, 1), pages)
	addressOf := func(page int) string {
		if page < 1 || page > pages {
			return ""
		}
		other := maps.Clone(query)
		other.Set("page", strconv.Itoa(page))
		return "?" + other.Encode()
	}
	v.Previous = addressOf(v.Page - 1)
	v.Next = addressOf(v.Page + 1)
	return rows[(v.Page-1)*rowsPerPage : min(len(rows), v.Page*rowsPerPage)]
}

// rankOf is higher the sooner an operator should look at a partition.
func rankOf(p report.Partition) int {
	switch {
	case p.State == mirrormsg.Failed || p.State == mirrormsg.Unknown:
		return 4
	case p.State == mirrormsg.Paused:
		return 2
	case len(p.Causes) > 0:
		return 3
	case p.State == mirrormsg.Stopped:
		return 0
	}
	return 1
}

// rpoStep compares RPOs coarsely, so that topics which are alike do not take turns. One that is unknown is the worst.
func rpoStep(rpo time.Duration) int64 {
	if rpo < 0 {
		return math.MaxInt64
	}
	return int64(rpo / (5 * time.Second))
}

// worstTopicFirst goes, in an outage, by what each topic was last known to lack, and then by its size.
func worstTopicFirst(a, b topic) int {
	return cmp.Or(
		cmp.Compare(b.rank, a.rank),
		cmp.Compare(max(b.knownLost, b.Total.KnownLag), max(a.knownLost, a.Total.KnownLag)),
		cmp.Compare(rpoStep(b.Total.RPO), rpoStep(a.Total.RPO)),
		cmp.Compare(b.Total.Copied, a.Total.Copied),
	)
}

func partitionsOf(all report.Description, mirror, topic string) []report.Partition {
	partitions := slices.DeleteFunc(all.Partitions, func(p report.Partition) bool { return p.Topic != topic || p.Mirror != mirror })
	slices.SortStableFunc(partitions, func(a, b report.Partition) int {
		return cmp.Or(cmp.Compare(rankOf(b), rankOf(a)), cmp.Compare(b.Lag(), a.Lag()))
	})
	return partitions
}

func mirrorOf(listed mirrormsg.ListedMirror, d mirrormsg.DescribedMirror, now time.Time) (m mirror, topics []topic) {
	m = mirror{ListedMirror: listed, Syncs: d.Syncs, TimeLeft: timeLeft(d.History)}
	described := report.Of(d)
	if len(described.Plans) > 0 {
		m.Plan = described.Plans[0]
	}
	rest := described.Partitions
	for _, t := range d.Topics {
		row := topic{Total: report.Total{Mirror: d.Mirror, Topic: t.Topic}}
		for i, p := range rest[:len(t.Partitions)] {
			m.Total.Add(p)
			row.Total.Add(p)
			row.rank = max(row.rank, rankOf(p))
			for _, receipt := range t.Partitions[i].Receipts {
				row.knownLost += max(0, receipt.LostRecords)
			}
		}
		rest = rest[len(t.Partitions):]
		has := func(state mirrormsg.State) bool { return slices.Contains(row.Total.States, state.String()) }
		if has(mirrormsg.Paused) {
			m.Paused++
		}
		if has(mirrormsg.Failed) {
			m.Failed++
		}
		if has(mirrormsg.Stopped) {
			m.Stopped++
		}
		if t.Swapped {
			m.Swapped++
		}
		topics = append(topics, row)
	}
	m.Plots = plotsOf(d.History, listed.Pushes, now)
	return m, topics
}

// groupTroubles puts first what loses data or stops a failover, then what stops copying, and last what an operator has chosen.
func groupTroubles(troubles []report.Trouble) (groups []troubleGroup) {
	worst := []string{
		mirrormsg.CauseFork, mirrormsg.CauseDeleted, mirrormsg.CauseRecreated, mirrormsg.CauseOtherCluster, mirrormsg.CauseOldFormat,
		mirrormsg.CauseCannotFailOver, mirrormsg.CauseDamaged, mirrormsg.CauseDisk, mirrormsg.CauseNoLeader,
	}
	mildest := []string{mirrormsg.CauseLost, mirrormsg.CauseSync, mirrormsg.CauseRepairing, mirrormsg.CauseThrottled, mirrormsg.CausePaused}
	rank := func(g troubleGroup) int {
		if i := slices.Index(worst, g.First.Kind); i >= 0 {
			return i - len(worst)
		}
		return slices.Index(mildest, g.First.Kind) + 1
	}
	positions := map[string]int{}
	for _, t := range troubles {
		id := "cause/" + t.Mirror + "/" + t.Kind
		i, seen := positions[id]
		if !seen {
			positions[id] = len(groups)
			groups = append(groups, troubleGroup{ID: id, First: t})
			continue
		}
		groups[i].Like++
		if len(groups[i].Others) < maxListed {
			groups[i].Others = append(groups[i].Others, t)
		}
	}
	slices.SortStableFunc(groups, func(a, b troubleGroup) int { return cmp.Compare(rank(a), rank(b)) })
	return groups
}

func failoversOf(d mirrormsg.DescribedMirror) (failovers []failover) {
	for _, t := range d.Topics {
		f := failover{Mirror: d.Mirror, Topic: t.Topic}
		stopped := false
		for _, p := range t.Partitions {
			if p.State != mirrormsg.Stopped {
				continue
			}
			stopped = true
			f.LostUnknown = f.LostUnknown || len(p.Receipts) == 0
			for _, r := range p.Receipts {
				f.add(failover{
					Millis:      p.SinceMillis,
					Lost:        max(0, r.LostRecords),
					LostUnknown: r.LostRecords < 0,
					RolledBack:  r.RolledBackRecords,
					Aborted:     int64(r.AbortedTransactions),
				})
			}
		}
		if stopped && !t.Swapped {
			failovers = append(failovers, f)
		}
	}
	return failovers
}

func (f *failover) add(part failover) {
	f.Millis = max(f.Millis, part.Millis)
	f.Lost += part.Lost
	f.RolledBack += part.RolledBack
	f.Aborted += part.Aborted
	f.LostUnknown = f.LostUnknown || part.LostUnknown
}

func (v *view) sumFailovers() {
	for _, f := range v.Failovers {
		v.AllFailovers.add(f)
	}
	slices.SortStableFunc(v.Failovers, func(a, b failover) int {
		return cmp.Or(cmp.Compare(b.Lost, a.Lost), cmp.Compare(b.Millis, a.Millis))
	})
	v.FailedOver = len(v.Failovers)
	v.Failovers = v.Failovers[:min(len(v.Failovers), maxListed)]
}
