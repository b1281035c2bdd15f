package mirror

// A cause tells an operator what is wrong, since when, and what to do next. docs/troubleshooting.md lists every kind.

import (
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/mirror/internal/source"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
	"github.com/kmirror/kmirror/protocol/security"
)

// A sourceError is trouble that lies with the source, or with the way there.
type sourceError struct{ error }

func (e sourceError) Unwrap() error { return e.error }

func isAuthentication(err error) bool {
	return slices.ContainsFunc([]error{security.ErrTLS, security.ErrSASL, kerr.SaslAuthenticationFailed, kerr.UnsupportedSaslMechanism},
		func(kind error) bool { return errors.Is(err, kind) })
}

// diagnose returns the kind of a passing trouble, and the operator's next step.
func diagnose(err error) (kind, advice string) {
	switch {
	case !errors.As(err, new(sourceError)):
		return mirrormsg.CauseLocalError, "retrying; check this cluster's brokers"
	case errors.Is(err, source.ErrOtherCluster):
		return mirrormsg.CauseOtherCluster, "check bootstrap.servers"
	case errors.Is(err, batch.ErrCorrupt):
		return mirrormsg.CauseCorrupt, "retrying; if it lasts, move the partition's leader on the source to a sound replica"
	case isAuthentication(err):
		return mirrormsg.CauseAuthentication, "retrying; --alter the mirror's credentials or its truststore"
	case errors.Is(err, kerr.TopicAuthorizationFailed):
		return mirrormsg.CauseDenied, "grant the mirror READ and DESCRIBE_CONFIGS on it"
	case errors.As(err, new(*kerr.Error)):
		return mirrormsg.CauseSourceError, "retrying; if it lasts, check the partition on the source"
	}
	return mirrormsg.CauseUnreachable, "retrying; check the source and the network, or --remove to fail over"
}

// renewed returns the cause for err, or none for nil.
func renewed(old cause, err error) cause {
	if err == nil {
		return cause{}
	}
	kind, advice := diagnose(err)
	if kind == mirrormsg.CauseDenied { // The same words whichever request was refused, so that it is told once.
		err = errors.New("the source denies access to the topic")
	}
	return causeAfter(old, kind, err, advice)
}

// causeAfter returns a new cause. It keeps the time of the old one if that was of the same kind.
func causeAfter(old cause, kind string, err error, advice string) cause {
	if old.Kind != kind {
		old.SinceMillis = time.Now().UnixMilli()
	}
	return cause{Kind: kind, Message: strings.TrimSuffix(err.Error(), ".") + "; " + advice, SinceMillis: old.SinceMillis}
}
