package fetch

import (
	"cmp"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"
)

// request makes the next request, at a version no greater than versionLimit.
func (p *plan) request(version int16, maxBytes int32, now time.Time) *kmsg.FetchRequest {
	// Not every broker rotates a session's partitions. When Pace leaves room for few of them, a full request does it,
	// as often as maxRotated allows.
	rotate := p.behind && p.paced && p.active > 1 && p.active <= maxRotated*int(p.sessionEpoch)
	if version != p.version || rotate {
		p.version = version
		p.restart()
	}
	req := kmsg.NewPtrFetchRequest()
	req.Version = version
	req.ReplicaID = -1
	req.MinBytes = min(p.limits.MinBytes, maxBytes)
	req.MaxBytes = maxBytes
	req.SessionID, req.SessionEpoch = p.sessionID, p.sessionEpoch
	if p.sessionEpoch == 0 {
		p.askForAll(req)
	} else {
		p.askForChanges(req)
	}
	wait := p.limits.MaxWait
	if p.behind || p.ranged > 0 || now.Before(p.shortPollsUntil) {
		wait = min(wait, p.shortWait())
	}
	if len(p.waiting) > 0 {
		wait = min(wait, max(p.nextDue.Sub(now), p.shortWait()))
	}
	if len(p.dirty) > 0 {
		wait = 0
	}
	req.MaxWaitMillis = int32(wait.Milliseconds())
	return req
}

// askForAll puts last the partitions that were served last. Within a session, the broker does that itself.
func (p *plan) askForAll(req *kmsg.FetchRequest) {
	p.restart()
	clear(p.session)
	for _, e := range p.entries {
		e.inSession = false
		e.outdated = false
	}
	for _, e := range p.inTurn((*entry).active) {
		p.ask(req, e)
	}
}

func (p *plan) inTurn(wanted func(*entry) bool) (entries []*entry) {
	for _, e := range p.entries {
		if wanted(e) {
			entries = append(entries, e)
		}
	}
	slices.SortFunc(entries, func(a, b *entry) int { return cmp.Compare(a.turn, b.turn) })
	return entries
}

func (p *plan) askForChanges(req *kmsg.FetchRequest) {
	var forgotten map[key]bool
	for _, e := range p.dirty {
		if e.inSession && (e.outdated || !e.active()) {
			k := p.wireKey(e.Topic, e.TopicID, e.Index)
			if forgotten == nil {
				forgotten = map[key]bool{}
			}
			forgotten[k] = true
			e.inSession = false
			delete(p.session, k)
			appendForgotten(req, e)
		}
		e.outdated = false
	}
	p.dirty = slices.DeleteFunc(p.dirty, func(e *entry) bool {
		if e.active() {
			if forgotten[p.wireKey(e.Topic, e.TopicID, e.Index)] {
				return false // A broker forgets after it adds, so this takes a second request.
			}
			p.ask(req, e)
		}
		e.dirty = false
		return true
	})
}

func appendForgotten(req *kmsg.FetchRequest, e *entry) {
	n := len(req.ForgottenTopics)
	if n == 0 || req.ForgottenTopics[n-1].Topic != e.Topic || req.ForgottenTopics[n-1].TopicID != e.TopicID {
		req.ForgottenTopics = append(req.ForgottenTopics, kmsg.FetchRequestForgottenTopic{Topic: e.Topic, TopicID: e.TopicID})
	}
	t := &req.ForgottenTopics[len(req.ForgottenTopics)-1]
	t.Partitions = append(t.Partitions, e.Index)
}

func (p *plan) ask(req *kmsg.FetchRequest, e *entry) {
	if !e.inSession {
		e.inSession = true
		p.session[p.wireKey(e.Topic, e.TopicID, e.Index)] = e
	}
	rp := appendPartition(req, e, e.pos.Offset, p.limits.PartitionMaxBytes)
	if p.replica {
		rp.LastFetchedEpoch = e.pos.LastFetchedEpoch
		rp.LogStartOffset = e.pos.LogStartOffset
	}
}

func appendPartition(req *kmsg.FetchRequest, e *entry, offset int64, maxBytes int32) *kmsg.FetchRequestTopicPartition {
	if n := len(req.Topics); n == 0 || req.Topics[n-1].Topic != e.Topic || req.Topics[n-1].TopicID != e.TopicID {
		req.Topics = append(req.Topics, kmsg.FetchRequestTopic{Topic: e.Topic, TopicID: e.TopicID})
	}
	rp := kmsg.NewFetchRequestTopicPartition()
	rp.Partition = e.Index
	rp.PartitionMaxBytes = maxBytes
	rp.FetchOffset = offset
	rp.CurrentLeaderEpoch = e.pos.CurrentLeaderEpoch
	t := &req.Topics[len(req.Topics)-1]
	t.Partitions = append(t.Partitions, rp)
	return &t.Partitions[len(t.Partitions)-1]
}
