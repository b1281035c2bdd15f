package mirrormsg

import (
	"reflect"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol"
)

// Versioned is embedded in every message. It takes no bytes, since the version is in the request's header.
type Versioned struct {
	Version int16 `wire:"-"`
}

// MaxVersion is 0 unless the message has a method of its own. A request and its response must agree on it.
func (*Versioned) MaxVersion() int16 { return 0 }

// GetVersion returns the version in which the message is encoded and decoded.
func (v *Versioned) GetVersion() int16 { return v.Version }

// SetVersion sets it.
func (v *Versioned) SetVersion(version int16) { v.Version = version }

// IsFlexible is true of every version.
func (*Versioned) IsFlexible() bool { return true }

// CheckVersion returns UNSUPPORTED_VERSION if req, which embeds it, sets a field that a version lacks, since a broker that got it in that
// version would do something other than what was asked. protocol.Conn.Request calls it.
func (*Versioned) CheckVersion(req kmsg.Request, version int16) error {
	if name := fieldNewerThan(reflect.ValueOf(req).Elem(), version); name != "" {
		const format = "the broker serves only version %d of API key %d, which has no %s; upgrade the cluster"
		return protocol.Errorf(kerr.UnsupportedVersion, format, version, req.Key(), name)
	}
	return nil
}

// fieldNewerThan returns the name of a field within v that is set and that version lacks, or "".
func fieldNewerThan(v reflect.Value, version int16) string {
	switch v.Kind() {
	case reflect.Slice:
		for i := range v.Len() {
			if name := fieldNewerThan(v.Index(i), version); name != "" {
				return name
			}
		}
	case reflect.Struct:
		for _, f := range layoutOf(v.Type()).ordered {
			value := v.FieldByIndex(f.index)
			if f.since > version && !isEmpty(value) {
				return f.name
			}
			if name := fieldNewerThan(value, version); name != "" {
				return name
			}
		}
	}
	return ""
}
