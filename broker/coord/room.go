package coord

import (
	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/protocol"
)

// stepBytes is the room that is asked for ahead of a step whose records are not known yet.
const stepBytes = 8 << 10

// Room fails with COORDINATOR_NOT_AVAILABLE, and a message that names the disk, if there is no room for a small write.
// A Write that finds no room drops its shard, so a coordinator asks first. It may ask from within decide.
func (r *Runtime[S]) Room(partition int32) error {
	return r.askLog(partition, func(log Log) error { return log.Room(stepBytes) })
}

// RoomForClient is Room for what a client can ask for without end, such as commits. It fails sooner.
func (r *Runtime[S]) RoomForClient(partition int32, bytes int64) error {
	return r.askLog(partition, func(log Log) error { return log.RoomForClient(bytes) })
}

func (r *Runtime[S]) askLog(partition int32, ask func(Log) error) error {
	log, notHere := r.broker.CoordinatorLog(r.opts.Topic, partition)
	if notHere != nil {
		return nil //nolint:nilerr // The write says why.
	}
	if err := ask(log); err != nil {
		return protocol.Errorf(kerr.CoordinatorNotAvailable, "%s-%d takes no writes for now: %w", r.opts.Topic, partition, err)
	}
	return nil
}
