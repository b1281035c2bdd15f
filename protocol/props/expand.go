package props

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// A provider looks up the key at a path, as one of Kafka's config providers does.
type provider func(path, key string) (string, error)

var reference = regexp.MustCompile(`\$\{([^}:]*):(?:([^}]*):)?([^}:]*)\}`)

// Expand returns a copy of settings in which ${env:NAME}, ${file:path:key} and ${dir:path:name} are replaced, for the
// providers that config.providers declares under those or other names. The declarations are left out. Any other ${...} stays.
func Expand(settings map[string]string) (map[string]string, error) {
	providers := map[string]provider{}
	for _, name := range split(settings["config.providers"]) {
		var err error
		if providers[name], err = newProvider(settings, name); err != nil {
			return nil, err
		}
	}
	expanded := make(map[string]string, len(settings))
	var problems []error
	for _, key := range slices.Sorted(maps.Keys(settings)) {
		if key == "config.providers" || strings.HasPrefix(key, "config.providers.") {
			continue
		}
		expanded[key] = reference.ReplaceAllStringFunc(settings[key], func(text string) string {
			parts := reference.FindStringSubmatch(text)
			if providers[parts[1]] == nil {
				return text
			}
			value, err := providers[parts[1]](parts[2], parts[3])
			if err != nil {
				problems = append(problems, fmt.Errorf("%s: %s: %w", key, text, err))
			}
			return value
		})
	}
	return expanded, errors.Join(problems...)
}

func newProvider(settings map[string]string, name string) (provider, error) {
	prefix := "config.providers." + name
	allowed := func(path string) error {
		dirs := split(settings[prefix+".param.allowed.paths"])
		holdsPath := func(dir string) bool {
			rel, err := filepath.Rel(dir, path)
			return err == nil && filepath.IsLocal(rel)
		}
		if len(dirs) > 0 && !slices.ContainsFunc(dirs, holdsPath) {
			return fmt.Errorf("the path is outside %s.param.allowed.paths", prefix)
		}
		return nil
	}
	class := trim(settings[prefix+".class"])
	switch _, short, _ := strings.Cut(class, "org.apache.kafka.common.config.provider."); short {
	case "EnvVarConfigProvider":
		return envProvider(prefix+".param.allowlist.pattern", settings)
	case "FileConfigProvider":
		return func(path, key string) (string, error) {
			if err := allowed(path); err != nil {
				return "", err
			}
			file, err := Load(path)
			if _, ok := file[key]; err == nil && !ok {
				err = errors.New("the file has no such key")
			}
			return file[key], err
		}, nil
	case "DirectoryConfigProvider":
		return func(dir, file string) (string, error) {
			path := filepath.Join(dir, file)
			if err := allowed(path); err != nil {
				return "", err
			}
			data, err := ReadFile(path)
			return strings.TrimRight(string(data), "\r\n"), err
		}, nil
	}
	return nil, fmt.Errorf("%s.class is %q, and must be org.apache.kafka.common.config.provider.EnvVarConfigProvider, "+
		"FileConfigProvider or DirectoryConfigProvider", prefix, class)
}

func envProvider(listSetting string, settings map[string]string) (provider, error) {
	pattern := trim(settings[listSetting])
	allowed, err := regexp.Compile("^(?:" + pattern + ")$")
	if err != nil {
		return nil, fmt.Errorf("%s: %w", listSetting, err)
	}
	return func(_, key string) (string, error) {
		value, set := os.LookupEnv(key)
		if pattern != "" && !allowed.MatchString(key) {
			return "", fmt.Errorf("the variable does not match %s", listSetting)
		}
		if !set {
			return "", errors.New("the variable is not set")
		}
		return value, nil
	}, nil
}
