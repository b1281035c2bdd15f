package ops

// This file finds what would break for applications after a failover, although the copy is sound. Each finding is a warning.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/syncer"
	"github.com/kmirror/kmirror/mirror/internal/target"
	"github.com/kmirror/kmirror/mirror/internal/text"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

const (
	// A dry run is often made when the source is dead, so its first answer gets only sourcePatience. All the rest get readinessTimeout.
	sourcePatience   = 3 * time.Second
	readinessTimeout = 20 * time.Second
	// maxNamed bounds the names in one finding.
	maxNamed = 100
)

// A readinessCheck is that of some topics of one mirror.
type readinessCheck struct {
	server   *Server
	view     *intent.View
	mirror   *intent.Mirror
	topics   []*intent.Topic
	client   *remote.Client
	findings []string
}

// readiness returns the findings for those of the named topics that are still in a mirror. It changes nothing.
func (s *Server) readiness(ctx context.Context, mirror string, names []string) []string {
	v := s.intents.View()
	c := readinessCheck{server: s, view: v, mirror: v.Mirrors[mirror]}
	for _, name := range names {
		if t := v.Topics[name]; t != nil && !t.Removed() {
			c.topics = append(c.topics, t)
		}
	}
	if c.mirror == nil || len(c.topics) == 0 {
		return nil
	}
	c.client = s.openSource(c.mirror)
	defer c.client.Close()
	ctx, cancel := context.WithTimeout(ctx, readinessTimeout)
	defer cancel()

	c.checkLogins()
	first, cancel := context.WithTimeout(ctx, sourcePatience)
	defer cancel()
	if _, err := c.client.List(first, []string{}); err != nil {
		c.report("settings, topics and groups were not compared with the source's: %v", err)
		return c.findings
	}
	for _, check := range []struct {
		what string
		run  func(context.Context) error
	}{{"settings", c.checkSettings}, {"topics", c.checkTopics}, {"groups", c.checkGroups}, {"starts", c.checkStarts}} {
		if err := check.run(ctx); err != nil {
			c.report("%s were not all compared with the source's: %v", check.what, err)
		}
	}
	return c.findings
}

func (c *readinessCheck) report(format string, args ...any) {
	c.findings = append(c.findings, mirrormsg.ReadinessPrefix+fmt.Sprintf(format, args...))
}

// reportNames reports, if there are any names, their count, what is wrong with them, and the names in order.
func (c *readinessCheck) reportNames(names []string, what string) {
	if len(names) > 0 {
		c.report("%d %s: %s", len(names), what, text.First(maxNamed, slices.Sorted(slices.Values(names))))
	}
}

// checkLogins looks at every principal that has a grant, but for one whose only topics are others.
func (c *readinessCheck) checkLogins() {
	names := intent.Names(c.topics) // In order.
	covers := func(prefix string, prefixed bool) bool {
		i, found := slices.BinarySearch(names, prefix)
		return found || prefixed && i < len(names) && strings.HasPrefix(names[i], prefix) || !prefixed && prefix == "*"
	}
	granted, onTopics, onThese := map[string]bool{}, map[string]bool{}, map[string]bool{}
	for acl := range c.view.Image.ACLs {
		if acl.Permission != kmsg.ACLPermissionTypeAllow || acl.Principal == "User:*" {
			continue
		}
		granted[acl.Principal] = true
		if acl.ResourceType == kmsg.ACLResourceTypeTopic {
			onTopics[acl.Principal] = true
			if covers(acl.ResourceName, acl.PatternType == kmsg.ACLResourcePatternTypePrefixed) {
				onThese[acl.Principal] = true
			}
		}
	}
	lockedOut := slices.DeleteFunc(slices.Collect(maps.Keys(granted)), func(principal string) bool {
		return onTopics[principal] && !onThese[principal] || c.server.host.CanLogIn(principal)
	})
	c.reportNames(lockedOut, "principal(s) have grants and no way to log in here; passwords are not copied, so create them here")
}

