// Package protocol carries Kafka requests over connections: frames, the table of served versions,
// errors that know their wire code, and a client connection. Message bodies are kmsg's.
//
// Every frame has a size limit that is checked before any of it is buffered, and memory is taken
// only as the bytes of a large frame arrive.
//
// The package exists for kmirror's promised Go API (broker.Start, mirror.New, mirror/admin and
// mirror/mirrortest) and may change.
package protocol
