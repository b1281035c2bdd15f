package api

import "slices"

// Reservations each report whether an extension means to create a topic itself, so that asking for it must not. They are added only
// before the node starts.
type Reservations []func(topic string) bool

func (r *Reservations) cover(topic string) bool {
	return slices.ContainsFunc(*r, func(reserves func(string) bool) bool { return reserves(topic) })
}
