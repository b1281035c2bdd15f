package settings

import (
	"errors"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/kmirror/kmirror/protocol/props"
	"github.com/kmirror/kmirror/protocol/security"
)

func securityDefs() []props.Def {
	return append(security.ListenerDefs(),
		text("authorizer.class.name", "", "If set, ACLs are enforced.",
			"", "org.apache.kafka.metadata.authorizer.StandardAuthorizer", "kafka.security.authorizer.AclAuthorizer"),
		props.Def{
			Name: "super.users", Doc: "Principals that may do anything, separated by semicolons. Every node's must be one.",
			Check: func(users string) error {
				for user := range strings.SplitSeq(users, ";") {
					if strings.TrimSpace(user) != "" && !strings.Contains(user, ":") || strings.Contains(strings.ReplaceAll(user, " ", ""), ",User:") {
						return errors.New("must be principals such as User:NAME, separated by semicolons")
					}
				}
				return nil
			},
		},
		boolean("allow.everyone.if.no.acl.found", "false", "Whether a resource that no ACL covers is open to all."),
		integer("connections.max.handshake.ms", "30000", 1, "How long a new connection has for TLS and SASL."),
		integer("max.connections.per.ip", maxInt, 0, "The most connections from one address."),
		props.Def{Name: "max.connections.per.ip.overrides", Doc: "Other limits for some addresses, as ip:count.",
			Check: func(list string) error {
				_, err := hostLimits(list)
				return err
			}},
	)
}

// guards reports whether a setting is one that a listener can have of its own, or looks like one.
func guards(name string) bool {
	return security.Covers(name) || slices.ContainsFunc(security.ListenerDefs(), func(d props.Def) bool { return d.Name == name })
}

func hostLimits(list string) (map[string]int, error) {
	limits := map[string]int{}
	for entry := range strings.FieldsSeq(strings.ReplaceAll(list, ",", " ")) {
		colon := strings.LastIndex(entry, ":")
		ip, ipErr := netip.ParseAddr(strings.Trim(entry[:max(colon, 0)], "[]"))
		limit, err := strconv.ParseUint(entry[colon+1:], 10, 31)
		if ipErr != nil || err != nil {
			return nil, errors.New("must be a list of ip:count; host names are not looked up")
		}
		limits[ip.Unmap().String()] = int(limit)
	}
	return limits, nil
}

// MaxPerHost returns the function that gives the most connections from an IP address.
func (c NetworkConfig) MaxPerHost() func(host string) int {
	limits, _ := hostLimits(c.MaxPerIPOverrides) // Checked by Resolve.
	return func(host string) int {
		if limit, ok := limits[host]; ok {
			return limit
		}
		return c.MaxPerIP
	}
}
