package mirrormsg

import (
	"errors"
	"reflect"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"github.com/twmb/franz-go/pkg/kbin"
	"pgregory.net/rapid"
)

type wireMessage interface {
	message
	MaxVersion() int16
	AppendTo([]byte) []byte
	ReadFrom([]byte) error
}

func messages() []wireMessage {
	var all []wireMessage
	for _, req := range Requests() {
		all = append(all, req, req.ResponseKind())
	}
	return all
}

func fill(t *rapid.T, v reflect.Value) {
	switch v.Kind() {
	case reflect.Struct:
		for i := range v.NumField() {
			fill(t, v.Field(i))
		}
	case reflect.Slice:
		n := rapid.IntRange(0, 2).Draw(t, "len")
		v.Set(reflect.MakeSlice(v.Type(), n, n))
		fallthrough
	case reflect.Array:
		for i := range v.Len() {
			fill(t, v.Index(i))
		}
	case reflect.Bool:
		v.SetBool(rapid.Bool().Draw(t, "bool"))
	case reflect.String:
		v.SetString(rapid.StringN(0, 4, -1).Draw(t, "string"))
	case reflect.Uint8:
		v.SetUint(uint64(rapid.Byte().Draw(t, "byte")))
	default:
		v.SetInt(rapid.Int64().Draw(t, "int"))
	}
}

func TestEveryMessageSurvivesTheWireAndNoPrefixOfItDoes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		i := rapid.IntRange(0, len(messages())-1).Draw(t, "kind")
		want := messages()[i]
		got := messages()[i]
		fill(t, reflect.ValueOf(want).Elem())
		want.SetVersion(want.MaxVersion())
		got.SetVersion(want.MaxVersion())
		wire := want.AppendTo(nil)
		if err := got.ReadFrom(wire); err != nil {
			t.Fatal(err)
		}
		if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
			t.Fatalf("(-sent +received):\n%s", diff)
		}
		cut := rapid.IntRange(0, len(wire)-1).Draw(t, "cut")
		if err := got.ReadFrom(wire[:cut]); !errors.Is(err, errMalformed) {
			t.Fatalf("%d of %d bytes: got %v, want errMalformed", cut, len(wire), err)
		}
	})
}

func TestLayoutIsKafkasFlexibleEncoding(t *testing.T) {
	req := &CreateMirrorRequest{Mirror: "dr", Settings: []Setting{{"k", "v"}}, ValidateOnly: true}
	want := []byte{3, 'd', 'r', 2, 2, 'k', 2, 'v', 0, 1, 0}
	if diff := cmp.Diff(want, req.AppendTo(nil)); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
	var resp DeleteMirrorResponse
	withNullAndUnknownTag := []byte{0, 44, 0, 1, 1, 7, 2, 0xaa, 0xbb}
	if err := resp.ReadFrom(withNullAndUnknownTag); err != nil || resp.ErrorCode != 44 || !resp.Unchanged {
		t.Errorf("got %+v, %v", resp, err)
	}
}

func TestKeysPairUp(t *testing.T) {
	for i, req := range Requests() {
		resp := req.ResponseKind()
		if want := int16(12790 + i); req.Key() != want || resp.Key() != want || resp.RequestKind().Key() != want {
			t.Errorf("%T and %T have keys %d and %d, want %d", req, resp, req.Key(), resp.Key(), want)
		}
	}
}

func TestHostileCountAllocatesNothing(t *testing.T) {
	for _, count := range []uint32{maxElements, 1<<32 - 1} {
		var req WriteMirrorStatesRequest
		err := req.ReadFrom(kbin.AppendUvarint(nil, count))
		if !errors.Is(err, errMalformed) || cap(req.Topics) > 1 {
			t.Errorf("count %d: got %v and room for %d topics", count, err, cap(req.Topics))
		}
	}
}

func FuzzReadFrom(f *testing.F) {
	for i, m := range messages() {
		f.Add(uint8(i), m.AppendTo(nil))
	}
	f.Fuzz(func(t *testing.T, kind uint8, wire []byte) {
		i := int(kind) % len(messages())
		first, second := messages()[i], messages()[i]
		first.SetVersion(first.MaxVersion())
		second.SetVersion(first.MaxVersion())
		if first.ReadFrom(wire) != nil {
			return
		}
		if err := second.ReadFrom(first.AppendTo(nil)); err != nil || !reflect.DeepEqual(first, second) {
			t.Fatalf("%+v came back as %+v, %v", first, second, err)
		}
	})
}
