package admin

import (
	"context"

	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

type (
	// A ComparedRange holds the offsets of one partition that were found equal.
	ComparedRange = mirrormsg.ComparedRange
	// A Difference is one way in which the copy is not the source. Its Kind is records, topic, setting, group or acl.
	Difference = mirrormsg.Difference
)

// A Verification is what Verify found. The copy is right if there are no Differences.
type Verification struct {
	Ranges []ComparedRange `json:"ranges"`
	// Differences holds the first of each partition, and those of settings, group offsets and ACLs.
	Differences []Difference `json:"differences"`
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
		v.Differences = append(v.Differences, resp.Differences...)
		for _, r := range resp.Ranges {
			if n := len(v.Ranges) - 1; n >= 0 && v.Ranges[n].Topic == r.Topic && v.Ranges[n].Partition == r.Partition && v.Ranges[n].EndOffset == r.StartOffset {
				v.Ranges[n].EndOffset = r.EndOffset
			} else {
				v.Ranges = append(v.Ranges, r)
			}
		}
		if o.Progress != nil && resp.Err() == nil {
			o.Progress(resp.OffsetsDone, resp.OffsetsTotal)
		}
		if req.Cursor = resp.Cursor; resp.Err() != nil || len(req.Cursor) == 0 {
			return v, resp.Err()
		}
	}
}
