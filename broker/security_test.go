package broker_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/internal/securitytest"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/security"
)

// A fort is a cluster that enforces ACLs, and whose nodes talk over the SASL_SSL listener SECURE. It has the users admin, who
// is a super user, alice and bob. The fixture's own client is a super user too.
type fort struct {
	*fixture
	ca    *securitytest.Identity
	addrs map[int32]string // Of SECURE.
	log   *logBuffer
}

func startFort(t *testing.T, brokers int, more map[string]string) *fort {
	t.Helper()
	f := &fort{ca: securitytest.NewAuthority(t), addrs: map[int32]string{}, log: &logBuffer{}}
	id := f.ca.Issue("broker")
	settings := map[string]string{
		"listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,SECURE:SASL_SSL,CONTROLLER:SASL_SSL", "inter.broker.listener.name": "SECURE",
		"ssl.keystore.key": id.KeyPEM(), "ssl.keystore.certificate.chain": id.CertificatePEM(),
		"ssl.truststore.certificates": f.ca.CertificatePEM(),
		"sasl.enabled.mechanisms":     "SCRAM-SHA-512,PLAIN", "connection.failed.authentication.delay.ms": "0",
		"listener.name.controller.sasl.enabled.mechanisms": "SCRAM-SHA-256",
		"sasl.jaas.config": securitytest.Login("Scram", "username=admin password=s3cret"),
		"listener.name.secure.plain.sasl.jaas.config": securitytest.Login("Plain", "user_alice=s3cret user_bob=s3cret"),
		"authorizer.class.name":                       "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
		"super.users":                                 "User:admin; User:ANONYMOUS",
	}
	maps.Copy(settings, more)
	f.fixture = start(t, brokertest.Options{
		Brokers: brokers, Settings: settings, Logger: slog.New(slog.NewTextHandler(io.MultiWriter(f.log, t.Output()), nil)),
		Configure: func(id int32, cfg *broker.Config) {
			socket, err := net.Listen("tcp", "127.0.0.1:0")
			if err != nil {
				t.Fatal(err)
			}
			f.addrs[id] = socket.Addr().String()
			cfg.Listeners["SECURE"] = socket
			cfg.Settings["listeners"] += ",SECURE://" + f.addrs[id]
		},
	})
	return f
}

// as returns a client's protection. With no mechanism it has only TLS.
func (f *fort) as(mechanism, user, password string) *security.Client {
	f.t.Helper()
	settings := map[string]string{"security.protocol": "SSL", "ssl.truststore.certificates": f.ca.CertificatePEM()}
	if mechanism != "" {
		maps.Copy(settings, map[string]string{
			"security.protocol": "SASL_SSL", "sasl.mechanism": mechanism, "sasl.username": user, "sasl.password": password,
		})
	}
	c, err := security.NewClient(settings, nil)
	f.must(err)
	return c
}

func (f *fort) connect(id int32, c *security.Client) (*protocol.Conn, error) {
	conn, err := protocol.Dial(f.ctx, f.addrs[id], c.Protect(protocol.ConnOptions{}))
	if err == nil {
		f.t.Cleanup(func() { _ = conn.Close() })
	}
	return conn, err
}

func (f *fort) kafka(c *security.Client, opts ...kgo.Opt) *kgo.Client {
	return f.Client(f.t, append(opts, kgo.SeedBrokers(f.addrs[1]), kgo.Dialer(c.Dialer(nil)), kgo.SASL(c.Mechanisms()...))...)
}

// acl makes an ACL on a topic, which is a prefix if it ends in a dot.
func (f *fort) acl(permission kmsg.ACLPermissionType, user, host string, op kmsg.ACLOperation, topic string) {
	f.t.Helper()
	c := kmsg.CreateACLsRequestCreation{
		ResourceType: kmsg.ACLResourceTypeTopic, ResourceName: topic, ResourcePatternType: kmsg.ACLResourcePatternTypeLiteral,
		Principal: "User:" + user, Host: host, Operation: op, PermissionType: permission,
	}
	if strings.HasSuffix(topic, ".") {
		c.ResourcePatternType = kmsg.ACLResourcePatternTypePrefixed
	}
	wantCode(f.t, "create an ACL", ask[*kmsg.CreateACLsResponse](f.fixture, 1, &kmsg.CreateACLsRequest{
		Creations: []kmsg.CreateACLsRequestCreation{c},
	}).Results[0].ErrorCode, nil)
}

func TestThreeNodesReplicateAndElectOverTLSAndSASL(t *testing.T) {
	f := startFort(t, 3, map[string]string{"connections.max.reauth.ms": "2000"})
	f.create("t", [][]int32{{2, 1, 3}})
	producer := f.kafka(f.as("SCRAM-SHA-512", "admin", "s3cret"), kgo.DefaultProduceTopic("t"), kgo.UnknownTopicRetries(-1))
	f.must(producer.ProduceSync(f.ctx, kgo.StringRecord("0")).FirstErr())
	f.awaitSameBytes("t", 1, 2, 3)
	f.must(f.Kill(2))
	f.awaitPartition(1, "t", 1, 1, 3)
	f.produce("t", "1")
	joined, err := f.Add() // No voter, so its metadata comes through SECURE.
	f.must(err)
	f.create("u", [][]int32{{joined, 1}})
	f.wantValues("t", numbers(0, 2))
}

