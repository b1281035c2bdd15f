package api

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
	"golang.org/x/sync/errgroup"

	"github.com/kmirror/kmirror/broker/internal/node"
	"github.com/kmirror/kmirror/broker/internal/settings"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/props"
)

// maxParallelAlters is how many resources of one request are altered at once, and so share a write to the metadata log.
const maxParallelAlters = 256

type (
	setting = kmsg.DescribeConfigsResponseResourceConfig
	synonym = kmsg.DescribeConfigsResponseResourceConfigConfigSynonym
)

// resourceKind authorizes op on a config resource, and returns its kind.
func (h *handlers) resourceKind(who *protocol.Caller, op kmsg.ACLOperation, id metadata.Resource) (node.ConfigResource, error) {
	kind, ok := h.ConfigResources[id.Type]
	if !ok {
		return kind, protocol.Errorf(kerr.InvalidRequest, "this broker has no settings of resource type %d", id.Type)
	}
	return kind, kind.Authorize(who, op, id.Name)
}

// resource is resourceKind that also returns the resource's own settings.
func (h *handlers) resource(
	who *protocol.Caller, op kmsg.ACLOperation, id metadata.Resource,
) (node.ConfigResource, map[string]string, error) {
	kind, err := h.resourceKind(who, op, id)
	if err != nil {
		return kind, nil, err
	}
	own, err := kind.Own(id.Name)
	return kind, own, err
}

// describeConfigs serves DescribeConfigs v1-4.
func (h *handlers) describeConfigs(_ context.Context, who *protocol.Caller, req *kmsg.DescribeConfigsRequest) kmsg.Response {
	resp := req.ResponseKind().(*kmsg.DescribeConfigsResponse)
	// Resources whose own settings are the same share one description, so that naming many costs little.
	described := map[ownSettings][]setting{}
	for _, r := range req.Resources {
		out := kmsg.DescribeConfigsResponseResource{ResourceType: r.ResourceType, ResourceName: r.ResourceName}
		kind, own, err := h.resource(who, kmsg.ACLOperationDescribeConfigs, metadata.Resource{Type: r.ResourceType, Name: r.ResourceName})
		switch key := ownSettingsOf(r.ResourceType, own); {
		case err != nil:
		case r.ResourceType == kmsg.ConfigResourceTypeBroker:
			out.Configs, err = h.describeBroker(kind.Schema, r.ResourceName, own)
			trimDetail(out.Configs, req)
		case described[key] == nil:
			described[key] = h.describeSettings(kind, own)
			trimDetail(described[key], req)
			fallthrough
		default:
			out.Configs = described[key]
		}
		out.Configs = onlyNamed(out.Configs, r.ConfigNames)
		out.ErrorCode = protocol.Code(err)
		out.ErrorMessage = protocol.Message(err)
		resp.Resources = append(resp.Resources, out)
	}
	return resp
}

// ownSettings is all that the description of a resource other than a broker depends on, as a map's key.
type ownSettings struct {
	kind   kmsg.ConfigResourceType
	values string
}

func ownSettingsOf(kind kmsg.ConfigResourceType, own map[string]string) ownSettings {
	return ownSettings{kind, fmt.Sprintf("%q", own)} // In order of name.
}

// trimDetail removes what a request did not ask for.
func trimDetail(all []setting, req *kmsg.DescribeConfigsRequest) {
	for i := range all {
		if !req.IncludeSynonyms {
			all[i].ConfigSynonyms = nil
		}
		if !req.IncludeDocumentation {
			all[i].Documentation = nil
		}
	}
}

// onlyNamed returns the settings that have one of names, or all if there are no names.
func onlyNamed(all []setting, names []string) (named []setting) {
	if len(names) == 0 {
		return all
	}
	for _, s := range all {
		if slices.Contains(names, s.Name) {
			named = append(named, s)
		}
	}
	return named
}

// synonyms lists, in order of precedence, the values that layers give to any of names.
func synonyms(layers []node.Layer, names ...string) (found []synonym) {
	for _, name := range names {
		for _, layer := range layers {
			if value, ok := layer.Values[name]; ok {
				found = append(found, synonym{Name: name, Value: &value, Source: layer.Source})
			}
		}
	}
	return found
}

func describeSetting(def props.Def, value string, from []synonym) setting {
	types := map[props.Type]kmsg.ConfigType{
		props.String: kmsg.ConfigTypeString, props.Bool: kmsg.ConfigTypeBoolean, props.Int: kmsg.ConfigTypeInt, props.Long: kmsg.ConfigTypeLong,
		props.Double: kmsg.ConfigTypeDouble, props.List: kmsg.ConfigTypeList, props.Password: kmsg.ConfigTypePassword,
	}
	s := setting{
		Name: def.Name, Value: &value, ReadOnly: !def.Dynamic, Source: kmsg.ConfigSourceDefaultConfig, IsSensitive: def.Type == props.Password,
		ConfigSynonyms: from, ConfigType: types[def.Type], Documentation: &def.Doc,
	}
	if len(from) > 0 {
		s.Source = from[0].Source
	}
	if s.IsSensitive || value == "" && def.Type != props.String && def.Type != props.List {
		s.Value = nil
	}
	for i := 0; s.IsSensitive && i < len(from); i++ {
		from[i].Value = nil
	}
	return s
}

