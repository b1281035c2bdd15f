package mirrormsg

import (
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/twmb/franz-go/pkg/kbin"
)

// maxElements is the most array elements that one message may hold, at all depths together.
const maxElements = 1 << 22

// errMalformed is wrapped by every error of ReadFrom.
var errMalformed = errors.New("malformed mirror message")

// A message is a pointer to a request or a response.
type message interface {
	GetVersion() int16
	SetVersion(int16)
}

// encode appends a message in its version.
func encode(dst []byte, m message) []byte {
	return appendValue(dst, reflect.ValueOf(m).Elem(), m.GetVersion())
}

func appendValue(dst []byte, v reflect.Value, version int16) []byte {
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
			dst = appendValue(dst, v.Index(i), version)
		}
		return dst
	default:
		return appendStruct(dst, v, version)
	}
}

func appendStruct(dst []byte, v reflect.Value, version int16) []byte {
	l := layoutOf(v.Type())
	for _, f := range l.ordered {
		if f.since <= version {
			dst = appendValue(dst, v.FieldByIndex(f.index), version)
		}
	}
	var count uint32
	var tagged []byte
	for _, f := range l.tagged {
		if value := v.FieldByIndex(f.index); !isEmpty(value) {
			body := appendValue(nil, value, version)
			count++
			tagged = kbin.AppendUvarint(tagged, f.tag)
			tagged = kbin.AppendUvarint(tagged, uint32(len(body)))
			tagged = append(tagged, body...)
		}
	}
	return append(kbin.AppendUvarint(dst, count), tagged...)
}

// decode replaces a message, whose version it keeps and goes by. The result shares no memory with src.
func decode(src []byte, m message) error {
	d := decoder{Reader: kbin.Reader{Src: src}, version: m.GetVersion(), elementsLeft: maxElements}
	v := reflect.ValueOf(m).Elem()
	v.SetZero()
	m.SetVersion(d.version)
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
	version      int16
	elementsLeft int // Negative once the message has too many.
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
	l := layoutOf(v.Type())
	for _, f := range l.ordered {
		if f.since <= d.version {
			d.value(v.FieldByIndex(f.index))
		}
	}
	for count := d.Uvarint(); count > 0 && d.Ok(); count-- {
		tag := d.Uvarint()
		body := d.Span(int(d.Uvarint()))
		if i := slices.IndexFunc(l.tagged, func(f field) bool { return f.tag == tag }); i >= 0 && d.Ok() {
			d.tagged(body, v.FieldByIndex(l.tagged[i].index))
		}
	}
}

// tagged decodes one tagged field from its own bytes. If those end early, so does the message.
func (d *decoder) tagged(body []byte, v reflect.Value) {
	rest := d.Src
	d.Src = body
	v.SetZero() // Of a tag that comes twice, the last stands.
	d.value(v)
	if d.Ok() {
		d.Src = rest
	}
}
