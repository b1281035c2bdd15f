package admin

import (
	"context"

	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// A ComparedRange holds the offsets of one partition that were found equal.
type ComparedRange struct {
	Topic       string `json:"topic"`
	Partition   int32  `json:"partition"`
	StartOffset int64  `json:"startOffset"`
	EndOffset   int64  `json:"endOffset"` // Exclusive.
}

// A Difference is one way in which the copy is not the source. Its Kind is records, topic, setting, group, acl or replica.
// Partition and Offset are -1 where they do not apply.
type Difference struct {
	Kind      string `json:"kind"`
	Topic     string `json:"topic"`
	Partition int32  `json:"partition"`
	Offset    int64  `json:"offset"`
	Message   string `json:"message"`
}

// A Verification is what Verify found. The copy is right if there are no Differences.
type Verification struct {
	Ranges []ComparedRange `json:"ranges"`
	// Differences holds the first of each partition, and those of settings, group offsets and ACLs.
	Differences []Difference `json:"differences"`
	// Notes say what is left out of the copy on purpose, or could not be compared.
	Notes []string `json:"notes,omitempty"`
}

// VerifyOptions modify Verify.
type VerifyOptions struct {
	// Progress is told, every few seconds, how many offsets have been compared and about how many there are.
	Progress func(done, total int64)
	// SliceBytes is how much the broker compares between calls of Progress, if less than its own limit.
	SliceBytes int32
}

// Verify has a broker compare topics with the source, over the offsets that both clusters hold. An error means
// that the comparison could not be finished; what had been found until then is still returned.
func (c *Client) Verify(ctx context.Context, mirror string, topics []string, o VerifyOptions) (Verification, error) {
	v := Verification{Ranges: []ComparedRange{}, Differences: []Difference{}}
	req := &mirrormsg.VerifyMirrorRequest{Selection: mirrormsg.Selection{Mirror: mirror, Topics: topics}, MaxBytes: o.SliceBytes}
	for {
		resp, err := send[*mirrormsg.VerifyMirrorResponse](ctx, c, req, DefaultTimeout)
		if err != nil {
			return v, err
		}
		for _, d := range resp.Differences {
			found := Difference{Kind: d.Kind, Topic: d.Topic, Partition: d.Partition, Offset: d.Offset, Message: d.Message}
			v.Differences = append(v.Differences, found)
		}
		v.Notes = append(v.Notes, resp.Notes...)
		for _, r := range resp.Ranges {
			v.addRange(ComparedRange{Topic: r.Topic, Partition: r.Partition, StartOffset: r.StartOffset, EndOffset: r.EndOffset})
		}
		if o.Progress != nil && resp.Err() == nil {
			o.Progress(resp.OffsetsDone, resp.OffsetsTotal)
		}
		req.Cursor = resp.Cursor
		if resp.Err() != nil || len(req.Cursor) == 0 {
			return v, resp.Err()
		}
	}
}

// addRange appends r, or extends the last range if r continues it.
func (v *Verification) addRange(r ComparedRange) {
	if n := len(v.Ranges); n > 0 {
		last := &v.Ranges[n-1]
		if last.Topic == r.Topic && last.Partition == r.Partition && last.EndOffset == r.StartOffset {
			last.EndOffset = r.EndOffset
			return
		}
	}
	v.Ranges = append(v.Ranges, r)
}