func TestACLsDecideAsInKafka(t *testing.T) {
	f := startFort(t, 1, nil)
	const allow, deny, write = kmsg.ACLPermissionTypeAllow, kmsg.ACLPermissionTypeDeny, kmsg.ACLOperationWrite
	for _, topic := range []string{"a.1", "a.2", "ab", "far"} {
		f.create(topic, [][]int32{{1}})
	}
	alice, err := f.connect(1, f.as("PLAIN", "alice", "s3cret"))
	f.must(err)
	wantID := func(what string, want *kerr.Error) {
		resp, err := alice.Request(f.ctx, kmsg.NewPtrInitProducerIDRequest())
		f.must(err)
		wantCode(t, what, resp.(*kmsg.InitProducerIDResponse).ErrorCode, want)
	}
	f.acl(allow, "alice", "*", write, "a.2")
	f.acl(deny, "*", "*", kmsg.ACLOperationAll, "a.2")
	f.acl(allow, "alice", "192.0.2.1", write, "*")
	wantID("a producer id with nothing to write to", kerr.ClusterAuthorizationFailed)
	f.acl(allow, "alice", "::ffff:127.0.0.1", write, "a.")
	wantID("a producer id", nil)
	for topic, want := range map[string]error{
		"a.1": nil, "a.2": kerr.TopicAuthorizationFailed, "ab": kerr.TopicAuthorizationFailed, "far": kerr.TopicAuthorizationFailed,
	} {
		if err := f.kafka(f.as("PLAIN", "alice", "s3cret")).ProduceSync(f.ctx, &kgo.Record{Topic: topic}).FirstErr(); !errors.Is(err, want) {
			t.Errorf("writing to %s: %v, want %v", topic, err, want)
		}
	}
	fetches := f.kafka(f.as("PLAIN", "alice", "s3cret"), kgo.ConsumeTopics("a.1")).PollFetches(f.ctx)
	if !errors.Is(fetches.Err(), kerr.TopicAuthorizationFailed) {
		t.Errorf("reading with only WRITE: %v", fetches.Err())
	}
}

func TestAResourceWithoutACLsCanBeOpenToAll(t *testing.T) {
	f := startFort(t, 1, map[string]string{"allow.everyone.if.no.acl.found": "true"})
	f.create("open", [][]int32{{1}})
	f.create("taken", [][]int32{{1}})
	f.acl(kmsg.ACLPermissionTypeAllow, "alice", "*", kmsg.ACLOperationRead, "taken")
	if topics, err := kadm.NewClient(f.kafka(f.as("PLAIN", "bob", "s3cret"))).ListTopics(f.ctx); err != nil ||
		len(topics) != 1 || !topics.Has("open") {
		t.Errorf("bob sees %v, %v; want only open", topics.Names(), err)
	}
	bob, err := f.connect(1, f.as("PLAIN", "bob", "s3cret"))
	f.must(err)
	id := ask[*kmsg.MetadataResponse](f.fixture, 1, &kmsg.MetadataRequest{
		Topics: []kmsg.MetadataRequestTopic{{Topic: new("taken")}},
	}).Topics[0].TopicID
	resp, err := bob.Request(f.ctx, &kmsg.ShareFetchRequest{GroupID: new("g"), MemberID: new("m"),
		Topics: []kmsg.ShareFetchRequestTopic{{TopicID: id, Partitions: []kmsg.ShareFetchRequestTopicPartition{{}}}}})
	f.must(err)
	p := resp.(*kmsg.ShareFetchResponse).Topics[0].Partitions[0]
	if err := protocol.ErrorFor(p.ErrorCode, p.ErrorMessage); !errors.Is(err, kerr.TopicAuthorizationFailed) ||
		strings.Contains(err.Error(), "taken") {
		t.Errorf("a share fetch by id: %v; want a refusal that does not name the topic", err)
	}
}

func TestSCRAMUsersAreManagedOverTheWire(t *testing.T) {
	f := startFort(t, 1, nil)
	admin := kadm.NewClient(f.kafka(f.as("SCRAM-SHA-512", "admin", "s3cret"))) // The first user comes from the broker's file.
	alter := func(deletions []kadm.DeleteSCRAM, upserts ...kadm.UpsertSCRAM) error {
		altered, err := admin.AlterUserSCRAMs(f.ctx, deletions, upserts)
		return errors.Join(err, altered.Error())
	}
	weak := ask[*kmsg.AlterUserSCRAMCredentialsResponse](f.fixture, 1, &kmsg.AlterUserSCRAMCredentialsRequest{
		Upsertions: []kmsg.AlterUserSCRAMCredentialsRequestUpsertion{{Name: "weak", Mechanism: 1, Iterations: 1, SaltedPassword: []byte("p")}}})
	wantCode(t, "one iteration", weak.Results[0].ErrorCode, kerr.UnacceptableCredential)
	f.must(errors.Join(alter(nil, kadm.UpsertSCRAM{User: "carol", Mechanism: kadm.ScramSha512, Iterations: 4096, Password: "p"}),
		f.Stop(1), f.Restart(1)))
	_, err := f.connect(1, f.as("SCRAM-SHA-512", "carol", "p"))
	f.must(err)
	admin = kadm.NewClient(f.kafka(f.as("SCRAM-SHA-512", "admin", "s3cret")))
	if users, err := admin.DescribeUserSCRAMs(f.ctx); err != nil || len(users) != 1 ||
		fmt.Sprint(users["carol"].CredInfos) != "[SCRAM-SHA-512=iterations=4096]" {
		t.Errorf("users = %v, %v", users, err)
	}
	f.must(alter([]kadm.DeleteSCRAM{{User: "carol", Mechanism: kadm.ScramSha512}}))
	if _, err := f.connect(1, f.as("SCRAM-SHA-512", "carol", "p")); !errors.Is(err, kerr.SaslAuthenticationFailed) {
		t.Errorf("a deleted user: %v", err)
	}
}

