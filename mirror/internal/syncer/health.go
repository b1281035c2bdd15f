package syncer

import (
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// health is how one mirror's periodic rounds have gone. It is safe for concurrent use.
type health struct {
	log *slog.Logger

	mu         sync.Mutex
	syncs      map[string]mirrormsg.Sync // By kind, once that has run.
	moved      []mirrormsg.MovedOffset   // As of the last poll that was applied.
	note       string                    // On groups that the source may hide.
	belowStart []string                  // The groups that are, as of the last poll that was applied.
}

func newHealth(log *slog.Logger) *health {
	return &health{log: log, syncs: map[string]mirrormsg.Sync{}}
}

// noteError sets the cause of a kind of sync, or with nil clears it. It logs the first of a run of failures.
func (h *health) noteError(k kind, err error, advice string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	s := h.syncs[k.name]
	var old lifecycle.Cause
	if len(s.Causes) > 0 {
		old = lifecycle.Cause{Kind: s.Causes[0].Kind, SinceMillis: s.Causes[0].SinceMillis}
	}
	s.Causes = nil
	if err != nil {
		s.Errors++
		s.Causes = []mirrormsg.Cause{old.Renew(mirrormsg.CauseSync, err, advice, time.Now()).Wire()}
		if !old.IsSet() {
			h.log.Warn("sync fails, and is retried", "kind", k.name, "error", err)
		}
	}
	if err != nil || s.Kind != "" {
		s.Kind = k.name
		h.syncs[k.name] = s
	}
}

// noteSuccess says that all of a kind is here as the source had it at a time.
func (h *health) noteSuccess(k kind, asOf time.Time) {
	h.mu.Lock()
	defer h.mu.Unlock()
	s := h.syncs[k.name]
	s.Kind = k.name
	s.LastSuccessMillis = asOf.UnixMilli()
	h.syncs[k.name] = s
}

func (h *health) setGroups(moved []mirrormsg.MovedOffset, belowStart []string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.moved = moved
	h.belowStart = belowStart
}

func (h *health) setNote(note string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.note = note
}

// describe counts the causes of the plan among those of the groups. The caller owns the result.
func (h *health) describe(kinds []kind, ofPlan []mirrormsg.Cause) (d mirrormsg.DescribedMirror) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.syncs) == 0 && len(ofPlan) == 0 {
		return d
	}
	for _, k := range kinds {
		s := h.syncs[k.name]
		s.Kind = k.name
		s.Causes = slices.Clone(s.Causes)
		if k.polled && !k.share {
			s.Causes = append(s.Causes, ofPlan...)
		}
		d.Syncs = append(d.Syncs, s)
	}
	d.MovedOffsets = slices.Clone(h.moved)
	for _, note := range []string{h.note, belowStartNote(h.belowStart)} {
		if note != "" {
			d.Notes = append(d.Notes, note)
		}
	}
	return d
}
