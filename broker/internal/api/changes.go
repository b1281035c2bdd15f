package api

import (
	"context"
	"sync"

	"github.com/kmirror/kmirror/broker/metadata"
)

// A changeList collects what one request asks of the controller, to send it all at once.
type changeList struct {
	changes []metadata.Change
	reports []func(error) // reports[i] takes the outcome of changes[i].
}

// add reports refusal if there is one, and otherwise the change's outcome once the list has been sent.
func (l *changeList) add(change metadata.Change, refusal error, report func(error)) {
	if refusal != nil {
		report(refusal)
		return
	}
	l.changes = append(l.changes, change)
	l.reports = append(l.reports, report)
}

func (h *handlers) send(ctx context.Context, timeoutMillis int32, l changeList) {
	ctx, cancel := h.adminContext(ctx, timeoutMillis)
	defer cancel()
	for i, err := range h.Controller().Change(ctx, l.changes...) {
		l.reports[i](err)
	}
}

// catchUpOnce returns a function whose first call waits until the image holds what was changed through other brokers.
// A handler calls it after authorizing, and before it reads the image to work out a change.
func (h *handlers) catchUpOnce(ctx context.Context) func() error {
	return sync.OnceValue(func() error { return h.Controller().CatchUp(ctx) })
}
