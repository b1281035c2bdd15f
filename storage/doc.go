// Package storage keeps partitions' record batches in Kafka's segment format.
// It exists for the broker and its tools, and may change. docs/storage.md
// describes the files.
//
// Invariants of a Log:
//
//   - Start <= LastStable <= HighWatermark <= End. Upper bounds are exclusive.
//   - Offsets only grow but may have gaps: compacted sources are mirrored as they are.
//   - Segments tile the offsets. Each is named for the log's end when it was
//     created, holds at least one batch, and ends where the next one is named.
//     So a lost file or a lost tail always shows. An empty log has no segment.
//   - No byte of a segment file is ever overwritten, except with the byte that was
//     first written there. Truncation seals the segment that it shortens, so a
//     reader gets the bytes that it was promised or an error.
//   - Nothing read from a segment is believed or given out until its CRC, or the
//     sum over the headers around it, has been checked. What fails becomes a hole,
//     which stays in place until it is mended, cut or deleted.
//   - Segments and the state file are the truth. Summaries are caches that Open
//     can rebuild, and describe only synced bytes.
//   - After a crash the log is a prefix of what was appended, ending on a batch
//     boundary and holding everything appended before the last successful Sync.
//     Truncation at either end has happened wholly or not at all. Pages that a
//     power cut takes from the middle of unsynced batches below the checkpointed high
//     watermark leave a hole in that prefix.
//
// The package starts no goroutine that outlives a call.
package storage
