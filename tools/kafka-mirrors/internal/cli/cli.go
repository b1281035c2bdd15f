// Package cli is kafka-mirrors without its main. Results go to stdout, and errors and warnings to stderr.
// Text that came from a cluster is printed without control characters.
package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/protocol/props"
)

// The exit codes.
const (
	exitOK      = 0
	exitFailure = 1
	exitUsage   = 2
)

// A usageError is a mistake on the command line.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// A command is one run of the tool.
type command struct {
	stdout, stderr io.Writer
	client         *admin.Client

	bootstrap, commandConfig, mirror, mirrorConfig string
	consistency                                    string
	topics, addConfig, deleteConfig                []string
	replicationFactor                              int16
	timeout, quietPeriod                           time.Duration
	json, dryRun, truncate, recopy, recreate       bool
	unhealthy, watch, settings                     bool
}

// An action is one thing that the tool does. Its name is its flag.
type action struct {
	name, help   string
	needs, takes []string // Flags, beside those that every action takes.
	run          func(*command, context.Context) error
}

func actions() []action {
	mirror, topics := []string{"mirror"}, []string{"mirror", "topic"}
	return []action{
		{"create", "Create a mirror, after reaching each broker of its source", []string{"mirror", "mirror-config"}, []string{"dry-run"},
			(*command).create},
		{"add", "Start copying topics, which are read-only here, or start pushing them (also --start)", topics,
			[]string{"replication-factor", "truncate", "recreate", "dry-run", "timeout"}, (*command).add},
		{"remove", "Fail over: make topics writable now, with or without the source (also --stop)", topics,
			[]string{"consistency", "dry-run", "timeout"}, (*command).remove},
		{"promote", "Cut over without loss, once the source's producers have stopped; a push cuts over to its target", topics,
			[]string{"quiet-period", "dry-run", "timeout"},
			(*command).promote},
		{"reverse-and-start", "Swap with the source, a kmirror cluster: it turns read-only, this one takes writes, and it follows", topics,
			[]string{"dry-run", "timeout"}, (*command).reverseAndStart},
		{"reverse-and-pause", "Swap likewise, and leave the old primary paused", topics,
			[]string{"dry-run", "timeout"}, (*command).reverseAndPause},
		{"reverse-undo", "Let the primary of an unfinished swap take writes again; run it on either cluster", mirror,
			[]string{"timeout"}, (*command).undoReverse},
		{"pause", "Stop copying topics, and keep them read-only", topics, []string{"timeout"}, (*command).pause},
		{"resume", "Restart paused and failed partitions (also --recover)", topics,
			[]string{"truncate", "recopy", "timeout"}, (*command).resume},
		{"verify", "Compare topics, their settings, group offsets and ACLs with the source, and exit 1 if they differ", topics, nil,
			(*command).verify},
		{"alter", "Change a mirror's settings, without a restart", mirror,
			[]string{"add-config", "delete-config", "mirror-config", "dry-run"}, (*command).alter},
		{"delete", "Delete a mirror whose topics have all stopped", mirror, nil, (*command).delete},
		{"list", "List the mirrors", nil, nil, (*command).list},
		{"describe", "Show each partition's offsets, lag, state and RPO, and the causes of trouble", nil,
			[]string{"mirror", "topic", "unhealthy", "watch", "settings"}, (*command).describe},
		{"history", "Show who did what to mirrors and when, with the receipts", nil, []string{"mirror"}, (*command).showHistory},
	}
}

func commonFlags() []string { return []string{"bootstrap-server", "command-config", "json"} }

