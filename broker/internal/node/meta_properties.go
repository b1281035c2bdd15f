package node

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path/filepath"

	"github.com/kmirror/kmirror/storage/vfs"
)

// metaPropertiesHead tells our file from one of Apache Kafka's, which is never overwritten.
const metaPropertiesHead = "# Written by kmirror for kafka-metadata-quorum.sh add-controller. kmirror does not read it.\n"

// writeMetaProperties leaves the node's directory id where Kafka's tool looks for it: in metadata.log.dir, or else in
// the first of log.dirs.
func (n *Node) writeMetaProperties(clusterID string) error {
	dir := n.dirs[0].Path()
	if named := n.opts.Given["metadata.log.dir"]; named != "" {
		dir = named
	}
	path := filepath.Join(dir, "meta.properties")
	want := fmt.Appendf(nil, "%sversion=1\ncluster.id=%s\nnode.id=%d\ndirectory.id=%s\n",
		metaPropertiesHead, clusterID, n.ID(), n.dirs[0].ID())
	have, err := vfs.ReadFile(n.opts.FS, path)
	switch {
	case err != nil && !errors.Is(err, fs.ErrNotExist):
		return err
	case bytes.Equal(have, want):
		return nil
	case len(have) > 0 && dir != n.dirs[0].Path() && !bytes.HasPrefix(have, []byte(metaPropertiesHead)):
		return fmt.Errorf("%s is Apache Kafka's; remove metadata.log.dir from the settings", path)
	}
	if err := vfs.MkdirAll(n.opts.FS, dir); err != nil {
		return err
	}
	return vfs.Replace(n.opts.FS, path, func(w io.Writer) error {
		_, err := w.Write(want)
		return err
	})
}
