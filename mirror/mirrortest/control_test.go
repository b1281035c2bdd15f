package mirrortest_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/mirror/mirrortest"
	"github.com/kmirror/kmirror/protocol"
)

// controlled is what a test may keep when it changes its constructor.
type controlled interface {
	ListenAddrs() []string
	Control(func(kmsg.Request) (kmsg.Response, error, bool))
	ControlKey(int16, func(kmsg.Request) (kmsg.Response, error, bool))
	KeepControl()
	DropControl()
	SleepControl(func())
	CurrentNode() int32
	Close()
}

type controlFunc = func(kmsg.Request) (kmsg.Response, error, bool)

const (
	metadataKey = int16(kmsg.Metadata)
	byBroker    = "the broker"
	hungUp      = "nobody"
)

// answer makes a Metadata response whose cluster id says who made it.
func answer(req kmsg.Request, who string) kmsg.Response {
	resp := req.ResponseKind().(*kmsg.MetadataResponse)
	resp.ClusterID = &who
	return resp
}

func answerAs(who string) controlFunc {
	return func(req kmsg.Request) (kmsg.Response, error, bool) {
		if req.Key() != metadataKey {
			return nil, nil, false
		}
		return answer(req, who), nil, true
	}
}

// ask sends Metadata to a broker on a new connection, and says who answered.
func ask(ctx context.Context, address string) string {
	conn, err := protocol.Dial(ctx, address, protocol.ConnOptions{})
	if err != nil {
		return err.Error()
	}
	defer func() { _ = conn.Close() }()
	resp, err := conn.Request(ctx, kmsg.NewPtrMetadataRequest())
	if err != nil {
		return hungUp
	} else if len(resp.(*kmsg.MetadataResponse).Brokers) > 0 {
		return byBroker
	}
	return *resp.(*kmsg.MetadataResponse).ClusterID
}

func answeredBy(t *testing.T, c controlled, want ...string) {
	t.Helper()
	var got []string
	for range want {
		got = append(got, ask(t.Context(), c.ListenAddrs()[0]))
	}
	equal(t, "answers", got, want)
}

