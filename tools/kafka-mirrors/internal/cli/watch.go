package cli

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/term"

	"github.com/kmirror/kmirror/mirror/admin"
)

// progress sums up the partitions of one topic.
type progress struct {
	mirror, topic string
	copied, lag   int64         // The lag is -1 if that of any partition is unknown.
	rpo           time.Duration // The worst; negative likewise.
	states        []string
}

func progressOf(partitions []admin.Partition) []progress {
	var topics []progress
	for _, p := range partitions {
		if n := len(topics); n == 0 || topics[n-1].topic != p.Topic {
			topics = append(topics, progress{mirror: p.Mirror, topic: p.Topic})
		}
		t := &topics[len(topics)-1]
		t.copied += max(0, p.DestinationOffset)
		if t.lag < 0 || p.Lag() < 0 {
			t.lag = -1
		} else {
			t.lag += p.Lag()
		}
		if t.rpo >= 0 && (p.RPO < 0 || p.RPO > t.rpo) {
			t.rpo = p.RPO
		}
		if !slices.Contains(t.states, p.State.String()) {
			t.states = append(t.states, p.State.String())
		}
	}
	return topics
}

// row shows t, given how it stood a while ago.
func (t progress) row(before progress, elapsed time.Duration) []any {
	const width = 20
	bar, rate, left := "-", int64(-1), time.Duration(-1)
	if t.lag >= 0 {
		share := 1 - float64(t.lag)/float64(max(1, t.copied+t.lag))
		bar = fmt.Sprintf("[%-*s] %3d%%", width, strings.Repeat("#", int(share*width)), int(share*100))
	}
	if before.topic != "" {
		rate = int64(float64(t.copied-before.copied) / elapsed.Seconds())
	}
	if t.lag == 0 {
		left = 0
	} else if t.lag > 0 && before.lag > t.lag {
		left = time.Duration(float64(elapsed) * float64(t.lag) / float64(before.lag-t.lag))
	}
	return []any{t.mirror, t.topic, bar, known(t.lag), known(rate), span(left), span(t.rpo), strings.Join(t.states, ",")}
}

// watchProgress redraws a terminal every second, and appends to anything else.
func (c *command) watchProgress(ctx context.Context) error {
	file, ok := c.stdout.(*os.File)
	terminal := ok && term.IsTerminal(int(file.Fd()))
	before, then := map[string]progress{}, time.Time{}
	for ctx.Err() == nil {
		d, err := c.client.Describe(ctx, c.mirror, c.topics...)
		switch {
		case ctx.Err() != nil:
		case err != nil && then.IsZero():
			return err
		case err != nil:
			c.warn(err.Error())
		default:
			if terminal {
				fmt.Fprint(c.stdout, "\x1b[H\x1b[2J")
			}
			topics, elapsed := progressOf(d.Partitions), time.Since(then)
			if err := c.printTable("MIRROR TOPIC PROGRESS LAG RECORDS/S TIME-LEFT RPO STATE", len(topics), func(i int) []any {
				return topics[i].row(before[topics[i].topic], elapsed)
			}); err != nil {
				return err
			}
			c.printNotes(slices.Concat(partitionCauses(d), syncCauses(d)))
			for _, t := range topics {
				before[t.topic] = t
			}
			then = time.Now()
		}
		select {
		case <-ctx.Done():
		case <-time.After(time.Second):
		}
	}
	return nil
}
