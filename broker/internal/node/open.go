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
		quorum: n.quorum, published: &n.published, exchange: n.exchange, growth: n.growth,
		local:    controllerServer{nodeID: n.ID(), controller: n.controller, quorum: n.quorum, access: n.access, growth: n.growth},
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
	n.growth = &growth{nodeID: n.ID(), voters: n.opts.Voters, dir: n.findMetadata(), short: map[int32]bool{}}
	if n.opts.Store == nil {
		n.opts.Store, err = quorum.OpenStore(metadataPath(n.growth.dir), n.opts.Logger)
		if err != nil {
			return err
		}
	}
	n.quorum, err = quorum.Open(quorum.Options{
		NodeID: n.ID(), Voters: n.opts.Voters, Store: n.opts.Store, Logger: n.opts.Logger, Dial: n.dialRaft,
		ElectionTimeout: n.config.Controller.ElectionTimeout, MakeRoom: n.releaseReserves, Joined: n.storedClusterID != "",
	})
	return err
}

// releaseReserves gives the metadata log a piece of the space that has been held for it, and reports whether there was any.
// The directories may share a volume, so any of them may help.
func (n *Node) releaseReserves(attempt int) (released bool) {
	for _, dir := range n.dirs {
		released = dir.ReleaseReserve(attempt) || released
	}
	return released
}

// findMetadata returns the directory that has the metadata log, whatever the order of log.dirs, or else the first.
func (n *Node) findMetadata() *storage.Dir {
	for _, dir := range n.dirs {
		if quorum.StoreExists(metadataPath(dir)) {
			return dir
		}
	}
	return n.dirs[0]
}

func metadataPath(dir *storage.Dir) string { return filepath.Join(dir.Path(), "metadata") }

func (n *Node) closeFiles() (err error) {
	if n.opts.Store != nil {
		err = n.opts.Store.Close()
	}
	for _, dir := range n.dirs {
		err = errors.Join(err, dir.Close())
	}
	return err
}
