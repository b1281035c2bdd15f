package push

// This file has the calls with which any broker asks the leaders of pushed partitions. They exist from format version 2 on, as
// pushes do.

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"golang.org/x/sync/errgroup"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/pushplan"
	"github.com/kmirror/kmirror/mirror/internal/retry"
	"github.com/kmirror/kmirror/mirror/internal/target"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

var (
	statusCall  = broker.Call[[]string, []mirrormsg.DescribedTopic]{Key: protocol.CallPushStatus, Name: "PushStatus"}
	inspectCall = broker.Call[inspection, []Finding]{Key: protocol.CallInspectPush, Name: "InspectPush"}
)

// maxInspecting bounds the partitions that one call reads at once.
const maxInspecting = 64

// A Task is what Inspect has a partition's leader do.
type Task string

// The tasks.
const (
	// Survey compares the log with that of the target, which a push would go on from.
	Survey Task = "survey"
	// Save is Survey, and keeps what the target has and we may lack under truncated/.
	Save Task = "save"
	// Drain finds what is in the way of a cutover.
	Drain Task = "drain"
	// Audit compares some of the records.
	Audit Task = "audit"
)

// A Question is about one partition.
type Question struct {
	Topic     string
	Partition int32
	// TargetID is that of the target's topic. Absent says that the target has no such partition.
	TargetID protocol.UUID
	Absent   bool
	// Predict adds a forecast to a Survey. With Afresh, that is for an empty target.
	Predict, Afresh bool
	// An Audit compares about MaxBytes from Offset on, and not beyond End unless that is zero.
	Offset, End int64
	MaxBytes    int
}

// A Finding answers a Question.
type Finding struct {
	Topic     string
	Partition int32
	Status    mirrormsg.Status
	// Start is our log's. TargetStart and TargetEnd are the bounds of the target's.
	Start, TargetStart, TargetEnd int64

	Prefix   pushplan.Prefix   `json:",omitzero"`
	Forecast pushplan.Forecast `json:",omitzero"`
	// Saved names the directory that Save has written, if it had anything to keep.
	Saved string `json:",omitempty"`

	// Obstacle is why Drain finds the partition not ready, or "". Hopeless says that waiting cannot end it.
	Obstacle string `json:",omitempty"`
	Hopeless bool   `json:",omitempty"`
	// Closed says that the partition takes no more writes, so that being ready lasts.
	Closed bool `json:",omitempty"`

	// Audited began at AuditedFrom, and the partition is done at AuditEnd.
	Audited               pushplan.Comparison `json:",omitzero"`
	AuditedFrom, AuditEnd int64               `json:",omitzero"`
}

type inspection struct {
	Mirror        string
	Task          Task
	Questions     []Question
	TimeoutMillis int64
}

// APIs serves the calls.
func (e *Engine) APIs() []protocol.API {
	return []protocol.API{statusCall.API(e.host, e.serveStatus), inspectCall.API(e.host, e.serveInspection)}
}

func (e *Engine) serveStatus(_ context.Context, topics []string) (described []mirrormsg.DescribedTopic, _ error) {
	v := e.intents.View()
	now := time.Now()
	for _, name := range topics {
		if push := v.Pushes[name]; push != nil {
			described = append(described, mirrormsg.DescribedTopic{Topic: name, Partitions: e.Describe(push, now)})
		}
	}
	return described, nil
}

// AskStatus returns what a broker says of those partitions of some pushed topics that it leads.
func AskStatus(ctx context.Context, host *broker.Host, leader int32, topics []string) ([]mirrormsg.DescribedTopic, error) {
	return statusCall.Send(ctx, host, leader, topics)
}

