package admin_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror"
	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/storage/vfs"
)

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

// A migration: mirror some topics, and cut over without loss.
func Example() {
	ctx := context.Background()
	source, err := kfake.NewCluster(kfake.NumBrokers(1), kfake.SeedTopics(2, "orders", "orders-eu", "logs"))
	check(err)
	defer source.Close()
	destination, err := broker.Start(broker.Config{
		FS: vfs.NewMem(), Settings: map[string]string{"listeners": "PLAINTEXT://127.0.0.1:0"},
	}, mirror.New())
	check(err)
	defer destination.Close()

	c, err := admin.New(admin.Config{Bootstrap: destination.Addr()})
	check(err)
	_, err = c.Create(ctx, "old", map[string]string{"bootstrap.servers": source.ListenAddrs()[0]}, admin.CreateOptions{})
	check(err)
	added, err := c.Add(ctx, "old", []string{"orders.*"}, admin.AddOptions{})
	check(err)
	for _, t := range added.Topics {
		fmt.Println("mirroring", t.Partitions, "partitions of", t.Topic)
	}

	_, err = c.Promote(ctx, "old", []string{".*"}, admin.PromoteOptions{QuietPeriod: 100 * time.Millisecond})
	check(err)
	d, err := c.Describe(ctx, "old", "orders")
	check(err)
	for _, p := range d.Partitions {
		fmt.Println(p.Topic, p.Partition, p.State)
	}
	// Output:
	// mirroring 2 partitions of orders
	// mirroring 2 partitions of orders-eu
	// orders 0 STOPPED
	// orders 1 STOPPED
}
