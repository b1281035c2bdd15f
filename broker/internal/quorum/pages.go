package quorum

// This file reads a bbolt file without bbolt, which trusts its pages: one flipped bit can make it fault, recurse
// without end or fill the memory. bbolt is given only pages that have passed here.
//
//	page           id u64, flags u16, count u16, overflow u32, and then count elements
//	branch element position u32, key size u32, child page u64
//	leaf element   flags u32, position u32, key size u32, value size u32
//	bucket         root page u64, sequence u64, and if the root is 0 a leaf page
//	meta           magic u32, version u32, page size u32, flags u32, root bucket, freelist page u64,
//	               page count u64, transaction u64, FNV-1a of all that u64
//
// Numbers are in the machine's byte order, and a position counts from its element. Pages 0 and 1 hold a meta each.

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/fnv"
	"io"
)

const (
	pageHeaderSize   = 16
	elementSize      = 16
	bucketHeaderSize = 16
	metaSize         = 64

	branchPage   = 0x01
	leafPage     = 0x02
	freelistPage = 0x10
	bucketLeaf   = 0x01
	// longFreelist as a count says that the first id is the real count.
	longFreelist = 0xffff

	maxTreeDepth = 32
)

func u16(b []byte) uint64 { return uint64(binary.NativeEndian.Uint16(b)) }
func u32(b []byte) uint64 { return uint64(binary.NativeEndian.Uint32(b)) }
func u64(b []byte) uint64 { return binary.NativeEndian.Uint64(b) }

// A pair is a key and its value.
type pair struct{ key, value []byte }

// pages is one reading of a bbolt file.
type pages struct {
	file io.ReaderAt
	// lastOnly follows only the last child of each branch, and so reads just what bbolt does to append.
	lastOnly bool

	// From the newer meta. The file holds pageCount pages or more.
	pageSize, pageCount, rootPage, freelistPage, txID uint64

	buckets map[string][]pair
	used    map[uint64]bool // The ids of the pages met so far. In a sound file none is met twice.
	// checksum covers every byte that was read.
	checksum uint32
	// unsound is a fault that hides no pair, but would mislead bbolt when it writes.
	unsound error
}

// readPages reads the buckets of a file of a given size.
func readPages(file io.ReaderAt, size int64, lastOnly bool) (*pages, error) {
	p := &pages{file: file, lastOnly: lastOnly, buckets: map[string][]pair{}, used: map[uint64]bool{0: true, 1: true}}
	if err := p.readMetas(uint64(size)); err != nil {
		return nil, err
	}
	buckets, err := p.readTree(p.rootPage, bucketLeaf, 0)
	if err != nil {
		return nil, err
	}
	for _, bucket := range buckets {
		p.buckets[string(bucket.key)], err = p.readBucket(bucket.value)
		if err != nil {
			return nil, fmt.Errorf("bucket %.40q: %w", bucket.key, err)
		}
	}
	if err := p.readFreelist(); err != nil {
		p.unsound = fmt.Errorf("freelist: %w", err)
	}
	return p, nil
}

func (p *pages) read(offset, size uint64) ([]byte, error) {
	data := make([]byte, size)
	if _, err := p.file.ReadAt(data, int64(offset)); err != nil {
		return nil, fmt.Errorf("read at byte %d: %w", offset, err)
	}
	p.checksum = updateCRC(p.checksum, data)
	return data, nil
}

// readMetas requires both meta pages to be valid. bbolt would make do with the older one, and lose the last transaction unnoticed.
func (p *pages) readMetas(fileSize uint64) error {
	for id := range uint64(2) {
		meta, err := p.read(id*p.pageSize+pageHeaderSize, metaSize)
		if err != nil {
			return err
		}
		hash := fnv.New64a()
		_, _ = hash.Write(meta[:metaSize-8])
		if hash.Sum64() != u64(meta[metaSize-8:]) {
			return fmt.Errorf("meta page %d: %w", id, errChecksum)
		}
		if id == 0 || u64(meta[48:]) > p.txID {
			p.pageSize = u32(meta[8:])
			p.rootPage = u64(meta[16:])
			p.freelistPage = u64(meta[32:])
			p.pageCount = u64(meta[40:])
			p.txID = u64(meta[48:])
		}
	}
	if p.pageSize < pageHeaderSize+metaSize || p.pageCount > fileSize/p.pageSize {
		return fmt.Errorf("%d bytes are too few for %d pages of %d", fileSize, p.pageCount, p.pageSize)
	}
	return nil
}

