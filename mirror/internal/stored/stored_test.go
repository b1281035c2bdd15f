package stored

import (
	"encoding/json"
	"testing"

	"github.com/google/go-cmp/cmp"
)

type inner struct {
	N       int     `json:"n"`
	Unknown Unknown `json:"-"`
}

type outer struct {
	Name    string  `json:"name,omitempty"`
	Bytes   []byte  `json:"bytes,omitempty"`
	One     inner   `json:"one,omitzero"`
	Many    []inner `json:"many,omitempty"`
	Unknown Unknown `json:"-"`
}

func TestUnknownFieldsStayWithTheirStructAtAnyDepth(t *testing.T) {
	var v outer
	const before = `{"name":"a","bytes":"AQ==","top":[1],"one":{"n":1,"x":9007199254740993},"many":[{"n":2,"y":1},{"n":3,"z":null}]}`
	if err := Decode([]byte(before), &v); err != nil {
		t.Fatal(err)
	}
	v.Name = ""
	v.One.N = 5
	v.Many = append(v.Many[1:], inner{N: 4})
	const after = `{"bytes":"AQ==","many":[{"n":3,"z":null},{"n":4}],"one":{"n":5,"x":9007199254740993},"top":[1]}`
	if diff := cmp.Diff(after, string(Encode(v))); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func TestKnownFieldsAreStoredAsPlainJSON(t *testing.T) {
	const text = `{"name":"a","one":{"n":1}}`
	var v outer
	if err := Decode([]byte(text), &v); err != nil || string(Encode(v)) != text {
		t.Errorf("got %s, %v", Encode(v), err)
	}
	for _, bad := range []string{``, `{"name":1}`, `{} x`} {
		if Decode([]byte(bad), new(outer)) == nil {
			t.Errorf("%q is accepted", bad)
		}
	}
}

func FuzzDecode(f *testing.F) {
	f.Add([]byte(`{"name":"a","top":[1],"one":{"n":1,"x":2},"many":[{"n":2,"y":1},null]}`))
	f.Add([]byte(`{"ONE":{"n":1},"one":null,"many":[{"x":1}],"many":[]}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		var v outer
		if Decode(data, &v) == nil && !json.Valid(Encode(v)) {
			t.Fatalf("%q came back as %q", data, Encode(v))
		}
	})
}
