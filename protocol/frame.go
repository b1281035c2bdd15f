package protocol

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// ErrFrame is wrapped by every error about bytes that are no Kafka frame. The connection cannot go on after one.
var ErrFrame = errors.New("bad frame")

// trustedBytes is how much is allocated for a frame on the strength of its size field alone.
const trustedBytes = 1 << 20

// ReadFrameSize reads the size that starts a frame. It returns io.EOF if the peer closed between frames.
func ReadFrameSize(r io.Reader, maxBytes int) (int, error) {
	var head [4]byte
	n, err := io.ReadFull(r, head[:])
	if errors.Is(err, io.ErrUnexpectedEOF) {
		return 0, fmt.Errorf("%w: truncated after %d of the 4 bytes of its size", ErrFrame, n)
	}
	if err != nil {
		return 0, err
	}
	size := int(int32(binary.BigEndian.Uint32(head[:])))
	if size >= 0 && size <= maxBytes {
		return size, nil
	}
	hint := ""
	switch {
	case (head[0] == 0x15 || head[0] == 0x16) && head[1] == 3:
		hint = " (the peer seems to speak TLS)"
	case slices.Contains([]string{"HTTP", "GET ", "POST", "HEAD"}, string(head[:])):
		hint = " (the peer seems to speak HTTP)"
	}
	return 0, fmt.Errorf("%w: size %d is outside the limit of %d bytes%s", ErrFrame, size, maxBytes, hint)
}

// ReadFrameBody reads size bytes into buf, which it grows if need be.
func ReadFrameBody(r io.Reader, size int, buf []byte) ([]byte, error) {
	buf = buf[:0]
	for len(buf) < size {
		if len(buf) == cap(buf) {
			buf = slices.Grow(buf, min(size-len(buf), max(trustedBytes, 3*len(buf))))
		}
		n, err := io.ReadFull(r, buf[len(buf):min(size, cap(buf))])
		buf = buf[:len(buf)+n]
		if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			return buf, fmt.Errorf("%w: truncated after %d of %d bytes", ErrFrame, len(buf), size)
		}
		if err != nil {
			return buf, err
		}
	}
	return buf, nil
}

// Header starts every request.
type Header struct {
	Key, Version  int16
	CorrelationID int32
	ClientID      string
}

// ParseHeader returns a request frame's header and the rest, which in flexible versions starts with the header's tags.
func ParseHeader(frame []byte) (Header, []byte, error) {
	r := kbin.Reader{Src: frame}
	h := Header{Key: r.Int16(), Version: r.Int16(), CorrelationID: r.Int32()}
	if id := r.NullableString(); id != nil {
		h.ClientID = *id
	}
	if !r.Ok() {
		return h, nil, fmt.Errorf("%w: %d bytes do not hold a request header", ErrFrame, len(frame))
	}
	return h, r.Src, nil
}

// skipTags returns what follows a header's tagged fields.
func skipTags(src []byte) ([]byte, error) {
	r := kbin.Reader{Src: src}
	for n := r.Uvarint(); n > 0 && r.Ok(); n-- {
		r.Uvarint()
		r.Span(int(r.Uvarint()))
	}
	if !r.Ok() {
		return nil, fmt.Errorf("%w: the header's tagged fields are cut short", ErrFrame)
	}
	return r.Src, nil
}

// hasResponseTags reports whether a response header has tagged fields. ApiVersions never does, so
// that a client can read it before it knows the broker's versions.
func hasResponseTags(key int16, flexible bool) bool {
	return flexible && key != kmsg.ApiVersions.Int16()
}

// AppendResponseHeader starts a response frame at dst[0]. SetFrameSize completes it.
func AppendResponseHeader(dst []byte, correlationID int32, resp kmsg.Response) []byte {
	dst = kbin.AppendInt32(append(dst, 0, 0, 0, 0), correlationID)
	if hasResponseTags(resp.Key(), resp.IsFlexible()) {
		dst = append(dst, 0)
	}
	return dst
}

// SetFrameSize fills in the size of a frame made of all of frame and extra bytes that are sent apart from it.
func SetFrameSize(frame []byte, extra int) {
	binary.BigEndian.PutUint32(frame, uint32(len(frame)-4+extra))
}
