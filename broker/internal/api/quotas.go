package api

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

// usualQuotaBytes is about what a quota adds to the metadata.
const usualQuotaBytes = 256

// A quotaFilter selects entities.
type quotaFilter struct {
	components []kmsg.DescribeClientQuotasRequestComponent
	// strict leaves out an entity that has a part which no component names.
	strict bool
}

func (f quotaFilter) check() error {
	times := counts(f.components, func(c kmsg.DescribeClientQuotasRequestComponent) string { return c.EntityType })
	for _, c := range f.components {
		switch {
		case new(metadata.QuotaEntity).Part(c.EntityType) == nil:
			return protocol.Errorf(kerr.UnsupportedVersion, "there are no quotas for a %.40q", c.EntityType)
		case times[c.EntityType] > 1:
			return namedTwice(times[c.EntityType], c.EntityType)
		case c.MatchType < kmsg.QuotasMatchTypeExact || c.MatchType > kmsg.QuotasMatchTypeAny:
			return protocol.Errorf(kerr.InvalidRequest, "there is no match type %d", c.MatchType)
		case (c.MatchType == kmsg.QuotasMatchTypeExact) != (c.Match != nil):
			return protocol.Errorf(kerr.InvalidRequest, "an exact match needs a name, and no other takes one")
		case c.EntityType == "ip" && len(times) > 1:
			return protocol.Errorf(kerr.InvalidRequest, "an ip cannot be combined with a user or a client-id")
		}
	}
	return nil
}

func (f quotaFilter) matches(entity metadata.QuotaEntity) bool {
	for _, c := range f.components {
		part := entity.Part(c.EntityType)
		switch {
		case *part == metadata.QuotaName{},
			c.MatchType == kmsg.QuotasMatchTypeExact && (part.Default || part.Name != *c.Match),
			c.MatchType == kmsg.QuotasMatchTypeDefault && !part.Default:
			return false
		}
		*part = metadata.QuotaName{}
	}
	return !f.strict || entity == metadata.QuotaEntity{}
}

// describeQuotas serves DescribeClientQuotas v0-1.
func (h *handlers) describeQuotas(_ context.Context, who *protocol.Caller, req *kmsg.DescribeClientQuotasRequest) kmsg.Response {
	filter := quotaFilter{req.Components, req.Strict}
	if err := cmp.Or(h.AuthorizeCluster(who, kmsg.ACLOperationDescribeConfigs), filter.check()); err != nil {
		return &kmsg.DescribeClientQuotasResponse{ErrorCode: protocol.Code(err), ErrorMessage: protocol.Message(err)}
	}
	values := map[metadata.QuotaEntity][]kmsg.DescribeClientQuotasResponseEntryValue{}
	for q, stored := range h.Quotas().All(h.Image()) {
		if !filter.matches(q.QuotaEntity) {
			continue
		}
		value := kmsg.DescribeClientQuotasResponseEntryValue{Key: q.Kind, Value: stored.Value}
		if stored.Origin != "" {
			value.UnknownTags.Set(metadata.QuotaOriginTag, []byte(stored.Origin))
		}
		values[q.QuotaEntity] = append(values[q.QuotaEntity], value)
	}
	resp := &kmsg.DescribeClientQuotasResponse{Entries: []kmsg.DescribeClientQuotasResponseEntry{}} // Null stands for an error.
	for _, entity := range slices.SortedFunc(maps.Keys(values), compareEntities) {
		slices.SortFunc(values[entity], func(a, b kmsg.DescribeClientQuotasResponseEntryValue) int { return cmp.Compare(a.Key, b.Key) })
		resp.Entries = append(resp.Entries, kmsg.DescribeClientQuotasResponseEntry{Entity: describeEntity(entity), Values: values[entity]})
	}
	return resp
}

