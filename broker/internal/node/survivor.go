package node

// This file works on the directories of a node that is not running, and may be all that is left of its cluster.

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"sync"

	"github.com/kmirror/kmirror/broker/internal/controller"
	"github.com/kmirror/kmirror/broker/internal/quorum"
	"github.com/kmirror/kmirror/broker/internal/settings"
	"github.com/kmirror/kmirror/protocol/props"
	"github.com/kmirror/kmirror/storage"
)

// A Survivor is a stopped node, whose directories are locked until Close.
type Survivor struct {
	quorum.Remains
	// caller has only what it takes to call other nodes.
	caller *Node
	dirs   []*storage.Inspection
	// metadataDir is the directory of the metadata log, unless that is opts.Store.
	metadataDir string
	lineage     quorum.Lineage
}

// OpenSurvivor reads a stopped node's metadata. It changes nothing.
func OpenSurvivor(opts Options) (*Survivor, error) {
	s := &Survivor{caller: &Node{opts: opts, config: props.Decode[settings.BrokerConfig](opts.BrokerSchema.Values(opts.Given))}}
	if err := s.open(opts); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

func (s *Survivor) open(opts Options) (err error) {
	for _, path := range opts.Dirs {
		dir, err := storage.Inspect(opts.FS, path)
		if err != nil {
			return err
		}
		s.dirs = append(s.dirs, dir)
		if dir.NodeID >= 0 && dir.NodeID != opts.ID {
			return fmt.Errorf("data directory %s belongs to node %d, but node.id is %d", path, dir.NodeID, opts.ID)
		}
		if store := filepath.Join(path, metadataName); s.metadataDir == "" && opts.Store == nil && quorum.StoreExists(store) {
			s.metadataDir = store
		}
	}
	store := opts.Store
	if store == nil && s.metadataDir != "" {
		if store, err = quorum.ReadStore(s.metadataDir); err != nil {
			return fmt.Errorf("%w; this node cannot be recovered from without a sound metadata/", err)
		}
	}
	if store != nil {
		if s.Remains, err = store.Remains(); err != nil {
			return err
		}
	}
	if store == nil || s.Image.ClusterID == "" {
		return errors.New("log.dirs holds no metadata of a cluster, so there is nothing to recover")
	}
	for i, dir := range s.dirs {
		if dir.ClusterID != "" && dir.ClusterID != s.Image.ClusterID {
			return fmt.Errorf("data directory %s belongs to cluster %s, but metadata/ to cluster %s", opts.Dirs[i], dir.ClusterID, s.Image.ClusterID)
		}
	}
	s.lineage = quorum.Lineage{ClusterID: s.Image.ClusterID, Recovery: s.Image.Recovery}
	return s.caller.secure()
}

// Offsets returns where a log starts and ends. Its error wraps fs.ErrNotExist if no directory has it.
func (s *Survivor) Offsets(id storage.LogID) (start, end int64, err error) {
	for _, dir := range s.dirs {
		start, end, err = dir.Offsets(id)
		if !errors.Is(err, fs.ErrNotExist) {
			break
		}
	}
	return start, end, err
}

// Running lists the other nodes that answer now, and have the log of this cluster. It fails if one has been recovered already.
func (s *Survivor) Running(ctx context.Context) ([]int32, error) {
	opts := s.caller.opts
	addresses := quorumOptions(opts.Node).Seeds()
	for id, v := range s.Voters {
		if id != opts.ID && v.Address != "" && opts.Voters[id] == "" {
			addresses = append(addresses, v.Address)
		}
	}
	ctx, cancel := context.WithTimeout(ctx, 2*s.caller.config.Controller.ElectionTimeout)
	defer cancel()
	answers := make([]*quorum.Standing, len(addresses))
	var wg sync.WaitGroup
	for i, address := range addresses {
		wg.Go(func() {
			if standing, err := s.caller.askStanding(ctx, address); err == nil {
				answers[i] = &standing
			}
		})
	}
	wg.Wait()
	running := map[int32]bool{}
	for _, a := range answers {
		if a == nil || a.Recovering || a.ClusterID != s.lineage.ClusterID {
			continue
		}
		if err := a.Check(s.lineage); errors.Is(err, quorum.ErrLeftBehind) {
			return nil, err
		} else if err == nil {
			running[a.NodeID] = true
		}
	}
	return slices.Sorted(maps.Keys(running)), nil
}

// Recover makes the node the only voter and replica, in one write. It returns where a copy of the old metadata log is kept.
func (s *Survivor) Recover() (kept string, err error) {
	opts := s.caller.opts
	var dirs []string
	for _, dir := range s.dirs {
		dirs = append(dirs, dir.DirectoryID)
	}
	image, err := controller.Survive(s.Image, opts.ID, dirs)
	if err != nil {
		return "", err
	}
	if opts.Store != nil {
		return opts.Store.Restart(opts.ID, image)
	}
	store, err := quorum.OpenStore(s.metadataDir, opts.Logger)
	if err != nil {
		return "", err
	}
	kept, err = store.Restart(opts.ID, image)
	return kept, errors.Join(err, store.Close())
}

// Close unlocks the directories.
func (s *Survivor) Close() (err error) {
	for _, dir := range s.dirs {
		err = errors.Join(err, dir.Close())
	}
	return err
}
