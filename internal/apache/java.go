// Package apache runs Apache Kafka and its tools for interop tests and benchmarks.
//
// It needs Java 17 or later, and Maven the first time that a version is used.
// Brokers listen on loopback unless told otherwise. On Linux every process dies
// with the program that started it.
//
// The package exists for kmirror's own tests and benchmarks.
package apache

import (
	"bytes"
	"context"
	_ "embed"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/kmirror/kmirror/internal/loopback"
)

// The versions of Apache Kafka that pom.xml can fetch. Tools are always those of Latest.
const (
	Latest = "4.3.2"
	Oldest = "2.1.1"
	// LastOfOlderFlow is of the last release line that lacks the transactions of KIP-890.
	LastOfOlderFlow = "3.9.1"
)

//go:embed pom.xml
var pom []byte

// Jars returns the directory in the user's cache that holds a version's jars, fetching them from Maven Central if need be.
func Jars(ctx context.Context, version string) (string, error) {
	if version != Latest && version != LastOfOlderFlow && version != Oldest {
		return "", fmt.Errorf("no recipe for Apache Kafka %q; use %s, %s or %s", version, Latest, LastOfOlderFlow, Oldest)
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	dir := filepath.Join(cache, "apache-kafka", version)
	if exists(dir) {
		return dir, nil
	}
	if err := os.MkdirAll(filepath.Dir(dir), 0o755); err != nil {
		return "", err
	}
	scratch, err := os.MkdirTemp(filepath.Dir(dir), "fetch-")
	if err != nil {
		return "", err
	}
	defer func() { _ = os.RemoveAll(scratch) }()
	if err := os.WriteFile(filepath.Join(scratch, "pom.xml"), pom, 0o644); err != nil {
		return "", err
	}
	jars := filepath.Join(scratch, "jars")
	mvn := exec.CommandContext(ctx, "mvn", "-q", "-B", "-P", version, "dependency:copy-dependencies", "-DoutputDirectory="+jars)
	mvn.Dir = scratch
	if out, err := mvn.CombinedOutput(); err != nil {
		return "", fmt.Errorf("fetch Apache Kafka %s with Maven: %w\n%s", version, err, out)
	}
	if err := os.Rename(jars, dir); err != nil && !exists(dir) { // Another process may have been first.
		return "", err
	}
	return dir, nil
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// QuickJVM returns the options under which a short-lived JVM costs the least CPU. They are no good for benchmarks.
func QuickJVM() []string { return []string{"-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"} }

// Java says how to run a JVM with Kafka on its class path. The zero value suits tests.
type Java struct {
	// Options go to the JVM. The default is QuickJVM.
	Options []string
	// Prefix is a command that executes java, such as "ip netns exec NAME".
	Prefix []string
}

// Command prepares one of Kafka's tools. The name is that of its script without "kafka-"
// and ".sh" ("topics", "console-consumer"), a main class, or the path of a .java file.
func (j Java) Command(ctx context.Context, name string, args ...string) (*exec.Cmd, error) {
	return j.command(ctx, Latest, mainClass(name), args...)
}

func (j Java) command(ctx context.Context, version, class string, args ...string) (*exec.Cmd, error) {
	jars, err := Jars(ctx, version)
	if err != nil {
		return nil, err
	}
	if j.Options == nil {
		j.Options = QuickJVM()
	}
	argv := slices.Concat(j.Prefix, []string{"java", "-cp", filepath.Join(jars, "*"), "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"},
		j.Options, []string{class}, args)
	cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
	loopback.DieWithParent(cmd)
	return cmd, nil
}

// Run runs a tool, named as for [Java.Command], and returns its standard output. An error holds both of its outputs.
func Run(ctx context.Context, stdin, name string, args ...string) (string, error) {
	cmd, err := Java{}.Command(ctx, name, args...)
	if err != nil {
		return "", err
	}
	var stdout, stderr bytes.Buffer
	cmd.Stdin = strings.NewReader(stdin)
	cmd.Stdout = &stdout
	cmd.Stderr = &stderr
	if err := cmd.Run(); err != nil {
		return stdout.String(), fmt.Errorf("%s %s: %w\n%s%s", name, strings.Join(args, " "), err, tail(stdout.Bytes()), tail(stderr.Bytes()))
	}
	return stdout.String(), nil
}

func tail(output []byte) []byte { return output[max(0, len(output)-8<<10):] }

func mainClass(name string) string {
	const tools = "org.apache.kafka.tools."
	classes := map[string]string{
		"acls":                   tools + "AclCommand",
		"broker-api-versions":    tools + "BrokerApiVersionsCommand",
		"cluster":                tools + "ClusterTool",
		"configs":                "kafka.admin.ConfigCommand",
		"console-consumer":       tools + "consumer.ConsoleConsumer",
		"console-producer":       tools + "ConsoleProducer",
		"console-share-consumer": tools + "consumer.ConsoleShareConsumer",
		"consumer-groups":        tools + "consumer.group.ConsumerGroupCommand",
		"consumer-perf-test":     tools + "ConsumerPerformance",
		"delete-records":         tools + "DeleteRecordsCommand",
		"dump-log":               tools + "DumpLogSegments",
		"get-offsets":            tools + "GetOffsetShell",
		"groups":                 tools + "GroupsCommand",
		"leader-election":        tools + "LeaderElectionCommand",
		"log-dirs":               tools + "LogDirsCommand",
		"metadata-quorum":        tools + "MetadataQuorumCommand",
		"mirror-maker":           "org.apache.kafka.connect.mirror.MirrorMaker",
		"producer-perf-test":     tools + "ProducerPerformance",
		"reassign-partitions":    tools + "reassign.ReassignPartitionsCommand",
		"share-groups":           tools + "consumer.group.ShareGroupCommand",
		"topics":                 tools + "TopicCommand",
		"transactions":           tools + "TransactionsCommand",
	}
	if class, ok := classes[name]; ok {
		return class
	}
	return name
}
