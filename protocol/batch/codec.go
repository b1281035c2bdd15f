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

// maxStreamWindow is the widest window that a pooled zstd decoder keeps. Compression levels up to 19 need no more.
const maxStreamWindow = 8 << 20

// An inflater holds the decoders, whose windows are costly to allocate.
type inflater struct {
	src  bytes.Reader
	gzip gzip.Reader
	lz4  *lz4.Reader
	zstd *zstd.Decoder
	// wholeZstd decodes into a buffer that holds all its output, and so needs no window of its own.
	wholeZstd *zstd.Decoder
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
			f.zstd, err = zstd.NewReader(nil, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxStreamWindow))
			if err != nil {
				return nil, err
			}
		}
		return f.zstd, f.zstd.Reset(&f.src)
	}
	return nil, errors.New("no such compression")
}

// close returns f to its pool.
func (f *inflater) close() {
	f.src.Reset(nil)
	inflaters.Put(f)
}

func tooLarge(maxBytes int) error {
	return fmt.Errorf("%w: the limit is %d bytes", errTooLarge, maxBytes)
}

func (b Batch) undecodable(cause error) error {
	return fmt.Errorf("%w: %s: %w", ErrCorrupt, b.Codec(), cause)
}

// plain returns the records, uncompressed. They lie in b or else in new memory.
func (b Batch) plain(maxBytes int) ([]byte, error) {
	if b.Codec() == Uncompressed || len(b) == HeaderSize {
		return b[HeaderSize:], nil
	}
	var own []byte
	err := b.withPlain(nil, maxBytes, func(plain []byte) error {
		own = plain
		if cap(plain) <= smallBytes { // It is the pool's.
			own = bytes.Clone(plain)
		}
		return nil
	})
	return own, err
}

// decompress puts the records in buf, which is empty. If they exceed its capacity, the error is errTooLarge.
func (b Batch) decompress(buf []byte) (plain []byte, err error) {
	f := inflaters.Get().(*inflater)
	defer f.close()
	src := []byte(b[HeaderSize:])
	switch b.Codec() {
	case Snappy:
		plain, err = xerial.DecodeCapped(buf, src) // It reads both Java's framing and bare snappy.
	case Zstd:
		plain, err = f.unzstd(buf, src)
	default:
		plain, err = f.readAll(buf, b.Codec(), src)
	}
	if errors.Is(err, xerial.ErrDstTooSmall) || errors.Is(err, zstd.ErrDecoderSizeExceeded) || errors.Is(err, errTooLarge) {
		return nil, errTooLarge
	}
	if err != nil {
		return nil, b.undecodable(err)
	}
	return plain, nil
}

func (f *inflater) unzstd(buf, src []byte) (_ []byte, err error) {
	if f.wholeZstd == nil {
		f.wholeZstd, err = zstd.NewReader(nil,
			zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(MaxDecompressed), zstd.WithDecodeAllCapLimit(true))
		if err != nil {
			return nil, err
		}
	}
	return f.wholeZstd.DecodeAll(src, buf)
}

func (f *inflater) readAll(buf []byte, c Codec, src []byte) ([]byte, error) {
	r, err := f.open(c, src)
	if err != nil {
		return nil, err
	}
	for err == nil && len(buf) < cap(buf) {
		var n int
		n, err = r.Read(buf[len(buf):cap(buf)])
		buf = buf[:len(buf)+n]
	}
	if err == nil {
		if _, err = io.ReadFull(r, make([]byte, 1)); err == nil {
			return nil, errTooLarge
		}
	}
	if errors.Is(err, io.EOF) {
		return buf, nil
	}
	return nil, err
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
