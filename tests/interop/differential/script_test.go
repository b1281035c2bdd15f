//go:build interop

// Package differential sends the same requests, wrong ones included, to kmirror, kfake and Apache Kafka.
// kmirror must give Kafka's answers. Where kfake does not, that is only logged. Groups are in ../groups.
package differential

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/internal/apache"
	"github.com/kmirror/kmirror/protocol"
)

// A script talks to a cluster of one broker, and keeps its answers by name.
type script struct {
	t       *testing.T
	ctx     context.Context
	addr    string
	answers map[string]any
	fences  int
	topicID [16]byte // Of topic t.
}

// exchange gives an empty response, and the error, if the broker hangs up.
func (s *script) exchange(req kmsg.Request) (kmsg.Response, error) {
	conn, err := protocol.Dial(s.ctx, s.addr, protocol.ConnOptions{})
	if err != nil {
		s.t.Fatal(err)
	}
	defer conn.Close()
	resp, err := conn.Exchange(s.ctx, req)
	if err != nil {
		return req.ResponseKind(), err
	}
	return resp, nil
}

// passing matches the codes of a coordinator that is loading, or busy with the last transaction.
var passing = regexp.MustCompile(`"ErrorCode":(14|15|16|51)\b`)

// ask keeps the answer to a request, less the fields named in ignore.
func ask[R kmsg.Response](s *script, name string, req kmsg.Request, ignore ...string) (resp R) {
	s.t.Helper()
	if _, taken := s.answers[name]; taken {
		s.t.Fatalf("two requests are named %q", name)
	}
	brokertest.Eventually(s.t, func() error {
		answer, hangup := s.exchange(req)
		resp = answer.(R)
		text, err := json.Marshal(resp)
		if passing.Match(text) {
			return fmt.Errorf("%s: %s", name, text)
		}
		var tree any
		err = errors.Join(err, json.Unmarshal(text, &tree))
		s.answers[name] = essence(tree, ignore)
		if hangup != nil {
			s.answers[name] = "hangs up"
		}
		return err
	})
	return resp
}

func (s *script) ask(name string, req kmsg.Request, ignore ...string) {
	s.t.Helper()
	ask[kmsg.Response](s, name, req, ignore...)
}

// essence drops wording and addresses, keeps of a random id only whether there is one, and sorts lists of objects.
func essence(tree any, ignore []string) any {
	switch node := tree.(type) {
	case map[string]any:
		for key, value := range node {
			switch {
			case slices.Contains(ignore, key), slices.Contains(strings.Fields("ErrorMessage UnknownTags Host Port ClusterID Documentation"), key):
				delete(node, key)
			case node["ErrorCode"] != nil && node["ErrorCode"] != 0.0 && fmt.Sprint(value) == "[]":
				node[key] = nil // Beside an error, Kafka sends an empty list in some places and a null one in others.
			case key == "TopicID":
				node[key] = strings.Trim(fmt.Sprint(value), "[0 ]") != ""
			case key == "ProducerID" && value.(float64) >= 0:
				node[key] = "some"
			case key == "RecordBatches":
				node[key] = describeBatches(value)
			default:
				node[key] = essence(value, ignore)
			}
		}
	case []any:
		for i := range node {
			node[i] = essence(node[i], ignore)
		}
		slices.SortStableFunc(node, func(a, b any) int { return strings.Compare(fmt.Sprint(a), fmt.Sprint(b)) })
	}
	return tree
}

// settle waits until the broker has caught up with its controller, by creating a topic and waiting for that.
func (s *script) settle() {
	s.t.Helper()
	s.fences++
	name := fmt.Sprint("settle", s.fences)
	_, _ = s.exchange(create(topic(name, 1, 1))) // The wait below tells.
	brokertest.Eventually(s.t, func() error {
		resp, err := s.exchange(listOffsets(7, name, 0, -1))
		if topics := resp.(*kmsg.ListOffsetsResponse).Topics; err != nil || topics[0].Partitions[0].ErrorCode != 0 {
			return fmt.Errorf("%s is not served: %+v, %w", name, topics, err)
		}
		return nil
	})
}

func play(t *testing.T, addr string) map[string]any {
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	defer cancel()
	s := &script{t: t, ctx: ctx, addr: addr, answers: map[string]any{}}
	for _, scene := range []func(){
		s.topics,
		s.metadata,
		s.configs,
		s.produce,
		s.idempotence,
		s.fetch,
		s.offsets,
		s.olderTransactions,
		s.newerTransactions,
		s.deletion,
		s.quotas,
	} {
		scene()
	}
	return s.answers
}

func TestRequestsGetApacheKafkasAnswers(t *testing.T) {
	want := play(t, apache.StartT(t, apache.Options{}).Addr)
	got := play(t, brokertest.Start(t, brokertest.Options{Logger: slog.New(slog.DiscardHandler)}).Addr(1))
	fake, err := kfake.NewCluster(kfake.NumBrokers(1), kfake.AllowAutoTopicCreation())
	if err != nil {
		t.Fatal(err)
	}
	defer fake.Close()
	second := play(t, fake.ListenAddrs()[0])
	differing := 0
	for _, name := range slices.Sorted(maps.Keys(want)) {
		if !cmp.Equal(want[name], second[name]) {
			differing++
		}
		if diff := cmp.Diff(want[name], got[name]); diff != "" {
			t.Errorf("%s (-Kafka +kmirror; kfake agrees with kmirror: %v):\n%s", name, cmp.Equal(got[name], second[name]), diff)
		}
	}
	t.Logf("of %d answers, kfake differs from Apache Kafka in %d, if only by its node id", len(want), differing)
}
