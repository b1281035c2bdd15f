package api

// This file defines the broker's own kinds of config resource: topics, brokers and groups.

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strconv"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/internal/node"
	"github.com/kmirror/kmirror/broker/internal/settings"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/props"
)

// The config RPCs' numbers for groups, which kmsg has no names for.
const (
	groupResource kmsg.ConfigResourceType = 32
	groupSource   kmsg.ConfigSource       = 8
)

func (h *handlers) addConfigResources() {
	_, topicSchema := h.Schemas()
	h.ConfigResources[kmsg.ConfigResourceTypeTopic] = node.ConfigResource{
		Schema: topicSchema, Source: kmsg.ConfigSourceDynamicTopicConfig, Authorize: h.AuthorizeTopic,
		List: func() []string { return h.Image().TopicNames() },
		Own: func(name string) (map[string]string, error) {
			if t := h.Image().Topics[name]; t != nil {
				return t.Configs, nil
			}
			return nil, cmp.Or(metadata.CheckName(name), metadata.UnknownTopic(name))
		},
		Alter: func(ctx context.Context, name string, edit metadata.Edit, validateOnly bool) error {
			var own map[string]string
			if t := h.Image().Topics[name]; t != nil {
				own = t.Configs
			}
			if err := h.checkTopicSettings(own, edit); err != nil {
				return err
			}
			return h.Controller().Change(ctx, metadata.Change{
				AlterTopic: &metadata.AlterTopic{Name: name, Edit: edit}, ValidateOnly: validateOnly,
			})[0]
		},
	}
	h.ConfigResources[kmsg.ConfigResourceTypeBroker] = h.brokerResource()
	h.ConfigResources[groupResource] = h.groupResource()
}

// checkEdit checks the values that an edit sets, and that it touches only settings that can change live.
func checkEdit(schema *props.Schema, own map[string]string, edit metadata.Edit, readOnly func(name string) error) error {
	for _, name := range slices.Concat(slices.Sorted(maps.Keys(edit.Set)), edit.Delete) {
		value, sets := edit.Set[name]
		if current, has := own[name]; has == sets && current == value {
			continue
		}
		if def, known := schema.Lookup(name); known && !def.Dynamic {
			return readOnly(name)
		}
		if err := schema.Check(name, value); sets && err != nil {
			return protocol.Errorf(kerr.InvalidConfig, "%w", err)
		}
	}
	return nil
}

func (h *handlers) checkTopicSettings(own map[string]string, edit metadata.Edit) error {
	_, schema := h.Schemas()
	err := checkEdit(schema, own, edit, func(name string) error {
		return protocol.Errorf(kerr.InvalidConfig, "%s cannot be set or deleted by a client", name)
	})
	v := h.TopicConfig(h.Image(), &metadata.Topic{Configs: edit.Applied(own)})
	if least, most := v.MinCompactionLag.Milliseconds(), v.MaxCompactionLag.Milliseconds(); err == nil && least > most {
		err = protocol.Errorf(kerr.InvalidConfig, "min.compaction.lag.ms (%d) is above max.compaction.lag.ms (%d)", least, most)
	}
	return err
}

// storedResource is a kind whose settings are in the image's Configs. check is given a resource's settings and an edit to them.
func (h *handlers) storedResource(
	kind kmsg.ConfigResourceType, checkName func(string) error, check func(map[string]string, metadata.Edit) error,
) node.ConfigResource {
	own := func(name string) (map[string]string, error) {
		return h.Image().Configs[metadata.Resource{Type: kind, Name: name}], checkName(name)
	}
	return node.ConfigResource{
		Own: own,
		List: func() (names []string) {
			for r := range h.Image().Configs {
				if r.Type == kind {
					names = append(names, r.Name)
				}
			}
			return slices.Sorted(slices.Values(names))
		},
		Alter: func(ctx context.Context, name string, edit metadata.Edit, validateOnly bool) error {
			current, err := own(name)
			if err = cmp.Or(err, check(current, edit)); err != nil {
				return err
			}
			set := &metadata.SetConfigs{Resource: metadata.Resource{Type: kind, Name: name}, Edit: edit}
			return h.Controller().Change(ctx, metadata.Change{SetConfigs: set, ValidateOnly: validateOnly})[0]
		},
	}
}

func (h *handlers) brokerResource() node.ConfigResource {
	schema, _ := h.Schemas()
	r := h.storedResource(kmsg.ConfigResourceTypeBroker, func(name string) error {
		if id, err := strconv.ParseInt(name, 10, 32); name != "" && (err != nil || id < 0 || strconv.Itoa(int(id)) != name) {
			return protocol.Errorf(kerr.InvalidRequest, "%q is not a broker id, nor empty for the defaults of all brokers", name)
		}
		return nil
	}, func(own map[string]string, edit metadata.Edit) error {
		return checkEdit(schema, own, edit, func(name string) error {
			return protocol.Errorf(kerr.InvalidRequest, "%s cannot be changed while the broker runs; set it in server.properties", name)
		})
	})
	r.Schema = schema
	r.Source = kmsg.ConfigSourceDynamicBrokerConfig
	r.Authorize = func(who *protocol.Caller, op kmsg.ACLOperation, _ string) error { return h.AuthorizeCluster(who, op) }
	r.List = func() (ids []string) {
		for _, id := range slices.Sorted(maps.Keys(h.Image().Brokers)) {
			ids = append(ids, strconv.Itoa(int(id)))
		}
		return ids
	}
	return r
}

func (h *handlers) groupResource() node.ConfigResource {
	r := h.storedResource(groupResource, func(name string) error {
		if name == "" {
			return protocol.Errorf(kerr.InvalidRequest, "a group's name cannot be empty")
		}
		return nil
	}, func(own map[string]string, edit metadata.Edit) error {
		if err := settings.CheckGroup(edit.Applied(own), h.Settings()); err != nil {
			return protocol.Errorf(kerr.InvalidConfig, "%w", err)
		}
		return nil
	})
	r.Schema = settings.Group()
	r.Source = groupSource
	r.Authorize = func(who *protocol.Caller, op kmsg.ACLOperation, name string) error {
		return h.Authorize(who, op, kmsg.ACLResourceTypeGroup, name)
	}
	return r
}