func compareEntities(a, b metadata.QuotaEntity) int {
	return cmp.Or(cmp.Compare(a.User.Name, b.User.Name), cmp.Compare(a.ClientID.Name, b.ClientID.Name), cmp.Compare(a.IP.Name, b.IP.Name))
}

func describeEntity(entity metadata.QuotaEntity) (parts []kmsg.DescribeClientQuotasResponseEntryEntity) {
	for _, entityType := range metadata.QuotaEntityTypes() {
		if part := entity.Part(entityType); part.Default {
			parts = append(parts, kmsg.DescribeClientQuotasResponseEntryEntity{Type: entityType})
		} else if part.Name != "" {
			parts = append(parts, kmsg.DescribeClientQuotasResponseEntryEntity{Type: entityType, Name: &part.Name})
		}
	}
	return parts
}

// alterQuotas serves AlterClientQuotas v0-1. Each entity's changes succeed or fail together.
func (h *handlers) alterQuotas(ctx context.Context, who *protocol.Caller, req *kmsg.AlterClientQuotasRequest) kmsg.Response {
	refusal := h.AuthorizeCluster(who, kmsg.ACLOperationAlterConfigs)
	if refusal == nil && h.Image().Format < metadata.FormatQuotas {
		refusal = protocol.Errorf(kerr.UnsupportedVersion, "quotas need format version %d; finish upgrading every node first",
			metadata.FormatQuotas)
	}
	resp := &kmsg.AlterClientQuotasResponse{Entries: make([]kmsg.AlterClientQuotasResponseEntry, len(req.Entries))}
	noRoom := h.Controller().RoomToGrow(int64(len(req.Entries)) * usualQuotaBytes)
	seen := map[metadata.QuotaEntity]int{}
	unenforced := map[string]bool{}
	var list changeList
	for i, e := range req.Entries {
		out := &resp.Entries[i]
		var entity metadata.QuotaEntity
		err := refusal
		for _, part := range e.Entity {
			out.Entity = append(out.Entity, kmsg.AlterClientQuotasResponseEntryEntity{Type: part.Type, Name: part.Name})
			err = cmp.Or(err, entity.Add(part.Type, part.Name))
		}
		seen[entity]++
		puts, invalid := quotaEntries(entity, e.Ops)
		err = cmp.Or(err, invalid, namedTwice(seen[entity], "the entity"))
		for _, op := range e.Ops {
			if !op.Remove {
				err = cmp.Or(err, noRoom)
			}
			if err == nil && !op.Remove && !req.ValidateOnly && !(metadata.Quota{Kind: op.Key}).Enforced() {
				unenforced[op.Key] = true
			}
		}
		if err == nil && len(puts) == 0 {
			continue
		}
		list.add(metadata.Change{Put: puts, ValidateOnly: req.ValidateOnly}, err, func(err error) {
			out.ErrorCode = protocol.Code(err)
			out.ErrorMessage = protocol.Message(err)
		})
	}
	h.send(ctx, 0, list)
	if len(unenforced) > 0 {
		h.Logger().Warn("these kinds of quota are stored, and are not enforced", "quotas", slices.Sorted(maps.Keys(unenforced)))
	}
	return resp
}

func quotaEntries(entity metadata.QuotaEntity, ops []kmsg.AlterClientQuotasRequestEntryOp) (puts []metadata.Entry, err error) {
	times := counts(ops, func(op kmsg.AlterClientQuotasRequestEntryOp) string { return op.Key })
	for _, op := range ops {
		q := metadata.Quota{QuotaEntity: entity, Kind: op.Key}
		if err := cmp.Or(q.Check(), namedTwice(times[op.Key], op.Key)); err != nil {
			return nil, err
		}
		if op.Remove {
			puts = append(puts, q.Entry(nil))
			continue
		}
		if err := q.CheckValue(op.Value); err != nil {
			return nil, err
		}
		puts = append(puts, q.Entry(&metadata.QuotaValue{Value: op.Value}))
	}
	return puts, nil
}
