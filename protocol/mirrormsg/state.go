package mirrormsg

import (
	"fmt"
	"slices"
)

// State is where a partition stands in its life cycle.
type State int8

// The states. Their numbers are on the wire.
const (
	Unknown State = iota
	Preparing
	Mirroring
	Paused
	Failed
	Stopping
	Stopped
)

func stateNames() []string {
	return []string{"UNKNOWN", "PREPARING", "MIRRORING", "PAUSED", "FAILED", "STOPPING", "STOPPED"}
}

func (s State) String() string {
	if s < Unknown || s > Stopped {
		s = Unknown
	}
	return stateNames()[s]
}

// MarshalText gives the state's name.
func (s State) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// UnmarshalText takes a state's name.
func (s *State) UnmarshalText(text []byte) error {
	i := slices.Index(stateNames(), string(text))
	if i < 0 {
		return fmt.Errorf("unknown mirror state %q", text)
	}
	*s = State(i)
	return nil
}
