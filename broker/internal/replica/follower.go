package replica

import (
	"cmp"
	"context"
	"errors"
	"hash/crc32"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/fetch"
	"github.com/kmirror/kmirror/broker/internal/replication"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/storage"
)

// fetchers holds the connections to other leaders. It is guarded by the set's applying.
type fetchers struct {
	set *Set
	all map[fetcherID]*fetch.Fetcher
}

type fetcherID struct {
	broker int32
	slot   uint32
	paced  bool // It has the followers that a throttle holds back.
}

func (fs *fetchers) get(clusterID string, leader int32, id metadata.PartitionID, paced bool) *fetch.Fetcher {
	opts := fs.set.opts
	key := fetcherID{leader, (crc32.ChecksumIEEE([]byte(id.Topic)) + uint32(id.Index)) % uint32(opts.Config.Replica.Fetchers), paced}
	if fs.all == nil {
		fs.all = map[fetcherID]*fetch.Fetcher{}
	}
	if fs.all[key] == nil {
		down := false
		config := fetch.Config{
			Dial:    func(ctx context.Context) (*protocol.Conn, error) { return opts.Dial(ctx, leader) },
			Replica: &fetch.Replica{ID: opts.NodeID, ClusterID: clusterID, BrokerEpoch: func() int64 { return opts.BrokerEpoch }},
			Limits: fetch.Limits{
				MinBytes: opts.Config.Replica.FetchMinBytes, MaxBytes: opts.Config.Replica.FetchMaxBytes,
				PartitionMaxBytes: opts.Config.Replica.PartitionMaxBytes, MaxWait: opts.Config.Replica.FetchMaxWait,
				Timeout: opts.Config.Replica.SocketTimeout, Backoff: opts.Config.Replica.FetchBackoff,
			},
			Answered: func(fetch.Round) { down = false },
			Down: func(err error) {
				if !down {
					opts.Logger.Warn("cannot fetch from a leader", "broker", leader, "error", err)
				}
				down = true
			},
		}
		if paced {
			config.Pace = fs.set.paceFollowers
		}
		fs.all[key] = fetch.New(config)
	}
	return fs.all[key]
}

func (fs *fetchers) closeIdle() {
	for key, f := range fs.all {
		if f.Len() == 0 {
			f.Close()
			delete(fs.all, key)
		}
	}
}

// A follower copies a partition from its leader for one leader epoch.
type follower struct {
	p         *Partition
	epoch     int32
	fetcher   *fetch.Fetcher
	partition fetch.Partition
	// throttling picks the fetcher, so another follower takes over when it changes.
	throttling Throttling

	began     time.Time
	riskEpoch int32       // The partition's, which changes only with the leader epoch.
	dropped   atomic.Bool // It has stopped fetching, because its log takes no appends.
	lastError string
	refill    refill
}

func (p *Partition) follow(image *metadata.Image, t *metadata.Topic, meta metadata.Partition) {
	throttling := throttlingOf(p.config.followerThrottled, p.id.Index, meta, p.set.opts.NodeID)
	f := &follower{
		p: p, epoch: meta.LeaderEpoch, throttling: throttling,
		fetcher:   p.set.leaders.get(image.ClusterID, meta.Leader, p.id, throttling == HeldBack),
		partition: fetch.Partition{Topic: t.Name, TopicID: t.ID, Index: p.id.Index}, began: time.Now(), riskEpoch: meta.RiskEpoch,
	}
	p.following = f
	f.fetcher.Add(f.partition, f.position(), f.handle)
}

// refollow follows the leader of the newest image, which must be another broker. It needs the set's applying.
func (p *Partition) refollow() {
	state := p.set.state.Load()
	t := state.topics[p.id.Topic].meta
	p.follow(state.image, t, t.Partitions[p.id.Index])
}

func (p *Partition) unfollow() {
	if f := p.following; f != nil {
		f.fetcher.Remove(f.partition)
		f.refill.abandon()
		p.following = nil
	}
}

func (f *follower) position() fetch.Position {
	log := f.p.log
	if f.refill.staged != nil {
		log = f.refill.staged.Log()
	}
	o := log.Offsets()
	return fetch.Position{Offset: o.End, CurrentLeaderEpoch: f.epoch, LastFetchedEpoch: log.LastEpoch(), LogStartOffset: o.Start}
}

var errLeaving = errors.New("waiting to leave the ISR")

