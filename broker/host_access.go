package broker

import (
	"maps"
	"net"
	"slices"
	"strings"

	"github.com/kmirror/kmirror/protocol/security"
)

// AddReservation keeps the topics for which reserves reports true from being auto-created. CreateTopics can still make them.
func (h *Host) AddReservation(reserves func(topic string) bool) {
	h.reservations = append(h.reservations, reserves)
}

// CanLogIn reports whether a client may be able to log in to this broker as a principal. It is false only if none can.
func (h *Host) CanLogIn(principal string) bool {
	return slices.ContainsFunc(h.listeners.guards, func(l *security.Listener) bool { return l.Admits(principal) })
}

// OpensUncovered reports whether this broker's authorizer lets everyone use a resource that no ACL covers.
func (h *Host) OpensUncovered() bool {
	settings := h.Settings()
	return settings.String("authorizer.class.name") != "" && settings.Bool("allow.everyone.if.no.acl.found")
}

// UnguardedAddress returns an address beyond loopback at which the cluster serves clients, if this broker enforces no ACLs.
// Otherwise it returns "".
func (h *Host) UnguardedAddress() string {
	settings := h.Settings()
	if settings.String("authorizer.class.name") != "" {
		return ""
	}
	var addresses []string
	for _, listener := range settings.List("listeners") {
		name, address, _ := strings.Cut(listener, "://")
		isThis := func(controller string) bool { return strings.EqualFold(controller, name) }
		if !slices.ContainsFunc(settings.List("controller.listener.names"), isThis) {
			addresses = append(addresses, address)
		}
	}
	brokers := h.Image().Brokers
	for _, id := range slices.Sorted(maps.Keys(brokers)) {
		addresses = append(addresses, slices.Sorted(maps.Values(brokers[id].Endpoints))...)
	}
	for _, address := range addresses {
		host, _, _ := net.SplitHostPort(address)
		if !strings.EqualFold(host, "localhost") && !net.ParseIP(host).IsLoopback() {
			return address
		}
	}
	return ""
}
