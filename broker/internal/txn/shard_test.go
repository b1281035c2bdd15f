package txn

import (
	"fmt"
	"strings"
	"testing"
	"time"
)

func TestATickOverManyLongIDsFitsOneWrite(t *testing.T) {
	began := time.Now()
	idle, err := unknown().initialize(nobody(), 1000, 1, began)
	if err != nil {
		t.Fatal(err)
	}
	s := &shard{c: &Coordinator{idExpiry: time.Hour}, transactions: map[string]transaction{}}
	for i := range 500 {
		s.transactions[fmt.Sprint(strings.Repeat("x", 32_000), i)] = idle
	}
	bytes := 0
	for _, r := range s.Tick(began.Add(2 * time.Hour)) {
		bytes += len(r.Key)
	}
	if bytes == 0 || bytes > 5<<20 {
		t.Errorf("the tick wrote %d bytes of keys", bytes)
	}
}
