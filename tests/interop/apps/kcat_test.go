//go:build interop

package apps

import (
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kgo"
)

// codecs are in the order of their numbers on the wire.
func codecs() []string { return []string{"none", "gzip", "snappy", "lz4", "zstd"} }

func (s *site) kcat(stdin string, args ...string) string {
	s.t.Helper()
	cmd := exec.CommandContext(s.ctx, "kcat", slices.Concat([]string{"-b", s.Addr(1)}, args)...)
	cmd.Stdin = strings.NewReader(stdin)
	cmd.Stderr = s.t.Output()
	out, err := cmd.Output()
	s.must(err)
	return string(out)
}

// wantCodec checks that the client really compressed: they fall back in silence if they distrust the broker.
func (s *site) wantCodec(topic string, want int) {
	s.t.Helper()
	s.consume(topic, func(r *kgo.Record) bool {
		if got := int(r.Attrs.CompressionType()); got != want {
			s.t.Errorf("%s is stored with codec %d, want %d", topic, got, want)
		}
		return false
	})
}

func TestKcatWithEveryCodec(t *testing.T) {
	s := newSite(t, append(codecs(), "txn")...)
	text := strings.Repeat(strings.Repeat("compressible ", 50)+"\n", 200)
	for number, codec := range codecs() {
		s.kcat(text, "-P", "-t", codec, "-X", "compression.codec="+codec, "-X", "enable.idempotence=true")
		if got := s.kcat("", "-C", "-t", codec, "-e", "-q", "-X", "check.crcs=true"); got != text {
			t.Errorf("%s: read %d bytes back, of %d", codec, len(got), len(text))
		}
		s.wantCodec(codec, number)
	}
	s.kcat("in a transaction\n", "-P", "-t", "txn", "-X", "transactional.id=kcat")
	if got := s.kcat("", "-C", "-t", "txn", "-c", "1", "-q"); got != "in a transaction\n" {
		t.Errorf("read %q", got)
	}
	if got := s.kcat("", "-Q", "-t", "gzip:0:1"); !strings.Contains(got, "offset 0") {
		t.Errorf("the offset for a time is %q", got)
	}
}
