package protocol

import (
	"context"
	"errors"
	"fmt"

	"github.com/twmb/franz-go/pkg/kerr"
)

// codedError prints only its own message, since kerr's descriptions are too general to help.
type codedError struct {
	code  *kerr.Error
	cause error
}

func (e *codedError) Error() string   { return e.cause.Error() }
func (e *codedError) Unwrap() []error { return []error{e.code, e.cause} }

// Errorf is fmt.Errorf for an error that travels with a wire code. errors.Is(err, code) holds.
func Errorf(code *kerr.Error, format string, args ...any) error {
	return &codedError{code, fmt.Errorf(format, args...)}
}

// Code is the wire code of err: 0 for nil, the outermost code it carries, REQUEST_TIMED_OUT for
// an ended context, and UNKNOWN_SERVER_ERROR otherwise.
func Code(err error) int16 {
	if err == nil {
		return 0
	}
	if code, ok := errors.AsType[*kerr.Error](err); ok {
		return code.Code
	}
	if errors.Is(err, context.DeadlineExceeded) || errors.Is(err, context.Canceled) {
		return kerr.RequestTimedOut.Code
	}
	return kerr.UnknownServerError.Code
}

// maxMessageBytes keeps a message that quotes a client's input inside the protocol's 16-bit string length.
const maxMessageBytes = 16 << 10

// Message is the text of err for a response's nullable message field.
func Message(err error) *string {
	if err == nil {
		return nil
	}
	text := err.Error()
	if len(text) > maxMessageBytes {
		text = text[:maxMessageBytes] + "..."
	}
	return &text
}

// ErrorFor reverses Code and Message.
func ErrorFor(code int16, message *string) error {
	switch {
	case code == 0:
		return nil
	case message == nil || *message == "":
		return kerr.TypedErrorForCode(code)
	}
	return &codedError{kerr.TypedErrorForCode(code), errors.New(*message)}
}
