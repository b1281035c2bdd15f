package remote

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"

	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
	"github.com/kmirror/kmirror/protocol/security"
)

func ok(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// startSource starts a cluster of one broker, with one partition of "t", and returns how to reach it.
func startSource(t *testing.T, opts ...kfake.Opt) (*kfake.Cluster, Config) {
	t.Parallel()
	source, err := kfake.NewCluster(append([]kfake.Opt{kfake.NumBrokers(1), kfake.ClusterID("source"), kfake.SeedTopics(1, "t")}, opts...)...)
	ok(t, err)
	t.Cleanup(source.Close)
	return source, Config{
		Bootstrap:      strings.Join(source.ListenAddrs(), ","),
		ClusterID:      "source",
		ClientID:       "test",
		RequestTimeout: time.Minute,
		ConnectTimeout: time.Minute,
	}
}

func open(t *testing.T, cfg Config) *Client {
	client := New(cfg, new(net.Dialer).DialContext)
	t.Cleanup(client.Close)
	return client
}

func application(t *testing.T, source *kfake.Cluster) *kgo.Client {
	client, err := kgo.NewClient(kgo.SeedBrokers(source.ListenAddrs()...), kgo.DefaultProduceTopic("t"))
	ok(t, err)
	t.Cleanup(client.Close)
	return client
}

func TestPartitionIsLocatedAndReadOnOldAndNewSources(t *testing.T) {
	for name, versions := range map[string]*kversion.Versions{"2.1": kversion.V2_1_0(), "newest": kversion.Stable()} {
		t.Run(name, func(t *testing.T) {
			source, cfg := startSource(t, kfake.MaxVersions(versions))
			app := application(t, source)
			for _, value := range []string{"a", "b", "c"} {
				ok(t, app.ProduceSync(t.Context(), kgo.StringRecord(value)).FirstErr())
			}
			_, err := kadm.NewClient(app).DeleteRecords(t.Context(), kadm.Offsets{"t": {0: {Topic: "t", At: 1}}})
			ok(t, err)
			client := open(t, cfg)
			leader, offsets, err := client.Locate(t.Context(), "t", source.TopicInfo("t").TopicID, 0)
			ok(t, err)
			if want := (Offsets{Start: 1, HighWatermark: 3, End: 3}); offsets != want {
				t.Errorf("got %+v, want %+v", offsets, want)
			}
			batches, err := client.Log(leader, offsets).Read(t.Context(), 2, 1)
			if err != nil || batch.Batch(batches).BaseOffset() != 2 {
				t.Errorf("got %x, %v", batches, err)
			}
		})
	}
}

func TestMissingOrRecreatedTopicIsNotListedAndIsNeverCreatedByAsking(t *testing.T) {
	source, cfg := startSource(t, kfake.AllowAutoTopicCreation())
	client := open(t, cfg)
	for _, name := range []string{"t", "missing"} {
		if _, _, err := client.Locate(t.Context(), name, protocol.UUID{1}, 0); !errors.Is(err, ErrNotListed) {
			t.Errorf("%s: got %v", name, err)
		}
	}
	if source.TopicInfo("missing") != nil {
		t.Error("asking has created the topic")
	}
}

func TestOneBrokersDenialDoesNotMakeATopicUnknown(t *testing.T) {
	source, cfg := startSource(t, kfake.NumBrokers(2))
	client := open(t, cfg)
	listing, err := client.List(t.Context(), nil)
	ok(t, err)
	source.ControlKey(kmsg.Metadata.Int16(), func(r kmsg.Request) (kmsg.Response, error, bool) {
		req := r.(*kmsg.MetadataRequest)
		if source.CurrentNode() == 0 && len(req.Topics) > 0 {
			source.KeepControl()
			resp := req.ResponseKind().(*kmsg.MetadataResponse)
			resp.ClusterID = new("source")
			for id, address := range listing.Brokers {
				at := netip.MustParseAddrPort(address)
				resp.Brokers = append(resp.Brokers, kmsg.MetadataResponseBroker{NodeID: id, Host: at.Addr().String(), Port: int32(at.Port())})
			}
			for _, topic := range req.Topics {
				resp.Topics = append(resp.Topics, kmsg.MetadataResponseTopic{Topic: topic.Topic, ErrorCode: kerr.UnknownTopicOrPartition.Code})
			}
			return resp, nil, true
		}
		return nil, nil, false
	})
	known, err := client.AnyBrokerKnows(t.Context(), listing.Brokers, map[string]protocol.UUID{"t": listing.Topics["t"].ID, "missing": {}})
	if err != nil || !known["t"] || known["missing"] {
		t.Errorf("got %v, %v", known, err)
	}
}

func TestAnotherClusterGivesNeitherMetadataNorConnections(t *testing.T) {
	_, cfg := startSource(t)
	cfg.ClusterID = "pinned"
	client := open(t, cfg)
	_, listErr := client.List(t.Context(), nil)
	_, dialErr := client.Dial(t.Context(), cfg.Bootstrap)
	if !errors.Is(listErr, ErrOtherCluster) || !errors.Is(dialErr, ErrOtherCluster) {
		t.Errorf("got %v and %v", listErr, dialErr)
	}
}

func TestSourceThatDoesNotMirrorIsSentNoMirrorRPC(t *testing.T) {
	_, cfg := startSource(t)
	found, err := Probe(t.Context(), cfg, new(net.Dialer).DialContext)
	ok(t, err)
	if diff := cmp.Diff(Probed{ClusterID: "source", Brokers: []string{cfg.Bootstrap}}, found); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
	last, err := open(t, cfg).LastMirrored(t.Context(), "us", "t")
	if err != nil || len(last.Partitions) > 0 {
		t.Errorf("got %+v, %v", last, err)
	}
}

func TestOnlyWantedGroupsAreRead(t *testing.T) {
	source, cfg := startSource(t)
	adm := kadm.NewClient(application(t, source))
	for _, group := range []string{"wanted", "other"} {
		ok(t, adm.CommitAllOffsets(t.Context(), group, kadm.Offsets{"t": {0: {Topic: "t", At: 5, Metadata: "note"}}}))
	}
	commits, err := open(t, cfg).Commits(t.Context(), CommitsQuery{}, func(group string) bool { return group == "wanted" })
	ok(t, err)
	if diff := cmp.Diff([]Commit{{Group: "wanted", Topic: "t", Offset: 5, Metadata: "note"}}, commits); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func TestUnusableSettingsFailEveryCallWithTheirReason(t *testing.T) {
	_, good := startSource(t)
	for reason, spoil := range map[string]func(*Config){
		"allow no client":   func(c *Config) { c.ClientID = strings.Repeat("x", 300) },
		"cannot decrypt":    func(c *Config) { c.Refusal = "cannot decrypt" },
		"security.protocol": func(c *Config) { c.Security = SecurityOf(map[string]string{"security.protocol": "NONSENSE"}) },
	} {
		cfg := good
		spoil(&cfg)
		client := open(t, cfg)
		_, listErr := client.List(t.Context(), nil)
		_, dialErr := client.Dial(t.Context(), cfg.Bootstrap)
		for _, err := range []error{listErr, dialErr} {
			if err == nil || !strings.Contains(err.Error(), reason) {
				t.Errorf("got %v, want an error with %q", err, reason)
			}
		}
	}
}

func TestConfigPrintsNoSecret(t *testing.T) {
	cfg := Config{Security: SecurityOf(map[string]string{"ssl.key.password": "s3cret"})}
	if !strings.Contains(string(cfg.Security), "s3cret") || strings.Contains(fmt.Sprintf("%v %+v %#v", cfg, cfg, cfg), "s3cret") {
		t.Error("the secret is not held, or is printed")
	}
}

func TestErrorsGetTheirKindOfCause(t *testing.T) {
	for want, err := range map[string]error{
		mirrormsg.CauseLocalError:     kerr.NotCoordinator,
		mirrormsg.CauseSourceError:    Blame(kerr.NotCoordinator),
		mirrormsg.CauseOtherCluster:   Blame(ErrOtherCluster),
		mirrormsg.CauseCorrupt:        Blame(batch.ErrCorrupt),
		mirrormsg.CauseAuthentication: Blame(security.ErrSASL),
		mirrormsg.CauseDenied:         Blame(kerr.TopicAuthorizationFailed),
		mirrormsg.CauseUnreachable:    Blame(net.ErrClosed),
	} {
		if got, _ := Diagnose(fmt.Errorf("a step: %w", err)); got != want {
			t.Errorf("%v is of the kind %s, want %s", err, got, want)
		}
	}
}

func TestAConnectionThatTheSourceHasClosedIsDialledAgain(t *testing.T) {
	source, cfg := startSource(t)
	client := open(t, cfg)
	leader, _, err := client.Locate(t.Context(), "t", protocol.UUID{}, 0)
	ok(t, err)
	source.ControlKey(kmsg.ListOffsets.Int16(), func(kmsg.Request) (kmsg.Response, error, bool) {
		return nil, errors.New("restarting"), true
	})
	_, err = client.Offsets(t.Context(), leader)
	ok(t, err)
}
