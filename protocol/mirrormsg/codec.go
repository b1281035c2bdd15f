package mirrormsg

import (
	"errors"
	"fmt"
	"reflect"

	"github.com/twmb/franz-go/pkg/kbin"
)

// maxElements is the most array elements that one message may hold, at all depths together.
const maxElements = 1 << 22

// errMalformed is wrapped by every error of ReadFrom.
var errMalformed = errors.New("malformed mirror message")

// encode appends the message that m points to. A struct's declaration is its wire layout: fields in
// order, embedded structs in line, and an empty list of tagged fields after every other struct.
func encode(dst []byte, m any) []byte {
	return appendValue(dst, reflect.ValueOf(m).Elem())
}

func appendValue(dst []byte, v reflect.Value) []byte {
	switch v.Kind() {
	case reflect.Bool:
		return kbin.AppendBool(dst, v.Bool())
	case reflect.Int8, reflect.Int16, reflect.Int32, reflect.Int64:
		for shift := v.Type().Bits() - 8; shift >= 0; shift -= 8 {
			dst = append(dst, byte(v.Int()>>shift))
		}
		return dst
	case reflect.String:
		return kbin.AppendCompactString(dst, v.String())
	case reflect.Array:
		return append(dst, v.Bytes()...)
	case reflect.Slice:
		if v.Type().Elem().Kind() == reflect.Uint8 {
			return kbin.AppendCompactBytes(dst, v.Bytes())
		}
		dst = kbin.AppendCompactArrayLen(dst, v.Len())
		for i := range v.Len() {
			dst = appendValue(dst, v.Index(i))
		}
		return dst
	default:
		return append(appendFields(dst, v), 0)
	}
}

func appendFields(dst []byte, v reflect.Value) []byte {
	for i := range v.NumField() {
		if f := v.Field(i); inline(v, i) {
			dst = appendFields(dst, f)
		} else {
			dst = appendValue(dst, f)
		}
	}
	return dst
}

// inline reports whether field i of v is an embedded struct. The kind comes first: it costs far less to ask.
func inline(v reflect.Value, i int) bool {
	return v.Field(i).Kind() == reflect.Struct && v.Type().Field(i).Anonymous
}

// decode replaces the message that m points to. The result shares no memory with src.
func decode(src []byte, m any) error {
	v := reflect.ValueOf(m).Elem()
	v.SetZero()
	d := decoder{Reader: kbin.Reader{Src: src}, elementsLeft: maxElements}
	d.value(v)
	switch {
	case d.elementsLeft < 0:
		return fmt.Errorf("%w: %s has more than %d array elements", errMalformed, v.Type().Name(), maxElements)
	case !d.Ok():
		return fmt.Errorf("%w: %s ends early, after %d bytes", errMalformed, v.Type().Name(), len(src))
	}
	return nil
}

type decoder struct {
	kbin.Reader
	elementsLeft int
}

func (d *decoder) value(v reflect.Value) {
	switch v.Kind() {
	case reflect.Bool:
		v.SetBool(d.Bool())
	case reflect.Int8:
		v.SetInt(int64(d.Int8()))
	case reflect.Int16:
		v.SetInt(int64(d.Int16()))
	case reflect.Int32:
		v.SetInt(int64(d.Int32()))
	case reflect.Int64:
		v.SetInt(d.Int64())
	case reflect.String:
		v.SetString(string(d.Span(d.length())))
	case reflect.Array:
		copy(v.Bytes(), d.Span(v.Len()))
	case reflect.Slice:
		d.slice(v)
	default:
		d.fields(v)
		for tags := d.Uvarint(); tags > 0 && d.Ok(); tags-- { // A later release may add tagged fields.
			d.Uvarint()
			d.Span(int(d.Uvarint()))
		}
	}
}

// length reads a compact length, and takes null for empty.
func (d *decoder) length() int { return max(0, int(d.Uvarint())-1) }

// slice grows v only by elements that were really there, so a count alone allocates nothing.
func (d *decoder) slice(v reflect.Value) {
	n := d.length()
	if v.Type().Elem().Kind() == reflect.Uint8 {
		v.SetBytes(append([]byte(nil), d.Span(n)...))
		return
	}
	d.elementsLeft -= n
	for i := 0; i < n && d.Ok() && d.elementsLeft >= 0; i++ {
		v.Grow(1)
		v.SetLen(i + 1)
		d.value(v.Index(i))
	}
}

func (d *decoder) fields(v reflect.Value) {
	for i := range v.NumField() {
		if f := v.Field(i); inline(v, i) {
			d.fields(f)
		} else {
			d.value(f)
		}
	}
}
