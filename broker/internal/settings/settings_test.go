package settings

import (
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/kmirror/kmirror/protocol/props"
)

func parse(t *testing.T, lines string) map[string]string {
	t.Helper()
	given, err := props.Parse([]byte(strings.ReplaceAll(lines, ";", "\n")))
	if err != nil {
		t.Fatal(err)
	}
	return given
}

func TestResolve(t *testing.T) {
	stock, err := props.Load("testdata/server.properties")
	if err != nil {
		t.Fatal(err)
	}
	for name, tc := range map[string]struct {
		given map[string]string
		want  Node
	}{
		"no file": {nil, Node{ID: 1, Dirs: []string{"./kmirror-data"}, InterBroker: "PLAINTEXT",
			Listeners: []Listener{{"PLAINTEXT", "PLAINTEXT", "127.0.0.1:9092", "", false}}}},
		"the file that comes with Kafka": {stock, Node{ID: 1, Dirs: []string{"/tmp/kraft-combined-logs"}, InterBroker: "PLAINTEXT",
			InBootstrap: "localhost:9093", ControllerAddress: "localhost:9093",
			Listeners: []Listener{
				{"PLAINTEXT", "PLAINTEXT", ":9092", "localhost:9092", false}, {"CONTROLLER", "PLAINTEXT", ":9093", "localhost:9093", true},
			},
			Ignored: []string{"num.io.threads", "num.network.threads", "num.recovery.threads.per.data.dir",
				"share.coordinator.state.topic.min.isr", "share.coordinator.state.topic.replication.factor"}}},
		"a voter under older names": {
			parse(t, "broker.id=2;log.dir=d;listeners=in://[::1]:0, c://b:2;controller.listener.names=c;zookeeper.connect=z;log.preallocate=true;"+
				"listener.security.protocol.map=IN:plaintext,C:PLAINTEXT;controller.quorum.voters=1@a:1, 2@b:2"),
			Node{ID: 2, Dirs: []string{"d"}, InterBroker: "IN", Voters: map[int32]string{1: "a:1", 2: "b:2"}, ControllerAddress: "b:2",
				Listeners: []Listener{{"IN", "PLAINTEXT", "[::1]:0", "", false}, {"C", "PLAINTEXT", "b:2", "", true}},
				Ignored:   []string{"log.preallocate", "zookeeper.connect"}}},
	} {
		t.Run(name, func(t *testing.T) {
			got, err := Resolve(Broker(), tc.given)
			if diff := cmp.Diff(tc.want, got, cmpopts.IgnoreFields(Node{}, "ToVoters", "Protocols")); err != nil || diff != "" {
				t.Errorf("error %v, node (-want +got):\n%s", err, diff)
			}
		})
	}
}

func TestRefusalsGiveTheFix(t *testing.T) {
	for lines, want := range map[string]string{
		"num.partition=3":                             `did you mean "num.partitions"`,
		"num.io.thread=3":                             `did you mean "num.io.threads"`,
		"metrics.web.config.file=web.yml":             `did you mean "web.config.file"`,
		"web.config=web.yml":                          `did you mean "web.config.file"`,
		"controller.quorum.bootstrap.servers=1@b:1":   "without the node id",
		"node.id=one":                                 "whole number",
		"node.id=1;broker.id=2":                       "remove broker.id",
		"log.dirs=":                                   "no directory",
		"log.dirs=/data # fast disk":                  "comment or quotes",
		"process.roles=controller":                    "process.roles=broker,controller",
		"controller.quorum.bootstrap.servers=b:9093":  "set controller.listener.names",
		"controller.quorum.voters=a:9093":             "not id@host:port",
		"controller.quorum.voters=1@a:9093":           "add CONTROLLER://a:9093 to listeners",
		"controller.quorum.voters=2@a:1,2@b:1":        "node 2 twice",
		"listeners=127.0.0.1:9092":                    "not NAME://host:port",
		"listener.name.a.plain.sasl.jaas.confg=x":     `did you mean "sasl.jaas.config"`,
		"ssl.made.up=x":                               "unknown setting",
		"sasl.enabled.mechanisms=NTLM":                "must be one of PLAIN",
		"principal.builder.class=com.example.Builder": "cannot load Java classes",
		"super.users=admin":                           "User:NAME",
		"listeners=INSIDE://:9092":                    "add INSIDE:PLAINTEXT",
		"advertised.listeners=PLAINTEXT://0.0.0.0:1":  "clients cannot connect",
		"advertised.listeners=OTHER://a:1":            "not in listeners",
		"inter.broker.listener.name=OTHER":            "not one of the listeners",
		"authorizer.class.name=com.example.Ranger":    "authorizer.class.name",
	} {
		if _, err := Resolve(Broker(), parse(t, lines)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: error = %v, want one with %q", lines, err, want)
		}
	}
}

