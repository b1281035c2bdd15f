package marks

// This file follows the source's internal topics, for as long as they can be read.

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/mirror/internal/consistency"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/protocol/batch"
)

// followerPatience is how long marks wait for an internal topic that cannot be read although the source answers.
const followerPatience = 15 * time.Second

// A follower reads one internal topic. It is for one goroutine.
type follower struct {
	topic string
	tail  *remote.Tail // Nil while the topic is not followed.
	// whyNot is why it is not, or nil if that has not been tried. The last try was at triedAt.
	whyNot  error
	triedAt time.Time
	// failingSince is when the reads began to fail with the source alive, or zero.
	failingSince time.Time
}

// open tries to follow the topic, if that is due. It reports whether it has begun to.
func (f *follower) open(ctx context.Context, client *remote.Client, s intent.Settings, sourceHasIDs bool) bool {
	pause := min(s.GroupsInterval, time.Second)
	switch {
	case errors.Is(f.whyNot, remote.ErrNotListed) && sourceHasIDs:
		pause = s.GroupsInterval
	case isLasting(f.whyNot) || errors.Is(f.whyNot, remote.ErrNotListed): // The source logs each refusal, and a full listing is costly.
		pause = s.RefreshInterval
	}
	if f.tail != nil || time.Since(f.triedAt) < pause {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, followerPatience)
	defer cancel()
	tail, err := client.OpenTail(ctx, f.topic, sourceHasIDs)
	f.triedAt = time.Now()
	f.whyNot = err
	if err == nil {
		f.tail = tail
	}
	return err == nil
}

// isLasting reports whether an error is one that trying again at once does not mend.
func isLasting(err error) bool {
	return errors.Is(err, kerr.TopicAuthorizationFailed) || errors.Is(err, errUnreadable)
}

// read reads up to the topic's end. If it returns an error, it is to be called again. It may give the topic up instead.
func (f *follower) read(ctx context.Context, client *remote.Client, visit func(int32, batch.Batch) error) error {
	if f.tail == nil {
		return nil
	}
	bounded, cancel := context.WithTimeout(ctx, followerPatience)
	defer cancel()
	began := time.Now()
	err := f.tail.Read(bounded, visit)
	switch {
	case err == nil:
		f.failingSince = time.Time{}
	case isLasting(err) || errors.Is(err, remote.ErrTailBroken):
		f.stop(err)
	case !sourceAnswers(ctx, client): // The last plan is the best that there will be.
		f.failingSince = time.Time{}
	case f.failingSince.IsZero():
		f.failingSince = began
	case time.Since(f.failingSince) >= followerPatience:
		f.stop(err)
	}
	if f.tail == nil {
		return nil
	}
	return err
}

func (f *follower) stop(why error) {
	*f = follower{topic: f.topic, whyNot: why}
	if isLasting(why) {
		f.triedAt = time.Now()
	}
}

func sourceAnswers(ctx context.Context, client *remote.Client) bool {
	_, err := client.List(ctx, []string{})
	return err == nil
}

// A commitsPartition is what has been read of one partition of __consumer_offsets since the last mark.
type commitsPartition struct {
	plain  []consistency.Offset
	pieces consistency.Pieces
	// reported has the producers whose open piece the window knows, and must therefore see end.
	reported map[int64]bool
}

// note takes in the next batch. It keeps the offsets of the groups that the filter selects.
func (p *commitsPartition) note(b batch.Batch, groups intent.Filter) error {
	offsets, err := parseAll(b, parseCommit)
	if err != nil {
		return err
	}
	offsets = slices.DeleteFunc(offsets, func(o consistency.Offset) bool { return !groups.Match(o.Key.Group) })
	if !b.Transactional() {
		p.plain = append(p.plain, offsets...)
		return nil
	}
	piece := p.pieces.Note(b)
	if !b.Control() {
		piece.Offsets = append(piece.Offsets, offsets...)
	}
	return nil
}

// take returns what is new of the offsets in some topics.
func (p *commitsPartition) take(index int32, topics map[string]bool) consistency.CommitsReport {
	elsewhere := func(o consistency.Offset) bool { return !topics[o.Key.Partition.Topic] }
	r := consistency.CommitsReport{
		Partition: consistency.Partition{Topic: commitsTopic, Index: index},
		Plain:     slices.DeleteFunc(p.plain, elsewhere),
	}
	p.plain = nil
	for _, piece := range p.pieces.Take() {
		piece.Offsets = slices.DeleteFunc(slices.Clone(piece.Offsets), elsewhere)
		if len(piece.Offsets) == 0 && !p.reported[piece.Producer] {
			continue
		}
		r.Pieces = append(r.Pieces, piece)
		switch {
		case piece.Marker != nil:
			delete(p.reported, piece.Producer)
		case p.reported == nil:
			p.reported = map[int64]bool{piece.Producer: true}
		default:
			p.reported[piece.Producer] = true
		}
	}
	return r
}
