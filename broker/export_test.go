package broker

import "github.com/kmirror/kmirror/broker/internal/group"

// Groups lets a test stand where the transaction coordinator does.
func (h *Host) Groups() *group.Coordinator { return h.groups }
