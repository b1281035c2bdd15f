package target

import (
	"context"
	"errors"
	"fmt"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/protocol"
)

// Commit writes the offsets of one consumer group, which must have no members. They get no leader epoch, since ours mean nothing
// there, and a Java consumer would wait for ever for one that is too high.
func (c *Client) Commit(ctx context.Context, group string, commits []remote.Commit) error {
	ctx, cancel := context.WithTimeout(ctx, c.timeout)
	defer cancel()
	var offsets kadm.Offsets
	for _, commit := range commits {
		offsets.Add(kadm.Offset{Topic: commit.Topic, Partition: commit.Partition, At: commit.Offset, LeaderEpoch: -1, Metadata: commit.Metadata})
	}
	answers, err := kadm.NewClient(c.remote.Kafka()).CommitOffsets(ctx, group, offsets)
	if err == nil {
		err = answers.Error()
	}
	if errors.Is(err, kerr.UnknownMemberID) || errors.Is(err, kerr.IllegalGeneration) || errors.Is(err, kerr.RebalanceInProgress) {
		err = protocol.Errorf(kerr.NonEmptyGroup, "it has members there, which must stop first")
	}
	return failed(fmt.Sprintf("commit the offsets of group %q", group), err)
}

// CommitShares is Commit for the start offsets of a share group.
func (c *Client) CommitShares(ctx context.Context, group string, commits []remote.Commit) error {
	req := &kmsg.AlterShareGroupOffsetsRequest{GroupID: group}
	for _, commit := range commits {
		if n := len(req.Topics); n == 0 || req.Topics[n-1].Topic != commit.Topic {
			req.Topics = append(req.Topics, kmsg.AlterShareGroupOffsetsRequestTopic{Topic: commit.Topic})
		}
		topic := &req.Topics[len(req.Topics)-1]
		partition := kmsg.AlterShareGroupOffsetsRequestTopicPartition{Partition: commit.Partition, StartOffset: commit.Offset}
		topic.Partitions = append(topic.Partitions, partition)
	}
	what := fmt.Sprintf("set the start offsets of share group %q", group)
	resp, err := ask[*kmsg.AlterShareGroupOffsetsResponse](ctx, c, c.remote.Kafka(), req)
	if err != nil {
		if version, _ := c.newestVersion(ctx, kmsg.AlterShareGroupOffsets); version < 0 && ctx.Err() == nil {
			err = protocol.Errorf(kerr.UnsupportedVersion, "%w; if it has no share groups, list this one in mirror.groups.exclude", err)
		}
		return failed(what, err)
	}
	err = protocol.ErrorFor(resp.ErrorCode, resp.ErrorMessage)
	for _, t := range resp.Topics {
		for _, p := range t.Partitions {
			if err == nil {
				err = protocol.ErrorFor(p.ErrorCode, p.ErrorMessage)
			}
		}
	}
	return failed(what, err)
}

// SetGroupSettings gives a group some overrides, and leaves its others.
func (c *Client) SetGroupSettings(ctx context.Context, group string, settings map[string]string) error {
	if len(settings) == 0 {
		return nil
	}
	return failed(fmt.Sprintf("change the settings of group %q", group), c.setSettings(ctx, remote.GroupResource, group, settings))
}
