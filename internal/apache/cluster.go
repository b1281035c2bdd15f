package apache

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"strings"
	"sync"

	"github.com/kmirror/kmirror/internal/loopback"
	"github.com/kmirror/kmirror/protocol"
)

// StartCluster starts brokers of Latest that are all voters, each with the options and a directory under theirs. After an error none runs.
func StartCluster(ctx context.Context, size int, o Options) ([]*Broker, error) {
	addrs, err := loopback.FreeAddrs(2 * size)
	if err != nil {
		return nil, err
	}
	var voters []string
	for i := range size {
		voters = append(voters, fmt.Sprint(i+1, "@", addrs[size+i]))
	}
	o.ClusterID = protocol.NewUUID().String()
	brokers := make([]*Broker, size)
	failures := make([]error, size)
	var starting sync.WaitGroup
	for i := range size {
		own := o
		own.Dir = filepath.Join(o.Dir, fmt.Sprint("kafka-", i+1))
		own.Addr = addrs[i]
		own.Settings = map[string]string{
			"node.id":                  fmt.Sprint(i + 1),
			"listeners":                fmt.Sprintf("PLAINTEXT://%s,CONTROLLER://%s", addrs[i], addrs[size+i]),
			"controller.quorum.voters": strings.Join(voters, ","),
		}
		maps.Copy(own.Settings, o.Settings)
		starting.Go(func() { brokers[i], failures[i] = Start(ctx, own) })
	}
	starting.Wait()
	if err := errors.Join(failures...); err != nil {
		for _, b := range brokers {
			if b != nil {
				b.Close()
			}
		}
		return nil, err
	}
	return brokers, nil
}