// use marks a page as used. It fails if the page is out of range or has been used before.
func (p *pages) use(id uint64) error {
	if id >= p.pageCount || p.used[id] {
		return fmt.Errorf("page %d is out of range, or is used twice", id)
	}
	p.used[id] = true
	return nil
}

// readPage returns a page with its overflow.
func (p *pages) readPage(id uint64) ([]byte, error) {
	if err := p.use(id); err != nil {
		return nil, err
	}
	header, err := p.read(id*p.pageSize, pageHeaderSize)
	if err != nil {
		return nil, err
	}
	if u64(header) != id {
		return nil, fmt.Errorf("page %d says that it is page %d", id, u64(header))
	}
	overflow := u32(header[12:])
	for i := range overflow {
		if err := p.use(id + 1 + i); err != nil {
			return nil, err
		}
	}
	return p.read(id*p.pageSize, (1+overflow)*p.pageSize)
}

func (p *pages) readBucket(value []byte) ([]pair, error) {
	switch {
	case len(value) >= bucketHeaderSize && u64(value) != 0:
		return p.readTree(u64(value), 0, 0)
	case len(value) >= bucketHeaderSize+pageHeaderSize && u64(value[bucketHeaderSize:]) == 0:
		return readLeaf(value[bucketHeaderSize:], 0)
	}
	return nil, errors.New("it has no root page")
}

// readTree returns the pairs below a page. Their elements must have the given flags.
func (p *pages) readTree(id, flags uint64, depth int) ([]pair, error) {
	page, err := p.readPage(id)
	if err != nil {
		return nil, err
	}
	if u16(page[8:]) != branchPage {
		return readLeaf(page, flags)
	}
	count := u16(page[10:])
	if count == 0 || depth > maxTreeDepth || pageHeaderSize+count*elementSize > uint64(len(page)) {
		return nil, fmt.Errorf("page %d is no possible branch", id)
	}
	var pairs []pair
	for i := range count {
		if p.lastOnly && i < count-1 {
			continue
		}
		element := page[pageHeaderSize+i*elementSize:]
		below, err := p.readTree(u64(element[8:]), flags, depth+1)
		if err != nil {
			return nil, err
		}
		key, _ := within(element, u32(element), u32(element[4:]))
		if len(below) == 0 || !bytes.Equal(key, below[0].key) {
			p.unsound = fmt.Errorf("page %d has the wrong key for a child", id)
		}
		pairs = append(pairs, below...)
	}
	return pairs, nil
}

func within(data []byte, offset, size uint64) ([]byte, bool) {
	if offset+size > uint64(len(data)) {
		return nil, false
	}
	return data[offset : offset+size], true
}

func readLeaf(page []byte, flags uint64) ([]pair, error) {
	count := u16(page[10:])
	if u16(page[8:]) != leafPage || pageHeaderSize+count*elementSize > uint64(len(page)) {
		return nil, fmt.Errorf("page %d is no possible leaf", u64(page))
	}
	pairs := make([]pair, count)
	for i := range count {
		element := page[pageHeaderSize+i*elementSize:]
		keySize := u32(element[8:])
		both, ok := within(element, u32(element[4:]), keySize+u32(element[12:]))
		if !ok || u32(element) != flags {
			return nil, fmt.Errorf("page %d has no possible element %d", u64(page), i)
		}
		pairs[i] = pair{both[:keySize], both[keySize:]}
	}
	return pairs, nil
}

// readFreelist checks that the free pages are exactly those that have no other use.
func (p *pages) readFreelist() error {
	page, err := p.readPage(p.freelistPage)
	if err != nil || p.lastOnly {
		return err
	}
	count := u16(page[10:])
	ids := page[pageHeaderSize:]
	if count == longFreelist {
		count = u64(ids)
		ids = ids[8:]
	}
	if u16(page[8:]) != freelistPage || count > uint64(len(ids)/8) {
		return fmt.Errorf("page %d is no possible freelist", p.freelistPage)
	}
	for i := range count {
		if err := p.use(u64(ids[8*i:])); err != nil {
			return err
		}
	}
	if uint64(len(p.used)) != p.pageCount {
		return errors.New("some pages are neither used nor free")
	}
	return nil
}
