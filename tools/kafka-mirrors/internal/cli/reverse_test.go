package cli

import (
	"context"
	"io"
	"net"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"

	"github.com/kmirror/kmirror/mirror/mirrortest"
)

func TestASwapFromTheCommandLine(t *testing.T) {
	main := mirrortest.Start(t, mirrortest.Options{})
	dr := mirrortest.Start(t, mirrortest.Options{})
	if _, err := kadm.NewClient(mirrortest.NewClient(t, main)).CreateTopic(t.Context(), 1, 1, nil, "a"); err != nil {
		t.Fatal(err)
	}
	onMain := "--bootstrap-server " + main.ListenAddrs()[0] + " --mirror back"
	onDR := "--bootstrap-server " + dr.ListenAddrs()[0] + " --mirror dr"
	expect(t, onDR+" --create --mirror-config "+file(t, "bootstrap.servers="+main.ListenAddrs()[0]), 0, "Created .*", "")
	expect(t, onDR+" --add --topic a", 0, "Added .*", "")
	expect(t, onDR+" --reverse-and-start --topic a", 1, "", "Error: a: not swapped, and the source is as it was: the source has no mirror .*")
	expect(t, onMain+" --create --mirror-config "+file(t, "bootstrap.servers="+dr.ListenAddrs()[0]), 0, "Created .*", "")
	dr.AwaitCaughtUp(t)

	const noInclude = "Warning: .* has no mirror.topics.include.*"
	expect(t, onDR+" --reverse-and-start --topic a --dry-run", 0, `Would swap 1 topic\(s\) of mirror dr: \[a\]`, noInclude)
	expect(t, onDR+" --reverse-and-start --topic .*", 0,
		`Swapped 1 topic\(s\) of mirror dr: \[a\] TOPIC .* a 0 -1 0 0 0 0 exactly-once They take writes here, and the old .*`, noInclude)
	expect(t, onDR+" --reverse-and-start --topic a", 0, `Already swapped in mirror dr: \[a\]`, "")
	expect(t, onDR+" --reverse-undo", 0, "Mirror dr has no unfinished swap.", "")
	expect(t, onDR+" --reverse-undo --json", 0, `\[\]`, "")
	expect(t, onMain+" --reverse-and-pause --topic a --json", 0,
		`\[ { "mirror": "back", "topic": "a", "partitions": 1, "dryRun": false, "unchanged": false, "receipts": .* "errorMessage": null } \]`,
		noInclude)
	expect(t, onDR+" --describe", 0, `MIRROR .* dr a 0 - 0 - PAUSED .*`, "")
	expect(t, onDR+" --history", 0, `.* reverse dr, by .* reverse dr, by .* handed over to the cluster .* add dr, by .* as paused`, "")
	expect(t, onDR+"x --history", 0, "", `Warning: the history has nothing of a mirror "drx"; .*`)
}

func TestAnInterruptedCommandSaysWhatMayHaveHappened(t *testing.T) {
	for action, want := range map[string]string{"--reverse-and-start": "undone unless the source had handed", "--remove": "goes on"} {
		silent, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			t.Fatal(err)
		}
		ctx, interrupt := context.WithCancel(t.Context())
		go func() {
			defer interrupt()
			if conn, err := silent.Accept(); err == nil {
				context.AfterFunc(t.Context(), func() { _ = conn.Close() })
			}
		}()
		var stderr strings.Builder
		args := []string{"--bootstrap-server", silent.Addr().String(), "--mirror", "dr", "--topic", "a", action}
		code := Run(ctx, args, io.Discard, &stderr)
		_ = silent.Close()
		if said := stderr.String(); code != 1 || !strings.HasPrefix(said, "Error: interrupted") || !strings.Contains(said, want) {
			t.Errorf("%s exits %d and says %q, want 1 and %q", action, code, said, want)
		}
	}
}