func TestControlBehavesAsKfakesDoes(t *testing.T) {
	for name, scenario := range map[string]func(*testing.T, controlled){
		"each handles one request, oldest first": func(t *testing.T, c controlled) {
			c.ControlKey(metadataKey, answerAs("a"))
			c.ControlKey(metadataKey, answerAs("b"))
			c.ControlKey(int16(kmsg.Produce), answerAs("another key's"))
			answeredBy(t, c, "a", "b", byBroker)
		},
		"one for the key comes before one for all": func(t *testing.T, c controlled) {
			c.Control(answerAs("all"))
			c.ControlKey(-1, answerAs("minus one"))
			c.ControlKey(metadataKey, answerAs("key"))
			answeredBy(t, c, "key", "all", "minus one", byBroker)
		},
		"one that only looks stays, and its answer is ignored": func(t *testing.T, c controlled) {
			var seen atomic.Int32
			c.ControlKey(metadataKey, func(req kmsg.Request) (kmsg.Response, error, bool) {
				seen.Add(1)
				return answer(req, "ignored"), errors.New("ignored"), false
			})
			c.ControlKey(metadataKey, answerAs("next"))
			answeredBy(t, c, "next", byBroker, byBroker)
			equal(t, "requests seen", seen.Load(), 3)
		},
		"an error closes the connection": func(t *testing.T, c controlled) {
			c.ControlKey(metadataKey, func(kmsg.Request) (kmsg.Response, error, bool) { return nil, errors.New("no"), true })
			answeredBy(t, c, hungUp, byBroker)
		},
		"keeping lasts until it is dropped": func(t *testing.T, c controlled) {
			n := 0
			c.ControlKey(metadataKey, func(req kmsg.Request) (kmsg.Response, error, bool) {
				n++
				switch n {
				case 1:
					c.KeepControl()
				case 3:
					c.DropControl()
				}
				return answer(req, fmt.Sprint(n)), nil, true
			})
			answeredBy(t, c, "1", "2", "3", byBroker)
		},
		"dropping beats keeping": func(t *testing.T, c controlled) {
			c.ControlKey(metadataKey, func(req kmsg.Request) (kmsg.Response, error, bool) {
				c.DropControl()
				c.KeepControl()
				return answer(req, "once"), nil, true
			})
			answeredBy(t, c, "once", byBroker)
		},
		"one that only looks can drop itself": func(t *testing.T, c controlled) {
			var seen atomic.Int32
			c.ControlKey(metadataKey, func(kmsg.Request) (kmsg.Response, error, bool) {
				seen.Add(1)
				c.DropControl()
				return nil, nil, false
			})
			answeredBy(t, c, byBroker, byBroker)
			equal(t, "requests seen", seen.Load(), 1)
		},
		"one may add another": func(t *testing.T, c controlled) {
			c.ControlKey(metadataKey, func(req kmsg.Request) (kmsg.Response, error, bool) {
				c.ControlKey(metadataKey, answerAs("inner"))
				return answer(req, "outer"), nil, true
			})
			answeredBy(t, c, "outer", "inner", byBroker)
		},
		"one that is added by one that only looks waits for the next request": func(t *testing.T, c controlled) {
			c.ControlKey(metadataKey, func(kmsg.Request) (kmsg.Response, error, bool) {
				c.DropControl()
				c.ControlKey(metadataKey, answerAs("inner"))
				return nil, nil, false
			})
			answeredBy(t, c, byBroker, "inner", byBroker)
		},
		"they run one at a time, and know their broker": func(t *testing.T, c controlled) {
			unguarded := 0 // The race detector watches it.
			c.ControlKey(metadataKey, func(req kmsg.Request) (kmsg.Response, error, bool) {
				c.KeepControl()
				unguarded++
				return answer(req, fmt.Sprint(c.CurrentNode())), nil, true
			})
			addrs, got, want := c.ListenAddrs(), make([]string, 30), make([]string, 30)
			var wg sync.WaitGroup
			for i := range got {
				want[i] = fmt.Sprint(i % 3)
				wg.Go(func() { got[i] = ask(t.Context(), addrs[i%3]) })
			}
			wg.Wait()
			equal(t, "brokers", got, want)
			equal(t, "the node outside a function", c.CurrentNode(), -1)
		},
		"sleepers let others through, and remember their broker": sleeperLetsOthersThrough,
		"closing wakes a sleeper": func(t *testing.T, c controlled) {
			asleep, awake, got := make(chan bool), make(chan bool), make(chan string)
			c.ControlKey(metadataKey, func(kmsg.Request) (kmsg.Response, error, bool) {
				c.SleepControl(func() {
					close(asleep)
					<-t.Context().Done()
				})
				close(awake)
				return nil, nil, true
			})
			address := c.ListenAddrs()[0]
			ctx, cancel := context.WithCancel(t.Context())
			go func() { got <- ask(ctx, address) }()
			<-asleep
			// kfake deadlocks if it is closed before it has noted the sleep, which an answer to another client proves.
			ok(t, must(protocol.Dial(t.Context(), address, protocol.ConnOptions{}))(t).Close())
			c.Close()
			<-awake
			cancel()
			equal(t, "answer", <-got, hungUp)
		},
		"a request can be changed, and kept": func(t *testing.T, c controlled) {
			asked := make(chan *kmsg.MetadataRequest, 1)
			c.ControlKey(metadataKey, func(req kmsg.Request) (kmsg.Response, error, bool) {
				c.DropControl()
				req.(*kmsg.MetadataRequest).Topics = []kmsg.MetadataRequestTopic{{Topic: new("changed")}}
				asked <- req.(*kmsg.MetadataRequest)
				return nil, nil, false
			})
			req := &kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{{Topic: new("asked")}}}
			resp := must(req.RequestWith(t.Context(), clientOf(t, c).SeedBrokers()[0]))(t)
			equal(t, "topic", *resp.Topics[0].Topic, *(<-asked).Topics[0].Topic)
		},
	} {
		brokers := 1
		if strings.Contains(name, "their broker") {
			brokers = 3
		}
		t.Run(name+"/kfake", func(t *testing.T) { scenario(t, mirrortest.StartSource(t, kfake.NumBrokers(brokers))) })
		t.Run(name+"/kmirror", func(t *testing.T) {
			t.Parallel()
			scenario(t, mirrortest.Start(t, mirrortest.Options{Brokers: brokers}))
		})
	}
}