func (c *command) options() *pflag.FlagSet {
	f := pflag.NewFlagSet("kafka-mirrors", pflag.ContinueOnError)
	f.SortFlags = false
	f.StringVar(&c.bootstrap, "bootstrap-server", "", "`HOST:PORT` of the destination cluster; several may be separated by commas")
	f.StringVar(&c.commandConfig, "command-config", "", "`FILE` of client settings for reaching the destination")
	f.BoolVar(&c.json, "json", false, "print JSON")
	f.StringVar(&c.mirror, "mirror", "", "`NAME` of the mirror")
	f.StringVar(&c.mirrorConfig, "mirror-config", "", "`FILE` of all the mirror's settings, with the source's bootstrap.servers")
	f.StringArrayVar(&c.topics, "topic", nil, "topic name, or `PATTERN` that matches whole names; repeatable (also --topics)")
	f.Int16Var(&c.replicationFactor, "replication-factor", 0, "`N` replicas for new topics (default: the broker's)")
	f.BoolVar(&c.truncate, "truncate", false, "allow records that the source lacks to be cut; they are saved under truncated/")
	f.BoolVar(&c.recreate, "recreate", false, "allow a push to delete a topic on its target that holds other records; they are saved first")
	f.BoolVar(&c.recopy, "recopy", false, "copy again the partitions that have failed, are under repair or differ")
	f.StringVar(&c.consistency, "consistency", "",
		"`LEVEL`: transactions rolls back so that each is whole, none keeps all that was copied (default: the mirror's)")
	f.DurationVar(&c.quietPeriod, "quiet-period", admin.DefaultQuietPeriod, "`TIME` for which the source must have stood still")
	f.DurationVar(&c.timeout, "timeout", admin.DefaultTimeout, "`TIME` to wait for the change, such as 90s")
	f.BoolVar(&c.dryRun, "dry-run", false, "show what would happen, and change nothing")
	f.StringArrayVar(&c.addConfig, "add-config", nil, "settings to set, as `KEY=VALUE,...`; a list may be written KEY=[a,b]")
	f.StringSliceVar(&c.deleteConfig, "delete-config", nil, "settings to return to their defaults, as `KEY,...`")
	f.BoolVar(&c.unhealthy, "unhealthy", false, "show only what is unhealthy, and exit 1 if anything is (also --failed)")
	f.BoolVar(&c.settings, "settings", false, "show the mirror's settings, without secrets, as a file that --alter takes")
	f.BoolVar(&c.watch, "watch", false, "show each topic's progress every second, until interrupted")
	return f
}

// Run runs the tool and returns its exit code.
func Run(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	c := &command{stdout: stdout, stderr: stderr}
	a, err := c.parse(args)
	if errors.Is(err, pflag.ErrHelp) {
		c.help()
		return exitOK
	}
	if err == nil {
		err = c.connect()
	}
	if err == nil {
		err = a.run(c, ctx)
	}
	if ctx.Err() != nil && errors.Is(err, context.Canceled) {
		err = errInterrupted(a)
	}
	if err == nil {
		return exitOK
	}
	for line := range strings.SplitSeq(err.Error(), "\n") {
		if strings.HasPrefix(line, "  ") { // It is part of a file to copy.
			fmt.Fprintln(stderr, plain(line))
		} else {
			fmt.Fprintln(stderr, "Error:", plain(line))
		}
	}
	if errors.As(err, new(usageError)) {
		fmt.Fprintln(stderr, "Run kafka-mirrors.sh --help for usage.")
		return exitUsage
	}
	return exitFailure
}

// errInterrupted says what becomes of an action whose answer nobody waits for.
func errInterrupted(a action) error {
	if strings.HasPrefix(a.name, "reverse-and-") {
		return errors.New("interrupted; the swap is undone unless the source had handed the topics over, and is finished if it had; " +
			"--describe shows which, and running the command again finishes it")
	}
	return errors.New("interrupted; a change that was accepted goes on, and the command can be run again")
}

func (c *command) parse(args []string) (action, error) {
	flags := c.options()
	flags.SetOutput(io.Discard)
	aliases := map[string]pflag.NormalizedName{"start": "add", "stop": "remove", "topics": "topic", "recover": "resume", "failed": "unhealthy"}
	flags.SetNormalizeFunc(func(_ *pflag.FlagSet, name string) pflag.NormalizedName {
		if alias, ok := aliases[name]; ok {
			return alias
		}
		return pflag.NormalizedName(name)
	})
	for _, a := range actions() {
		flags.Bool(a.name, false, "")
	}
	if err := flags.Parse(args); errors.Is(err, pflag.ErrHelp) {
		return action{}, err
	} else if err != nil {
		return action{}, usageError{err}
	} else if flags.NArg() > 0 {
		return action{}, usagef("unexpected argument %q; quote a pattern, and give each topic its own --topic", flags.Arg(0))
	}
	chosen := slices.DeleteFunc(actions(), func(a action) bool { return flags.Lookup(a.name).Value.String() != "true" })
	if len(chosen) != 1 {
		return action{}, usagef("give exactly one action, such as --create, --add, --remove or --describe")
	}
	return chosen[0], c.check(chosen[0], flags)
}

