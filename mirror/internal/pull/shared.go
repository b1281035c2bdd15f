package pull

import (
	"context"
	"slices"
	"time"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/consistency"
	"github.com/kmirror/kmirror/mirror/internal/gather"
	"github.com/kmirror/kmirror/mirror/internal/text"
)

// anyOwner stands for all offsets, whoever committed them.
const anyOwner = ""

// sharedCalls are the calls that cost about as much for many partitions as for one, since they visit every coordinator or every
// disk. Partitions that make one at the same time share it.
type sharedCalls struct {
	host      *broker.Host
	lowerings *gather.Group[string, broker.OffsetBound, struct{}] // By the offsets' owner.
	aborts    *gather.Group[struct{}, metadata.PartitionID, struct{}]
	syncs     *gather.Group[struct{}, *broker.Lead, struct{}]
	commits   *gather.Group[string, []broker.OwnedOffset, error]    // By the offsets' owner.
	owned     *gather.Group[string, metadata.PartitionID, []string] // Likewise.
	slowest   *gather.Group[*sourceWatcher, consistency.Partition, int64]
	syncedAll time.Time // When syncMany last synced every log. Its calls never overlap.
}

func newSharedCalls(host *broker.Host) *sharedCalls {
	s := &sharedCalls{host: host}
	s.lowerings = gather.New(s.lowerMany)
	s.aborts = gather.New(s.abortMany)
	s.syncs = gather.New(s.syncMany)
	s.commits = gather.New(s.commitMany)
	s.owned = gather.New(s.listOwned)
	s.slowest = gather.New(findSlowest)
	return s
}

func (s *sharedCalls) close() {
	s.slowest.Close()
	s.owned.Close()
	s.commits.Close()
	s.syncs.Close()
	s.aborts.Close()
	s.lowerings.Close()
}

// lowerOffsets brings down to offset the group offsets that owner has committed in a partition.
func (s *sharedCalls) lowerOffsets(ctx context.Context, owner string, partition metadata.PartitionID, offset int64) error {
	_, err := s.lowerings.Do(ctx, owner, broker.OffsetBound{Partition: partition, Offset: offset})
	return err
}

// lowerMany fails only for a cut. A failover goes on without the groups whose coordinator is down: sync commits nothing beyond
// the high watermark, so there is something to clamp only if replicas have lost records.
func (s *sharedCalls) lowerMany(ctx context.Context, owner string, bounds []broker.OffsetBound) ([]struct{}, error) {
	ctx, cancel := s.forCoordinators(ctx)
	defer cancel()
	err := s.host.LowerOffsets(ctx, owner, bounds)
	if err != nil && owner != anyOwner {
		s.host.Logger().Warn("failing over without clamping some groups' synced offsets", "partitions", len(bounds), "error", err)
		err = nil
	}
	return make([]struct{}, len(bounds)), err
}

// forCoordinators bounds a call that a failover can do without.
func (s *sharedCalls) forCoordinators(ctx context.Context) (context.Context, context.CancelFunc) {
	leaderless := func(p metadata.Partition) bool { return p.Leader == metadata.NoLeader }
	if t := s.host.Image().Topics["__consumer_offsets"]; t != nil && slices.ContainsFunc(t.Partitions, leaderless) {
		return context.WithTimeout(ctx, 200*time.Millisecond)
	}
	return context.WithTimeout(ctx, localTimeout/2)
}

// abortLocalTransactions aborts the transactions here that have written to a partition which has just become read-only. Their
// records in it are about to be cut, so they must not commit elsewhere. It also ends those that hold a group's offset in
// it, which would keep the group from following the source.
func (s *sharedCalls) abortLocalTransactions(ctx context.Context, partition metadata.PartitionID) error {
	_, err := s.aborts.Do(ctx, struct{}{}, partition)
	return err
}

func (s *sharedCalls) abortMany(ctx context.Context, _ struct{}, partitions []metadata.PartitionID) ([]struct{}, error) {
	ctx, cancel := context.WithTimeout(ctx, localTimeout)
	defer cancel()
	aborted, err := s.host.AbortTransactions(ctx, partitions)
	if err == nil {
		var holders []string
		holders, err = s.host.AbortOffsetHolders(ctx, partitions)
		aborted = append(aborted, holders...)
	}
	if len(aborted) > 0 {
		s.host.Logger().Warn("aborted transactions that used a topic which is now mirrored", "transactional ids", text.Some(aborted))
	}
	return make([]struct{}, len(partitions)), err
}

// syncLog makes a log durable on this broker's disk.
func (s *sharedCalls) syncLog(ctx context.Context, lead *broker.Lead) error {
	if !lead.Synced() {
		if _, err := s.syncs.Do(ctx, struct{}{}, lead); err != nil {
			return err
		}
	}
	return lead.Sync()
}

// syncMany syncs the broker's disks at once if that is cheaper than syncing so many logs one by one. Each log's own Sync follows,
// and reports its failure.
func (s *sharedCalls) syncMany(_ context.Context, _ struct{}, leads []*broker.Lead) ([]struct{}, error) {
	const manyLogs = 32
	if len(leads) >= manyLogs && time.Since(s.syncedAll) > localTimeout { // Soon after one, most logs have nothing to sync.
		_ = s.host.SyncAll()
		s.syncedAll = time.Now()
	}
	return make([]struct{}, len(leads)), nil
}
