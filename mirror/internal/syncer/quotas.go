package syncer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/intent"
)

// A QuotaDiff is how this cluster's client quotas differ from a source's.
type QuotaDiff struct {
	// Due holds the value that each quota should have, or nil for one that should go.
	Due map[metadata.Quota]*metadata.QuotaValue
	// Notes tell of what differs, or may differ, and is left as it is.
	Notes []string
}

// DiffQuotas changes only the quotas that are missing here or were copied from this source. It takes none that the source has
// copied from us, which would otherwise come back after it was removed here.
func DiffQuotas(ours, theirs map[metadata.Quota]metadata.QuotaValue, ourID, sourceID string) QuotaDiff {
	diff := QuotaDiff{Due: map[metadata.Quota]*metadata.QuotaValue{}}
	for q, their := range theirs {
		switch our, exists := ours[q]; {
		case their.Origin == ourID || our.Value == their.Value:
		case exists && our.Origin != sourceID:
			const format = "the quota %s is %v on the source, and stays %v as it was set here"
			diff.Notes = append(diff.Notes, fmt.Sprintf(format, q, their.Value, our.Value))
		default:
			diff.Due[q] = &metadata.QuotaValue{Value: their.Value, Origin: sourceID}
		}
	}
	for q, our := range ours {
		if their, exists := theirs[q]; our.Origin == sourceID && (!exists || their.Origin == ourID) {
			diff.Due[q] = nil
		}
	}
	return diff
}

// CompareQuotas reads the source's quotas, and returns DiffQuotas for them.
func (r *Round) CompareQuotas(ctx context.Context) (QuotaDiff, error) {
	return r.compareQuotas(ctx, r.syncer.intents.View())
}

func (r *Round) compareQuotas(ctx context.Context, v *intent.View) (QuotaDiff, error) {
	if len(r.Topics) == 0 || !r.Mirror.Settings.Quotas || v.Image.Format < metadata.FormatQuotas {
		return QuotaDiff{}, nil
	}
	theirs, err := r.client.Quotas(ctx, r.Listing.Brokers)
	switch {
	case errors.Is(err, kerr.UnsupportedVersion):
		return QuotaDiff{}, nil
	case errors.Is(err, kerr.ClusterAuthorizationFailed): // No record depends on quotas, so this must not stop a promotion.
		const note = "client quotas are not copied: grant DESCRIBE_CONFIGS on the source's cluster, or set mirror.quotas.enable=false"
		return QuotaDiff{Notes: []string{note}}, nil
	case err != nil:
		return QuotaDiff{}, err
	}
	source := r.Mirror.Entry.SourceClusterID
	diff := DiffQuotas(v.Image.Quotas(), theirs, v.Image.ClusterID, source)
	if len(diff.Due) > 0 && hasFailedOver(v, source) {
		for q := range diff.Due {
			diff.Notes = append(diff.Notes, fmt.Sprintf("the quota %s differs, and is left as it is since a topic has failed over", q))
		}
		diff.Due = nil
	}
	slices.Sort(diff.Notes)
	return diff, nil
}

// hasFailedOver reports whether applications of a source may be running here. A quota does not say which topics it is for.
func hasFailedOver(v *intent.View, sourceID string) bool {
	for _, t := range v.Topics {
		if t.Removed() && t.Entry.SourceClusterID == sourceID {
			return true
		}
	}
	return false
}

// syncQuotas decides again whenever a topic has been removed, or a quota set here, between its view and its changes.
func (r *Round) syncQuotas(ctx context.Context) error {
	for {
		v := r.syncer.intents.View()
		diff, err := r.compareQuotas(ctx, v)
		if err != nil || len(diff.Due) == 0 {
			return err
		}
		var changes []metadata.Change
		for q, value := range diff.Due {
			asIs := q.Entry(nil)
			asIs.Value = v.Image.Entries(asIs.Space)[asIs.Key]
			changes = append(changes, metadata.Change{
				Require: []metadata.Entry{asIs, v.NoFailoverSince(r.Mirror)}, Put: []metadata.Entry{q.Entry(value)},
			})
		}
		switch err := cmp.Or(r.syncer.host.Change(ctx, changes...)...); {
		case err == nil:
			return nil
		case !errors.Is(err, metadata.ErrConflict):
			return fmt.Errorf("store the source's client quotas: %w", err)
		}
	}
}
