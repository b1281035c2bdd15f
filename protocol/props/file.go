// Package props reads Java .properties files and checks settings against typed
// definitions, the way Apache Kafka does.
//
// A value that passed [Schema.Check] always parses in the matching getter of
// [Values]. No error quotes a value from a file or that of a [Password].
//
// The package exists for kmirror's promised Go API and may change.
package props

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/magiconair/properties"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// maxFileBytes bounds a file. It leaves room for an inline bundle of every public root certificate.
const maxFileBytes = 8 << 20

// ReadFile reads a settings file, or a file that one names, of at most maxFileBytes.
func ReadFile(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, maxFileBytes+1))
	if len(data) > maxFileBytes {
		return nil, fmt.Errorf("%s is larger than the %d MiB allowed", path, maxFileBytes>>20)
	}
	return data, err
}

// Load reads the .properties file at path.
func Load(path string) (map[string]string, error) {
	data, err := ReadFile(path)
	if err != nil {
		return nil, err
	}
	settings, err := Parse(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return settings, nil
}

// Parse reads Java's .properties format from UTF-8 text, or UTF-16 with a byte order mark.
// As in Java, the last of two equal keys wins and values keep their trailing
// spaces. References such as ${HOME} are left as they are.
func Parse(data []byte) (map[string]string, error) {
	if len(data) > maxFileBytes {
		return nil, fmt.Errorf("larger than the %d MiB allowed for a .properties file", maxFileBytes>>20)
	}
	text, _, err := transform.Bytes(unicode.BOMOverride(unicode.UTF8.NewDecoder()), data)
	if err != nil || bytes.IndexByte(text, 0) >= 0 {
		return nil, errors.New("not a text file; save it as UTF-8")
	}
	// The parser ends a continued value at the LF of a CRLF, and refuses a final backslash.
	text = append(bytes.ReplaceAll(text, []byte("\r\n"), []byte("\n")), '\n')
	loader := properties.Loader{Encoding: properties.UTF8, DisableExpansion: true}
	parsed, err := loader.LoadBytes(text)
	if err != nil {
		return nil, syntaxError(err)
	}
	settings := parsed.Map()
	for _, key := range parsed.Keys() {
		if strings.ContainsRune(settings[key], '\uFFFD') {
			return nil, fmt.Errorf("the value of %q is not UTF-8; save the file as UTF-8", key)
		}
		if strings.Contains(settings[key], "-----BEGIN ") && !strings.Contains(settings[key], "-----END ") {
			// Its other lines have become keys, which would show in warnings.
			return nil, fmt.Errorf(`the PEM text of %q is cut short; end each of its lines but the last with a backslash`, key)
		}
	}
	return settings, nil
}

// syntaxError rewords an error of the parser, which may quote a secret.
func syntaxError(err error) error {
	cause := "a value has no key before it"
	if strings.HasSuffix(err.Error(), "invalid unicode literal") {
		cause = `\u is not followed by four hex digits; write a backslash as \\`
	}
	var line int
	if _, err := fmt.Sscanf(err.Error(), "properties: Line %d:", &line); err != nil {
		return errors.New(cause)
	}
	return fmt.Errorf("line %d: %s", line, cause)
}