func TestASessionEndsUnlessItsClientAuthenticatesAgain(t *testing.T) {
	f := startFort(t, 1, map[string]string{"connections.max.reauth.ms": "3000"})
	renewing, err := f.connect(1, f.as("PLAIN", "alice", "s3cret"))
	f.must(err)
	negligent, err := f.connect(1, f.as("PLAIN", "alice", "s3cret"))
	f.must(err)
	negligent.HandshakeAgainAt(time.Time{})
	brokertest.Eventually(t, func() error {
		if _, err := negligent.Request(f.ctx, kmsg.NewPtrDescribeClusterRequest()); err == nil {
			return errors.New("the session goes on")
		}
		return nil
	})
	f.log.await(t, "the session of User:alice has expired")
	_, err = renewing.Request(f.ctx, kmsg.NewPtrDescribeClusterRequest()) // Its first session is the older.
	f.must(err)
	if err := f.as("PLAIN", "bob", "s3cret").Protect(protocol.ConnOptions{}).Handshake(f.ctx, renewing); !errors.Is(err,
		kerr.SaslAuthenticationFailed) {
		t.Errorf("becoming another user: %v", err)
	}
}

func TestTheOldestSASLHandshakeIsFollowedByBareFrames(t *testing.T) {
	f := startFort(t, 1, nil)
	conn, err := f.connect(1, f.as("", "", ""))
	f.must(err)
	_, err = conn.Exchange(f.ctx, &kmsg.SASLHandshakeRequest{Mechanism: "PLAIN"})
	f.must(err)
	const message = "\x00alice\x00s3cret"
	_, err = conn.Stream().Write(append(binary.BigEndian.AppendUint32(nil, uint32(len(message))), message...))
	f.must(err)
	_, err = protocol.ReadFrameSize(conn.Stream(), 0)
	f.must(err)
	_, err = conn.Request(f.ctx, kmsg.NewPtrDescribeClusterRequest())
	f.must(err)
}

func TestStrangersGetLittleTimeAndMemory(t *testing.T) {
	f := startFort(t, 1, map[string]string{"connections.max.handshake.ms": "3000", "sasl.server.max.receive.size": "1000"})
	brokertest.Eventually(t, func() error {
		conn, err := f.connect(1, f.as("", "", ""))
		if err != nil {
			return err
		}
		if _, err := conn.Request(f.ctx, &kmsg.SASLHandshakeRequest{Mechanism: strings.Repeat("x", 1000)}); err == nil {
			t.Error("a large request was answered")
		}
		return nil
	})
	f.log.await(t, "outside the limit of 1000 bytes")
	silent, err := net.Dial("tcp", f.addrs[1])
	f.must(err)
	defer silent.Close()
	brokertest.Eventually(t, func() error {
		_, err := f.connect(1, f.as("", "", ""))
		return err
	})
	f.log.await(t, "did not authenticate within connections.max.handshake.ms")
	f.log.await(t, "TLS handshake failed")
}

func TestConnectionsFromOneAddressAreLimited(t *testing.T) {
	f := start(t, brokertest.Options{
		Settings: map[string]string{"max.connections.per.ip": "1", "max.connections.per.ip.overrides": "127.0.0.1:2"},
	})
	first := f.dial(1)
	_ = f.dial(1)
	if _, err := f.Request(f.ctx, 1, kmsg.NewPtrDescribeClusterRequest()); err == nil {
		t.Error("a third connection was served")
	}
	f.must(first.Close())
	brokertest.Eventually(t, func() error {
		_, err := f.Request(f.ctx, 1, kmsg.NewPtrDescribeClusterRequest())
		return err
	})
}

func TestABatchThatExpandsTooFarIsRefused(t *testing.T) {
	f := start(t, brokertest.Options{})
	f.create("t", [][]int32{{1}}, "max.decompressed.message.bytes=10000")
	if err := f.client.ProduceSync(f.ctx, &kgo.Record{Topic: "t", Value: make([]byte, 20_000)}).FirstErr(); !errors.Is(err,
		kerr.MessageTooLarge) {
		t.Errorf("error = %v", err)
	}
}
