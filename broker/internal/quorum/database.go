package quorum

// raft.db has the layout of hashicorp/raft-boltdb, which older releases read, and checksums where they do not look.
//
//	bucket logs  index u64 -> the entry in MessagePack, and then its checksum u32
//	bucket conf  key -> stable value
//	             sealKey -> transaction u64, contents.checksum u32, the checksum of those two u32
//
// Every transaction renews the seal. An older release does not, so a seal that names an earlier transaction than the
// file's last is what a rollback leaves. No damage can pass for that, since both numbers have checksums.

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"time"

	"github.com/hashicorp/go-msgpack/v2/codec"
	"github.com/hashicorp/raft"
	"go.etcd.io/bbolt"
)

const (
	logsBucket   = "logs"
	valuesBucket = "conf"
	// sealKey sorts before every other key, so a page whose count has shrunk loses it last.
	sealKey  = "Checksum"
	sealSize = 16
	// growthStep is how much the file grows at a time. bbolt's own step is up to 16 MiB.
	growthStep = 128 << 10
	// minHeadroom is the least space that is allocated beyond the file's end.
	minHeadroom = 512 << 10
)

// decodeMsgpack returns the size of the first value in data, or -1 if there is none.
func decodeMsgpack(data []byte, value any) int {
	decoder := codec.NewDecoderBytes(data, &codec.MsgpackHandle{})
	if decoder.Decode(value) != nil {
		return -1
	}
	return decoder.NumBytesRead()
}

func encodeLog(log *heldLog) (data []byte, err error) {
	handle := &codec.MsgpackHandle{}
	handle.TimeNotBuiltin = true // As raft-boltdb writes times.
	err = codec.NewEncoderBytes(&data, handle).Encode(&log.Log)
	return binary.BigEndian.AppendUint32(data, log.checksum), err
}

// decodeLog also reports whether the entry has a checksum.
func decodeLog(p pair) (log *heldLog, checked bool, err error) {
	var decoded raft.Log
	size := decodeMsgpack(p.value, &decoded)
	if size < 0 || size > len(p.value) || !bytes.Equal(p.key, encodeNumber(decoded.Index)) {
		return nil, false, fmt.Errorf("the entry under key %.8x cannot be read", p.key)
	}
	log = hold(&decoded)
	trailer := p.value[size:]
	if len(trailer) > 0 && !bytes.Equal(trailer, binary.BigEndian.AppendUint32(nil, log.checksum)) {
		return nil, false, fmt.Errorf("entry %d: %w", log.Index, errChecksum)
	}
	return log, len(trailer) > 0, nil
}

func encodeSeal(txID uint64, checksum uint32) []byte {
	seal := binary.BigEndian.AppendUint32(encodeNumber(txID), checksum)
	return binary.BigEndian.AppendUint32(seal, updateCRC(0, seal))
}

// A reading is what raft.db holds, without the snapshot that it names.
type reading struct {
	contents
	// sealed is false if an older release wrote last.
	sealed bool
	// unsound is a fault of the file that has done the contents no harm.
	unsound error
}

// readDatabase returns an error only for damage.
func readDatabase(data []byte) (*reading, error) {
	p, err := readPages(bytes.NewReader(data), int64(len(data)), false)
	if err != nil {
		return nil, err
	}
	logs, hasLogs := p.buckets[logsBucket]
	values, hasValues := p.buckets[valuesBucket]
	if !hasLogs || !hasValues || len(p.buckets) != 2 {
		return nil, errors.New("it has the wrong buckets")
	}
	r := &reading{contents: contents{values: map[string][]byte{}}, unsound: p.unsound}
	anyChecked := false
	for _, pair := range logs {
		log, checked, err := decodeLog(pair)
		if err != nil {
			return nil, err
		}
		if log.Index <= r.lastIndex() {
			return nil, fmt.Errorf("entry %d is out of order", log.Index)
		}
		r.logs = append(r.logs, log)
		anyChecked = anyChecked || checked
	}
	for _, pair := range values {
		r.values[string(pair.key)] = bytes.Clone(pair.value)
	}
	seal, hasSeal := r.values[sealKey]
	delete(r.values, sealKey)
	r.sealed = bytes.Equal(seal, encodeSeal(p.txID, r.checksum()))
	switch {
	case r.sealed:
		return r, nil
	case hasSeal && !sealedBefore(seal, p.txID), !hasSeal && anyChecked:
		return nil, fmt.Errorf("its entries and stable values: %w", errChecksum)
	}
	return r, r.unsound // No checksum proves that the fault has spared the contents.
}

