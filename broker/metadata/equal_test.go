package metadata

import (
	"reflect"
	"testing"
)

func TestPartitionsThatDifferInAnyFieldAreNotEqual(t *testing.T) {
	for _, field := range reflect.VisibleFields(reflect.TypeFor[Partition]()) {
		var p Partition
		switch v := reflect.ValueOf(&p).Elem().FieldByIndex(field.Index); v.Kind() {
		case reflect.Struct:
			continue // Its fields follow.
		case reflect.Slice:
			v.Set(reflect.MakeSlice(v.Type(), 1, 1))
		case reflect.Pointer:
			v.Set(reflect.New(v.Type().Elem()))
		case reflect.Bool:
			v.SetBool(true)
		default:
			v.SetInt(1)
		}
		if p.Equal(&Partition{}) || !p.Equal(new(p)) {
			t.Errorf("Equal is wrong about %s", field.Name)
		}
	}
}
