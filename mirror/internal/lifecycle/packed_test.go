package lifecycle

import (
	"reflect"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// eachField sets one field within v after another, calls visit, and clears it again.
func eachField(v reflect.Value, visit func()) {
	switch {
	case v.Kind() == reflect.Struct:
		for i := range v.NumField() {
			eachField(v.Field(i), visit)
		}
		return
	case v.Kind() == reflect.Array:
		eachField(v.Index(0), visit)
		return
	case v.Kind() == reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), 1, 1))
	case v.Kind() == reflect.String:
		v.SetString("x")
	case v.Kind() == reflect.Bool:
		v.SetBool(true)
	case v.CanUint():
		v.SetUint(7)
	default:
		v.SetInt(7)
	}
	visit()
	v.SetZero()
}

func TestPackingKeepsEveryField(t *testing.T) {
	for _, stoppedMillis := range []int64{0, 1} {
		var r Record
		eachField(reflect.ValueOf(&r).Elem(), func() {
			want := r
			want.StoppedMillis += stoppedMillis
			packed := want.Pack()
			want.Receipt.Partition = want.Partition
			if diff := cmp.Diff(want, packed.Unpack()); diff != "" {
				t.Errorf("record (-want +got):\n%s", diff)
			}
		})
	}
}

func TestAnOrdinaryRecordPacksSmall(t *testing.T) {
	r := Record{Partition: 3, AddEpoch: 1, Revision: 2, State: mirrormsg.Mirroring, Aligned: true, Receipt: Receipt{Partition: 3}}
	if packed := r.Pack(); packed.rest != nil || packed.failover != nil {
		t.Errorf("packed = %+v", packed)
	}
}
