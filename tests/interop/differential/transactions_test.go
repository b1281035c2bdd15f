//go:build interop

package differential

import (
	"fmt"
	"strings"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/protocol/batch"
)

// A transactor has a transactional id, and a topic of the same name.
type transactor struct {
	*script
	id                                  string
	produceVersion, commitVersion, ends int16
}

func (x transactor) ask(name string, req kmsg.Request, ignore ...string) {
	x.t.Helper()
	x.script.ask(x.id+": "+name, req, ignore...)
}

func (x transactor) init(name string, claim batch.Producer) batch.Producer {
	defer x.describe("after " + name)
	return x.initProducer(x.id+": "+name, &x.id, 600_000, claim)
}

func (x transactor) add(name string, p batch.Producer, partitions ...int32) {
	x.ask(name, &kmsg.AddPartitionsToTxnRequest{Version: 3, TransactionalID: x.id, ProducerID: p.ID, ProducerEpoch: p.Epoch,
		Topics: []kmsg.AddPartitionsToTxnRequestTopic{{Topic: x.id, Partitions: partitions}}})
}

func (x transactor) write(name string, p batch.Producer, partition, sequence int32) {
	p.Sequence = sequence
	req := produce(x.produceVersion, x.id, partition, recordsFrom(p, "v"))
	req.TransactionID = &x.id
	x.ask(name, req, "LogStartOffset")
}

func (x transactor) commitOffset(name string, p batch.Producer) {
	partitions := []kmsg.TxnOffsetCommitRequestTopicPartition{{Offset: 7, LeaderEpoch: -1}}
	x.ask(name, &kmsg.TxnOffsetCommitRequest{
		Version:         x.commitVersion,
		TransactionalID: x.id,
		Group:           x.id,
		ProducerID:      p.ID,
		ProducerEpoch:   p.Epoch,
		Generation:      -1,
		Topics:          []kmsg.TxnOffsetCommitRequestTopic{{Topic: x.id, Partitions: partitions}},
	})
}

func (x transactor) end(name string, p batch.Producer, commit bool) {
	x.ask(name, &kmsg.EndTxnRequest{Version: x.ends, TransactionalID: x.id, ProducerID: p.ID, ProducerEpoch: p.Epoch, Commit: commit})
	x.describe("after " + name)
}

// describe first waits for any markers.
func (x transactor) describe(name string) {
	req := &kmsg.DescribeTransactionsRequest{TransactionalIDs: []string{x.id}}
	brokertest.Eventually(x.t, func() error {
		resp, err := x.exchange(req)
		if text := fmt.Sprint(resp); strings.Contains(text, "Prepare") {
			return fmt.Errorf("the markers are not written: %s", text)
		}
		return err
	})
	x.ask("describe "+name, req, "StartTimestamp", "Partitions") // Brokers differ in the size of __consumer_offsets.
}

// look asks what consumers see.
func (x transactor) look(name string) {
	read := fetch(12, x.id, 0, 0)
	end := listOffsets(7, x.id, 0, -1)
	read.IsolationLevel, end.IsolationLevel = 1, 1
	x.ask(name+": fetch", read)
	x.ask(name+": end", end)
	x.ask(name+": offsets", &kmsg.OffsetFetchRequest{
		Version:       7,
		Group:         x.id,
		RequireStable: true,
		Topics:        []kmsg.OffsetFetchRequestTopic{{Topic: x.id, Partitions: []int32{0}}},
	})
	x.ask(name+": producers", &kmsg.DescribeProducersRequest{
		Topics: []kmsg.DescribeProducersRequestTopic{{Topic: x.id, Partitions: []int32{0}}},
	}, "LastTimestamp")
}

func inEpoch(p batch.Producer, epoch int16) batch.Producer {
	p.Epoch = epoch
	return p
}

func stranger() batch.Producer { return batch.Producer{ID: 987654, Transactional: true} }

func (s *script) olderTransactions() {
	x := transactor{s, "x1", 11, 4, 4}
	s.initProducer("init with an empty id", new(""), 1000, batch.NoProducer())
	s.initProducer("init with no timeout", &x.id, 0, batch.NoProducer())
	s.initProducer("init with too long a timeout", &x.id, 1<<30, batch.NoProducer())
	s.initProducer("init with half a claim", &x.id, 1000, batch.Producer{ID: 5, Epoch: -1})
	x.end("end before init", stranger(), true)
	p := x.init("init", batch.NoProducer())
	x.end("commit nothing", p, true)
	x.end("abort nothing", p, false)
	x.write("write before adding", p, 0, 0)
	x.commitOffset("commit an offset before adding", p)
	x.add("add as a stranger", stranger(), 0)
	x.add("add in a future epoch", inEpoch(p, 5), 0)
	x.add("add an unknown partition", p, 0, 9)
	x.add("add", p, 0)
	x.write("write", p, 0, 0)
	x.write("write elsewhere", p, 1, 0)
	x.write("write as a stranger", stranger(), 0, 0)
	x.ask("write without the id", produce(11, x.id, 0, recordsFrom(p, "v")), "LogStartOffset")
	x.ask("write outside the transaction", produce(11, x.id, 0, recordsFrom(batch.Producer{ID: p.ID, Sequence: 1}, "v")), "LogStartOffset")
	x.ask("add offsets", &kmsg.AddOffsetsToTxnRequest{Version: 4, TransactionalID: x.id, ProducerID: p.ID, Group: x.id})
	x.commitOffset("commit an offset", p)
	x.look("while open")
	x.ask("list", &kmsg.ListTransactionsRequest{Version: 2, StateFilters: []string{"Ongoing", "Sleeping"}, DurationFilterMillis: -1})
	x.ask("list by a bad pattern", &kmsg.ListTransactionsRequest{Version: 2, TransactionalIDPattern: new("("), DurationFilterMillis: -1})
	x.end("commit", p, true)
	x.end("commit again", p, true)
	x.end("abort what was committed", p, false)
	x.add("add again", p, 0)
	x.write("write again", p, 0, 1)
	heir := x.init("init while open", batch.NoProducer())
	x.write("write when fenced", p, 0, 2)
	x.add("add when fenced", p, 0)
	x.end("commit when fenced", p, true)
	x.init("init when fenced", p)
	x.init("raise the epoch", heir)
	x.init("retry raising it", heir)
	x.look("in the end")
}

func (s *script) newerTransactions() {
	x := transactor{s, "x2", 12, 5, 5}
	p := x.init("init", batch.NoProducer())
	x.end("commit nothing", p, true)
	x.end("abort nothing", p, false)
	x.end("retry that", p, false)
	old, p := p, inEpoch(p, 1)
	x.write("write in the old epoch", old, 0, 0)
	x.write("write as a stranger", stranger(), 0, 0)
	x.write("write from the middle", p, 0, 3)
	x.write("write", p, 0, 0)
	x.commitOffset("commit an offset in the old epoch", old)
	x.commitOffset("commit an offset", p)
	x.look("while open")
	x.end("commit in the old epoch", old, true)
	x.end("commit", p, true)
	x.end("commit again", p, true)
	x.end("abort what was committed", p, false)
	x.write("write late", p, 0, 1)
	p = inEpoch(p, 2)
	x.end("commit nothing again", p, true)
	x.write("write again", p, 0, 0)
	x.end("abort", p, false)
	x.end("commit what was aborted", p, true)
	x.write("write once more", inEpoch(p, 3), 0, 0)
	x.init("init while open", batch.NoProducer())
	x.end("abort when fenced", inEpoch(p, 3), false)
	x.look("in the end")
}
