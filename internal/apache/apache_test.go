//go:build interop

package apache

import (
	"strings"
	"testing"
)

func TestBrokerKeepsItsTopicsAcrossARestart(t *testing.T) {
	for _, version := range []string{Latest, Oldest} {
		t.Run(version, func(t *testing.T) {
			b := StartT(t, Options{Version: version})
			if _, err := Run(t.Context(), "", "topics", "--bootstrap-server", b.Addr, "--create", "--topic", "kept",
				"--partitions", "1", "--replication-factor", "1"); err != nil {
				t.Fatal(err)
			}
			if err := b.Restart(t.Context()); err != nil {
				t.Fatal(err)
			}
			if out, err := Run(t.Context(), "", "topics", "--bootstrap-server", b.Addr, "--list"); err != nil || !strings.Contains(out, "kept") {
				t.Errorf("topics = %q, %v; want kept", out, err)
			}
		})
	}
}