// describeSettings describes a resource whose settings may fall back to the broker's.
func (h *handlers) describeSettings(kind node.ConfigResource, own map[string]string) (all []setting) {
	brokerSchema, _ := h.Schemas()
	layers := h.BrokerLayers(h.Image())
	values := settings.TopicValues(kind.Schema, own, h.Settings())
	for _, def := range kind.Schema.Defs() {
		from := append(synonyms([]node.Layer{{Source: kind.Source, Values: own}}, def.Name), synonyms(layers, def.Fallback...)...)
		for _, name := range def.Fallback[:min(1, len(def.Fallback))] { // Kafka lists no default in minutes or hours.
			if fallback, _ := brokerSchema.Lookup(name); fallback.Default != "" {
				from = append(from, synonym{Name: name, Value: &fallback.Default, Source: kmsg.ConfigSourceDefaultConfig})
			}
		}
		all = append(all, describeSetting(def, values.String(def.Name), from))
	}
	for _, name := range slices.Sorted(maps.Keys(own)) {
		if _, known := kind.Schema.Lookup(name); !known { // An unknown setting may be a secret.
			all = append(all, setting{Name: name, Source: kind.Source, IsSensitive: true})
		}
	}
	return all
}

// describeBroker describes this broker or, for an empty name, just the defaults that have been set for all brokers.
func (h *handlers) describeBroker(schema *props.Schema, name string, own map[string]string) (all []setting, err error) {
	layers := h.BrokerLayers(h.Image())
	values := h.Settings()
	if name == "" {
		layers = []node.Layer{{Source: kmsg.ConfigSourceDynamicDefaultBrokerConfig, Values: own}}
		values = schema.Values(own)
	} else if name != strconv.Itoa(int(h.ID())) {
		return nil, protocol.Errorf(kerr.InvalidRequest, "this is broker %d; ask broker %s for its own settings", h.ID(), name)
	}
	for _, def := range schema.Defs() {
		from := synonyms(layers, def.Name)
		if name == "" && len(from) == 0 {
			continue
		}
		if name != "" && def.Default != "" {
			from = append(from, synonym{Name: def.Name, Value: &def.Default, Source: kmsg.ConfigSourceDefaultConfig})
		}
		all = append(all, describeSetting(def, values.String(def.Name), from))
	}
	return all, nil
}

// An alteration is one resource's share of either alter request.
type alteration struct {
	id      metadata.Resource
	replace bool // Settings that configs leaves out are deleted, as in AlterConfigs.
	configs []kmsg.IncrementalAlterConfigsRequestResourceConfig
}

// alterConfigs serves AlterConfigs v0-2, which replaces all of a resource's own settings.
func (h *handlers) alterConfigs(ctx context.Context, who *protocol.Caller, req *kmsg.AlterConfigsRequest) kmsg.Response {
	resp := req.ResponseKind().(*kmsg.AlterConfigsResponse)
	all := make([]alteration, len(req.Resources))
	for i, r := range req.Resources {
		all[i] = alteration{id: metadata.Resource{Type: r.ResourceType, Name: r.ResourceName}, replace: true}
		for _, c := range r.Configs {
			all[i].configs = append(all[i].configs, kmsg.IncrementalAlterConfigsRequestResourceConfig{Name: c.Name, Value: c.Value})
		}
	}
	for i, err := range h.alterAll(ctx, who, all, req.ValidateOnly) {
		resp.Resources = append(resp.Resources, kmsg.AlterConfigsResponseResource{
			ResourceType: all[i].id.Type, ResourceName: all[i].id.Name, ErrorCode: protocol.Code(err), ErrorMessage: protocol.Message(err),
		})
	}
	return resp
}

// incrementalAlterConfigs serves IncrementalAlterConfigs v0-1.
func (h *handlers) incrementalAlterConfigs(
	ctx context.Context, who *protocol.Caller, req *kmsg.IncrementalAlterConfigsRequest,
) kmsg.Response {
	resp := req.ResponseKind().(*kmsg.IncrementalAlterConfigsResponse)
	all := make([]alteration, len(req.Resources))
	for i, r := range req.Resources {
		all[i] = alteration{id: metadata.Resource{Type: r.ResourceType, Name: r.ResourceName}, configs: r.Configs}
	}
	for i, err := range h.alterAll(ctx, who, all, req.ValidateOnly) {
		resp.Resources = append(resp.Resources, kmsg.IncrementalAlterConfigsResponseResource{
			ResourceType: all[i].id.Type, ResourceName: all[i].id.Name, ErrorCode: protocol.Code(err), ErrorMessage: protocol.Message(err),
		})
	}
	return resp
}