// sealedBefore reports whether a seal is whole, and older than a transaction.
func sealedBefore(seal []byte, txID uint64) bool {
	if len(seal) != sealSize {
		return false
	}
	sealedAt := binary.BigEndian.Uint64(seal)
	return sealedAt < txID && bytes.Equal(seal, encodeSeal(sealedAt, binary.BigEndian.Uint32(seal[8:])))
}

// A database is raft.db, open for appending.
type database struct {
	path string
	bolt *bbolt.DB
	file *os.File // bbolt's own.
	// tail is the checksum that the pages which an append touches had after the last write.
	tail uint32
	// wedged is set if bbolt has panicked, and may hold its locks for ever.
	wedged bool
	// paddedAt is the file's size when space was last allocated beyond its end, or 0.
	paddedAt int64
}

// openDatabase opens a file that is new or has just been checked.
func openDatabase(path string) (*database, error) {
	db := &database{path: path}
	options := &bbolt.Options{Timeout: time.Second, OpenFile: func(name string, flag int, mode os.FileMode) (file *os.File, err error) {
		db.file, err = os.OpenFile(name, flag, mode)
		return db.file, err
	}}
	var err error
	db.bolt, err = bbolt.Open(path, 0o600, options)
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", path, err)
	}
	db.bolt.AllocSize = growthStep
	db.tail, err = db.readTail()
	if err != nil {
		return nil, errors.Join(damaged(path, err), db.close())
	}
	return db, nil
}

func (db *database) readTail() (uint32, error) {
	info, err := db.file.Stat()
	if err != nil {
		return 0, err
	}
	p, err := readPages(db.file, info.Size(), true)
	if err != nil {
		return 0, err
	}
	return p.checksum, nil
}

// append adds entries at the end, and replaces the stable values, so that the file holds next. An error that wraps
// errDamaged means that the file must not be used again.
func (db *database) append(logs []*heldLog, next *contents) error {
	if tail, err := db.readTail(); err != nil || tail != db.tail {
		return damaged(db.path, errors.New("its pages have changed since they were written"))
	}
	if err := db.commit(logs, next); err != nil {
		return err
	}
	var err error
	db.tail, err = db.readTail()
	if err != nil {
		return damaged(db.path, err)
	}
	return nil
}

// keepHeadroom allocates space beyond the file's end, where no other program can take it, so that a node can start and
// a failover can be recorded on a full disk. It never takes the last free space, and the next write tries again.
func (db *database) keepHeadroom() {
	info, err := db.file.Stat()
	if err != nil || info.Size() == db.paddedAt {
		return
	}
	headroom := max(minHeadroom, info.Size()/2)
	if allocateAhead(db.file, info.Size()+headroom, 2*headroom) {
		db.paddedAt = info.Size()
	}
}

// commit survives damage that comes between the check of the pages and bbolt's use of them.
func (db *database) commit(logs []*heldLog, next *contents) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if cause := recover(); cause != nil {
			db.wedged = true
			err = damaged(db.path, fmt.Errorf("%v", cause))
		}
	}()
	return db.bolt.Update(func(tx *bbolt.Tx) error {
		if err := putLogs(tx, logs); err != nil {
			return err
		}
		return putValues(tx, next)
	})
}

func putLogs(tx *bbolt.Tx, logs []*heldLog) error {
	bucket, err := tx.CreateBucketIfNotExists([]byte(logsBucket))
	if err != nil {
		return err
	}
	bucket.FillPercent = 1 // Nothing is ever put between two entries.
	for _, log := range logs {
		data, err := encodeLog(log)
		if err == nil {
			err = bucket.Put(encodeNumber(log.Index), data)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func putValues(tx *bbolt.Tx, next *contents) error {
	bucket, err := tx.CreateBucketIfNotExists([]byte(valuesBucket))
	if err != nil {
		return err
	}
	err = bucket.Delete([]byte(recoveringKey)) // The one value that can go away.
	for key, value := range next.values {
		err = errors.Join(err, bucket.Put([]byte(key), value))
	}
	return errors.Join(err, bucket.Put([]byte(sealKey), encodeSeal(uint64(tx.ID()), next.checksum())))
}

func (db *database) close() error {
	if db.wedged {
		return db.file.Close()
	}
	return db.bolt.Close()
}
