package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/batch"
)

// bareJobVariable makes this program the bare copy, in a process of its own so that its CPU can be counted.
const bareJobVariable = "KMIRROR_BENCH_BARE_JOB"

type bareJob struct {
	Addr, CertPEM, Topic, Dir string
	Partitions, Connections   int
}

// bareCopy is the least that any copy must do: fetch into one buffer for each connection, and write. It checks no CRC
// and keeps no index. It runs until it is killed.
func bareCopy(ctx context.Context, text string) error {
	var job bareJob
	if err := json.Unmarshal([]byte(text), &job); err != nil {
		return err
	}
	failed := make(chan error, job.Connections)
	for i := range job.Connections {
		first := i * job.Partitions / job.Connections
		end := (i + 1) * job.Partitions / job.Connections
		go func() { failed <- job.copy(ctx, first, end-first) }()
	}
	return <-failed
}

// copy copies count partitions, from first on, over one connection.
func (job bareJob) copy(ctx context.Context, first, count int) error {
	var options protocol.ConnOptions
	if roots := x509.NewCertPool(); roots.AppendCertsFromPEM([]byte(job.CertPEM)) {
		options.Dialer = (&tls.Dialer{Config: &tls.Config{RootCAs: roots}}).DialContext
	}
	conn, err := protocol.Dial(ctx, job.Addr, options)
	if err != nil {
		return err
	}
	req := kmsg.NewPtrFetchRequest()
	files := make([]*os.File, count)
	offsets := make([]int64, count)
	req.Version = 12
	req.MinBytes = 1
	req.MaxWaitMillis = 500
	req.MaxBytes = 10 << 20
	req.Topics = []kmsg.FetchRequestTopic{{Topic: job.Topic, Partitions: make([]kmsg.FetchRequestTopicPartition, count)}}
	for i := range files {
		dir := filepath.Join(job.Dir, fmt.Sprint(job.Topic, "-", first+i))
		if err = os.Mkdir(dir, 0o700); err == nil {
			files[i], err = os.Create(filepath.Join(dir, "0.log"))
		}
		if err != nil {
			return err
		}
	}
	var body, buf []byte
	for turn := 0; ; turn += max(7, count/50+1) {
		for i := range req.Topics[0].Partitions {
			p := &req.Topics[0].Partitions[i]
			p.Default()
			p.Partition = int32(first + (turn+i)%count)
			p.FetchOffset = offsets[int(p.Partition)-first]
			p.PartitionMaxBytes = 1 << 20
		}
		resp := req.ResponseKind().(*kmsg.FetchResponse)
		if err = conn.Send(req); err == nil {
			body, buf, err = conn.Receive(req, buf)
		}
		if err = errors.Join(err, resp.ReadFrom(body), kerr.ErrorForCode(resp.ErrorCode)); err != nil {
			return err
		}
		for _, p := range resp.Topics[0].Partitions {
			whole := 0
			for b := range batch.All(p.RecordBatches) {
				whole += len(b)
				offsets[int(p.Partition)-first] = b.EndOffset()
			}
			if _, err := files[int(p.Partition)-first].Write(p.RecordBatches[:whole]); err != nil || p.ErrorCode != 0 {
				return errors.Join(err, kerr.ErrorForCode(p.ErrorCode))
			}
		}
	}
}
