package remote

// This file turns a retriable error into a kind of cause and a next step. docs/troubleshooting.md lists every kind.

import (
	"errors"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
	"github.com/kmirror/kmirror/protocol/security"
)

type sourceError struct{ error }

func (e sourceError) Unwrap() error { return e.error }

// A refusal is why this broker does not even try to reach the source. It is never the source's fault.
type refusal struct{ error }

func (e refusal) Unwrap() error { return e.error }

// Blame marks an error as lying with the source, or with the way there. It leaves nil as it is.
func Blame(err error) error {
	if err == nil {
		return nil
	}
	return sourceError{err}
}

// IsAuthentication reports whether TLS or SASL has failed.
func IsAuthentication(err error) bool {
	return errors.Is(err, security.ErrTLS) || errors.Is(err, security.ErrSASL) ||
		errors.Is(err, kerr.SaslAuthenticationFailed) || errors.Is(err, kerr.UnsupportedSaslMechanism)
}

// Diagnose returns the kind of cause for a retriable error, and the operator's next step. An error that has not been through Blame
// is this cluster's.
func Diagnose(err error) (kind, advice string) {
	switch {
	case errors.As(err, new(refusal)):
		return mirrormsg.CauseLocalError, "nothing is copied until this is mended here; a failover still works"
	case !errors.As(err, new(sourceError)):
		return mirrormsg.CauseLocalError, "retrying; check this cluster's brokers"
	case errors.Is(err, ErrOtherCluster):
		return mirrormsg.CauseOtherCluster, "check bootstrap.servers"
	case errors.Is(err, batch.ErrCorrupt):
		return mirrormsg.CauseCorrupt, "retrying; if it lasts, move the partition's leader on the source to a sound replica"
	case IsAuthentication(err):
		return mirrormsg.CauseAuthentication, "retrying; --alter the mirror's credentials or its truststore"
	case errors.Is(err, kerr.TopicAuthorizationFailed):
		return mirrormsg.CauseDenied, "grant the mirror READ and DESCRIBE_CONFIGS on it"
	case errors.As(err, new(*kerr.Error)):
		return mirrormsg.CauseSourceError, "retrying; if it lasts, check the partition on the source"
	}
	return mirrormsg.CauseUnreachable, "retrying; check the source and the network, or --remove to fail over"
}
