package protocol_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol"
)

func TestErrorsKeepTheirCodeAndMessageOverTheWire(t *testing.T) {
	inner := protocol.Errorf(kerr.NotLeaderForPartition, "moved")
	for err, want := range map[error]*kerr.Error{
		fmt.Errorf("append: %w", inner):                       kerr.NotLeaderForPartition,
		protocol.Errorf(kerr.NotCoordinator, "so: %w", inner): kerr.NotCoordinator,
		fmt.Errorf("wait: %w", context.DeadlineExceeded):      kerr.RequestTimedOut,
		io.ErrShortWrite: kerr.UnknownServerError,
	} {
		if got := protocol.ErrorFor(protocol.Code(err), protocol.Message(err)); !errors.Is(got, want) || got.Error() != err.Error() {
			t.Errorf("%v came back as %v, want code %s", err, got, want.Message)
		}
	}
	if got := len(*protocol.Message(errors.New(strings.Repeat("x", 1<<16)))); got >= 1<<15 {
		t.Errorf("a message of %d bytes does not fit a protocol string", got)
	}
}

func TestClaimedSizeAloneAllocatesLittle(t *testing.T) {
	buf, err := protocol.ReadFrameBody(strings.NewReader("abc"), 100<<20, nil)
	if !errors.Is(err, protocol.ErrFrame) || cap(buf) > 2<<20 {
		t.Errorf("error %v with a buffer of %d bytes", err, cap(buf))
	}
}

// FuzzRequestFrame takes any bytes through what a listener does before it calls a handler.
func FuzzRequestFrame(f *testing.F) {
	table := protocol.Table{}
	for key := range int16(kmsg.MaxKey + 1) {
		req := kmsg.RequestForKey(key)
		if req == nil {
			continue
		}
		table[key] = protocol.API{Key: key, MaxVersion: req.MaxVersion(), New: func() kmsg.Request { return kmsg.RequestForKey(key) }}
		req.SetVersion(req.MaxVersion())
		f.Add(new(kmsg.RequestFormatter).AppendRequest(nil, req, 1))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		r := bytes.NewReader(data)
		size, err := protocol.ReadFrameSize(r, 1<<16)
		var frame, rest []byte
		var header protocol.Header
		var req kmsg.Request
		if err == nil {
			frame, err = protocol.ReadFrameBody(r, size, nil)
		}
		if err == nil {
			header, rest, err = protocol.ParseHeader(frame)
		}
		if err == nil {
			req, err = table.Decode(header, rest)
		}
		switch {
		case err == nil && (req.Key() != header.Key || req.GetVersion() != header.Version || !bytes.Equal(frame, data[4:4+size])):
			t.Errorf("header %+v gave request %T", header, req)
		case err != nil && len(data) > 0 && !errors.Is(err, protocol.ErrFrame) && !errors.Is(err, kerr.UnsupportedVersion):
			t.Errorf("an error of no known kind: %v", err)
		}
	})
}