func (h *handlers) alterAll(ctx context.Context, who *protocol.Caller, all []alteration, validateOnly bool) []error {
	ctx, cancel := h.RequestContext(protocol.WithCaller(ctx, *who))
	defer cancel()
	times := counts(all, func(a alteration) metadata.Resource { return a.id })
	outcomes := make([]error, len(all))
	catchUp := h.catchUpOnce(ctx)
	var group errgroup.Group
	group.SetLimit(maxParallelAlters)
	for i, a := range all {
		kind, err := h.resourceKind(who, kmsg.ACLOperationAlterConfigs, a.id)
		outcomes[i] = cmp.Or(namedTwice(times[a.id], a.id.Name), err)
		if outcomes[i] == nil {
			outcomes[i] = catchUp()
		}
		if outcomes[i] != nil {
			continue
		}
		group.Go(func() error {
			outcomes[i] = h.Controller().EditInTurn(ctx, a.id, func() error { return h.alter(ctx, kind, a, validateOnly) })
			return nil
		})
	}
	_ = group.Wait() // The errors are in outcomes.
	return outcomes
}

// alter works out and checks an edit on the settings as they are, and does so again if they change before it is decided.
func (h *handlers) alter(ctx context.Context, kind node.ConfigResource, a alteration, validateOnly bool) error {
	for {
		own, err := kind.Own(a.id.Name)
		if err != nil {
			return err
		}
		edit, err := a.edit(kind.Schema, settings.TopicValues(kind.Schema, own, h.Settings()))
		if err != nil {
			return err
		}
		edit.Base = metadata.Digest(own)
		err = kind.Alter(ctx, a.id.Name, edit, validateOnly)
		if !errors.Is(err, metadata.ErrConflict) || ctx.Err() != nil {
			return err
		}
	}
}

// edit turns appending to a list, and subtracting from one, into setting it.
func (a alteration) edit(schema *props.Schema, current props.Values) (metadata.Edit, error) {
	edit := metadata.Edit{Replace: a.replace, Set: map[string]string{}}
	times := counts(a.configs, func(c kmsg.IncrementalAlterConfigsRequestResourceConfig) string { return c.Name })
	for _, c := range a.configs {
		switch def, _ := schema.Lookup(c.Name); {
		case times[c.Name] > 1:
			return edit, namedTwice(times[c.Name], c.Name)
		case c.Op == kmsg.IncrementalAlterConfigOpDelete:
			edit.Delete = append(edit.Delete, c.Name)
		case c.Value == nil:
			return edit, protocol.Errorf(kerr.InvalidRequest, "setting %s has no value", c.Name)
		case c.Op == kmsg.IncrementalAlterConfigOpSet:
			edit.Set[c.Name] = *c.Value
		case c.Op != kmsg.IncrementalAlterConfigOpAppend && c.Op != kmsg.IncrementalAlterConfigOpSubtract:
			return edit, protocol.Errorf(kerr.InvalidRequest, "there is no operation %d on a setting", c.Op)
		case def.Type != props.List:
			return edit, protocol.Errorf(kerr.InvalidConfig, "%s is not a list, so it cannot be appended to or subtracted from", c.Name)
		default:
			items := current.List(c.Name)
			for _, item := range schema.Values(map[string]string{c.Name: *c.Value}).List(c.Name) {
				if c.Op == kmsg.IncrementalAlterConfigOpSubtract {
					items = slices.DeleteFunc(items, func(have string) bool { return have == item })
				} else if !slices.Contains(items, item) {
					items = append(items, item)
				}
			}
			edit.Set[c.Name] = strings.Join(items, ",")
		}
	}
	return edit, nil
}

// listConfigResources serves ListConfigResources v0-1. Version 0 lists client metrics subscriptions, of which there are none.
func (h *handlers) listConfigResources(_ context.Context, who *protocol.Caller, req *kmsg.ListConfigResourcesRequest) kmsg.Response {
	resp := req.ResponseKind().(*kmsg.ListConfigResourcesResponse)
	types := slices.Compact(slices.Sorted(slices.Values(req.ResourceTypes)))
	resp.ErrorCode = protocol.Code(h.AuthorizeCluster(who, kmsg.ACLOperationDescribeConfigs))
	if resp.ErrorCode != 0 || req.Version == 0 {
		return resp
	}
	if len(types) == 0 { // Kafka's own types, since its clients know no others.
		types = []int8{int8(kmsg.ConfigResourceTypeTopic), int8(kmsg.ConfigResourceTypeBroker), int8(groupResource)}
	}
	for _, t := range types {
		const brokerLogger, clientMetrics = 8, 16 // Kafka has these, and we have none of either.
		if kind, ok := h.ConfigResources[kmsg.ConfigResourceType(t)]; ok {
			for _, name := range kind.List() {
				resp.ConfigResources = append(resp.ConfigResources, kmsg.ListConfigResourcesResponseConfigResource{Name: name, Type: t})
			}
		} else if t != brokerLogger && t != clientMetrics {
			resp.ErrorCode = kerr.UnsupportedVersion.Code
			resp.ConfigResources = nil
			break
		}
	}
	return resp
}
