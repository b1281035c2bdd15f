//go:build interop

package interop

import (
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newClient(t testing.TB, addr string, opts ...kgo.Opt) *kgo.Client {
	t.Helper()
	client, err := kgo.NewClient(append([]kgo.Opt{kgo.SeedBrokers(addr), kgo.MetadataMinAge(100 * time.Millisecond)}, opts...)...)
	must(t, err)
	t.Cleanup(client.Close)
	return client
}
