package golden

import (
	"encoding/hex"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

const rpcsFile = "rpcs.json"

type message interface {
	Key() int16
	SetVersion(int16)
	MaxVersion() int16
	AppendTo([]byte) []byte
	ReadFrom([]byte) error
}

// A sample is one message's body, and what it says.
type sample struct {
	Key     int16             `json:"key"`
	Version int16             `json:"version"`
	Hex     string            `json:"hex"`
	Fields  map[string]string `json:"fields"`
}

// messages returns an empty one of each kind, by name.
func messages() map[string]message {
	all := map[string]message{}
	for _, req := range mirrormsg.Requests() {
		for _, m := range []message{req, req.ResponseKind()} {
			all[reflect.TypeOf(m).Elem().Name()] = m
		}
	}
	return all
}

// walk visits the plain values in v. With grow it first gives each slice an element.
func walk(v reflect.Value, path string, grow bool, visit func(path string, leaf reflect.Value)) {
	switch v.Kind() {
	case reflect.Struct:
		for field, value := range v.Fields() {
			if field.Anonymous {
				walk(value, path, grow, visit)
			} else {
				walk(value, path+"."+field.Name, grow, visit)
			}
		}
	case reflect.Slice:
		if grow {
			v.Set(reflect.MakeSlice(v.Type(), 1, 1))
		}
		for i := range v.Len() {
			walk(v.Index(i), fmt.Sprintf("%s[%d]", path, i), grow, visit)
		}
	default:
		visit(path, v)
	}
}

func fieldsOf(m message) map[string]string {
	fields := map[string]string{}
	walk(reflect.ValueOf(m).Elem(), "", false, func(path string, v reflect.Value) {
		if v.CanInt() {
			fields[path[1:]] = fmt.Sprint(v.Int()) // Not an enum's name.
		} else {
			fields[path[1:]] = fmt.Sprint(v)
		}
	})
	return fields
}

// fill gives every field a value of its own, so that two cannot change places unnoticed. A flag has only two
// values, so the nth sample of a message sets just its nth flag. It returns how many flags there are.
func fill(m message, nth int) (flags int) {
	n := 0
	walk(reflect.ValueOf(m).Elem(), "", true, func(_ string, v reflect.Value) {
		n++
		switch {
		case v.Kind() == reflect.Bool:
			v.SetBool(flags == nth)
			flags++
		case v.Kind() == reflect.String:
			v.SetString(fmt.Sprint("s", n))
		case v.Kind() == reflect.Array:
			reflect.Copy(v, reflect.ValueOf(fmt.Sprintf("%016d", n)))
		case v.CanUint():
			v.SetUint(uint64(n))
		default:
			v.SetInt(int64(n))
		}
	})
	return flags
}

func writeRPCs(t *testing.T, release string) {
	samples := map[string][]sample{}
	for name, m := range messages() {
		for version := range m.MaxVersion() + 1 {
			for nth, flags := 0, 1; nth < flags; nth++ {
				flags = fill(m, nth)
				m.SetVersion(version)
				wire := m.AppendTo(nil)
				carried := m
				if version < m.MaxVersion() { // It lacks some fields.
					carried = messages()[name]
					carried.SetVersion(version)
					must(t, carried.ReadFrom(wire))
				}
				samples[name] = append(samples[name], sample{m.Key(), version, hex.EncodeToString(wire), fieldsOf(carried)})
			}
		}
	}
	text, err := json.MarshalIndent(samples, "", " ")
	must(t, err)
	must(t, os.WriteFile(filepath.Join(release, rpcsFile), append(text, '\n'), 0o600))
}

// checkRPCs decodes and encodes a release's samples, and returns their names.
func checkRPCs(t *testing.T, release string) (names []string) {
	text, err := os.ReadFile(filepath.Join(release, rpcsFile))
	must(t, err)
	var samples map[string][]sample
	must(t, json.Unmarshal(text, &samples))
	for name := range samples {
		names = append(names, name)
		for _, want := range samples[name] {
			m := messages()[name]
			if m == nil {
				t.Fatalf("%s has %s, which is gone", release, name)
			}
			wire, err := hex.DecodeString(want.Hex)
			must(t, err)
			m.SetVersion(want.Version)
			if err := m.ReadFrom(wire); err != nil {
				t.Errorf("%s of %s: %v", name, release, err)
				continue
			}
			got := sample{m.Key(), want.Version, hex.EncodeToString(m.AppendTo(nil)), fieldsOf(m)}
			maps.DeleteFunc(got.Fields, func(path, _ string) bool { // Added since.
				_, had := want.Fields[path]
				return !had
			})
			if diff := cmp.Diff(want, got); diff != "" {
				t.Errorf("%s (-%s +now):\n%s", name, release, diff)
			}
		}
	}
	return names
}
