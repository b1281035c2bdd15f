package node

import (
	"encoding/binary"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/metadata"
)

// formatTag is the tagged field of a heartbeat that holds, as an int16, the newest format version that its sender reads.
// It is far above Kafka's own tags.
const formatTag = 12789

func putFormat(req *kmsg.BrokerHeartbeatRequest) {
	req.UnknownTags.Set(formatTag, binary.BigEndian.AppendUint16(nil, metadata.NewestFormat))
}

// formatOf returns 0 for a heartbeat that does not say.
func formatOf(req *kmsg.BrokerHeartbeatRequest) (format int) {
	req.UnknownTags.Each(func(tag uint32, value []byte) {
		if tag == formatTag && len(value) == 2 {
			format = int(binary.BigEndian.Uint16(value))
		}
	})
	return format
}

// adoptFormat puts an image's format version in force, before the replicas see that image. After a failure the
// next image tries again.
func (n *Node) adoptFormat(image *metadata.Image) {
	version := image.FormatVersion()
	if version == n.format {
		return
	}
	for _, dir := range n.dirs {
		if err := dir.RaiseFormat(version); err != nil {
			// Meanwhile the metadata log, whose entries have that version, keeps an older kmirror out.
			n.opts.Logger.Warn("cannot record the format version yet", "version", version, "error", err)
			return
		}
	}
	n.format = version
	n.opts.Logger.Info("the cluster's format version is in force", "version", version, "newest", metadata.NewestFormat)
}
