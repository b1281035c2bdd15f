//go:build interop

package interop

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/internal/apache"
	"github.com/kmirror/kmirror/internal/process"
	"github.com/kmirror/kmirror/internal/rawlog"
)

// runbookShell returns a shell with the tools on its PATH.
func runbookShell(t *testing.T, env ...string) process.Shell {
	dir := t.TempDir()
	bin, err := process.Bin()
	must(t, err)
	return process.NewShell(t, dir, append(env, "PATH="+bin+":"+os.Getenv("PATH"))...)
}

// TestRunbooks runs the commands of docs/runbooks.md. A comment before a block names what the world does first.
func TestRunbooks(t *testing.T) {
	p := &mirrorPair{kafka: apache.StartT(t, apache.Options{})}
	p.source = newClient(t, p.kafka.Addr)
	next := apache.StartT(t, apache.Options{})
	main, dr := process.StartT(t, process.Options{}), process.StartT(t, process.Options{})
	onMain, onDR := newClient(t, main.Bootstrap()), newClient(t, dr.Bootstrap())
	p.createTopic(t, "orders", 1)
	writeValues(t, p.source, "orders", "on kafka")
	must(t, kadm.NewClient(p.source).CommitAllOffsets(t.Context(), "app", kadm.Offsets{
		"orders": {0: {Topic: "orders", At: 1, LeaderEpoch: -1}},
	}))
	awaitCopy := func(from, to *kgo.Client) {
		brokertest.Eventually(t, func() error {
			_, err := rawlog.CompareTopic(t.Context(), from, to, "orders")
			return errors.Join(err, wantOffset(t, to, "app", "orders", 1))
		})
	}
	holds := func(addr string, want ...string) error {
		if diff := cmp.Diff(want, kcatRead(t, addr, "orders", "read_committed", "%s")); diff != "" {
			return fmt.Errorf("records (-want +got):\n%s", diff)
		}
		return nil
	}
	kept := []string{"on kafka", "on main", "after the drill", "after the disaster"}
	steps := map[string]func(){
		"":                               func() {},
		"the copy catches up":            func() { awaitCopy(p.source, onMain) },
		"the applications write to MAIN": func() { writeValues(t, onMain, "orders", "on main") },
		"DR catches up":                  func() { awaitCopy(onMain, onDR) },
		"a topic is created on KAFKA": func() {
			p.createTopic(t, "orders-early", 1)
			writeValues(t, p.source, "orders-early", "early")
		},
		"a topic is created on DR": func() {
			(&mirrorPair{source: onDR}).createTopic(t, "orders-late", 1)
			writeValues(t, onDR, "orders-late", "late")
		},
		"MAIN dies with records that were never copied": func() {
			writeValues(t, onMain, "orders", "after the drill")
			awaitCopy(onMain, onDR)
			dr.Nodes[0].Kill()
			writeValues(t, onMain, "orders", "never copied")
			main.Nodes[0].Kill()
			must(t, dr.Nodes[0].Start(t.Context()))
		},
		"the applications write to DR, and MAIN returns": func() {
			writeValues(t, newClient(t, dr.Bootstrap()), "orders", "after the disaster")
			must(t, main.Nodes[0].Start(t.Context()))
		},
		"KAFKA has a record that was never copied": func() {
			must(t, errors.Join(holds(main.Bootstrap(), kept...), holds(dr.Bootstrap(), kept...)))
			for topic, want := range map[string]string{"orders-early": "early", "orders-late": "late"} {
				if got := kcatRead(t, main.Bootstrap(), topic, "read_committed", "%s"); !slices.Equal(got, []string{want}) {
					t.Errorf("MAIN holds %q in %s", got, topic)
				}
			}
			saved, err := process.Run(t.Context(), "kmirror", "dump-log", "--records", filepath.Join(main.Nodes[0].DataDir, "truncated"))
			must(t, err)
			if !strings.Contains(saved, "never copied") {
				t.Errorf("truncated/ lacks the record that was never copied:\n%s", saved)
			}
			writeValues(t, p.source, "orders", "only on kafka")
		},
		"a topic is created on MAIN": func() {
			client := newClient(t, main.Bootstrap())
			(&mirrorPair{source: client}).createTopic(t, "orders-homeward", 1)
			writeValues(t, client, "orders-homeward", "homeward")
		},
		"another topic is created on KAFKA": func() {
			p.createTopic(t, "orders-last", 1)
			writeValues(t, p.source, "orders-last", "last")
		},
		"the applications write to KAFKA": func() {
			onKafka := newClient(t, p.kafka.Addr) // The topic has a new id.
			must(t, errors.Join(holds(p.kafka.Addr, kept...), wantOffset(t, onKafka, "app", "orders", 1)))
			writeValues(t, onKafka, "orders", "at home")
			kept = append(kept, "at home")
		},
		"MAIN catches up": func() { brokertest.Eventually(t, func() error { return holds(main.Bootstrap(), kept...) }) },
	}
	manual, err := os.ReadFile("../../docs/runbooks.md")
	must(t, err)
	shell := runbookShell(t, "KAFKA="+p.kafka.Addr, "MAIN="+main.Bootstrap(), "DR="+dr.Bootstrap(), "NEW="+next.Addr)
	for _, block := range regexp.MustCompile("(?s)(?:<!-- step: ([^\n]*) -->\n)?```sh\n(.*?)```").FindAllStringSubmatch(string(manual), -1) {
		if steps[block[1]] == nil {
			t.Fatalf("the test has no step %q", block[1])
		}
		steps[block[1]]()
		shell.Run(block[2])
	}
	must(t, errors.Join(holds(next.Addr, kept...), wantOffset(t, newClient(t, next.Addr), "app", "orders", 1)))
	for topic, want := range map[string]string{"orders-homeward": "homeward", "orders-last": "last"} {
		if got := kcatRead(t, next.Addr, topic, "read_committed", "%s"); !slices.Equal(got, []string{want}) {
			t.Errorf("NEW holds %q in %s", got, topic)
		}
	}
}
