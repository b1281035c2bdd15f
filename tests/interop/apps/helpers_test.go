//go:build interop

// Package apps runs other people's clients, tools and test suites against kmirror, unmodified.
package apps

import (
	"context"
	"log/slog"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/internal/apache"
)

func startCluster(t *testing.T, opts brokertest.Options) *brokertest.Cluster {
	opts.Dir = t.TempDir()
	opts.Logger = slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelWarn}))
	opts.Settings = map[string]string{"broker.session.timeout.ms": "18000"} // No broker dies here, and the clients are hungry.
	return brokertest.Start(t, opts)
}

// A site is a cluster of three, on real disks, for an application to run against.
type site struct {
	*brokertest.Cluster
	t      *testing.T
	ctx    context.Context
	client *kgo.Client
}

// newSite gives each topic one partition on all three brokers.
func newSite(t *testing.T, topics ...string) *site {
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Minute)
	t.Cleanup(cancel)
	s := &site{Cluster: startCluster(t, brokertest.Options{Brokers: 3}), t: t, ctx: ctx}
	s.client = s.Client(t)
	for _, topic := range topics {
		_, err := kadm.NewClient(s.client).CreateTopic(ctx, 1, 3, nil, topic)
		s.must(err)
	}
	return s
}

func (s *site) must(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}

// java runs one of Kafka's tools. Its output must match want once white space is single spaces.
func (s *site) java(stdin, command, want string) {
	s.t.Helper()
	tool, args, _ := strings.Cut(command, " ")
	out, err := apache.Run(s.ctx, stdin, tool, slices.Concat([]string{"--bootstrap-server", s.Addr(1)}, strings.Fields(args))...)
	s.must(err)
	if flat := strings.Join(strings.Fields(out), " "); !regexp.MustCompile(want).MatchString(flat) {
		s.t.Fatalf("%s printed\n%s\nwhich does not match %s", command, out, want)
	}
}

// consume gives a topic's committed records to visit, until it returns false.
func (s *site) consume(topic string, visit func(*kgo.Record) (more bool)) {
	s.t.Helper()
	client := s.Client(s.t, kgo.ConsumeTopics(topic), kgo.FetchIsolationLevel(kgo.ReadCommitted()))
	defer client.Close()
	for s.ctx.Err() == nil {
		for _, r := range client.PollFetches(s.ctx).Records() {
			if !visit(r) {
				return
			}
		}
	}
	s.t.Fatalf("the records of %s did not all come", topic)
}
