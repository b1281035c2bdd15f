package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"text/tabwriter"
	"time"

	"github.com/spf13/pflag"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror"
)

const recoverUsage = `Go on from one node, when most voters are lost for good.

Usage:
  kmirror recover [server.properties] [flags]

Run it on a stopped node, with that node's settings. It says what the node holds and what would
be lost, and changes nothing. With --force it makes the node the only voter, and the leader of
all that it holds. The other nodes are refused from then on, until they rejoin as new nodes.

Flags:
%s
Examples:
  kmirror recover /etc/kmirror/server.properties
  kmirror recover /etc/kmirror/server.properties --force
`

func recoverNode(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	flags := pflag.NewFlagSet("recover", pflag.ContinueOnError)
	flags.SetOutput(io.Discard)
	overrides := overrideFlag(flags)
	force := flags.Bool("force", false, "make the change, which cannot be undone once the node has started")
	err := flags.Parse(args)
	if errors.Is(err, pflag.ErrHelp) {
		fmt.Fprintf(stdout, recoverUsage, flags.FlagUsagesWrapped(100))
		return 0
	}
	if err == nil {
		err = checkSettingsArgs(flags, *overrides)
	}
	if err != nil {
		fmt.Fprintf(stderr, "kmirror recover: %v\nSee kmirror recover --help.\n", err)
		return 2
	}
	settings, err := loadSettings(flags.Arg(0), *overrides)
	var survey *broker.Survey
	if err == nil {
		survey, err = broker.Recover(ctx, broker.Config{Settings: settings}, *force, mirror.New())
	}
	if survey != nil {
		printHoldings(stdout, survey)
		printLosses(stdout, survey)
	}
	if err != nil {
		fmt.Fprintf(stderr, "kmirror recover: %v\n", err)
		return 1
	}
	printNextStep(stdout, survey)
	return 0
}

func printHoldings(w io.Writer, s *broker.Survey) {
	fmt.Fprintf(w, "Node %d of cluster %s, whose voters are %v.\n", s.NodeID, s.ClusterID, s.Voters)
	if !s.LastChange.IsZero() {
		fmt.Fprintf(w, "The last change of metadata that it knows was at %s.\n", s.LastChange.UTC().Format(time.RFC3339))
	}
	fates := map[broker.Fate]string{
		broker.InSync:  "leads; was in sync",
		broker.Behind:  "leads; was OUT OF SYNC",
		broker.Emptied: "NOT HELD; starts empty",
		broker.Offline: "NOT HELD; stays offline",
	}
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "\nTOPIC\tPARTITION\tSTART-OFFSET\tEND-OFFSET\tAFTER RECOVERY")
	unused := 0
	for _, p := range s.Partitions {
		switch {
		case p.Err != nil:
			fmt.Fprintf(table, "%s\t%d\t?\t?\t%s; CANNOT BE READ: %v\n", p.Topic, p.Index, fates[p.Fate], p.Err)
		case p.Internal && p.Fate == broker.InSync && p.EndOffset == 0:
			unused++
		case p.Fate == broker.InSync || p.Fate == broker.Behind:
			fmt.Fprintf(table, "%s\t%d\t%d\t%d\t%s\n", p.Topic, p.Index, p.StartOffset, p.EndOffset, fates[p.Fate])
		default:
			fmt.Fprintf(table, "%s\t%d\t-\t-\t%s\n", p.Topic, p.Index, fates[p.Fate])
		}
	}
	_ = table.Flush()
	if unused > 0 {
		fmt.Fprintf(w, "It also leads %d internal partition(s) that were in sync and are empty.\n", unused)
	}
}

func printLosses(w io.Writer, s *broker.Survey) {
	count := map[broker.Fate]int{}
	for _, p := range s.Partitions {
		count[p.Fate]++
	}
	fmt.Fprintf(w, "\nIt holds %d of %d partitions. Lost by going on from this node alone:\n",
		count[broker.InSync]+count[broker.Behind], len(s.Partitions))
	loss := func(applies bool, format string, args ...any) {
		if applies {
			fmt.Fprintf(w, "  - "+format+"\n", args...)
		}
	}
	loss(count[broker.Behind] > 0, "In %d partition(s) that were out of sync, the records from END-OFFSET on, even acknowledged ones.",
		count[broker.Behind])
	loss(count[broker.Emptied] > 0, "All of %d internal or mirrored partition(s). A mirrored one is copied again if its source answers.",
		count[broker.Emptied])
	loss(count[broker.Offline] > 0, "All of %d other partition(s), which stay offline until an unclean election starts them empty.",
		count[broker.Offline])
	loss(s.PartialMetadata, "Some metadata: this node had lost its copy, and had not fetched all of it again. Prefer another node.")
	loss(true, "Whatever the cluster did after this node last heard from it.")
	loss(len(s.Dropped) > 0, "Nodes %v, which are refused until they rejoin as new nodes. Their logs are left as they are.", s.Dropped)
	if len(s.Running) > 0 {
		fmt.Fprintf(w, "Nodes %v are running now. Stop them and compare: recover only the one that holds the most.\n", s.Running)
	}
}

func printNextStep(w io.Writer, s *broker.Survey) {
	switch {
	case !s.Recovered && s.HasMajority():
		fmt.Fprintln(w, "\nNothing has been changed. With this node the voters have a majority, so start it as usual.")
		return
	case !s.Recovered:
		fmt.Fprintln(w, "\nNothing has been changed. If the other voters are lost for good, run this again with --force.")
		return
	}
	fmt.Fprintf(w, "\nNode %d is now the only voter. Start it with kmirror serve and the same settings.\n", s.NodeID)
	fmt.Fprintf(w, "A copy of the metadata log from before is in %s.\n", s.OldMetadata)
	if s.DefaultReplicas > 1 {
		fmt.Fprintln(w, "Add --override default.replication.factor=1 if topics are to be created before other nodes have joined.")
	}
}
