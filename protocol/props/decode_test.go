package props

import (
	"math"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
)

func decodable() Values {
	return NewSchema([]Def{
		{Name: "name", Default: "n"}, {Name: "on", Type: Bool}, {Name: "items", Type: List}, {Name: "share", Type: Double},
		{Name: "wait.ms", Type: Long}, {Name: "keep.minutes", Type: Int, Default: "2"}, {Name: "count", Type: Int},
	}).Values(map[string]string{"on": "TRUE", "items": "a, b", "share": "0.5", "wait.ms": "9223372036854775807", "count": " 7"})
}

func TestDecodeFillsNestedStructs(t *testing.T) {
	type times struct {
		Wait time.Duration `setting:"wait.ms"`
		Keep time.Duration `setting:"keep.minutes"`
	}
	type all struct {
		Name  string   `setting:"name"`
		On    bool     `setting:"on"`
		Items []string `setting:"items"`
		Share float64  `setting:"share"`
		Count int32    `setting:"count"`
		Times times
	}
	want := all{"n", true, []string{"a", "b"}, 0.5, 7, times{math.MaxInt64, 2 * time.Minute}}
	if diff := cmp.Diff(want, Decode[all](decodable())); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func TestDecodeRefusesAMisspeltNameOrAnotherType(t *testing.T) {
	type misspelt struct {
		Count int `setting:"cuont"`
	}
	type otherType struct {
		On int `setting:"on"`
	}
	type noUnit struct {
		Count time.Duration `setting:"count"`
	}
	for name, decode := range map[string]func(){
		"misspelt":     func() { Decode[misspelt](decodable()) },
		"another type": func() { Decode[otherType](decodable()) },
		"no unit":      func() { Decode[noUnit](decodable()) },
	} {
		t.Run(name, func(t *testing.T) {
			defer func() {
				if recover() == nil {
					t.Error("it was decoded")
				}
			}()
			decode()
		})
	}
}
