package pull

import (
	"testing"
	"unsafe"
)

// Go rounds an allocation up to a size class, which is 768 bytes with its header for this one.
func TestAnIdlePartitionIsSmall(t *testing.T) {
	if size := unsafe.Sizeof(partition{}); size > 760 {
		t.Errorf("a partition takes %d bytes; make what few of them need sparse", size)
	}
}
