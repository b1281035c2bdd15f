package api

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/internal/node"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/security"
)

const (
	// userSpace holds a security.Credential under each MECHANISM:user.
	userSpace = "scram"
	// maxCredentialBytes bounds a user's name and salt together.
	maxCredentialBytes = 4096
)

// scramMechanisms gives the names by their numbers on the wire.
func scramMechanisms() map[int8]string {
	return map[int8]string{1: "SCRAM-SHA-256", 2: "SCRAM-SHA-512"}
}

func credentialIn(image *metadata.Image, mechanism, user string) (c security.Credential, ok bool) {
	stored := image.Entries(userSpace)[mechanism+":"+user]
	return c, stored != nil && json.Unmarshal(stored, &c) == nil
}

// Users gives a node's listeners the SCRAM users in its metadata.
func Users(n *node.Node) *security.Users {
	return &security.Users{Ready: n.Ready(), Lookup: func(mechanism, user string) (security.Credential, bool) {
		return credentialIn(n.Image(), mechanism, user)
	}}
}

// describeUsers serves DescribeUserScramCredentials v0. No users means all.
func (h *handlers) describeUsers(_ context.Context, who *protocol.Caller, req *kmsg.DescribeUserSCRAMCredentialsRequest) kmsg.Response {
	if err := h.AuthorizeCluster(who, kmsg.ACLOperationDescribe); err != nil {
		return &kmsg.DescribeUserSCRAMCredentialsResponse{ErrorCode: protocol.Code(err), ErrorMessage: protocol.Message(err)}
	}
	resp := &kmsg.DescribeUserSCRAMCredentialsResponse{}
	image := h.Image()
	times := counts(req.Users, func(u kmsg.DescribeUserSCRAMCredentialsRequestUser) string { return u.Name })
	for key := range image.Entries(userSpace) {
		_, user, _ := strings.Cut(key, ":")
		if len(req.Users) == 0 {
			times[user] = 1
		}
	}
	for _, user := range slices.Sorted(maps.Keys(times)) {
		out := kmsg.DescribeUserSCRAMCredentialsResponseResult{User: user}
		for _, number := range slices.Sorted(maps.Keys(scramMechanisms())) {
			if c, ok := credentialIn(image, scramMechanisms()[number], user); ok && times[user] == 1 {
				out.CredentialInfos = append(out.CredentialInfos,
					kmsg.DescribeUserSCRAMCredentialsResponseResultCredentialInfo{Mechanism: number, Iterations: int32(c.Iterations)})
			}
		}
		if times[user] > 1 {
			out.ErrorCode = kerr.DuplicateResource.Code
			out.ErrorMessage = new("the user is named twice")
		} else if len(out.CredentialInfos) == 0 {
			out.ErrorCode = kerr.ResourceNotFound.Code
			out.ErrorMessage = new("the user has no SCRAM credential")
		}
		resp.Results = append(resp.Results, out)
	}
	return resp
}

// alterUsers serves AlterUserScramCredentials v0. Each user's changes succeed or fail together.
func (h *handlers) alterUsers(ctx context.Context, who *protocol.Caller, req *kmsg.AlterUserSCRAMCredentialsRequest) kmsg.Response {
	ctx, cancel := h.RequestContext(ctx)
	defer cancel()
	refusal := h.AuthorizeCluster(who, kmsg.ACLOperationAlter)
	if refusal == nil && len(req.Deletions) > 0 {
		refusal = h.Controller().CatchUp(ctx) // A user that was just made through another broker must be found.
	}
	puts := map[string][]metadata.Entry{}
	problems := map[string]error{}
	put := func(user string, number int8, value []byte, err error) {
		entry := metadata.Entry{Space: userSpace, Key: scramMechanisms()[number] + ":" + user, Value: value}
		switch {
		case user == "":
			err = protocol.Errorf(kerr.UnacceptableCredential, "a user's name cannot be empty")
		case scramMechanisms()[number] == "":
			err = protocol.Errorf(kerr.UnsupportedSaslMechanism, "there is no SCRAM mechanism %d", number)
		case slices.ContainsFunc(puts[user], func(e metadata.Entry) bool { return e.Key == entry.Key }):
			err = protocol.Errorf(kerr.DuplicateResource, "a credential cannot be altered twice in one request")
		}
		puts[user] = append(puts[user], entry)
		problems[user] = cmp.Or(refusal, problems[user], err)
	}
	for _, d := range req.Deletions {
		put(d.Name, d.Mechanism, nil, nil)
	}
	for _, u := range req.Upsertions {
		value, err := json.Marshal(security.NewCredential(scramMechanisms()[u.Mechanism], u.Salt, u.SaltedPassword, int(u.Iterations)))
		if u.Iterations < security.MinIterations || u.Iterations > security.MaxIterations || len(u.Name)+len(u.Salt) > maxCredentialBytes ||
			len(u.SaltedPassword) == 0 {
			err = protocol.Errorf(kerr.UnacceptableCredential,
				"a credential needs a password, %d to %d iterations, and a name and salt of at most %d bytes",
				security.MinIterations, security.MaxIterations, maxCredentialBytes)
		}
		put(u.Name, u.Mechanism, value, err)
	}
	users := slices.Sorted(maps.Keys(puts))
	for pending := users; len(pending) > 0; {
		var list changeList
		var conflicts []string
		for _, user := range pending {
			change, err := credentialChange(h.Image(), puts[user])
			if err == nil && slices.ContainsFunc(puts[user], func(e metadata.Entry) bool { return e.Value != nil }) {
				err = h.Controller().RoomToGrow(int64(len(users)) * usualCredentialBytes)
			}
			list.add(change, cmp.Or(problems[user], err), func(err error) {
				if errors.Is(err, metadata.ErrConflict) {
					conflicts = append(conflicts, user)
				} else {
					problems[user] = err
				}
			})
		}
		h.send(ctx, 0, list)
		pending = conflicts
	}
	resp := &kmsg.AlterUserSCRAMCredentialsResponse{}
	for _, user := range users {
		err := problems[user]
		resp.Results = append(resp.Results,
			kmsg.AlterUserSCRAMCredentialsResponseResult{User: user, ErrorCode: protocol.Code(err), ErrorMessage: protocol.Message(err)})
	}
	return resp
}

// usualCredentialBytes is about what a credential adds to the metadata.
const usualCredentialBytes = 512

// credentialChange stores and deletes one user's credentials, provided that those to delete are still as in image.
func credentialChange(image *metadata.Image, puts []metadata.Entry) (metadata.Change, error) {
	change := metadata.Change{Put: puts}
	for _, entry := range puts {
		if entry.Value != nil {
			continue
		}
		entry.Value = image.Entries(userSpace)[entry.Key]
		if entry.Value == nil {
			return change, protocol.Errorf(kerr.ResourceNotFound, "the user has no such credential")
		}
		change.Require = append(change.Require, entry)
	}
	return change, nil
}
