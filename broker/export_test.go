package broker

import (
	"github.com/kmirror/kmirror/broker/internal/group"
	"github.com/kmirror/kmirror/broker/internal/replica"
)

// Groups lets a test stand where the transaction coordinator does.
func (h *Host) Groups() *group.Coordinator { return h.groups }

// Replica returns all of a leadership, for tests that write as the broker does.
func (l *Lead) Replica() *replica.Lead { return l.inner() }
