package demo

import (
	"bufio"
	"context"
	"io"
	"regexp"
	"strings"
	"testing"

	"github.com/kmirror/kmirror/mirror/admin"
)

func TestDemoFailsOverAndKeepsClustersThatCanMirrorAgain(t *testing.T) {
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	stdout, w := io.Pipe()
	code := make(chan int, 1)
	go func() {
		code <- Run(ctx, []string{"--keep"}, w, t.Output())
		w.Close()
	}()
	var told string
	for lines := bufio.NewScanner(stdout); !strings.Contains(told, "Ctrl-C") && lines.Scan(); {
		told += lines.Text() + "\n"
	}
	t.Log(told)
	for _, want := range []string{
		"POLICY_VIOLATION",
		"--remove --mirror dr",
		"no gap or duplicate",
		"The failover worked.",
		"http://127.0.0.1:",
		"Ctrl-C",
	} {
		if !strings.Contains(told, want) {
			t.Fatalf("the demo never said %q", want)
		}
	}
	client, err := admin.New(admin.Config{Bootstrap: regexp.MustCompile(`--bootstrap-server (\S+)`).FindStringSubmatch(told)[1]})
	if err != nil {
		t.Fatal(err)
	}
	result, err := client.Add(ctx, mirrorName, []string{topic}, admin.AddOptions{Truncate: true})
	if err != nil || len(result.Topics[0].Cuts) != partitions || result.Topics[0].Cuts[0].Records != 1 {
		t.Errorf("adding again: %+v, %v; want one record cut from each partition", result, err)
	}
	interrupt()
	if <-code != 0 {
		t.Error("the demo did not exit 0")
	}
}

func TestUsage(t *testing.T) {
	for args, want := range map[string]int{"--help": 0, "--nope": 2, "extra": 2} {
		if got := Run(t.Context(), []string{args}, io.Discard, io.Discard); got != want {
			t.Errorf("%s: exit %d, want %d", args, got, want)
		}
	}
}
