package share

import (
	"cmp"
	"context"
	"maps"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"
)

// poll locks records for the member, waiting until there are some, a partition fails, or the time is up.
// It does not wait for MinBytes: a locked record is better in its member's hands.
func (x *request) poll(ctx context.Context, req *kmsg.ShareFetchRequest) {
	q := fetchBudget{
		records: int64(req.MaxRecords),
		bytes:   min(int(req.MaxBytes), x.maxBytes),
		strict:  req.ShareAcquireMode == recordLimitMode,
	}
	timeout := time.NewTimer(min(time.Duration(req.MaxWaitMillis)*time.Millisecond, maxWait))
	defer timeout.Stop()
	ids, partitions, failed := x.loadPartitions(ctx)
	wake := make(chan struct{}, 1)
	defer func() {
		for _, p := range partitions {
			p.notify(wake, false)
		}
	}()
	for {
		x.session.mu.Lock()
		for i := 0; i < len(partitions) && !q.spent() && !x.session.isClosed(); i++ {
			partitions[i].notify(wake, true)
			d, err := partitions[i].fetch(x.session.member, &q, x.config, time.Now())
			if len(d.acquired) > 0 { // An error beside records will come again with the next fetch.
				x.answer(ids[i]).delivery = d
			} else if err = cmp.Or(partitions[i].lead.Err(), err); err != nil {
				x.answer(ids[i]).fetchErr = err
				failed = true
			}
		}
		x.session.mu.Unlock()
		if failed || q.taken || q.spent() || len(partitions) == 0 && len(x.answers) > 0 {
			return
		}
		select {
		case <-wake:
		case <-timeout.C:
			return
		case <-x.session.closed:
			return
		case <-ctx.Done():
			return
		}
	}
}

// loadPartitions returns the session's partitions that this broker leads, in this fetch's order, and whether there are others.
// One whose state cannot be loaded yields nothing for now, since clients take a coordinator's errors here for fatal.
func (x *request) loadPartitions(ctx context.Context) (ids []topicIDPartition, partitions []*partition, failed bool) {
	se := x.session
	se.mu.Lock()
	checked := maps.Clone(se.partitions)
	se.turn++
	turn := se.turn
	se.mu.Unlock()
	all := sortedIDs(checked)
	var unchecked []int
	for i := range all {
		at := all[(i+turn)%len(all)]
		p, err := x.partition(x.who, se.group, at)
		if err != nil {
			x.answer(at).fetchErr = err
			failed = true
			continue
		}
		if checked[at] != p || !p.ready() {
			unchecked = append(unchecked, len(partitions))
		}
		ids = append(ids, at)
		partitions = append(partitions, p)
	}
	concurrently(ctx, len(unchecked), func(ctx context.Context, n int) {
		at := ids[unchecked[n]]
		p := partitions[unchecked[n]]
		if err := p.load(ctx); err != nil {
			x.logger.Debug("share state is not available", "group", se.group, "topic", p.lead.ID().Topic, "partition", at.index, "error", err)
			return
		}
		se.mu.Lock()
		defer se.mu.Unlock()
		if _, wanted := se.partitions[at]; wanted {
			se.partitions[at] = p
		}
	})
	return ids, partitions, failed
}
