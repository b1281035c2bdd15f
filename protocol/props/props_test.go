package props

import (
	"errors"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
)

func wantError(t *testing.T, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) || strings.Contains(err.Error(), "s3cret") {
		t.Errorf("error = %v, want one with %q and no secret", err, part)
	}
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	want := map[string]string{"a": "1,2", "b": "é${HOME}"}
	for name, text := range map[string]string{
		"clean":                     "a=1,2\nb=é${HOME}\n",
		"other separators":          "  a : 1,2\n! note\nb é${HOME}",
		"byte order mark":           "\uFEFFa=1,2\nb=\\u00e9${HOME}\n",
		"continuation after CRLF":   "a=1,\\\r\n   2\r\nb=é${HOME}\r\n",
		"backslash at the very end": "a=1,2\nb=é${HOME}\\",
		"Latin-1 in a comment":      "# caf\xe9\na=0\na=1,2\nb=é${HOME}\n",
		"UTF-16":                    "\xff\xfea\x00=\x001\x00,\x002\x00\n\x00b\x00=\x00\xe9\x00$\x00{\x00H\x00O\x00M\x00E\x00}\x00",
	} {
		t.Run(name, func(t *testing.T) {
			got, err := Parse([]byte(text))
			if diff := cmp.Diff(want, got); err != nil || diff != "" {
				t.Errorf("error %v, settings (-want +got):\n%s", err, diff)
			}
		})
	}
}

func TestBadFilesNameTheCauseAndNoSecret(t *testing.T) {
	for text, part := range map[string]string{
		"a=1\n=s3cret\n":                    "line 2: a value has no key",
		"a=C:\\users\\s3cret\n":             `write a backslash as \\`,
		"a=s3cret\xe9\n":                    `"a" is not UTF-8`,
		"a=-----BEGIN KEY-----\ns3cret\n":   "with a backslash",
		"a\x00=\x00":                        "not a text file",
		strings.Repeat("#", maxFileBytes+1): "8 MiB",
	} {
		path := filepath.Join(t.TempDir(), "bad.properties")
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		_, err := Load(path)
		wantError(t, err, part)
		wantError(t, err, path)
	}
}

func testSchema() *Schema {
	return NewSchema([]Def{
		{Name: "num.partitions", Type: Int, Default: "1", Min: 1},
		{Name: "retention.ms", Type: Long, Default: "1000", Min: -1, Max: math.MaxInt64},
		{Name: "ratio", Type: Double, Default: "0.5", Max: 1},
		{Name: "enable", Type: Bool, Default: "false"},
		{Name: "policy", Type: List, Default: "delete", OneOf: []string{"compact", "delete"}},
		{Name: "protocol", OneOf: []string{"SSL"}},
		{Name: "password", Type: Password, Check: func(string) error { return errors.New("too short") }},
	})
}

func TestCheckSaysWhatIsAllowed(t *testing.T) {
	for _, tc := range [][3]string{
		{"num.partitions", "0", `"0" for num.partitions: must be a whole number from 1 to 2147483647`},
		{"num.partitions", "2147483648", "from 1 to 2147483647"},
		{"num.partitions", "3 # three", "a comment needs a line of its own"},
		{"retention.ms", "-2", "at least -1"},
		{"ratio", "NaN", "a number from 0 to 1"},
		{"enable", "yes", "true or false"},
		{"policy", "compact,drop", "each item must be one of compact, delete"},
		{"password", "s3cret", "password: too short"},
		{"num.partitons", "s3cret", `did you mean "num.partitions"`},
		{"NUM_PARTITIONS", "1", `did you mean "num.partitions"`},
	} {
		wantError(t, testSchema().Check(tc[0], tc[1]), tc[2])
	}
	if near, ok := testSchema().Suggest("acks"); ok {
		t.Errorf("acks was taken for %s", near)
	}
}

func TestFirstLayerWinsAndThenTheDefault(t *testing.T) {
	s := testSchema()
	top := map[string]string{"num.partitions": " 3\t", "policy": "Compact , delete,", "protocol": "ssl ", "enable": "TRUE"}
	for name, value := range top {
		if err := s.Check(name, value); err != nil {
			t.Error(err)
		}
	}
	v := s.Values(top, nil, map[string]string{"num.partitions": "9", "retention.ms": "9223372036854775807"})
	got := []any{v.Int("num.partitions"), v.List("policy"), v.String("protocol"), v.Bool("enable"), v.Float("ratio"),
		v.Millis("retention.ms"), s.Values().Millis("retention.ms"), v.IsSet("ratio"), v.IsSet("retention.ms")}
	want := []any{3, []string{"compact", "delete"}, "SSL", true, 0.5, time.Duration(math.MaxInt64), time.Second, false, true}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("values (-want +got):\n%s", diff)
	}
}

func TestHostPorts(t *testing.T) {
	got, err := HostPorts(" a:9092, SASL_SSL://b.example:9093/ ,[::1]:9094,a:9092,")
	if diff := cmp.Diff([]string{"a:9092", "b.example:9093", "[::1]:9094"}, got); err != nil || diff != "" {
		t.Errorf("error %v, addresses (-want +got):\n%s", err, diff)
	}
	for list, part := range map[string]string{
		"": "no address", "a": "not host:port", "::1:9092": "not host:port", `"a:1"`: "not host:port",
		"a:0": "port from 1", "a:65536": "port from 1", "u:s3cret@a:1": "password",
	} {
		_, err := HostPorts(list)
		wantError(t, err, part)
	}
}

func FuzzHostPortsAcceptsItsOwnOutput(f *testing.F) {
	f.Add("SSL://a:1, [::1]:2")
	f.Fuzz(func(t *testing.T, list string) {
		first, err := HostPorts(list)
		if err != nil {
			return
		}
		if second, err := HostPorts(strings.Join(first, ",")); err != nil || !cmp.Equal(first, second) {
			t.Errorf("%q gave %q, and that gave %q, %v", list, first, second, err)
		}
	})
}
