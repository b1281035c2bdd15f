package mirrormsg

import "github.com/kmirror/kmirror/protocol"

// Status is the outcome of a request or of one part of it.
type Status struct {
	ErrorCode    int16
	ErrorMessage string
}

// StatusOf gives err's code and message.
func StatusOf(err error) Status {
	if err == nil {
		return Status{}
	}
	return Status{ErrorCode: protocol.Code(err), ErrorMessage: *protocol.Message(err)}
}

// Err reverses StatusOf.
func (s Status) Err() error { return protocol.ErrorFor(s.ErrorCode, &s.ErrorMessage) }

// Fail sets s to the status of err.
func (s *Status) Fail(err error) { *s = StatusOf(err) }
