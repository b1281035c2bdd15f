package pull

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"slices"
	"testing"

	"github.com/kmirror/kmirror/mirror/internal/logmatch"
	"github.com/kmirror/kmirror/protocol/batch"
)

func TestANewCopyBelievesAGapOnlyIfTheSourceShowsItTwice(t *testing.T) {
	at := func(offset uint64) []byte {
		b := batch.Build(batch.NoProducer(), []batch.Record{{Value: []byte("v")}})
		binary.BigEndian.PutUint64(b, offset)
		return b
	}
	sound := slices.Concat(at(0), at(1))
	gapped := slices.Concat(at(0), at(33))
	for name, tc := range map[string]struct {
		compacted bool
		answers   [][]byte
		want      []byte // Nil for an error.
	}{
		"no gap":                  {false, [][]byte{sound}, sound},
		"a flipped base offset":   {false, [][]byte{gapped, sound}, nil},
		"a gap of the source's":   {false, [][]byte{gapped, gapped}, gapped},
		"a gap from a compaction": {true, [][]byte{gapped}, gapped},
	} {
		t.Run(name, func(t *testing.T) {
			reads := 0
			source := logmatch.Log{End: 64, Read: func(context.Context, int64, int) ([]byte, error) {
				reads++
				return tc.answers[reads-1], nil
			}}
			got, err := readBelievable(t.Context(), source, 0, tc.compacted)
			if !bytes.Equal(got, tc.want) || errors.Is(err, batch.ErrCorrupt) != (tc.want == nil) || reads != len(tc.answers) {
				t.Fatalf("got %d bytes and %v after %d read(s)", len(got), err, reads)
			}
		})
	}
}