// Inspect has the leaders of some partitions do a task before ctx's deadline, and returns a finding for each question, in order.
func (e *Engine) Inspect(ctx context.Context, mirror string, task Task, questions []Question) []Finding {
	image := e.host.Image()
	byLeader := map[int32][]int{}
	for i, q := range questions {
		leader := int32(metadata.NoLeader)
		if _, p, err := image.Partition(q.Topic, q.Partition); err == nil {
			leader = p.Leader
		}
		byLeader[leader] = append(byLeader[leader], i)
	}
	findings := make([]Finding, len(questions))
	var asking sync.WaitGroup
	for leader, positions := range byLeader {
		deadline, _ := ctx.Deadline()
		req := inspection{Mirror: mirror, Task: task, TimeoutMillis: time.Until(deadline).Milliseconds()}
		for _, i := range positions {
			req.Questions = append(req.Questions, questions[i])
		}
		asking.Go(func() {
			answers, err := e.askLeader(ctx, leader, req)
			for j, i := range positions {
				if err == nil {
					findings[i] = answers[j]
				} else {
					findings[i] = Finding{Topic: questions[i].Topic, Partition: questions[i].Partition, Status: mirrormsg.StatusOf(err)}
				}
			}
		})
	}
	asking.Wait()
	return findings
}

// InspectPatiently is Inspect, but asks again about the partitions that fail while leaders move in either cluster.
func (e *Engine) InspectPatiently(ctx context.Context, mirror string, task Task, questions []Question) []Finding {
	const maxAttempts = 12
	findings := e.Inspect(ctx, mirror, task, questions)
	for attempt := 1; attempt < maxAttempts; attempt++ {
		var again []Question
		var positions []int
		for i, f := range findings {
			if err := f.Status.Err(); kerr.IsRetriable(err) || errors.Is(err, kerr.OffsetOutOfRange) || errors.Is(err, kerr.UnknownServerError) {
				again = append(again, questions[i])
				positions = append(positions, i)
			}
		}
		if len(again) == 0 || !sleep.For(ctx, retry.Backoff(attempt)) {
			break
		}
		for j, f := range e.Inspect(ctx, mirror, task, again) {
			findings[positions[j]] = f
		}
	}
	return findings
}

func (e *Engine) askLeader(ctx context.Context, leader int32, req inspection) ([]Finding, error) {
	if leader == metadata.NoLeader {
		return nil, protocol.Errorf(kerr.LeaderNotAvailable, "it has no leader here")
	}
	answers, err := inspectCall.Send(ctx, e.host, leader, req)
	if err == nil && len(answers) != len(req.Questions) {
		err = protocol.Errorf(kerr.UnknownServerError, "broker %d gave %d answers to %d questions", leader, len(answers), len(req.Questions))
	}
	return answers, err
}

// An inspector serves one inspection.
type inspector struct {
	engine *Engine
	view   *intent.View
	mirror *intent.Mirror
	client *target.Client
}

func (e *Engine) serveInspection(ctx context.Context, req inspection) ([]Finding, error) {
	ctx, cancel := context.WithTimeout(ctx, time.Duration(req.TimeoutMillis)*time.Millisecond)
	defer cancel()
	v, m, err := e.intents.CurrentMirror(ctx, req.Mirror)
	if err != nil {
		return nil, err
	}
	x := inspector{engine: e, view: v, mirror: m, client: e.OpenTarget(m)}
	defer x.client.Close()
	do := map[Task]func(context.Context, *broker.Lead, Question, *Finding) error{
		Survey: x.survey, Save: x.save, Drain: x.drain, Audit: x.audit,
	}[req.Task]
	if do == nil || !m.Pushes() && req.Task != Audit {
		return nil, protocol.Errorf(kerr.InvalidRequest, "mirror %q has no task %q", m.Name, req.Task)
	}
	findings := make([]Finding, len(req.Questions))
	var group errgroup.Group
	group.SetLimit(maxInspecting)
	for i, q := range req.Questions {
		group.Go(func() error {
			f := &findings[i]
			*f = Finding{Topic: q.Topic, Partition: q.Partition}
			lead, err := e.host.Lead(q.Topic, q.Partition)
			if err == nil && v.Image.Topics[q.Topic] == nil {
				err = kerr.UnknownTopicOrPartition
			}
			if err == nil {
				f.Start = lead.Offsets().Start
				err = cmp.Or(do(ctx, lead, q, f), lead.Err())
			}
			f.Status.Fail(err)
			return nil
		})
	}
	return findings, group.Wait()
}
