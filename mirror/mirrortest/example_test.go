package mirrortest_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"slices"
	"testing"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/mirror/mirrortest"
)

func Example() {
	t := new(exampleT) // In a test, its *testing.T.
	defer t.end()
	main := mirrortest.Start(t, mirrortest.Options{Topics: map[string]int32{"orders": 1}})
	dr := mirrortest.Start(t, mirrortest.Options{})
	order := func(c *mirrortest.Cluster) {
		r, err := mirrortest.NewClient(t, c).ProduceSync(t.Context(), &kgo.Record{Topic: "orders"}).First()
		fmt.Println("offset", r.Offset, err)
	}

	dr.Mirror(t, "dr", main, "orders")
	order(main)
	dr.AwaitCaughtUp(t)

	main.Kill(t)
	dr.FailOver(t, "dr", "orders")
	order(dr)

	main.Restart(t)
	main.FailBack(t, "back", dr, "orders")
	order(main)
	// Output:
	// offset 0 <nil>
	// offset 1 <nil>
	// offset 2 <nil>
}

func ExampleCluster_CutLink() {
	t := new(exampleT) // In a test, its *testing.T.
	defer t.end()
	source, dr := mirrortest.StartSource(t, kfake.SeedTopics(1, "orders")), mirrortest.Start(t, mirrortest.Options{})
	dr.Mirror(t, "dr", source, "orders")
	dr.AwaitCaughtUp(t)

	dr.CutLink(source)
	troubled := dr.Await(t, func(p admin.Partition) bool { return len(p.Causes) > 0 })
	fmt.Println(troubled[0].Causes[0].Kind)

	dr.HealLinks()
	dr.AwaitCaughtUp(t)
	// Output: source-unreachable
}

func ExampleCluster_ControlKey() {
	t := new(exampleT) // In a test, its *testing.T.
	defer t.end()
	c := mirrortest.Start(t, mirrortest.Options{})
	c.ControlKey(int16(kmsg.ListGroups), func(req kmsg.Request) (kmsg.Response, error, bool) {
		resp := req.ResponseKind().(*kmsg.ListGroupsResponse)
		resp.ErrorCode = kerr.ClusterAuthorizationFailed.Code
		return resp, nil, true
	})
	for range 2 {
		resp, err := kmsg.NewPtrListGroupsRequest().RequestWith(t.Context(), mirrortest.NewClient(t, c).Broker(0))
		fmt.Println(resp.ErrorCode, err)
	}
	// Output:
	// 31 <nil>
	// 0 <nil>
}

// An exampleT stands in for the testing.TB that an example does not get.
type exampleT struct {
	testing.TB
	cleanups []func()
}

func (*exampleT) Helper()                           {}
func (*exampleT) Context() context.Context          { return context.Background() }
func (*exampleT) Output() io.Writer                 { return io.Discard }
func (*exampleT) Errorf(format string, args ...any) { log.Panicf(format, args...) }
func (*exampleT) Fatalf(format string, args ...any) { log.Panicf(format, args...) }
func (t *exampleT) Cleanup(f func())                { t.cleanups = append(t.cleanups, f) }

func (t *exampleT) end() {
	for _, f := range slices.Backward(t.cleanups) {
		f()
	}
}
