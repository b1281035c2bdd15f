package workload

import (
	"context"
	"errors"
	"fmt"
	"strconv"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
)

// An Audit is what a cluster holds of the applications' work.
type Audit struct {
	// Transfers counts those in Debits.
	Transfers int
	// Torn counts the transfers that are not in both ledgers once, or that follow one which is missing, and the totals that are wrong.
	Torn int
	// Skipped and Repeated count the transfers that a copy lacks, or has too often, once the copier has reached the end.
	Skipped, Repeated int
}

// A transfer is one writer's, by its number.
type transfer struct{ writer, number string }

// Audit runs the copier to the end on a cluster that has failed over, and counts what is wrong there.
func (e Estate) Audit(ctx context.Context, addrs []string) (a Audit, err error) {
	records, err := ReadCommitted(ctx, addrs, e.Prefix+Debits, e.Prefix+Credits, e.Prefix+Totals)
	if err != nil {
		return a, err
	}
	debits := count(records[e.Prefix+Debits])
	a.Transfers = len(records[e.Prefix+Debits])
	missing, extra := compare(debits, count(records[e.Prefix+Credits]))
	a.Torn = missing + extra + countBroken(debits, records[e.Prefix+Totals])

	ends := map[int32]int64{}
	for _, r := range records[e.Prefix+Debits] {
		ends[r.Partition] = r.Offset + 1
	}
	e.Pause = 0
	err = e.copyUntil(ctx, addrs, func(client *kgo.Client) bool {
		offsets, err := kadm.NewClient(client).FetchOffsets(ctx, e.Group())
		for partition, end := range ends {
			if committed, _ := offsets.Lookup(e.Prefix+Debits, partition); err != nil || committed.At < end {
				return false
			}
		}
		return true
	})
	if err != nil {
		return a, fmt.Errorf("run the copier to the end: %w", err)
	}
	copies, err := ReadCommitted(ctx, addrs, e.Prefix+CopyA, e.Prefix+CopyB)
	for _, topic := range []string{CopyA, CopyB} {
		missing, extra := compare(debits, count(copies[e.Prefix+topic]))
		a.Skipped += missing
		a.Repeated += extra
	}
	return a, err
}

func count(records []*kgo.Record) map[transfer]int {
	counts := map[transfer]int{}
	for _, r := range records {
		counts[transfer{string(r.Key), string(r.Value)}]++
	}
	return counts
}

func compare(want, got map[transfer]int) (missing, extra int) {
	for t, n := range want {
		missing += max(0, n-got[t])
	}
	for t, n := range got {
		extra += max(0, n-want[t])
	}
	return missing, extra
}

// countBroken counts what shows that a writer's transfers are not the first so many, up to its total.
func countBroken(debits map[transfer]int, totals []*kgo.Record) (broken int) {
	counts := map[string]int{}
	for t, n := range debits {
		counts[t.writer] += n
	}
	last := map[string]string{}
	for _, r := range totals {
		last[string(r.Key)] = string(r.Value)
	}
	for writer, n := range counts {
		if last[writer] != strconv.Itoa(n-1) {
			broken++
		}
		for number := range n {
			if debits[transfer{writer, strconv.Itoa(number)}] != 1 {
				broken++
			}
		}
	}
	return broken
}

// ReadCommitted returns, by topic, what a read_committed consumer gets up to the ends that the topics have at the call. No transaction
// may stay open in them.
func ReadCommitted(ctx context.Context, addrs []string, topics ...string) (map[string][]*kgo.Record, error) {
	client, err := kgo.NewClient(Estate{}.options(addrs, kgo.KeepControlRecords(), kgo.ConsumeTopics(topics...))...)
	if err != nil {
		return nil, err
	}
	defer client.Close()
	starts, startsErr := kadm.NewClient(client).ListStartOffsets(ctx, topics...)
	ends, endsErr := kadm.NewClient(client).ListEndOffsets(ctx, topics...)
	if err := errors.Join(startsErr, endsErr, starts.Error(), ends.Error()); err != nil {
		return nil, err
	}
	type partition struct {
		topic string
		index int32
	}
	unread := map[partition]int64{}
	ends.Each(func(end kadm.ListedOffset) {
		if start, _ := starts.Lookup(end.Topic, end.Partition); start.Offset < end.Offset {
			unread[partition{end.Topic, end.Partition}] = end.Offset
		}
	})
	records := map[string][]*kgo.Record{}
	for len(unread) > 0 {
		fetches := client.PollFetches(ctx)
		if ctx.Err() != nil {
			return nil, fmt.Errorf("read up to %v: %w", unread, ctx.Err())
		}
		for _, r := range fetches.Records() {
			p := partition{r.Topic, r.Partition}
			if end, wanted := unread[p]; wanted && r.Offset < end && !r.Attrs.IsControl() {
				records[r.Topic] = append(records[r.Topic], r)
			}
			if r.Offset+1 >= unread[p] {
				delete(unread, p)
			}
		}
	}
	return records, nil
}
