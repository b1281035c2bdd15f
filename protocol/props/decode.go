package props

import (
	"fmt"
	"reflect"
	"strings"
	"time"
)

// Decode returns a T, which is a struct, with each field set to the setting that its tag names:
//
//	Retention time.Duration `setting:"retention.ms"`
//
// A field without a tag must be such a struct itself. A duration's unit is the end of its setting's name. Decode panics
// if a tag names no setting of the schema, or one of another type: no input can cause that, and any use shows it.
func Decode[T any](v Values) T {
	var decoded T
	v.decodeStruct(reflect.ValueOf(&decoded).Elem())
	return decoded
}

func (v Values) decodeStruct(into reflect.Value) {
	for field, value := range into.Fields() {
		name := field.Tag.Get("setting")
		if name == "" {
			v.decodeStruct(value)
			continue
		}
		if d := v.def(name); d == nil || !v.decodeField(d, value) {
			panic(fmt.Sprintf("%s.%s: there is no setting %q that is a %s", into.Type(), field.Name, name, field.Type))
		}
	}
}

// decodeField reports whether the setting suits the field.
func (v Values) decodeField(d *Def, field reflect.Value) bool {
	integer := d.Type == Int || d.Type == Long
	switch into := field.Addr().Interface().(type) {
	case *string:
		*into = v.String(d.Name)
		return d.Type == String || d.Type == Password
	case *bool:
		*into = v.Bool(d.Name)
		return d.Type == Bool
	case *int:
		*into = v.Int(d.Name)
		return integer
	case *int32:
		*into = v.Int32(d.Name)
		return integer
	case *int64:
		*into = v.Long(d.Name)
		return integer
	case *float64:
		*into = v.Float(d.Name)
		return d.Type == Double
	case *[]string:
		*into = v.List(d.Name)
		return d.Type == List
	case *time.Duration:
		unit := unitOf(d.Name)
		*into = v.duration(d.Name, max(unit, 1))
		return integer && unit > 0
	}
	return false
}

// unitOf is 0 for a name that ends in no unit of time.
func unitOf(name string) time.Duration {
	switch name[strings.LastIndexByte(name, '.')+1:] {
	case "ms":
		return time.Millisecond
	case "seconds":
		return time.Second
	case "minutes":
		return time.Minute
	}
	return 0
}