// checkSettings compares the values in force, since defaults differ too.
func (c *readinessCheck) checkSettings(ctx context.Context) error {
	host := c.server.host
	all, err := c.client.Settings(ctx, intent.Names(c.topics))
	differing := map[string][]string{} // Topics, by how they differ.
	for _, t := range c.topics {
		err = cmp.Or(err, all[t.Name].Err)
		if all[t.Name].Unsupported {
			return errors.New("it does not serve DescribeConfigs")
		}
		for _, difference := range syncer.DiffInForce(host.TopicSchema(), host.TopicSettings(t.Topic), all[t.Name].Settings) {
			differing[difference] = append(differing[difference], t.Name)
		}
	}
	for _, difference := range slices.Sorted(maps.Keys(differing)) {
		topics := differing[difference]
		c.report("%s, in %d topic(s): %s", difference, len(topics), text.Some(topics))
	}
	return err
}

func (c *readinessCheck) checkTopics(ctx context.Context) error {
	listing, err := c.client.List(ctx, nil)
	var left []string
	for name, theirs := range listing.Topics {
		if !c.isTaken(theirs) && !theirs.Internal && !intent.IsCoordinatorTopic(name) && !strings.HasPrefix(name, target.ScratchPrefix) {
			left = append(left, name)
		}
	}
	copiesOfOurs := syncer.CopiedBySource(ctx, c.view, c.client, left)
	left = slices.DeleteFunc(left, func(name string) bool { return copiesOfOurs[name] })
	c.reportNames(left, "topic(s) of the source are in no mirror; --add them if applications need them")
	return err
}

// isTaken reports whether a mirror of this source has held a topic, or one of another source is copying that very topic.
func (c *readinessCheck) isTaken(theirs remote.Topic) bool {
	ours := c.view.Topics[theirs.Name]
	if ours == nil {
		return false
	}
	return ours.Entry.SourceClusterID == c.mirror.Entry.SourceClusterID || !ours.Removed() && ours.ID == theirs.ID
}

func (c *readinessCheck) checkGroups(ctx context.Context) error {
	groups, err := c.client.ListGroups(ctx)
	var left, unserved []string
	for _, g := range groups {
		if !c.mirror.Settings.Groups.Match(g.Name) {
			left = append(left, g.Name)
		}
		if !slices.Contains([]string{"", "classic", "consumer", "share"}, g.Type) {
			unserved = append(unserved, fmt.Sprintf("%s (%s)", g.Name, g.Type))
		}
	}
	c.reportNames(left, "group(s) of the source get no offsets here, by mirror.groups.include and mirror.groups.exclude")
	c.reportNames(unserved, "group(s) of the source are of a kind that is not served here; start them with group.protocol=classic")
	return err
}

func (c *readinessCheck) checkStarts(ctx context.Context) error {
	round, err := c.server.syncer.NewComparison(ctx, c.mirror, c.client, c.topics)
	if err != nil {
		return err
	}
	warnings, err := c.server.startWarnings(ctx, round)
	for _, warning := range warnings {
		c.report("%s", warning)
	}
	return err
}

// startWarnings tell what a round's topics lack because of mirror.start.offset.spec.
func (s *Server) startWarnings(ctx context.Context, round *syncer.Round) (warnings []string, err error) {
	partial := slices.DeleteFunc(slices.Clone(round.Topics), func(t *intent.Topic) bool { return t.Entry.Start == nil })
	headless := map[string]bool{}
	for name, span := range s.cluster.Spans(ctx, partial) {
		headless[name.Topic] = headless[name.Topic] || span.Start > 0
	}
	var compacted []string
	for _, t := range partial {
		if headless[t.Name] && intent.ParseTopicSettings(s.host.TopicSettings(t.Topic)).Compacted {
			compacted = append(compacted, t.Name)
		}
	}
	if len(compacted) > 0 {
		const format = "%d compacted topic(s) lack the keys that were last written before %s: %s"
		warnings = append(warnings, fmt.Sprintf(format, len(compacted), intent.StartSetting, text.First(maxNamed, compacted)))
	}
	belowStart, err := round.BelowStartWarning(ctx)
	if belowStart != "" {
		warnings = append(warnings, belowStart)
	}
	return warnings, err
}