func (f *follower) handle(r fetch.Result) fetch.Next {
	f.throttling.Count(&f.p.set.followerThrottle, len(r.Batches))
	if f.refill.staged != nil || f.mustRefill(r) {
		return f.handleRefill(r)
	}
	err := f.p.checked(f.take(r))
	if failure := f.p.log.Err(); failure != nil || errors.Is(err, storage.ErrNoRoom) {
		f.dropped.Store(true)
		f.p.fail(cmp.Or(failure, err))
		return fetch.Next{Drop: true}
	}
	// Retriable errors say that one side's metadata is behind, which mends itself.
	if err != nil && !errors.Is(err, errLeaving) && (!kerr.IsRetriable(err) || errors.Is(err, kerr.KafkaStorageError)) &&
		!errors.Is(err, kerr.FencedLeaderEpoch) && err.Error() != f.lastError {
		f.lastError = err.Error()
		f.p.set.opts.Logger.Warn("cannot replicate a partition", "topic", f.p.id.Topic, "partition", f.p.id.Index, "error", err)
	}
	return fetch.Next{Position: f.position(), Backoff: err != nil}
}

func (f *follower) take(r fetch.Result) error {
	log := f.p.log
	switch {
	case errors.Is(r.Err, kerr.OffsetOutOfRange) && r.LogStartOffset > log.Offsets().End:
		return log.AdvanceStart(r.LogStartOffset)
	case r.Err != nil:
		return r.Err
	case r.Diverging != nil:
		return f.truncate(replication.Divergence{Epoch: r.Diverging.Epoch, End: r.Diverging.EndOffset}, r.LogStartOffset)
	}
	if f.p.departure.Load() != nil && f.p.Failure() == nil { // Unless it is offline, the replica can now rejoin the ISR.
		f.p.departure.Store(nil)
	}
	// A leader that was cut to its start, and then moved up to our end, does not diverge from us. It will never
	// end our open transactions, whose records are all below its start.
	if r.LogStartOffset == log.Offsets().End && log.HasOpenTxns() {
		if _, err := log.ResetSaving(r.LogStartOffset, time.Now()); err != nil {
			return err
		}
	}
	// The start comes first: the leader's first batch may straddle it, and only an empty log takes such a one.
	if r.LogStartOffset > log.Offsets().Start {
		if err := log.AdvanceStart(r.LogStartOffset); err != nil {
			return err
		}
	}
	if len(r.Batches) > 0 {
		if err := log.AppendAt(r.Batches, storage.KeepEpoch, time.Now()); err != nil {
			return err
		}
	}
	log.SetHighWatermark(r.HighWatermark)
	return nil
}

func (f *follower) truncate(d replication.Divergence, leaderStart int64) (err error) {
	log := f.p.log
	logger := f.p.logger()
	o := log.Offsets()
	ours := replication.FollowerLog{Epochs: log, Start: o.Start, End: o.End, CleanedTo: log.MinTruncationOffset()}
	offset, mustRefetch := replication.Truncation(ours, d)
	var saved string
	switch {
	case mustRefetch && !f.p.mayDiscard():
		return errLeaving
	case mustRefetch:
		logger.Info("fetching the log afresh, since truncating cannot make it match the leader's", "offset", offset)
		saved, err = log.ResetSaving(leaderStart, time.Now())
		if err == nil {
			f.p.departure.Store(nil)
		}
	case replication.MustSave(offset, o.HighWatermark, log.EpochAt(offset), f.riskEpoch):
		saved, err = log.Cut(offset, time.Now())
	default:
		logger.Info("truncating records that were never committed", "offset", offset, "end", o.End)
		err = log.TruncateTo(offset)
	}
	if saved != "" {
		logger.Warn("cut records that the leader does not have", "offset", offset, "end", o.End, "highWatermark", o.HighWatermark, "saved", saved)
	}
	return err
}

// A departure is a replica's request to leave the ISR, so that it can discard its log.
type departure struct{ confirmed atomic.Bool }

// mayDiscard reports whether the controller and the leader have stopped counting on our log. If not, it asks them to.
func (p *Partition) mayDiscard() bool {
	if d := p.departure.Load(); d != nil {
		return d.confirmed.Load()
	}
	d := new(departure)
	p.departure.Store(d)
	p.set.outbox.send(p.leaveISR(false), func(err error) {
		if err != nil {
			p.departure.CompareAndSwap(d, nil)
		}
		d.confirmed.Store(err == nil)
	})
	return false
}
