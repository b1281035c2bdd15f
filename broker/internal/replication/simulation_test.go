package replication_test

import (
	"encoding/json"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kmirror/kmirror/broker/internal/controller"
	"github.com/kmirror/kmirror/broker/internal/replication"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

var (
	schedules = flag.Int("schedules", 10000, "how many seeds the simulation runs")
	firstSeed = flag.Uint64("seed", 0, "the first of them")
	trace     = flag.Bool("trace", false, "print each decision of the controller")
)

// TestSimulation runs one partition on three brokers, with the real controller and replication decisions, under
// random schedules and each min.insync.replicas. Messages are delayed, reordered, duplicated and lost. Brokers learn
// metadata late, are cut off, and are fenced while alive. They crash, alone or all at once, with or without their
// unsynced tail or their disk, and come back in any order. Logs are damaged, and then mended or discarded.
//
// After every step:
//   - no leader, however stale, has acknowledged a record that contradicts another acknowledgement;
//   - every member of the ISR or the ELR that has kept its data holds every acknowledged record;
//   - below its own high watermark, every replica holds the acknowledged records and no others.
//
// A schedule ends early only at an election that no rule could get right: every candidate that is running lacks
// acknowledged records. Once the faults end, all three must become equal and in sync.
func TestSimulation(t *testing.T) {
	var acknowledged, elections, truncations, comparisons, waived atomic.Int64
	var wg sync.WaitGroup
	const workers = 2
	for worker := range workers {
		wg.Go(func() {
			for i := worker; i < *schedules && !t.Failed(); i += workers {
				seed := *firstSeed + uint64(i)
				s := newSimulation(seed)
				if err := s.run(); err != nil {
					t.Errorf("-seed %d -schedules 1: %v", seed, err)
				}
				acknowledged.Add(int64(len(s.acknowledged)))
				elections.Add(int64(s.partition().LeaderEpoch))
				truncations.Add(int64(s.truncations))
				comparisons.Add(int64(s.comparisons))
				if s.waived {
					waived.Add(1)
				}
			}
		})
	}
	wg.Wait()
	t.Logf("%d schedules: %d records acknowledged, %d leader epochs, %d by comparing logs, %d truncations; %d ended early",
		*schedules, acknowledged.Load(), elections.Load(), comparisons.Load(), truncations.Load(), waived.Load())
	n := int64(*schedules)
	if n >= 100 && !t.Failed() && (waived.Load() > n/2 || truncations.Load() < n/4 || comparisons.Load() < n/4 || acknowledged.Load() < 5*n) {
		t.Error("the schedules exercise too little")
	}
}

const (
	steps  = 600
	maxLag = 10 * time.Second
)

var id = metadata.PartitionID{Topic: "t", LocalID: 1}

type record struct {
	offset int64
	epoch  int32
	value  int
}

// modelLog may have gaps, as a mirror's has. An epoch starts at the log's end before its first record.
type modelLog []record

func (l modelLog) end() int64 {
	if len(l) == 0 {
		return 0
	}
	return l[len(l)-1].offset + 1
}

func (l modelLog) lastEpoch() int32 {
	if len(l) == 0 {
		return -1
	}
	return l[len(l)-1].epoch
}

func (l modelLog) EpochEnd(epoch int32) (int32, int64) {
	n := len(l)
	for n > 0 && l[n-1].epoch > epoch {
		n--
	}
	if n == 0 {
		return epoch, 0
	}
	return l[n-1].epoch, l[:n].end()
}

func (l modelLog) EpochAt(offset int64) int32 {
	if offset < 0 {
		return -1
	}
	return l[:min(len(l), len(l.below(offset))+1)].lastEpoch()
}

func (l modelLog) holds(prefix modelLog) bool {
	return len(l) >= len(prefix) && slices.Equal(l[:len(prefix)], prefix)
}

func (l modelLog) below(offset int64) modelLog {
	n := len(l)
	for n > 0 && l[n-1].offset >= offset {
		n--
	}
	return l[:n:n]
}

type simBroker struct {
	id            int32
	disk          int
	log           modelLog
	synced        int
	highWatermark int64

	up, cutOff bool
	lostData   bool // And the controller does not know yet.
	damaged    bool // Some of its log cannot be read, so it neither follows nor serves a follower.
	epoch      int64
	seen       int // How many images it has applied.
	partition  metadata.Partition
	leader     *replication.Leader
	proposal   *metadata.Change // Sent again and again, until the partition changes.
	fetchID    int              // Of the fetch in flight, or 0.
}

type message struct {
	from, to int32 // 0 is the controller.
	deliver  func()
}

type simulation struct {
	rand    *rand.Rand
	now     time.Time
	images  []*metadata.Image
	brokers []*simBroker
	network []message
	counter int
	minISR  int

	acknowledged modelLog
	truncations  int
	comparisons  int
	waived       bool
	err          error
}

func newSimulation(seed uint64) *simulation {
	s := &simulation{rand: rand.New(rand.NewPCG(seed, 0)), now: time.Unix(0, 0), minISR: 1 + int(seed%3)}
	s.images = []*metadata.Image{{Cluster: metadata.Cluster{Format: metadata.NewestFormat}}}
	for id := range int32(3) {
		s.brokers = append(s.brokers, &simBroker{id: id + 1})
		s.restart(s.brokers[id])
		s.setState(s.brokers[id], metadata.Active)
	}
	s.decide(metadata.Change{CreateTopic: &metadata.CreateTopic{Name: id.Topic, LocalID: id.LocalID, Assignment: [][]int32{{1, 2, 3}}}})
	for _, b := range s.brokers {
		s.learn(b, len(s.images))
	}
	return s
}

func (s *simulation) image() *metadata.Image { return s.images[len(s.images)-1] }

func (s *simulation) partition() metadata.Partition { return s.image().Topics[id.Topic].Partitions[0] }

func (s *simulation) failf(format string, args ...any) {
	if s.err == nil {
		s.err = fmt.Errorf(format, args...)
	}
}

func (s *simulation) decide(c metadata.Change) {
	policy := controller.Policy{Unclean: func(*metadata.Image, *metadata.Topic) bool { return false }}
	d, _ := policy.Decide(s.image(), c) // Brokers go by the image, not by the answer.
	if len(d.Records) == 0 {
		return
	}
	draft := s.image().Draft()
	for _, r := range d.Records {
		if err := draft.Apply(r); err != nil {
			s.failf("apply: %v", err)
		}
	}
	draft.Index++
	s.images = append(s.images, &draft.Image)
	if *trace && draft.Topics[id.Topic] != nil {
		change, _ := json.Marshal(c)
		partition, _ := json.Marshal(s.partition())
		fmt.Printf("%s\n\t%s\n\tacknowledged %v\n", change, partition, s.acknowledged)
	}
}

func (s *simulation) setState(b *simBroker, state metadata.BrokerState) {
	s.decide(metadata.Change{SetBrokerState: &metadata.SetBrokerState{Broker: b.id, Epoch: b.epoch, State: state}})
}

func (s *simulation) send(from, to int32, deliver func()) {
	s.network = append(s.network, message{from, to, deliver})
}

func (s *simulation) deliver(i int) {
	m := s.network[i]
	s.network = slices.Delete(s.network, i, i+1)
	if (m.from == 0 || !s.brokers[m.from-1].cutOff) && (m.to == 0 || !s.brokers[m.to-1].cutOff) {
		m.deliver()
	}
}

// learn applies the nth image, skipping those between, as a broker that is behind does.
func (s *simulation) learn(b *simBroker, n int) {
	b.seen = n
	t := s.images[n-1].Topics[id.Topic]
	if t == nil {
		return
	}
	p := t.Partitions[0]
	if p.LeaderEpoch != b.partition.LeaderEpoch {
		b.leader = nil
		b.fetchID = 0
	}
	if p.Epoch != b.partition.Epoch {
		b.proposal = nil
	}
	b.partition = p
	if b.leader != nil {
		b.leader.Observe(new(p), s.minISR, s.now)
	} else if p.Leader == b.id {
		b.leader = replication.Lead(new(p), s.minISR, b.log.end(), s.now)
	}
	s.advance(b)
	s.review(b)
}

func (s *simulation) advance(b *simBroker) {
	if b.leader == nil {
		return
	}
	b.highWatermark = max(b.highWatermark, b.leader.HighWatermark(b.log, b.log.end()))
	if committed := b.log.below(b.highWatermark); len(committed) > len(s.acknowledged) {
		if !b.leader.Copied(b.highWatermark) {
			b.synced = len(b.log)
		}
		if !slices.Equal(committed[:len(s.acknowledged)], s.acknowledged) {
			s.failf("broker %d acknowledges %v after %v", b.id, committed, s.acknowledged)
		}
		s.acknowledged = slices.Clone(committed)
	}
}

func (s *simulation) produce(b *simBroker) {
	if b.leader == nil {
		return
	}
	b.leader.Appending(b.log.end(), s.now)
	s.counter++
	gap := int64(max(0, s.rand.IntN(8)-5))
	b.log = append(b.log, record{b.log.end() + gap, b.partition.LeaderEpoch, s.counter})
	s.advance(b)
}

func (s *simulation) review(b *simBroker) {
	if b.leader == nil {
		return
	}
	view := replication.View{
		Log: b.log, End: b.log.end(), HighWatermark: b.highWatermark, Brokers: s.images[b.seen-1].Brokers, MaxLag: maxLag, Now: s.now,
	}
	if p, due := b.leader.Propose(view); due {
		b.proposal = &metadata.Change{AlterPartition: &metadata.AlterPartition{
			Leadership: metadata.Leadership{PartitionID: id, LeaderEpoch: b.partition.LeaderEpoch},
			Epoch:      p.Epoch, ISR: p.ISR, Joining: p.Joining, Eligibility: p.Eligibility,
		}}
	}
	if change := b.proposal; change != nil {
		s.send(b.id, 0, func() { s.decide(*change) })
	}
}

// fetch abandons any fetch in flight, as a timeout does, and sends another.
func (s *simulation) fetch(f *simBroker) {
	if f.damaged || f.partition.Leader == f.id || f.partition.Leader == metadata.NoLeader {
		return
	}
	s.counter++
	f.fetchID = s.counter
	fetchID := f.fetchID
	epoch := f.partition.LeaderEpoch
	l := s.brokers[f.partition.Leader-1]
	req := replication.Fetch{Replica: f.id, BrokerEpoch: f.epoch, End: f.log.end(), LastEpoch: f.log.lastEpoch()}
	s.send(f.id, l.id, func() {
		if l.leader == nil || l.damaged || l.partition.LeaderEpoch != epoch {
			return
		}
		d, diverges := l.leader.Fetched(req, l.log, l.log.end(), s.now)
		s.advance(l)
		s.review(l)
		records := slices.Clone(l.log[len(l.log.below(req.End)):])
		records = records[:min(len(records), 1+s.rand.IntN(6))]
		highWatermark := l.highWatermark
		s.send(l.id, f.id, func() {
			if f.fetchID != fetchID {
				return
			}
			if diverges {
				s.truncate(f, d)
			} else {
				f.log = append(f.log, records...)
				f.highWatermark = max(f.highWatermark, min(highWatermark, f.log.end()))
			}
			s.fetch(f)
		})
	})
}

func (s *simulation) truncate(f *simBroker, d replication.Divergence) {
	offset, mustRefetch := replication.Truncation(replication.FollowerLog{Epochs: f.log, End: f.log.end()}, d)
	if mustRefetch {
		s.failf("broker %d, whose log is neither compacted nor trimmed, is told to fetch it all again", f.id)
	}
	s.truncations++
	f.log = f.log.below(offset)
	f.synced = len(f.log)
	f.highWatermark = min(f.highWatermark, f.log.end())
}

func (s *simulation) crash(b *simBroker) {
	b.up = false
	b.leader = nil
	b.fetchID = 0
	b.proposal = nil
	had := len(b.log)
	switch s.rand.IntN(8) {
	case 0:
		b.disk++
		b.log = nil
		b.lostData = true
		b.damaged = false
	case 1, 2, 3:
		keep := b.synced + s.rand.IntN(had-b.synced+1)
		b.log = b.log[:keep:keep]
		b.lostData = b.lostData || keep < had
	}
	b.synced = len(b.log)
	b.highWatermark = b.log.below(s.rand.Int64N(b.highWatermark + 1)).end()
}

func (s *simulation) restart(b *simBroker) {
	s.counter++
	incarnation := protocol.UUID{byte(s.counter), byte(s.counter >> 8), 1}
	broker := metadata.Broker{ID: b.id, Incarnation: incarnation, Dirs: []string{fmt.Sprint(b.disk)}}
	s.decide(metadata.Change{Register: &metadata.Register{Broker: broker}})
	b.up = true
	b.lostData = false
	b.epoch = s.image().Brokers[b.id].Epoch
	s.learn(b, len(s.images))
	if b.damaged {
		s.leaveISR(b, true)
	}
}

func (s *simulation) leaveISR(b *simBroker, failed bool) {
	s.decide(metadata.Change{LeaveISR: &metadata.LeaveISR{PartitionID: id, Broker: b.id, BrokerEpoch: b.epoch, Failed: failed}})
}

func (s *simulation) damage(b *simBroker) {
	b.damaged = true
	b.fetchID = 0
	s.leaveISR(b, true)
}

// mend makes a damaged log sound: in place or, where another replica leads, perhaps by fetching it all again.
func (s *simulation) mend(b *simBroker) {
	if leader := s.partition().Leader; leader != b.id && leader != metadata.NoLeader && s.rand.IntN(2) == 0 {
		s.leaveISR(b, false)
		if slices.Contains(s.partition().ISR, b.id) {
			return
		}
		s.learn(b, len(s.images))
		b.log = nil
		b.synced = 0
		b.highWatermark = 0
	}
	b.damaged = false
	s.decide(metadata.Change{RestoreReplica: &metadata.RestoreReplica{PartitionID: id, Broker: b.id, BrokerEpoch: b.epoch}})
}

// compareLogs gathers the reports of the brokers that can answer now, for an election that may come much later.
func (s *simulation) compareLogs() {
	p := s.partition()
	if p.Leader != metadata.NoLeader {
		return
	}
	elect := &metadata.ElectByLogs{Leadership: metadata.Leadership{PartitionID: id, LeaderEpoch: p.LeaderEpoch}, Waited: s.rand.IntN(2) == 0}
	for _, b := range s.brokers {
		if b.up && !b.cutOff && b.partition.LeaderEpoch == p.LeaderEpoch {
			report := replication.Report(b.log, 0, metadata.EpochEnd{Epoch: b.log.lastEpoch(), End: b.log.end()})
			report.Broker = b.id
			report.BrokerEpoch = b.epoch
			report.Damaged = b.damaged
			elect.Logs = append(elect.Logs, report)
		}
	}
	s.send(0, 0, func() {
		before := s.partition()
		s.decide(metadata.Change{ElectByLogs: elect})
		if s.partition().Leader == before.Leader {
			return
		}
		s.comparisons++
		if winner := s.brokers[s.partition().Leader-1]; !winner.lostData && !winner.log.holds(s.acknowledged) {
			s.waived = s.noneWasWhole(before)
		} else if winner.lostData {
			s.waived = true // It has crashed since it answered, and so has never been seen whole.
		}
	})
}

// noneWasWhole reports whether no candidate that the controller could have asked holds all that is acknowledged.
func (s *simulation) noneWasWhole(p metadata.Partition) bool {
	return !slices.ContainsFunc(p.Candidates(), func(id int32) bool {
		return s.image().Brokers[id].State != metadata.Fenced && s.brokers[id-1].log.holds(s.acknowledged)
	})
}

func (s *simulation) step() {
	b := s.brokers[s.rand.IntN(len(s.brokers))]
	switch n := s.rand.IntN(1000); {
	case n < 450 && len(s.network) > 0:
		s.deliver(s.rand.IntN(len(s.network)))
	case n < 465 && len(s.network) > 0:
		s.network = s.network[1:]
	case n < 500:
		s.now = s.now.Add(time.Duration(s.rand.Int64N(int64(maxLag))))
	case n < 512:
		s.setState(b, metadata.Fenced)
	case n < 522:
		s.decide(metadata.Change{Elect: &metadata.Elect{PartitionID: id}})
	case n < 525:
		for _, b := range s.brokers {
			if b.up {
				s.crash(b)
			}
		}
	case n < 550:
		b.cutOff = !b.cutOff && n < 532
	case !b.up:
		if n < 700 {
			s.restart(b)
		}
	case n < 560:
		s.crash(b)
	case n < 575:
		b.synced = len(b.log)
	case n < 578 && !b.cutOff:
		s.damage(b)
	case n < 600 && b.damaged && !b.cutOff:
		s.mend(b)
	case n < 640 && !b.cutOff:
		s.setState(b, metadata.Active)
	case n < 740 && !b.cutOff:
		s.learn(b, b.seen+s.rand.IntN(len(s.images)-b.seen+1))
	case n < 780:
		s.review(b)
		s.compareLogs()
	case n < 783 && b.leader != nil:
		b.leader.Commit(b.log.end()) // As a failover does.
	case n < 860:
		s.fetch(b)
	default:
		s.produce(b)
	}
}

func (s *simulation) check() {
	p := s.partition()
	s.waived = s.waived || len(p.Candidates()) == 0
	if s.waived {
		return
	}
	for _, id := range slices.Concat(p.ISR, p.ELR) {
		if b := s.brokers[id-1]; !b.lostData && !b.log.holds(s.acknowledged) {
			s.failf("broker %d is taken for whole and holds %v, but %v is acknowledged", id, b.log, s.acknowledged)
		}
	}
	for _, b := range s.brokers {
		if committed := b.log.below(b.highWatermark); !slices.Equal(committed, s.acknowledged.below(b.highWatermark)) {
			s.failf("broker %d holds %v below its high watermark, but %v is acknowledged", b.id, committed, s.acknowledged)
		}
	}
}

func (s *simulation) run() error {
	for range steps {
		s.step()
		if s.err == nil {
			s.check()
		}
		if s.err != nil || s.waived {
			return s.err
		}
	}
	for range 50 + steps/4 {
		for _, b := range s.brokers {
			b.cutOff = false
			if !b.up {
				s.restart(b)
			}
			s.check()
			if s.err != nil || s.waived {
				return s.err
			}
			s.setState(b, metadata.Active)
			s.learn(b, len(s.images))
			if b.damaged {
				s.mend(b)
			}
			s.fetch(b)
		}
		s.compareLogs()
		for range 2 * len(s.network) {
			if len(s.network) > 0 && !s.waived {
				s.deliver(0)
			}
		}
		if len(s.partition().ISR) == 3 &&
			!slices.ContainsFunc(s.brokers, func(b *simBroker) bool { return !slices.Equal(b.log, s.acknowledged) }) {
			return s.err
		}
	}
	return fmt.Errorf("the replicas do not converge: %+v", s.partition())
}
