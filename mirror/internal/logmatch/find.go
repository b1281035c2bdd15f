package logmatch

import (
	"context"
	"math"

	"github.com/kmirror/kmirror/protocol/batch"
)

// windowBytes is how much of the local log is compared just below an offset before that offset is believed.
const windowBytes = 1 << 20

// NoBound lets Find search the whole of both logs.
const NoBound = math.MaxInt64

// A Match is how far two logs agree.
type Match struct {
	// End is a batch boundary in both logs below which they agree, or None if they have no record in common.
	End int64
	// Differs is the lowest offset at which they were seen to hold different records, or None.
	Differs int64
}

// Find returns the end of the common prefix, which is at most bound. If the logs agree just below the
// bound, or the shorter one's end, it reads about 1 MiB of each.
func Find(ctx context.Context, local, source Log, bound int64) (Match, error) {
	m := Match{End: None, Differs: None}
	low := max(local.Start, source.Start)
	scan := func(from, to, limit int64, maxBytes int) (scanned, error) {
		s, err := compare(ctx, local, source, from, to, limit, maxBytes)
		if s.differs != None && (m.Differs == None || s.differs < m.Differs) {
			m.Differs = s.differs
		}
		return s, err
	}
	for end := min(local.End, source.End, bound); end > low; {
		from, err := windowStart(ctx, local, low, end)
		if err != nil {
			return m, err
		}
		s, err := scan(from, end, end, math.MaxInt)
		if err != nil {
			return m, err
		} else if s.agreed != None && s.differs == None {
			m.End = s.agreed
			break
		}
		// Bisect below the window. What that finds may be a coincidence, so it gets a window of its own.
		agreed := s.agreed
		limit := end - 1
		for lo, hi := low, from; s.agreed == None && lo < hi; {
			mid := lo + (hi-lo)/2
			if probe, err := scan(mid, hi, limit, 0); err != nil {
				return m, err
			} else if probe.agreed != None {
				agreed = probe.agreed
				lo = probe.agreed
			} else {
				hi = mid
			}
		}
		end = agreed
	}
	return m, nil
}

// windowStart returns an offset, at least low, from which the local log holds up to windowBytes before end.
func windowStart(ctx context.Context, local Log, low, end int64) (int64, error) {
	from := end - 1
	for from > low {
		wider := max(low, from-(end-from))
		buf, err := local.Read(ctx, wider, windowBytes)
		if err != nil {
			return 0, err
		}
		reached := wider
		for b := range batch.All(buf) {
			reached = b.EndOffset()
		}
		if reached < end && len(buf) > 0 {
			break
		}
		from = wider
	}
	return from, nil
}
