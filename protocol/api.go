package protocol

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// Caller is who sent a request.
type Caller struct {
	Principal string // As ACLs name it: "User:alice".
	Host      string // The peer's address, without the port.
	ClientID  string
	Listener  string // The name of the listener that took the request.
	// Self is set when the broker calls its own handler, which needs no authorization.
	Self bool
	// Conn is the connection that took the request, or nil. Only the handler's own goroutine may use it.
	Conn interface {
		// HungUp reports whether the client has closed the connection, and so will never read the answer.
		HungUp() bool
		// Mute keeps the next request from being read before a time. The answer to this one is sent as usual.
		Mute(until time.Time)
	} `json:"-"`
}

// PeerClientID begins the client id with which a broker calls the others of its cluster. Its node id follows.
const PeerClientID = "kmirror-broker-"

type callerKey struct{}

// WithCaller returns a context that tells a request's interceptor who sent it.
func WithCaller(ctx context.Context, who Caller) context.Context {
	return context.WithValue(ctx, callerKey{}, who)
}

// CallerOf returns what WithCaller was given.
func CallerOf(ctx context.Context) Caller {
	who, _ := ctx.Value(callerKey{}).(Caller)
	return who
}

// An API is one request kind and the versions of it that work.
type API struct {
	Key, MinVersion, MaxVersion int16
	Name                        string
	// New returns an empty request of this kind.
	New func() kmsg.Request
	// Serve answers a request. Its context ends when the broker stops. A nil response sends nothing.
	Serve func(context.Context, *Caller, kmsg.Request) kmsg.Response
	// Unlisted keeps an API that only brokers use out of the ApiVersions response.
	Unlisted bool
}

// Serve describes the API that a typed handler serves from minVersion through maxVersion.
func Serve[T any, R interface {
	*T
	kmsg.Request
}](minVersion, maxVersion int16, handler func(context.Context, *Caller, R) kmsg.Response) API {
	key := R(new(T)).Key()
	name := kmsg.NameForKey(key)
	if kmsg.RequestForKey(key) == nil {
		name = fmt.Sprintf("%T", *new(T))
	}
	return API{
		Key: key, MinVersion: minVersion, MaxVersion: maxVersion, Name: name,
		New: func() kmsg.Request { return R(new(T)) },
		Serve: func(ctx context.Context, who *Caller, req kmsg.Request) kmsg.Response {
			return handler(ctx, who, req.(R))
		},
	}
}

// A Table is the set of served APIs, by key.
type Table map[int16]API

// Add adds APIs to the table, and refuses a key that is taken.
func (t Table) Add(apis ...API) error {
	for _, api := range apis {
		if _, taken := t[api.Key]; taken {
			return fmt.Errorf("API key %d (%s) is registered twice", api.Key, api.Name)
		}
		t[api.Key] = api
	}
	return nil
}

// Versions lists the table as ApiVersions does.
func (t Table) Versions() []kmsg.ApiVersionsResponseApiKey {
	var keys []kmsg.ApiVersionsResponseApiKey
	for _, key := range slices.Sorted(maps.Keys(t)) {
		if api := t[key]; !api.Unlisted {
			keys = append(keys, kmsg.ApiVersionsResponseApiKey{ApiKey: key, MinVersion: api.MinVersion, MaxVersion: api.MaxVersion})
		}
	}
	return keys
}

// Decode reads the request that follows h. The request's byte fields alias rest.
// A key or version that is not served gives UNSUPPORTED_VERSION.
func (t Table) Decode(h Header, rest []byte) (kmsg.Request, error) {
	api, ok := t[h.Key]
	if !ok {
		return nil, Errorf(kerr.UnsupportedVersion, "unknown API key %d", h.Key)
	}
	if h.Version < api.MinVersion || h.Version > api.MaxVersion {
		return nil, Errorf(kerr.UnsupportedVersion, "%s version %d is not served, only %d to %d",
			api.Name, h.Version, api.MinVersion, api.MaxVersion)
	}
	req := api.New()
	req.SetVersion(h.Version)
	if req.IsFlexible() {
		var err error
		if rest, err = skipTags(rest); err != nil {
			return nil, err
		}
	}
	if err := req.ReadFrom(rest); err != nil {
		return nil, fmt.Errorf("%w: %s version %d does not parse: %w", ErrFrame, api.Name, h.Version, err)
	}
	return req, nil
}
