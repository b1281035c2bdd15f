package main

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"math/big"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kmirror/kmirror/internal/apache"
	"github.com/kmirror/kmirror/internal/loopback"
	"github.com/kmirror/kmirror/protocol"
)

// A source is the cluster that is copied: Apache Kafka at its defaults, or kfake.
type source struct {
	addr   string
	client *kgo.Client
	loaded map[string]*backlog // The topics that have been filled, by name.
	close  func()

	// These are set for Apache Kafka.
	kafka             *apache.Broker
	clusterID, voters string
	tlsAddr, certPEM  string
}

// serverJVM has the options that Kafka's own start scripts use.
func serverJVM(prefix ...string) apache.Java {
	return apache.Java{
		Options: []string{"-Xmx1G", "-Xms1G", "-XX:+UseG1GC", "-XX:MaxGCPauseMillis=20", "-XX:MaxInlineLevel=15"},
		Prefix:  prefix,
	}
}

func newClient(addr string, opts ...kgo.Opt) *kgo.Client {
	client, err := kgo.NewClient(append([]kgo.Opt{
		kgo.SeedBrokers(addr),
		kgo.MetadataMinAge(50 * time.Millisecond),
		kgo.ProducerLinger(0),
		kgo.DisableClientMetrics(),
		kgo.UnknownTopicRetries(-1),
	}, opts...)...)
	if err != nil {
		panic(err) // The options are all ours.
	}
	return client
}

func (b *bench) needSource() (err error) {
	if b.source != nil {
		return nil
	}
	s := &source{loaded: map[string]*backlog{}}
	if b.kfake {
		fake, err := kfake.NewCluster(kfake.NumBrokers(1))
		if err != nil {
			return err
		}
		s.addr = fake.ListenAddrs()[0]
		s.close = fake.Close
	} else if err := b.startKafkaSource(s); err != nil {
		return err
	}
	s.client = newClient(s.addr)
	b.source = s
	return nil
}

func (b *bench) startKafkaSource(s *source) error {
	b.say("starting Apache Kafka %s as the source", apache.Latest)
	addrs, err := loopback.FreeAddrs(3)
	var keyPEM string
	if err == nil {
		s.certPEM, keyPEM, err = selfSigned()
	}
	if err != nil {
		return err
	}
	s.addr = addrs[0]
	if b.inside != "" {
		s.addr = sourceIP + ":9092"
	}
	s.tlsAddr = addrs[1]
	s.voters = "1@" + addrs[2]
	s.clusterID = protocol.NewUUID().String()
	dir, remove := b.scratch("source")
	settings := map[string]string{
		"listeners":                      fmt.Sprintf("PLAINTEXT://%s,SSL://%s,CONTROLLER://%s", s.addr, s.tlsAddr, addrs[2]),
		"controller.quorum.voters":       s.voters,
		"ssl.keystore.type":              "PEM",
		"ssl.keystore.key":               keyPEM,
		"ssl.keystore.certificate.chain": s.certPEM,
		"log.segment.delete.delay.ms":    "0",
	}
	s.kafka, err = apache.Start(b.ctx, apache.Options{Java: serverJVM(), Dir: dir, Addr: s.addr, ClusterID: s.clusterID, Settings: settings})
	if err == nil {
		s.close = func() {
			s.kafka.Close()
			remove()
		}
	}
	return err
}

// warm reads a topic's segments into the page cache, so that no contender pays for the source's disk.
func (s *source) warm(topic string) {
	if s.kafka == nil {
		return
	}
	names, _ := filepath.Glob(filepath.Join(s.kafka.DataDir, topic+"-*", "*.log"))
	for _, name := range names {
		if f, err := os.Open(name); err == nil {
			_, _ = io.Copy(io.Discard, f)
			_ = f.Close()
		}
	}
}

func (b *bench) closeSource() {
	if b.source != nil {
		b.source.client.Close()
		b.source.close()
		b.source = nil
	}
}

func selfSigned() (certPEM, keyPEM string, err error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return "", "", err
	}
	template := &x509.Certificate{
		SerialNumber: big.NewInt(1),
		NotAfter:     time.Now().Add(24 * time.Hour),
		IPAddresses:  []net.IP{net.IPv4(127, 0, 0, 1)},
	}
	template.Subject.CommonName = "bench"
	cert, certErr := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	der, keyErr := x509.MarshalPKCS8PrivateKey(key)
	certPEM = string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}))
	keyPEM = string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}))
	return certPEM, keyPEM, errors.Join(certErr, keyErr)
}

// createTopic returns once the topic has leaders.
func (b *bench) createTopic(client *kgo.Client, topic string, partitions int, configs map[string]*string) error {
	if _, err := kadm.NewClient(client).CreateTopic(b.ctx, int32(partitions), 1, configs, topic); err != nil {
		return fmt.Errorf("create topic %s: %w", topic, err)
	}
	return b.await(50*time.Millisecond, func() error {
		_, err := records(b.ctx, client, topic)
		return err
	})
}

// records is the sum of a topic's end offsets.
func records(ctx context.Context, client *kgo.Client, topic string) (sum int64, err error) {
	ends, err := kadm.NewClient(client).ListEndOffsets(ctx, topic)
	ends.Each(func(o kadm.ListedOffset) { sum += max(0, o.Offset) })
	return sum, errors.Join(err, ends.Error())
}
