package cli

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/protocol/props"
)

func (c *command) create(ctx context.Context) error {
	settings, err := admin.ReadSettings(c.mirrorConfig)
	if err != nil {
		return err
	}
	created, err := c.client.Create(ctx, c.mirror, settings, admin.CreateOptions{DryRun: c.dryRun})
	if err != nil {
		return err
	}
	c.warn(created.Warnings...)
	switch {
	case c.json:
		return c.printJSON(struct {
			Mirror string `json:"mirror"`
			DryRun bool   `json:"dryRun"`
			admin.Created
		}{c.mirror, c.dryRun, created})
	case created.Unchanged:
		c.say("Mirror %s already exists with these settings", c.mirror)
		return nil
	case c.dryRun && created.Pushes:
		c.say("Would create mirror %s to cluster %s at %s", c.mirror, created.SourceClusterID, strings.Join(created.SourceBrokers, ", "))
	case c.dryRun:
		c.say("Would create mirror %s from cluster %s at %s", c.mirror, created.SourceClusterID, strings.Join(created.SourceBrokers, ", "))
	default:
		c.say("Created mirror %s", c.mirror)
	}
	if !created.SourceCanMirror && !created.Pushes {
		c.say("Note: the source has no mirroring of its own, so it cannot pull from this cluster to fail back. " +
			"A mirror with mirror.direction=push takes topics back there.")
	}
	return nil
}

func (c *command) alter(ctx context.Context) error {
	edits := len(c.addConfig)+len(c.deleteConfig) > 0
	if edits == (c.mirrorConfig != "") {
		return usagef("--alter needs either --mirror-config, or --add-config and --delete-config")
	}
	set, err := parseSettings(c.addConfig)
	if err != nil {
		return err
	}
	if edits {
		set, err = admin.ResolveSettings(set)
	} else {
		set, err = admin.ReadSettings(c.mirrorConfig)
	}
	if err != nil {
		return err
	}
	changed, err := c.client.Change(ctx, c.mirror, admin.ChangeOptions{Set: set, Remove: c.deleteConfig, Replace: !edits, DryRun: c.dryRun})
	if err != nil {
		return err
	}
	for _, name := range changed.Ignored {
		c.warn(fmt.Sprintf("%s means nothing to a mirror, and is ignored", name))
	}
	switch {
	case c.json:
		kept, err := c.client.Settings(ctx, c.mirror)
		if err != nil {
			return err
		}
		changes := append([]admin.SettingChange{}, changed.Changes...)
		return c.printJSON(map[string]any{"mirror": c.mirror, "dryRun": c.dryRun, "changes": changes, "settings": kept})
	case c.dryRun:
		c.say("Would alter mirror %s", c.mirror)
	default:
		c.say("Altered mirror %s", c.mirror)
	}
	shown := func(value *string) string {
		if value == nil {
			return "(default)"
		}
		return cmp.Or(*value, "(empty)")
	}
	var rows [][]any
	for _, change := range changed.Changes {
		rows = append(rows, []any{change.Name, shown(change.Old), shown(change.New)})
	}
	return c.printRows("SETTING BEFORE AFTER", rows)
}

// describeSettings prints a file that --alter takes.
func (c *command) describeSettings(ctx context.Context) error {
	settings, err := c.client.Export(ctx, c.mirror)
	if err != nil {
		return err
	}
	if c.json {
		return c.printJSON(map[string]any{"mirror": c.mirror, "settings": settings})
	}
	for _, line := range props.Format(settings) {
		c.say("%s", line)
	}
	return nil
}

// parseSettings reads each KEY=VALUE,... of --add-config. A comma starts another setting only if a key
// follows, and never inside the brackets that Kafka's tools put around a list.
func parseSettings(args []string) (map[string]string, error) {
	const key = `\s*([a-z][\w.-]*)\s*=`
	first := regexp.MustCompile(`(?s)^` + key + `\s*(?:\[([^\[\]]*)\]\s*|(.*?))(?:,(` + key + `.*))?$`)
	settings := map[string]string{}
	for i, rest := range args {
		for more := true; more; more = rest != "" {
			m := first.FindStringSubmatch(rest)
			if m == nil {
				return nil, usagef("--add-config number %d does not start with KEY=", i+1) // Its text may be a secret.
			}
			settings[m[1]] = m[2] + m[3]
			rest = m[4]
		}
	}
	return settings, nil
}

func (c *command) delete(ctx context.Context) error {
	existed, err := c.client.Delete(ctx, c.mirror)
	switch {
	case err != nil:
		return err
	case c.json:
		return c.printJSON(map[string]any{"mirror": c.mirror, "unchanged": !existed})
	case existed:
		c.say("Deleted mirror %s", c.mirror)
	default:
		c.say("There is no mirror %s to delete", c.mirror)
	}
	return nil
}

func (c *command) list(ctx context.Context) error {
	mirrors, err := c.client.List(ctx)
	if err != nil {
		return err
	} else if c.json {
		return c.printJSON(append([]admin.Mirror{}, mirrors...))
	}
	header := "MIRROR TOPICS SOURCE-BOOTSTRAP SOURCE-CLUSTER-ID"
	if slices.ContainsFunc(mirrors, func(m admin.Mirror) bool { return m.Pushes }) {
		header += " DIRECTION"
	}
	return c.printTable(header, len(mirrors), func(i int) []any {
		m := mirrors[i]
		direction := "pull"
		if m.Pushes {
			direction = "push"
		}
		return []any{m.Mirror, m.Topics, m.SourceBootstrap, m.SourceClusterID, direction}[:len(strings.Fields(header))]
	})
}
