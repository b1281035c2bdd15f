// Package stored reads and writes the JSON that the mirror keeps in the metadata and in __mirror_state.
//
// A later release may add fields, and during a rolling upgrade an older broker then rewrites entries that have them. So a stored
// struct has a field of type Unknown, in which Decode puts what the struct has no field for, and from which Encode puts it back.
// That works at any depth of structs and slices.
package stored

import (
	"bytes"
	"encoding/json"
	"fmt"
	"reflect"
	"strings"
)

// Unknown is a JSON object of the fields that a struct does not know, or empty. Its field needs the tag `json:"-"`.
type Unknown string

type object = map[string]json.RawMessage

// Decode fills the zero struct that v points to.
func Decode(data []byte, v any) error {
	strict := json.NewDecoder(bytes.NewReader(data))
	strict.DisallowUnknownFields()
	if strict.Decode(v) == nil && strict.InputOffset() == int64(len(data)) {
		return nil
	}
	value := reflect.ValueOf(v).Elem()
	value.SetZero()
	if err := json.Unmarshal(data, v); err != nil {
		return err
	}
	keepUnknown(data, value)
	return nil
}

// keepUnknown sets each Unknown within v, which has been decoded from data.
func keepUnknown(data []byte, v reflect.Value) {
	switch v.Kind() {
	case reflect.Slice:
		var elements []json.RawMessage
		if json.Unmarshal(data, &elements) != nil {
			return // Bytes are stored as a string.
		}
		for i := range min(len(elements), v.Len()) {
			keepUnknown(elements[i], v.Index(i))
		}
	case reflect.Struct:
		var fields object
		if json.Unmarshal(data, &fields) != nil {
			return
		}
		for i := range v.NumField() {
			name := jsonName(v, i)
			if field, ok := fields[name]; ok {
				keepUnknown(field, v.Field(i))
				delete(fields, name)
			}
		}
		for i := range v.NumField() {
			if isUnknown(v.Field(i)) && len(fields) > 0 {
				v.Field(i).SetString(string(marshal(fields)))
			}
		}
	}
}

// Encode is for our own types, which always have a JSON form, and for pointers to them.
func Encode(v any) []byte {
	return restoreUnknown(marshal(v), reflect.Indirect(reflect.ValueOf(v)))
}

// restoreUnknown adds each Unknown within v to data, which is v's JSON. Data is nil if the JSON of v's parent omits v.
func restoreUnknown(data []byte, v reflect.Value) []byte {
	if !hasUnknown(v) {
		return data
	}
	if v.Kind() == reflect.Slice {
		var elements []json.RawMessage
		_ = json.Unmarshal(data, &elements) // We have just encoded it.
		for i := range elements {
			elements[i] = restoreUnknown(elements[i], v.Index(i))
		}
		return marshal(elements)
	}
	fields := object{}
	_ = json.Unmarshal(data, &fields)
	for i := range v.NumField() {
		switch field := v.Field(i); {
		case isUnknown(field):
			_ = json.Unmarshal([]byte(field.String()), &fields) // An empty one adds nothing.
		case hasUnknown(field):
			name := jsonName(v, i)
			fields[name] = restoreUnknown(fields[name], field)
		}
	}
	return marshal(fields)
}

func hasUnknown(v reflect.Value) bool {
	switch v.Kind() {
	case reflect.String:
		return isUnknown(v) && v.Len() > 0
	case reflect.Slice:
		for i := range v.Len() {
			if hasUnknown(v.Index(i)) {
				return true
			}
		}
	case reflect.Struct:
		for i := range v.NumField() {
			if hasUnknown(v.Field(i)) {
				return true
			}
		}
	}
	return false
}

func isUnknown(v reflect.Value) bool { return v.Type() == reflect.TypeFor[Unknown]() }

// jsonName needs every field of a stored struct to have a json tag.
func jsonName(v reflect.Value, field int) string {
	name, _, _ := strings.Cut(v.Type().Field(field).Tag.Get("json"), ",")
	return name
}

func marshal(v any) []byte {
	data, err := json.Marshal(v)
	if err != nil {
		panic(fmt.Sprintf("encode %T: %v", v, err))
	}
	return data
}
