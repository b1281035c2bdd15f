package props

import (
	"maps"
	"strings"
	"testing"
)

func TestWhatIsFormattedParsesAsItWas(t *testing.T) {
	settings := map[string]string{"a": `orders\..*`, "b": " two\nlines ", "# c:d=e": "é=${x}", "empty": "", "end": `\`}
	text := strings.Join(Format(settings), "\n")
	if got, err := Parse([]byte(text)); err != nil || !maps.Equal(got, settings) {
		t.Errorf("%s\nreads as %q, %v", text, got, err)
	}
}
