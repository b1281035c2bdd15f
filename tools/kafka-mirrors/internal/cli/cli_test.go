package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/spf13/pflag"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/mirror/mirrortest"
)

// expect runs a command line, and matches its output, with runs of white space made one space, against patterns.
func expect(t *testing.T, line string, code int, wantOut, wantErr string) {
	t.Helper()
	var stdout, stderr strings.Builder
	got := Run(t.Context(), strings.Fields(line), &stdout, &stderr)
	matches := func(pattern string, text *strings.Builder) bool {
		return regexp.MustCompile("^" + pattern + "$").MatchString(strings.Join(strings.Fields(text.String()), " "))
	}
	if got != code || !matches(wantOut, &stdout) || !matches(wantErr, &stderr) {
		t.Fatalf("%s\nexit %d, want %d\nstdout: %s\nwant: %s\nstderr: %s\nwant: %s", line, got, code, &stdout, wantOut, &stderr, wantErr)
	}
}

func file(t *testing.T, text string) string {
	t.Chdir(t.TempDir())
	if err := os.WriteFile("m.properties", []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return "m.properties"
}

func TestALifeCycleFromTheCommandLine(t *testing.T) {
	source, dr := mirrortest.StartSource(t, kfake.SeedTopics(1, "a", "b")), mirrortest.Start(t, mirrortest.Options{})
	at, address := "--bootstrap-server "+dr.ListenAddrs()[0], source.ListenAddrs()[0]
	in, create := at+" --mirror dr", " --create --mirror-config "+file(t, "\ufeffbootstrap.servers : "+address+" \r\nacks=all\r\n")
	expect(t, at+" --describe --json", 0, `\[\]`, "")
	expect(t, in+create+" --dry-run", 0, "Would create mirror dr from cluster kfake .*", "Warning: .* acks")
	expect(t, in+create, 0, "Created mirror dr Note: .* cannot pull .*", "Warning: .* acks")
	expect(t, in+create, 0, "Mirror dr already exists with these settings", ".*")
	expect(t, in+" --add --topic c", 1, "", `Error: no topic that the source shows matches "c"`)
	expect(t, in+" --add --topic a --dry-run", 0, `Would add 1 topic\(s\) to mirror dr: \[a\]`, "")
	expect(t, in+" --start --topics a --topic b", 0, `Added 2 topic\(s\) to mirror dr: \[a, b\]`, "")
	expect(t, in+" --add --topic a,b", 0, `Already in mirror dr: \[a, b\]`, "")
	expect(t, at+" --list", 0, "MIRROR TOPICS SOURCE-BOOTSTRAP SOURCE-CLUSTER-ID dr 2 "+address+" kfake", "")
	dr.AwaitCaughtUp(t)
	expect(t, at+" --describe --topic a", 0,
		`MIRROR TOPIC PARTITION SOURCE-OFFSET DESTINATION-OFFSET LAG STATE RPO dr a 0 0 0 0 MIRRORING [\d.]+s `+
			`dr: a failover now guarantees: whole-transactions dr: the source shows no __consumer_offsets; .*`, "")
	expect(t, at+" --describe --unhealthy", 0, "MIRROR .* RPO", "")
	expect(t, in+" --verify --topic a", 0, "The copy in mirror dr equals the source .*", "") // No bar, since this is no terminal.
	expect(t, in+" --pause --topic a", 0, `Paused 1 topic\(s\) in mirror dr: \[a\]`, "")
	expect(t, in+" --resume --topic .*", 0, `Resumed 2 topic\(s\) in mirror dr: \[a, b\]`, "")
	expect(t, in+" --alter --add-config mirror.topics.exclude=[x,y],linger.ms=5 --json", 0, `.*"mirror.topics.exclude": "x,y".*`,
		"Warning: linger.ms .*")
	expect(t, in+" --alter --delete-config mirror.topic.exclude", 1, "", "Error: .*mirror.topics.exclude.*")
	expect(t, in+" --alter --mirror-config m.properties --json", 0,
		`{ "changes": \[ { "name": "mirror.topics.exclude", "old": "x,y", "new": null } \], "dryRun": false, `+
			`"mirror": "dr", "settings": { "bootstrap.servers": "`+address+`" } }`, ".*")
	expect(t, in+" --promote --topic a --quiet-period 10ms", 0,
		`Promoted 1 topic\(s\) from mirror dr: \[a\] TOPIC PARTITION LAST-MIRRORED-OFFSET .* a 0 -1 0 0 0 0 exactly-once`, "")
	if err := mirrortest.NewClient(t, dr).ProduceSync(t.Context(), &kgo.Record{Topic: "a"}).FirstErr(); err != nil {
		t.Fatal(err)
	}
	expect(t, in+" --add --topic a", 1, "TOPIC PARTITION WOULD-CUT-AT-OFFSET RECORDS REASON a 0 0 1 .*",
		`Error: a: 1 record\(s\) here would be cut.*`)

	dr.CutLink(source)
	dr.Await(t, func(p admin.Partition) bool { return len(p.Causes) > 0 }, "b")
	expect(t, at+" --describe --unhealthy", 1, `.* RPO dr b 0 - 0 - MIRRORING \S+ dr: b-0, since \S+: cannot fetch .*`,
		`Error: 1 partition\(s\) .*`)
	expect(t, at+" --describe --topic b --json", 0,
		`\[ { "mirror": "dr", "topic": "b", "partition": 0, "sourceOffset": null, "destinationOffset": 0, `+
			`"lag": null, "state": "MIRRORING", "rpoSeconds": [\d.]+, "errorMessage": "cannot fetch [^"]*", `+
			`"guarantee": "whole-transactions" } \]`, ".*")
	expect(t, in+" --delete", 1, "", "Error: .* have not stopped: b.*")
	expect(t, in+" --remove --topic b --consistency all", 2, "", `Error: --consistency must be transactions or none, not "all" .*`)
	const unready = "Warning: readiness: settings, topics and groups were not compared with the source's: .* does not answer.*"
	expect(t, in+" --remove --topic b --dry-run", 0, `Would remove .* ROLLED-BACK GUARANTEE b 0 -1 0 0 0 0 whole-transactions`, unready)
	expect(t, in+" --remove --topic b --dry-run --consistency none", 0, `Would remove .* b 0 -1 0 0 0 0 none`, unready)
	expect(t, in+" --stop --topic .*", 0, `Removed 1 topic\(s\) from mirror dr: \[b\] Already removed from mirror dr: \[a\] TOPIC .*`, "")
	expect(t, in+" --delete", 0, "Deleted mirror dr", "")
	expect(t, in+" --history", 0, `\S+ create dr, by User:ANONYMOUS from 127.0.0.1 set bootstrap.servers=\S+ \S+ add dr, .* topics: a, b `+
		`\S+ pause dr, .* resume dr, .* alter dr, .* set mirror.topics.exclude=x,y .* unset mirror.topics.exclude \S+ promote dr, .* `+
		`a: failed: 1 record.* remove dr, .* b-0: last mirrored offset -1, known lost 0, .* guarantee whole-transactions \S+ delete dr, .*`, "")
	expect(t, at+" --history --mirror other --json", 0, `\[\]`, "")
	expect(t, "--list --bootstrap-server "+address, 1, "", "Error: .* does not serve the mirror RPCs.*")
}

func TestUnhealthyNamesTheCauseAndExitsOne(t *testing.T) {
	for name, tc := range map[string]struct {
		harm  func(*kfake.Cluster, *mirrortest.Cluster) error
		state admin.State
		cause string
	}{
		"the source is down": {func(source *kfake.Cluster, _ *mirrortest.Cluster) error {
			source.Close()
			return nil
		}, admin.Mirroring, "connection refused"},
		"the topic was recreated": {func(source *kfake.Cluster, dr *mirrortest.Cluster) error {
			dr.CutLink(source) // Or the mirror might look between the deletion and the creation.
			defer dr.HealLinks()
			return errors.Join(source.DeleteTopic("a"), source.CreateTopic("a", 1, nil))
		}, admin.Failed, "the topic was recreated on the source"},
	} {
		t.Run(name, func(t *testing.T) {
			source, dr := mirrortest.StartSource(t, kfake.SeedTopics(1, "a")), mirrortest.Start(t, mirrortest.Options{})
			dr.Mirror(t, "dr", source, "a")
			dr.AwaitCaughtUp(t)
			line := "--bootstrap-server " + dr.ListenAddrs()[0] + " --describe --unhealthy"
			expect(t, line, 0, "MIRROR .* RPO", "")
			if err := tc.harm(source, dr); err != nil {
				t.Fatal(err)
			}
			dr.Await(t, func(p admin.Partition) bool {
				return p.State == tc.state && slices.ContainsFunc(p.Causes, func(c admin.Cause) bool { return strings.Contains(c.Message, tc.cause) })
			})
			expect(t, line, 1, fmt.Sprintf(`MIRROR .* RPO dr a 0 .* %s \S+ dr: a-0, since \S+: .*%s.*`, tc.state, tc.cause),
				`Error: 1 partition\(s\) are unhealthy`)
		})
	}
}

func TestVerifyRedrawsItsBarOnOneLineAndErasesIt(t *testing.T) {
	var terminal strings.Builder
	shows := func(want string) {
		t.Helper()
		var line []rune
		for text := range strings.SplitSeq(terminal.String(), "\r") { // Each overwrites the start of the line.
			over := []rune(text)
			line = append(over, line[min(len(over), len(line)):]...)
		}
		if !regexp.MustCompile("^"+want+" *$").MatchString(string(line)) || strings.Contains(terminal.String(), "\n") {
			t.Fatalf("the terminal shows %q, want %q, after %q", string(line), want, &terminal)
		}
	}
	draw, erase := progressBar(&terminal)
	draw(50, 200)
	shows(`Comparing +25% \|█{10} {30}\| \(50/200\).*`)
	draw(200, 400) // The total is an estimate.
	shows(`Comparing +50% \|█{20} {20}\| \(200/400\).*`)
	erase()
	shows("")
}

func TestMistakesOnTheCommandLineExitTwoBeforeAnyConnection(t *testing.T) {
	const at = "--bootstrap-server 127.0.0.1:1 "
	for line, want := range map[string]string{
		"":                                       "exactly one action",
		at + "--list --describe":                 "exactly one action",
		"--list":                                 "--list needs --bootstrap-server",
		"--list --bootstrap-server nowhere":      "nowhere",
		at + "--add --mirror m":                  "--add needs --topic",
		at + "--add --mirror m --topic a b":      `unexpected argument "b"`,
		at + "--remove --mirror m --topic=":      "--topic is empty",
		at + "--delete --mirror m --dry-run":     "--dry-run does not go with --delete",
		at + "--alter --mirror m":                "--alter needs either",
		at + "--alter --mirror m --add-config x": "does not start with KEY=",
		at + "--pause --timeout 60":              "must be a duration",
	} {
		expect(t, line, 2, "", "Error: .*"+regexp.QuoteMeta(want)+".*--help for usage.")
	}
	expect(t, "--help", 0, ".*--promote --mirror NAME --topic PATTERN.*", "")
	expect(t, at+"--list --command-config "+file(t, "ssl.truststore.location=none.jks"), 1, "",
		"Error: m.properties: ssl.truststore.location=none.jks: open none.jks: no such file.*")
}

func TestAddConfigKeepsCommasThatBelongToAValue(t *testing.T) {
	got, err := parseSettings([]string{"a.b=h1:1,h2:2, c=[x,y=z] ,d=", "e=[a-c].*,[::1]:9", "f=x{1,2}"})
	want := map[string]string{"a.b": "h1:1,h2:2", "c": "x,y=z", "d": "", "e": "[a-c].*,[::1]:9", "f": "x{1,2}"}
	if diff := cmp.Diff(want, got); diff != "" || err != nil {
		t.Errorf("%v (-want +got):\n%s", err, diff)
	}
}

func FuzzParseSettings(f *testing.F) {
	f.Add("a=[b,c],d=e")
	f.Fuzz(func(t *testing.T, arg string) {
		settings, _ := parseSettings([]string{arg})
		for name, value := range settings {
			if name == "" || !strings.Contains(arg, name) || !strings.Contains(arg, value) {
				t.Fatalf("%q yields %q=%q", arg, name, value)
			}
		}
	})
}

// frames interrupts a watch once it has drawn twice.
type frames struct {
	strings.Builder
	interrupt context.CancelFunc
}

func (f *frames) WriteString(s string) (int, error) {
	if f.Len() > 0 && strings.HasPrefix(s, "MIRROR") {
		f.interrupt()
	}
	return f.Builder.WriteString(s)
}

func TestWatchShowsEachTopicsProgressUntilInterrupted(t *testing.T) {
	source, dr := mirrortest.StartSource(t, kfake.SeedTopics(3, "a")), mirrortest.Start(t, mirrortest.Options{})
	dr.Mirror(t, "dr", source, "a")
	dr.AwaitCaughtUp(t)
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	out := &frames{interrupt: interrupt}
	code := Run(ctx, []string{"--bootstrap-server", dr.ListenAddrs()[0], "--describe", "--watch"}, out, t.Output())
	if code != 0 || strings.Count(out.String(), "[####################] 100%") != 2 {
		t.Errorf("exit %d after:\n%s", code, out)
	}
}

func TestTextFromAClusterCannotSteerTheTerminal(t *testing.T) {
	var out strings.Builder
	(&command{stdout: &out}).printNotes(lines(admin.Description{Partitions: []admin.Partition{
		{Mirror: "m", Topic: "t", Causes: []admin.Cause{{Message: "a\x1b[2J\nb"}}},
	}}.Troubles()))
	if got, want := out.String(), "\nm: t-0: a [2J b\n"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestManualListsEveryActionWithItsFlags(t *testing.T) {
	manual, err := os.ReadFile("../../../../docs/kafka-mirrors.md")
	if err != nil {
		t.Fatal(err)
	}
	cell := func(flags ...string) (text string) {
		for _, name := range flags {
			text += " `--" + name + "`"
		}
		return text + " |"
	}
	var rows []string
	for _, a := range actions() {
		rows = append(rows, "|"+cell(a.name)+cell(a.needs...)+cell(a.takes...))
	}
	new(command).options().VisitAll(func(f *pflag.Flag) {
		value, _ := pflag.UnquoteUsage(f)
		rows = append(rows, "| `--"+strings.TrimSpace(f.Name+" "+value)+"` |")
	})
	for _, row := range rows {
		if !strings.Contains(string(manual), "\n"+row) {
			t.Errorf("no row starts with %s", row)
		}
	}
}
