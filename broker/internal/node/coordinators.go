package node

import (
	"github.com/kmirror/kmirror/broker/coord"
	"github.com/kmirror/kmirror/broker/internal/replica"
)

// ForCoordinators returns the node as a coordinator's runtime sees it.
func (n *Node) ForCoordinators() coord.Broker { return coordinatorsView{n, n.client} }

type coordinatorsView struct {
	*Node
	*ControllerClient
}

// CoordinatorLog implements coord.Broker.
func (v coordinatorsView) CoordinatorLog(topic string, partition int32) (coord.Log, error) {
	lead, err := v.replicas.Lead(topic, partition, replica.AnyEpoch)
	if err != nil {
		return nil, err
	}
	if damage := lead.Damage(); len(damage) > 0 {
		return nil, damage[0].Cause
	}
	return lead, lead.Log().Err()
}
