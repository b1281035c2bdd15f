//go:build !linux

package vfs

import (
	"errors"
	"os"
)

func syncfs(*os.File) error { return errors.ErrUnsupported }

func fallocate(*os.File, int64) error { return errors.ErrUnsupported }