func TestDefaultsPassTheirOwnChecks(t *testing.T) {
	broker := Broker()
	for _, s := range []*props.Schema{broker, Topic(), Group()} {
		for _, d := range s.Defs() {
			if err := s.Check(d.Name, d.Default); d.Default != "" && err != nil {
				t.Error(err)
			}
			for _, name := range d.Fallback {
				if _, ok := broker.Lookup(name); !ok {
					t.Errorf("%s falls back to %s, which is not defined", d.Name, name)
				}
			}
		}
	}
}

func TestRetentionFallsBackThroughItsUnits(t *testing.T) {
	for _, tc := range []struct {
		topic, broker string
		want          int64
	}{
		{"", "", 604_800_000},
		{"", "log.retention.hours=2", 7_200_000},
		{"", "log.retention.hours=-1", -1},
		{"", "log.retention.hours=2;log.retention.minutes=1", 60_000},
		{"", "log.retention.minutes=1;log.retention.ms=5", 5},
		{"retention.ms=7", "log.retention.ms=5", 7},
	} {
		if got := TopicValues(Topic(), parse(t, tc.topic), Broker().Values(parse(t, tc.broker))).Long("retention.ms"); got != tc.want {
			t.Errorf("%q over %q: retention.ms = %d, want %d", tc.topic, tc.broker, got, tc.want)
		}
	}
}

func TestGroupSettingsKeepToTheBrokersBounds(t *testing.T) {
	short := parse(t, "consumer.session.timeout.ms=6000")
	if err := CheckGroup(short, Broker().Values()); err == nil || !strings.Contains(err.Error(), "group.consumer.min.session.timeout.ms") {
		t.Errorf("error = %v, want the bound named", err)
	}
	if err := CheckGroup(short, Broker().Values(parse(t, "group.consumer.min.session.timeout.ms=1"))); err != nil {
		t.Error(err)
	}
}

func TestShareStart(t *testing.T) {
	now := time.UnixMilli(100_000_000)
	for value, want := range map[string]int64{"latest": -1, "Earliest": -2, "by_duration:P1DT1M0.5S": 13_539_500, "by_duration:P99999D": 0} {
		if got, err := ShareStart(value, now); err != nil || got != want {
			t.Errorf("%s = %d, %v, want %d", value, got, err, want)
		}
	}
	for _, value := range []string{"", "none", "by_duration:P", "by_duration:P1DT", "by_duration:1h"} {
		if _, err := ShareStart(value, now); err == nil {
			t.Errorf("%q was accepted", value)
		}
	}
}

func FuzzResolvedNodesCanServe(f *testing.F) {
	f.Add("listeners=A://:1,C://h:2\ncontroller.listener.names=C\n" +
		"listener.security.protocol.map=A:PLAINTEXT,C:PLAINTEXT\ncontroller.quorum.voters=1@h:2")
	schema := Broker()
	f.Fuzz(func(t *testing.T, file string) {
		given, err := props.Parse([]byte(file))
		if err != nil {
			return
		}
		if n, err := Resolve(schema, given); err == nil && (len(n.Dirs) == 0 || indexOf(n.Listeners, n.InterBroker) < 0) {
			t.Errorf("%q gave %+v", file, n)
		}
	})
}

// The interop tests show that Apache Kafka takes the same, with all its other defaults.
func TestLinesThatKafkaTakesAreTaken(t *testing.T) {
	for _, line := range []string{
		"logs.dir=/opt/bitnami/kafka/logs", "security.protocol=PLAINTEXT", "sasl.mechanism=PLAIN", "ssl.keystore.filename=broker.jks",
		"sasl.enabled.mechanisms=GSSAPI", "sasl.mechanism.inter.broker.protocol=GSSAPI", "sasl.mechanism.controller.protocol=GSSAPI",
		"sasl.oauthbearer.assertion.algorithm=RS256", "sasl.oauthbearer.assertion.claim.exp.seconds=300",
		"sasl.oauthbearer.assertion.claim.jti.include=false", "sasl.oauthbearer.assertion.claim.nbf.seconds=60", "fetch.min.bytes=1",
	} {
		if n, err := Resolve(Broker(), parse(t, line)); err != nil || n.Dirs[0] != "./kmirror-data" {
			t.Errorf("%s: %v, with the data in %v", line, err, n.Dirs)
		}
	}
}
