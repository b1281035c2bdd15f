package drill

// This file gives the drill's node what is not records: topics, settings, ACLs, quotas and the groups' offsets.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/text"
)

// owner holds the drill's topics read-only while they are copied, and commits the groups' offsets.
const owner = "drill"

func readOnly(ending bool) *metadata.ReadOnly {
	return &metadata.ReadOnly{Owner: owner, Reason: "until the drill has copied it", Ending: ending}
}

func (c *copier) change(ctx context.Context, what string, changes []metadata.Change) error {
	if err := cmp.Or(c.host.Change(ctx, changes...)...); err != nil {
		return fmt.Errorf("%s in the drill: %w", what, err)
	}
	return nil
}

// copyAccess copies the standby's ACLs and quotas. It refuses to open to the network what the standby guards.
func (c *copier) copyAccess(ctx context.Context) error {
	listing, err := c.from.client.List(ctx, []string{})
	if err != nil {
		return err
	}
	access, err := c.from.client.Access(ctx, listing.Brokers, c.host.Image().ClusterID)
	if err != nil && !errors.Is(err, remote.ErrNoACLs) {
		return err
	}
	if err := c.checkExposure(len(access.ACLs) > 0); err != nil {
		return err
	}
	var changes []metadata.Change
	for _, acl := range access.ACLs {
		changes = append(changes, metadata.Change{CreateACL: &metadata.OwnedACL{ACL: acl}})
	}
	quotas, err := c.from.client.Quotas(ctx, listing.Brokers)
	if errors.Is(err, kerr.ClusterAuthorizationFailed) {
		c.find("the drill has no client quotas, since it lacks DESCRIBE_CONFIGS on the standby's cluster")
	} else if err != nil {
		return err
	}
	for quota, value := range quotas {
		changes = append(changes, metadata.Change{Put: []metadata.Entry{quota.Entry(&value)}})
	}
	return c.change(ctx, "store the ACLs and quotas", changes)
}

func (c *copier) checkExposure(hasACLs bool) error {
	address := c.host.UnguardedAddress()
	if address != "" && (hasACLs || c.from.secured && c.host.CanLogIn("User:ANONYMOUS")) {
		const format = "the standby guards its data, and whoever connects at %s could read the drill's copy; " +
			"listen on loopback, or give a server.properties with a login and authorizer.class.name"
		return fmt.Errorf(format, address)
	}
	if hasACLs && c.host.Settings().String("authorizer.class.name") == "" {
		c.find("the drill holds the standby's ACLs and does not enforce them; to test them, give it a server.properties with an authorizer")
	}
	return nil
}

// createTopics gives the node the topics and partitions of a cut that it lacks.
func (c *copier) createTopics(ctx context.Context, at cut) error {
	image := c.host.Image()
	var changes []metadata.Change
	var missing []string
	partitions := map[string]int{}
	for _, t := range at.topics {
		partitions[t.Topic] = len(t.Outlines)
		if ours := image.Topics[t.Topic]; ours == nil {
			missing = append(missing, t.Topic)
		} else if len(ours.Partitions) < len(t.Outlines) {
			changes = append(changes, metadata.Change{AlterTopic: &metadata.AlterTopic{Name: t.Topic, Owner: owner, Partitions: len(t.Outlines)}})
		} else if ours.ReadOnly == nil {
			return fmt.Errorf("a client has created %s in the drill before it was copied", t.Topic)
		}
	}
	if len(missing) > 0 {
		listing, err := c.from.client.List(ctx, missing)
		if err != nil {
			return err
		}
		settings, err := c.from.client.Settings(ctx, missing)
		if err != nil {
			return err
		}
		for _, name := range missing {
			if err := cmp.Or(listing.Topics[name].Err, settings[name].Err); err != nil {
				return fmt.Errorf("%s: %w; the drill needs READ and DESCRIBE_CONFIGS on the standby's topics", name, err)
			}
			changes = append(changes, metadata.Change{CreateTopic: &metadata.CreateTopic{
				Name:              name,
				ID:                listing.Topics[name].ID,
				Partitions:        partitions[name],
				ReplicationFactor: 1,
				Configs:           c.overrides(settings[name].Settings),
				ReadOnly:          readOnly(false),
			}})
		}
	}
	return c.change(ctx, "create the topics", changes)
}

// overrides returns the settings that put the standby's values in force in a topic here, whatever this node's defaults are.
func (c *copier) overrides(theirs map[string]remote.Setting) map[string]string {
	defaults := c.host.TopicSettings(new(metadata.Topic))
	overrides := map[string]string{}
	for name, setting := range theirs {
		usable := !strings.HasPrefix(name, "mirror.") && c.host.TopicSchema().Check(name, setting.Value) == nil
		if usable && (setting.Override || setting.Value != defaults.String(name)) {
			overrides[name] = setting.Value
		}
	}
	return overrides
}

// commitOffsets gives the groups their offsets, fitted to the logs, and their settings.
func (c *copier) commitOffsets(ctx context.Context, at cut) error {
	var offsets []broker.OwnedOffset
	skipping := map[string]bool{}
	for _, t := range at.topics {
		for _, o := range t.Offsets {
			p := c.partitions[partitionName{t.Topic, o.Partition}]
			if p == nil { // It was added a moment ago.
				continue
			}
			lead, err := c.host.Lead(t.Topic, o.Partition)
			if err != nil {
				return err
			}
			c.groups[o.Group] = true
			if o.Offset < p.since && p.since > p.outline.StartOffset {
				skipping[o.Group] = true
			}
			offsets = append(offsets, broker.OwnedOffset{
				Group:     o.Group,
				Share:     o.Share,
				Partition: lead.ID(),
				Offset:    max(lead.Offsets().Start, min(o.Offset, p.outline.EndOffset)),
				Metadata:  o.Metadata,
				Final:     true,
			})
		}
	}
	for i, result := range c.host.CommitOffsets(ctx, owner, offsets) {
		if result.Err != nil {
			return fmt.Errorf("commit the offsets of group %q in the drill: %w", offsets[i].Group, result.Err)
		}
		if result.Outcome != broker.OffsetApplied {
			return fmt.Errorf("group %q has begun to consume in the drill before it was ready; start test applications later", offsets[i].Group)
		}
	}
	if len(skipping) > 0 {
		const format = "%d group(s) are below the start that --since gave the drill, and skip the records between: %s"
		c.find(format, len(skipping), text.First(maxNamed, slices.Sorted(maps.Keys(skipping))))
	}
	return c.copyGroupSettings(ctx)
}

func (c *copier) copyGroupSettings(ctx context.Context) error {
	theirs, err := c.from.client.GroupSettings(ctx, slices.Sorted(maps.Keys(c.groups)))
	if err != nil {
		c.find("some groups lack their settings in the drill: %v", err)
	}
	var changes []metadata.Change
	for group, settings := range theirs {
		if len(settings) > 0 {
			resource := metadata.Resource{Type: remote.GroupResource, Name: group}
			changes = append(changes, metadata.Change{SetConfigs: &metadata.SetConfigs{Resource: resource, Edit: metadata.Edit{Set: settings}}})
		}
	}
	return c.change(ctx, "store the groups' settings", changes)
}