func (c *command) check(a action, flags *pflag.FlagSet) (err error) {
	flags.Visit(func(f *pflag.Flag) {
		if f.Name != a.name && !slices.Contains(slices.Concat(commonFlags(), a.needs, a.takes), f.Name) {
			err = usagef("--%s does not go with --%s", f.Name, a.name)
		} else if f.Value.String() == "" || f.Name == "topic" && slices.Contains(c.topics, "") {
			err = usagef("--%s is empty", f.Name)
		}
	})
	for _, name := range append([]string{"bootstrap-server"}, a.needs...) {
		if err == nil && !flags.Changed(name) {
			err = usagef("--%s needs --%s", a.name, name)
		}
	}
	switch {
	case err != nil:
		return err
	case c.timeout < time.Millisecond || c.quietPeriod < time.Millisecond:
		return usagef("--timeout and --quiet-period must be at least 1ms")
	case flags.Changed("replication-factor") && c.replicationFactor < 1:
		return usagef("--replication-factor must be at least 1")
	case c.consistency != "" && c.consistency != admin.ConsistencyTransactions && c.consistency != admin.ConsistencyNone:
		return usagef("--consistency must be transactions or none, not %q", c.consistency)
	case c.settings && (c.mirror == "" || len(c.topics) > 0 || c.unhealthy || c.watch):
		return usagef("--settings needs --mirror, and goes with none of --topic, --unhealthy and --watch")
	case c.watch && (c.json || c.unhealthy):
		return usagef("--watch goes with neither --json nor --unhealthy")
	}
	return nil
}

func (c *command) connect() (err error) {
	cfg := admin.Config{Bootstrap: c.bootstrap}
	if _, err := props.HostPorts(c.bootstrap); err != nil {
		return usagef("bootstrap servers: %v", err)
	}
	if c.commandConfig != "" {
		if cfg.Settings, err = admin.ReadSettings(c.commandConfig); err != nil {
			return err
		}
	}
	c.client, err = admin.New(cfg)
	return err
}

func (c *command) help() {
	options := c.options()
	spell := func(name string) string {
		value, _ := pflag.UnquoteUsage(options.Lookup(name))
		return strings.TrimSpace("--" + name + " " + value)
	}
	fmt.Fprint(c.stdout, "Manage the mirrors that copy topics from other Kafka clusters into a kmirror cluster, or push topics to them.\n\n",
		"Usage: kafka-mirrors.sh --bootstrap-server HOST:PORT [--command-config FILE] [--json] ACTION\n\nActions:\n")
	for _, a := range actions() {
		fmt.Fprint(c.stdout, "  --", a.name)
		for _, name := range a.needs {
			fmt.Fprint(c.stdout, " ", spell(name))
		}
		for _, name := range a.takes {
			fmt.Fprint(c.stdout, " [", spell(name), "]")
		}
		fmt.Fprintf(c.stdout, "\n      %s.\n", a.help)
	}
	fmt.Fprint(c.stdout, "\nOptions:\n", options.FlagUsages(), `
Example:
  echo bootstrap.servers=prod-1:9092 > dr.properties
  kafka-mirrors.sh --bootstrap-server localhost:9092 --create --mirror dr --mirror-config dr.properties
  kafka-mirrors.sh --bootstrap-server localhost:9092 --add --mirror dr --topic 'orders.*'
  kafka-mirrors.sh --bootstrap-server localhost:9092 --describe
  kafka-mirrors.sh --bootstrap-server localhost:9092 --remove --mirror dr --topic '.*'

A command can be run twice without harm. Exit status: 0 for success, 1 for any failure, 2 for a usage error.
`)
}
