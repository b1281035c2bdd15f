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

// metadataVersion is Kafka's level for 4.3-IV0, the release whose protocol is served. Consoles show it as the version.
const metadataVersion = 30

// Open locks the data directories and opens the metadata log. The node does nothing more until Start.
func Open(opts Options) (*Node, error) {
	n := &Node{opts: opts, config: props.Decode[settings.BrokerConfig](opts.BrokerSchema.Values(opts.Given))}
	if err := n.secure(); err != nil {
		return nil, err
	}
	n.opened = make(chan struct{})
	n.Registry = Registry{
		APIs: protocol.Table{}, Coordinators: map[int8]Coordinator{},
		ConfigResources: map[kmsg.ConfigResourceType]ConfigResource{}, Features: map[string]int16{}, givenReplicas: map[string]int{},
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
	n.Handle(n.quorumAPIs()...)
	n.Features["kraft.version"] = 1
	n.Features["metadata.version"] = metadataVersion
	if opts.ControllerAddress != "" && n.config.Controller.AutoJoin {
		n.Go(n.autoJoin)
	}
	if opts.ControllerAddress != "" && quorumOptions(opts.Node).WouldFoundAlone() {
		n.Go(n.warnOfFounding)
	}
	policy := controller.Policy{Unclean: n.allowsUnclean, InternalReplicas: n.wantedReplicas}
	options := controller.Options{Policy: policy, NodeID: n.ID(), SessionTimeout: n.config.Controller.SessionTimeout, Logger: opts.Logger}
	if n.config.Controller.Rebalance {
		options.RebalanceInterval = n.config.Controller.RebalanceInterval
	}
	n.controller = controller.New(n.quorum, options)
	n.client = &ControllerClient{
		ctx: n.ctx, nodeID: n.ID(), config: &n.config,
		quorum: n.quorum, published: &n.published, exchange: n.exchangeWithController, growth: n.growth,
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
	n.growth = &growth{nodeID: n.ID(), voters: func() []int32 { return n.quorum.Voters() }, dir: n.findMetadata(), short: map[int32]bool{}}
	if n.opts.Store == nil {
		n.opts.Store, err = quorum.OpenStore(metadataPath(n.growth.dir), n.opts.Logger)
		if err != nil {
			return err
		}
	}
	q := quorumOptions(n.opts.Node)
	q.Callable = n.opts.Callable
	q.MeantToJoin = n.opts.MeantToJoin
	q.Store = n.opts.Store
	q.ClusterID = n.storedClusterID
	q.Logger = n.opts.Logger
	q.Dial = n.dialRaft
	q.Ask = n.askStanding
	q.MakeRoom = n.releaseReserves
	q.ElectionTimeout = n.config.Controller.ElectionTimeout
	q.Patience = n.config.Controller.SessionTimeout
	n.quorum, err = quorum.Open(q)
	if err == nil {
		close(n.opened)
	}
	return err
}

// quorumOptions has only what the settings say of the voters.
func quorumOptions(self settings.Node) quorum.Options {
	q := quorum.Options{NodeID: self.ID, Voters: self.Voters, Bootstrap: self.Bootstrap, InBootstrap: self.InBootstrap}
	if len(q.Voters) == 0 && len(q.Bootstrap) == 0 {
		q.Voters = map[int32]string{self.ID: self.ControllerAddress}
	}
	return q
}

// AwaitAlone reports whether this node is a cluster of one, by its settings and by its log. It waits until that is known.
func (n *Node) AwaitAlone() bool {
	if !quorumOptions(n.opts.Node).WouldFoundAlone() {
		return false
	}
	select {
	case <-n.quorum.Decided():
		return n.quorum.Alone()
	case <-n.ctx.Done():
		return true
	}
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

// metadataName is the metadata log's directory, inside a data directory.
const metadataName = "metadata"

func metadataPath(dir *storage.Dir) string { return filepath.Join(dir.Path(), metadataName) }

func (n *Node) closeFiles() (err error) {
	if n.opts.Store != nil {
		err = n.opts.Store.Close()
	}
	for _, dir := range n.dirs {
		err = errors.Join(err, dir.Close())
	}
	return err
}
