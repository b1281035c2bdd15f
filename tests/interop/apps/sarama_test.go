//go:build interop

package apps

import (
	"context"
	"slices"
	"testing"

	"github.com/IBM/sarama"

	"github.com/kmirror/kmirror/broker/brokertest"
)

func saramaConfig(version sarama.KafkaVersion) *sarama.Config {
	cfg := sarama.NewConfig()
	cfg.Version = version
	cfg.Net.MaxOpenRequests = 1
	cfg.Producer.Return.Successes = true
	cfg.Producer.Idempotent = true
	cfg.Producer.RequiredAcks = sarama.WaitForAll
	cfg.Consumer.Offsets.Initial = sarama.OffsetOldest
	cfg.Consumer.IsolationLevel = sarama.ReadCommitted
	return cfg
}

// A collector is a group member that stops after a number of records.
type collector struct {
	values []string
	want   int
	stop   context.CancelFunc
}

func (*collector) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (*collector) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (c *collector) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for m := range claim.Messages() {
		session.MarkMessage(m, "")
		if c.values = append(c.values, string(m.Value)); len(c.values) == c.want {
			session.Commit()
			c.stop()
		}
	}
	return nil
}

func TestSarama(t *testing.T) {
	for _, version := range []sarama.KafkaVersion{sarama.V2_1_0_0, sarama.MaxVersion} {
		t.Run(version.String(), func(t *testing.T) {
			s := newSite(t)
			admin, err := sarama.NewClusterAdmin(s.Addrs(), saramaConfig(version))
			s.must(err)
			defer admin.Close()
			s.must(admin.CreateTopic("t", &sarama.TopicDetail{
				NumPartitions:     1,
				ReplicationFactor: 3,
				ConfigEntries:     map[string]*string{"retention.ms": new("7200000")},
			}, false))
			s.saramaProduce(version)

			ctx, stop := context.WithCancel(s.ctx)
			defer stop()
			group, err := sarama.NewConsumerGroup(s.Addrs(), "g", saramaConfig(version))
			s.must(err)
			member := &collector{want: len(codecs()), stop: stop}
			for ctx.Err() == nil {
				s.must(group.Consume(ctx, []string{"t"}, member))
			}
			s.must(group.Close())
			if !slices.Equal(member.values, codecs()) {
				t.Errorf("consumed %v, want %v", member.values, codecs())
			}

			offsets, err := admin.ListConsumerGroupOffsets("g", map[string][]int32{"t": {0}})
			s.must(err)
			topics, err := admin.ListTopics()
			s.must(err)
			// Each round has two records and two markers, and the last marker is not consumed.
			if at := offsets.GetBlock("t", 0).Offset; at < int64(4*len(codecs())-1) || *topics["t"].ConfigEntries["retention.ms"] != "7200000" {
				t.Errorf("the group is at %d, and the topic is %+v", at, topics["t"])
			}
			s.must(admin.DeleteConsumerGroup("g"))
			s.must(admin.DeleteTopic("t"))
		})
	}
}

// saramaProduce aborts one transaction and commits another with each codec.
func (s *site) saramaProduce(version sarama.KafkaVersion) {
	for number, codec := range codecs() {
		cfg := saramaConfig(version)
		cfg.Producer.Compression = sarama.CompressionCodec(number)
		cfg.Producer.Transaction.ID = "x"
		var producer sarama.SyncProducer
		brokertest.Eventually(s.t, func() (err error) {
			producer, err = sarama.NewSyncProducer(s.Addrs(), cfg)
			return err
		})
		send := func(value string, end func() error) {
			s.must(producer.BeginTxn())
			_, _, err := producer.SendMessage(&sarama.ProducerMessage{Topic: "t", Value: sarama.StringEncoder(value)})
			s.must(err)
			s.must(end())
		}
		send("aborted", producer.AbortTxn)
		send(codec, producer.CommitTxn)
		s.must(producer.Close())
	}
}
