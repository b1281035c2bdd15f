package batch

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"sync"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/snappy/xerial"
	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"
	"github.com/twmb/franz-go/pkg/kgo"
)

// MaxDecompressed is the most that the broker lets one batch's records expand to.
const MaxDecompressed = 256 << 20

// errTooLarge means that a batch's records expand past the caller's limit.
var errTooLarge = errors.New("decompressed records are too large")

// A Codec is a compression format, numbered as on the wire.
type Codec int8

// The codecs of Apache Kafka.
const (
	Uncompressed Codec = iota
	Gzip
	Snappy
	LZ4
	Zstd
)

// String returns the name that the topic setting compression.type uses.
func (c Codec) String() string {
	if c < Uncompressed || c > Zstd {
		return fmt.Sprintf("codec %d", int8(c))
	}
	return [...]string{"uncompressed", "gzip", "snappy", "lz4", "zstd"}[c]
}

// An inflater holds the decoders, whose windows are costly to allocate.
type inflater struct {
	src  bytes.Reader
	gzip gzip.Reader
	lz4  *lz4.Reader
	zstd *zstd.Decoder
}

var inflaters = sync.Pool{New: func() any { return new(inflater) }}

func (f *inflater) open(c Codec, src []byte) (r io.Reader, err error) {
	f.src.Reset(src)
	switch c {
	case Gzip:
		return &f.gzip, f.gzip.Reset(&f.src)
	case LZ4:
		if f.lz4 == nil {
			f.lz4 = lz4.NewReader(nil)
		}
		f.lz4.Reset(&f.src)
		return f.lz4, nil
	case Zstd:
		if f.zstd == nil {
			// With a concurrency of one, the decoder starts no goroutine and needs no Close.
			f.zstd, err = zstd.NewReader(nil, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(MaxDecompressed))
			if err != nil {
				return nil, err
			}
		}
		return f.zstd, f.zstd.Reset(&f.src)
	}
	return nil, errors.New("no such compression")
}

// plain returns the records, uncompressed. They lie in b or else in buf.
func (b Batch) plain(buf *bytes.Buffer, maxBytes int) (out []byte, err error) {
	src := []byte(b[HeaderSize:])
	switch {
	case b.Codec() == Uncompressed || len(src) == 0:
		return src, nil
	case b.Codec() == Snappy:
		out, err = unsnappy(buf, src, maxBytes)
	default:
		out, err = inflate(buf, b.Codec(), src, maxBytes)
	}
	if len(out) > maxBytes || errors.Is(err, xerial.ErrDstTooSmall) {
		return nil, fmt.Errorf("%w: the limit is %d bytes", errTooLarge, maxBytes)
	} else if err != nil {
		return nil, fmt.Errorf("%w: %s: %w", ErrCorrupt, b.Codec(), err)
	}
	return out, nil
}

func inflate(buf *bytes.Buffer, c Codec, src []byte, maxBytes int) ([]byte, error) {
	f := inflaters.Get().(*inflater)
	defer inflaters.Put(f)
	defer f.src.Reset(nil)
	r, err := f.open(c, src)
	if err != nil {
		return nil, err
	}
	_, err = buf.ReadFrom(io.LimitReader(r, int64(min(maxBytes, 1<<31-2))+1))
	return buf.Bytes(), err
}

// unsnappy reads both Java's framing and bare snappy, growing buf until they fit.
func unsnappy(buf *bytes.Buffer, src []byte, maxBytes int) ([]byte, error) {
	for size := 4 * len(src); ; size *= 4 {
		buf.Grow(max(1, min(size, maxBytes)))
		out, err := xerial.DecodeCapped(buf.AvailableBuffer(), src)
		if !errors.Is(err, xerial.ErrDstTooSmall) || size >= maxBytes {
			return out, err
		}
	}
}

var compressors = sync.OnceValues(func() (all [Zstd + 1]kgo.Compressor, err error) {
	for c, codec := range map[Codec]kgo.CompressionCodec{
		Gzip: kgo.GzipCompression(), Snappy: kgo.SnappyCompression(), LZ4: kgo.Lz4Compression(), Zstd: kgo.ZstdCompression(),
	} {
		if all[c], err = kgo.DefaultCompressor(codec); err != nil {
			break
		}
	}
	return all, err
})

// withRecords returns a new batch with b's header and the given uncompressed records.
func (b Batch) withRecords(records []byte, c Codec) (Batch, error) {
	if c != Uncompressed {
		all, err := compressors()
		if err != nil {
			return nil, err
		}
		var used kgo.CompressionCodecType
		if records, used = all[c].Compress(new(bytes.Buffer), records); Codec(used) != c {
			return nil, fmt.Errorf("compressing records with %s failed", c)
		}
	}
	out := append(append(make(Batch, 0, HeaderSize+len(records)), b[:HeaderSize]...), records...)
	out[atAttributes+1] = out[atAttributes+1]&^codecBits | byte(c)
	return out.seal(), nil
}
