package node

import (
	"errors"
	"fmt"
	"path/filepath"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/internal/acl"
	"github.com/kmirror/kmirror/broker/internal/controller"
	"github.com/kmirror/kmirror/broker/internal/descriptors"
	"github.com/kmirror/kmirror/broker/internal/quorum"
	"github.com/kmirror/kmirror/broker/internal/settings"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/budget"
	"github.com/kmirror/kmirror/protocol/props"
	"github.com/kmirror/kmirror/storage"
)

// Open locks the data directories and opens the metadata log. The node does nothing more until Start.
func Open(opts Options) (*Node, error) {
	n := &Node{opts: opts, config: props.Decode[settings.BrokerConfig](opts.BrokerSchema.Values(opts.Given))}
	if err := n.secure(); err != nil {
		return nil, err
	}
	if len(opts.Voters) == 0 {
		n.opts.Voters = map[int32]string{opts.ID: ""}
	}
	n.Registry = Registry{
		APIs: protocol.Table{}, Coordinators: map[int8]Coordinator{},
		ConfigResources: map[kmsg.ConfigResourceType]ConfigResource{}, Features: map[string]int16{},
	}
	n.memory = budget.New(n.config.Network.MaxQueuedBytes, int64(n.config.Network.MaxRequestBytes))
	n.init()
	n.published.Store(&metadata.Image{})
	n.access = acl.NewAccess(n.config.Authorizer, n.Image)
	if err := n.open(); err != nil {
		return nil, errors.Join(err, n.closeFiles())
	}
	n.Handle(reportLogsCall.API(n, n.serveReportLogs), readCopyCall.API(n, n.serveReadCopy), checkLogsCall.API(n, n.serveCheckLogs))
	n.Handle(commitLogsCall.API(n, n.serveCommitLogs))
	n.Go(n.runElections)
	n.Go(n.runMending)
	n.Go(n.runScrubs)
	policy := controller.Policy{Unclean: n.allowsUnclean}
	options := controller.Options{Policy: policy, NodeID: n.ID(), SessionTimeout: n.config.Controller.SessionTimeout, Logger: opts.Logger}
	if n.config.Controller.Rebalance {
		options.RebalanceInterval = n.config.Controller.RebalanceInterval
	}
	n.controller = controller.New(n.quorum, options)
	n.client = &ControllerClient{
		ctx: n.ctx, nodeID: n.ID(), voters: n.opts.Voters, config: &n.config, storedClusterID: n.storedClusterID,
		quorum: n.quorum, published: &n.published, exchange: n.exchange,
		local:    controllerServer{nodeID: n.ID(), controller: n.controller, quorum: n.quorum, access: n.access},
		proposer: proposer{due: make(chan struct{}, 1)},
	}
	return n, nil
}

func (n *Node) open() (err error) {
	segmentFiles := min(n.config.Log.MaxOpenFiles, descriptors.ForSegments())
	options := storage.DirOptions{
		MaxOpenFiles: max(1, segmentFiles/len(n.opts.Dirs)), ReserveBytes: n.config.Log.ReserveBytes, Logger: n.opts.Logger,
		Memory: n.memory,
	}
	for _, path := range n.opts.Dirs {
		dir, err := storage.OpenDir(n.opts.FS, path, options)
		if err != nil {
			return err
		}
		n.dirs = append(n.dirs, dir)
		if owner := dir.Identity().NodeID; owner >= 0 && owner != n.ID() {
			return fmt.Errorf("data directory %s belongs to node %d, but node.id is %d", path, owner, n.ID())
		}
		if id := dir.Identity().ClusterID; id != "" && n.storedClusterID != "" && id != n.storedClusterID {
			return fmt.Errorf("data directory %s belongs to cluster %s, but another in log.dirs to cluster %s", path, id, n.storedClusterID)
		} else if id != "" {
			n.storedClusterID = id
		}
	}
	if n.opts.Store == nil {
		if n.opts.Store, err = quorum.OpenStore(n.metadataDir(), n.opts.Logger); err != nil {
			return err
		}
	}
	n.quorum, err = quorum.Open(quorum.Options{
		NodeID: n.ID(), Voters: n.opts.Voters, Store: n.opts.Store, Logger: n.opts.Logger, Dial: n.dialRaft,
		ElectionTimeout: n.config.Controller.ElectionTimeout, MakeRoom: n.releaseReserves, Joined: n.storedClusterID != "",
	})
	return err
}

// releaseReserves gives the metadata log the space that has been held for it.
func (n *Node) releaseReserves() {
	for _, dir := range n.dirs {
		dir.ReleaseReserve()
	}
}

// metadataDir is where the metadata log is, whatever the order of log.dirs, or else in the first directory.
func (n *Node) metadataDir() string {
	for _, dir := range n.dirs {
		if path := filepath.Join(dir.Path(), "metadata"); quorum.StoreExists(path) {
			return path
		}
	}
	return filepath.Join(n.dirs[0].Path(), "metadata")
}

func (n *Node) closeFiles() (err error) {
	if n.opts.Store != nil {
		err = n.opts.Store.Close()
	}
	for _, dir := range n.dirs {
		err = errors.Join(err, dir.Close())
	}
	return err
}
