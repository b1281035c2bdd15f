package dumplog

import (
	"cmp"
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/kmirror/kmirror/protocol/batch"
)

type batchLine struct {
	File          string       `json:"file"`
	Position      int64        `json:"position"`
	Size          int          `json:"size"`
	BaseOffset    int64        `json:"baseOffset"`
	LastOffset    int64        `json:"lastOffset"`
	Count         int32        `json:"count"`
	LeaderEpoch   int32        `json:"leaderEpoch"`
	Codec         string       `json:"codec"`
	MaxTimestamp  int64        `json:"maxTimestamp"`
	LogAppendTime bool         `json:"logAppendTime"`
	DeleteHorizon *int64       `json:"deleteHorizon,omitempty"`
	ProducerID    int64        `json:"producerId"`
	ProducerEpoch int16        `json:"producerEpoch"`
	BaseSequence  int32        `json:"baseSequence"`
	Transactional bool         `json:"transactional"`
	Control       bool         `json:"control"`
	Marker        *markerLine  `json:"marker,omitempty"`
	CRC           uint32       `json:"crc"`
	CRCValid      bool         `json:"crcValid"`
	Records       []recordLine `json:"records,omitempty"`
}

type markerLine struct {
	Type             string `json:"type"`
	CoordinatorEpoch int32  `json:"coordinatorEpoch"`
}

type recordLine struct {
	Offset    int64        `json:"offset"`
	Timestamp int64        `json:"timestamp"`
	Key       data         `json:"key"`
	Value     data         `json:"value"`
	Headers   []headerLine `json:"headers,omitempty"`
	Decoded   string       `json:"decoded,omitempty"`
	Deleted   bool         `json:"deleted,omitempty"` // It is below the log's start.
}

type headerLine struct {
	Key   data `json:"key"`
	Value data `json:"value"`
}

// data is a user's bytes, which both forms of output give without loss.
type data []byte

func (b data) String() string {
	if b == nil {
		return "null"
	}
	return strconv.Quote(string(b))
}

func (b data) MarshalJSON() ([]byte, error) {
	if b == nil {
		return []byte("null"), nil
	}
	if utf8.Valid(b) {
		return json.Marshal(string(b))
	}
	return json.Marshal(map[string][]byte{"base64": b})
}

func describe(path string, pos int64, b batch.Batch) batchLine {
	line := batchLine{
		File: path, Position: pos, Size: len(b), BaseOffset: b.BaseOffset(), LastOffset: b.LastOffset(), Count: b.Count(),
		LeaderEpoch: b.LeaderEpoch(), Codec: b.Codec().String(), MaxTimestamp: b.MaxTimestamp(), LogAppendTime: b.LogAppendTime(),
		ProducerID: b.ProducerID(), ProducerEpoch: b.ProducerEpoch(), BaseSequence: b.BaseSequence(),
		Transactional: b.Transactional(), Control: b.Control(), CRC: b.CRC(),
	}
	if ms, ok := b.DeleteHorizon(); ok {
		line.DeleteHorizon = &ms
	}
	if m, ok := b.Marker(); ok {
		line.Marker = &markerLine{"ABORT", m.CoordinatorEpoch}
		if m.Commit {
			line.Marker.Type = "COMMIT"
		}
	}
	return line
}

func (d *dump) printFile(o origin, size int64) {
	if d.json {
		return
	}
	fmt.Fprintf(d.out, "%s: %d bytes", printable(o.path), size)
	if o.start > 0 {
		fmt.Fprintf(d.out, "; the log starts at offset %d", o.start)
	}
	fmt.Fprintln(d.out)
}

// printBatch prints all that it can, even of a damaged batch, and returns the damage.
func (d *dump) printBatch(o origin, pos int64, b batch.Batch) error {
	damage := b.Check()
	line := describe(o.path, pos, b)
	line.CRCValid = damage == nil
	if !d.json {
		fmt.Fprintln(d.out, line)
	}
	if d.records && line.Marker == nil {
		for r, err := range b.Records(batch.MaxDecompressed) {
			switch {
			case err != nil:
				damage = cmp.Or(damage, err)
			case d.json:
				line.Records = append(line.Records, d.describeRecord(o, r))
			default:
				fmt.Fprintln(d.out, d.describeRecord(o, r))
			}
		}
	}
	if d.json {
		_ = json.NewEncoder(d.out).Encode(line) // Only the writer can fail, and Run asks it.
	}
	return damage
}

func (d *dump) describeRecord(o origin, r batch.Record) recordLine {
	line := recordLine{Offset: r.Offset, Timestamp: r.Timestamp, Key: r.Key, Value: r.Value, Deleted: r.Offset < o.start}
	for _, h := range r.Headers {
		line.Headers = append(line.Headers, headerLine{data(h.Key), h.Value})
	}
	if d.decode != nil {
		if text, ok := d.decode(o.topic, r.Key, r.Value); ok {
			line.Decoded = text
		}
	}
	return line
}

func (b batchLine) String() string {
	s := fmt.Sprintf("batch offsets=%d-%d records=%d epoch=%d position=%d size=%d codec=%s time=%s",
		b.BaseOffset, b.LastOffset, b.Count, b.LeaderEpoch, b.Position, b.Size, b.Codec, timestamp(b.MaxTimestamp))
	if b.LogAppendTime {
		s += " logAppendTime"
	}
	if b.DeleteHorizon != nil {
		s += " deleteHorizon=" + timestamp(*b.DeleteHorizon)
	}
	if b.ProducerID >= 0 {
		s += fmt.Sprintf(" producer=%d producerEpoch=%d", b.ProducerID, b.ProducerEpoch)
	}
	if b.BaseSequence >= 0 {
		s += fmt.Sprintf(" sequence=%d", b.BaseSequence)
	}
	switch {
	case b.Marker != nil:
		s += fmt.Sprintf(" marker=%s coordinatorEpoch=%d", b.Marker.Type, b.Marker.CoordinatorEpoch)
	case b.Control:
		s += " control"
	case b.Transactional:
		s += " transactional"
	}
	if !b.CRCValid {
		return s + fmt.Sprintf(" crc=%08x CORRUPT", b.CRC)
	}
	return s + fmt.Sprintf(" crc=%08x ok", b.CRC)
}

func (r recordLine) String() string {
	s := fmt.Sprintf("  offset=%d time=%s", r.Offset, timestamp(r.Timestamp))
	if r.Deleted {
		s += " deleted"
	}
	if r.Decoded != "" {
		return s + " " + printable(r.Decoded)
	}
	s += fmt.Sprintf(" key=%s value=%s", r.Key, r.Value)
	for _, h := range r.Headers {
		s += fmt.Sprintf(" header=%s:%s", h.Key, h.Value)
	}
	return s
}

func timestamp(ms int64) string {
	if ms < 0 {
		return "none"
	}
	return time.UnixMilli(ms).UTC().Format("2006-01-02T15:04:05.000Z")
}

// printable quotes text that could break a line or steer a terminal.
func printable(text string) string {
	if !utf8.ValidString(text) || strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsPrint(r) }) {
		return strconv.Quote(text)
	}
	return text
}
