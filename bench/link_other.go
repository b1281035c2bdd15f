//go:build !linux

package main

import (
	"errors"

	"github.com/kmirror/kmirror/protocol"
)

func dialIn(string) protocol.Dialer { return nil }

func openLink(_, _ string) (func(), error) { return func() {}, errors.ErrUnsupported }

func inNamespace(string, func() error) error { return errors.ErrUnsupported }
