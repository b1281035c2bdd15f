package controller

// This file makes a change take effect once, however often it is sent.
//
// A broker has one batch of changes under way at a time, and repeats in each attempt those that it still waits for.
// The log entry that holds their records also holds a receipt for them, from which any later controller answers a
// repeat. A receipt is a metadata.Entry, which a node of any version stores without reading it.

import (
	"cmp"
	"encoding/json"
	"slices"
	"strconv"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

// receiptSpace holds the latest receipt of each broker, under its id.
const receiptSpace = "receipts"

// An Attempt names one sending of a batch. The zero Attempt is from a sender that numbers nothing.
type Attempt struct {
	Broker int32
	Epoch  int64  // The broker's.
	Number uint64 // Grows with each sending in an epoch.
}

func (a Attempt) after(b Attempt) bool {
	return cmp.Or(cmp.Compare(a.Epoch, b.Epoch), cmp.Compare(a.Number, b.Number)) > 0
}

// A receipt holds the outcomes of an attempt's changes by their serial numbers. It leaves out the refusals that
// changed nothing, since those can be decided again.
type receipt struct {
	Attempt
	// Succeeded holds ranges of serial numbers, in order, each with its first and last.
	Succeeded [][2]uint64        `json:",omitempty"`
	Refused   map[uint64]refusal `json:",omitempty"`
}

type refusal struct {
	Code    int16
	Message *string
}

func receiptKey(broker int32) string { return strconv.Itoa(int(broker)) }

// storedReceipt returns the zero receipt if the broker has none.
func storedReceipt(image *metadata.Image, broker int32) (r receipt, err error) {
	if stored := image.Entries(receiptSpace)[receiptKey(broker)]; stored != nil {
		err = json.Unmarshal(stored, &r)
	}
	return r, err
}

// outcome reports whether a change has been decided, and how.
func (r *receipt) outcome(serial uint64) (decided bool, outcome error) {
	if refused, ok := r.Refused[serial]; ok {
		return true, protocol.ErrorFor(refused.Code, refused.Message)
	}
	i, _ := slices.BinarySearchFunc(r.Succeeded, serial, func(span [2]uint64, serial uint64) int { return cmp.Compare(span[1], serial) })
	return i < len(r.Succeeded) && r.Succeeded[i][0] <= serial, nil
}

// add notes an outcome. Serial numbers must come in order.
func (r *receipt) add(serial uint64, outcome error) {
	last := len(r.Succeeded) - 1
	switch {
	case outcome != nil:
		if r.Refused == nil {
			r.Refused = map[uint64]refusal{}
		}
		r.Refused[serial] = refusal{protocol.Code(outcome), protocol.Message(outcome)}
	case last >= 0 && r.Succeeded[last][1]+1 == serial:
		r.Succeeded[last][1] = serial
	default:
		r.Succeeded = append(r.Succeeded, [2]uint64{serial, serial})
	}
}

func (r *receipt) record() (metadata.Record, error) {
	value, err := json.Marshal(r)
	return metadata.Record{Entry: &metadata.Entry{Space: receiptSpace, Key: receiptKey(r.Broker), Value: value}}, err
}

// begin returns the receipt that may hold outcomes of an attempt's changes. It refuses an attempt that is not the
// broker's latest: nobody waits for its answer, and the broker may have told its callers another.
func (c *Controller) begin(image *metadata.Image, attempt Attempt) (receipt, error) {
	if attempt == (Attempt{}) {
		return receipt{}, nil
	}
	earlier, err := storedReceipt(image, attempt.Broker)
	if err != nil {
		return receipt{}, err
	}
	if !attempt.after(earlier.Attempt) || !attempt.after(c.attempts[attempt.Broker]) {
		return receipt{}, errOvertaken(attempt)
	}
	c.attempts[attempt.Broker] = attempt
	if earlier.Epoch != attempt.Epoch {
		return receipt{}, nil
	}
	return earlier, nil
}

// errOvertaken has the code on which a broker that does still wait makes a new attempt.
func errOvertaken(a Attempt) error {
	return protocol.Errorf(kerr.NotController, "attempt %d of broker %d has been seen already, or a later one has", a.Number, a.Broker)
}
