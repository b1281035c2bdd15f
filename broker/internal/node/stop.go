package node

import (
	"context"
	"errors"
	"time"

	"github.com/kmirror/kmirror/broker/internal/quorum"
	"github.com/kmirror/kmirror/broker/metadata"
)

// handoverTimeout bounds a controlled shutdown.
const handoverTimeout = 30 * time.Second

// HandOver moves this node's leaderships to others, so that stopping costs clients only a retry.
func (n *Node) HandOver() {
	n.stopping.Store(true)
	select {
	case <-n.ready:
	default:
		return
	}
	if len(n.Image().Brokers) == 1 || !n.config.Controller.ControlledShutdown {
		return
	}
	ctx, cancel := context.WithTimeout(n.ctx, handoverTimeout)
	defer cancel()
	n.wg.Go(func() { n.cancelWhenLeaderless(ctx, cancel) })
	err := n.setState(ctx, metadata.Stopping)
	if err == nil {
		err = n.setState(ctx, metadata.Fenced)
	}
	if err != nil {
		n.opts.Logger.Warn("stopping without handing over partitions", "error", err)
		return
	}
	n.quorum.Resign()
}

// cancelWhenLeaderless spares the last voters of a cluster that is being stopped the wait for a quorum that has gone.
func (n *Node) cancelWhenLeaderless(ctx context.Context, cancel func()) {
	for ctx.Err() == nil {
		term := n.quorum.Term()
		var expired <-chan time.Time
		if term.Leader < 0 {
			expired = time.After(n.config.Controller.ElectionTimeout * 3 / 2)
		}
		select {
		case <-expired:
			cancel()
		case <-term.Ended:
		case <-ctx.Done():
		}
	}
}

// Halt ends the node's goroutines and tasks, and its leaderships. Call it once, then stop the handlers, then Close.
func (n *Node) Halt() error {
	n.cancel(ErrStopped)
	err := n.quorum.Close()
	n.wg.Wait()
	if n.replicas != nil {
		n.replicas.Close()
	}
	return err
}

// Close closes the node's files. If clean is set, its next start may keep its places in ISRs.
func (n *Node) Close(clean bool) (err error) {
	n.peers.close()
	if clean && n.replicas != nil {
		// The next start uses the clean epoch only if each data directory also has its mark of a clean shutdown,
		// which it writes once its logs are on disk.
		err = n.opts.Store.SetCleanEpoch(n.client.epoch)
	}
	if quorum.IsShortage(err) {
		n.opts.Logger.Warn("cannot record the clean stop, so the next start counts as one after a crash", "error", err)
		err = nil
	}
	return errors.Join(err, n.closeFiles())
}
