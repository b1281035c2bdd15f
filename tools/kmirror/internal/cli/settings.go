package cli

// This file reads a node's settings from a file and the command line.

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/pflag"

	"github.com/kmirror/kmirror/protocol/props"
)

func overrideFlag(flags *pflag.FlagSet) *[]string {
	return flags.StringArray("override", nil, "a setting as `key=value`, which wins over the file's; may be repeated")
}

func checkSettingsArgs(flags *pflag.FlagSet, overrides []string) error {
	if flags.NArg() > 1 {
		return errors.New("give at most one settings file, and other settings with --override")
	}
	for i, override := range overrides {
		if name, _, ok := strings.Cut(override, "="); !ok || name == "" {
			return fmt.Errorf("--override number %d is not key=value", i+1)
		}
	}
	return nil
}

func loadSettings(file string, overrides []string) (settings map[string]string, err error) {
	settings = map[string]string{}
	if file != "" {
		if settings, err = props.Load(file); err != nil {
			return nil, err
		}
	}
	for _, override := range overrides {
		name, value, _ := strings.Cut(override, "=")
		settings[strings.TrimSpace(name)] = value
	}
	return settings, nil
}