func sleeperLetsOthersThrough(t *testing.T, c controlled) {
	asleep, wake, got, n := make(chan bool), make(chan bool), make(chan string), 0
	c.ControlKey(metadataKey, func(req kmsg.Request) (kmsg.Response, error, bool) {
		n++
		if n > 1 {
			return nil, nil, false
		}
		for range 2 {
			c.SleepControl(func() {
				asleep <- true
				<-wake
			})
		}
		return answer(req, fmt.Sprint("broker ", c.CurrentNode(), " after ", n)), nil, true
	})
	address := c.ListenAddrs()[2]
	go func() { got <- ask(t.Context(), address) }()
	for range 2 {
		<-asleep
		answeredBy(t, c, byBroker)
		wake <- true
	}
	equal(t, "the sleeper's answer", <-got, "broker 2 after 3")
}

func TestAHandledRequestWithNoAnswerLeavesTheConnectionOpen(t *testing.T) {
	c := mirrortest.Start(t, mirrortest.Options{})
	c.ControlKey(metadataKey, func(kmsg.Request) (kmsg.Response, error, bool) { return nil, nil, true })
	conn := must(new(net.Dialer).DialContext(t.Context(), "tcp", c.ListenAddrs()[0]))(t)
	defer func() { _ = conn.Close() }()
	for id := range int32(2) {
		must(conn.Write(new(kmsg.RequestFormatter).AppendRequest(nil, kmsg.NewPtrMetadataRequest(), id)))(t)
	}
	var head struct{ Size, CorrelationID int32 }
	ok(t, binary.Read(conn, binary.BigEndian, &head))
	equal(t, "the first request answered", head.CorrelationID, 1)
}

func TestControlDoesNotSeeReplication(t *testing.T) {
	t.Parallel()
	c := mirrortest.Start(t, mirrortest.Options{Brokers: 3, Topics: map[string]int32{"t": 1}})
	c.Control(func(req kmsg.Request) (kmsg.Response, error, bool) {
		if key := kmsg.Key(req.Key()); key == kmsg.Fetch || key == kmsg.BrokerHeartbeat || key == kmsg.AllocateProducerIDs {
			t.Errorf("a control function saw %s", key.Name())
		}
		return nil, nil, false
	})
	write(t, c, "replicated")
}

func TestAKeptProduceRequestKeepsItsBytes(t *testing.T) {
	c := mirrortest.Start(t, mirrortest.Options{Topics: map[string]int32{"t": 1}})
	kept := make(chan []byte, 1)
	c.ControlKey(int16(kmsg.Produce), func(req kmsg.Request) (kmsg.Response, error, bool) {
		c.DropControl()
		kept <- req.(*kmsg.ProduceRequest).Topics[0].Partitions[0].Records
		return nil, nil, false
	})
	write(t, c, "first", "other", "other", "other")
	equal(t, "the first value is still there", bytes.Contains(<-kept, []byte("first")), true)
}

func TestAControlFunctionMayKillItsBroker(t *testing.T) {
	t.Parallel()
	c := mirrortest.Start(t, mirrortest.Options{Brokers: 3, Topics: map[string]int32{"t": 1}})
	killed := make(chan int32, 1)
	c.ControlKey(int16(kmsg.Produce), func(kmsg.Request) (kmsg.Response, error, bool) {
		c.Kill(t, c.CurrentNode())
		killed <- c.CurrentNode()
		return nil, nil, true
	})
	ok(t, mirrortest.NewClient(t, c).ProduceSync(t.Context(), &kgo.Record{Topic: "t", Value: []byte("retried")}).FirstErr())
	c.Restart(t, <-killed)
	holds(t, c, "retried")
}
