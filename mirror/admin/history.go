package admin

import (
	"context"
	"time"

	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// An Event is one thing that was done to a mirror.
type Event struct {
	Time time.Time
	// Principal and Host are those of whoever asked for it. They are empty if the mirror did it by itself.
	Principal, Host string
	Mirror          string
	// Action is create, alter, add, pause, resume, remove, promote, cut or delete.
	Action string
	// Topics has what became of each, with its cuts and receipts. Notes are the settings that changed, or the warnings.
	Topics []TopicResult
	Notes  []string
}

// History returns the events of a mirror, which may have been deleted, or with an empty name those of all. The oldest is first.
func (c *Client) History(ctx context.Context, mirror string) ([]Event, error) {
	resp, err := call[*mirrormsg.ListMirrorsResponse](ctx, c, &mirrormsg.ListMirrorsRequest{History: true}, 0)
	if err != nil {
		return nil, err
	}
	var events []Event
	for _, e := range resp.Events {
		if mirror != "" && e.Mirror != mirror {
			continue
		}
		event := Event{Time: time.UnixMilli(e.Millis), Principal: e.Principal, Host: e.Host, Mirror: e.Mirror, Action: e.Action, Notes: e.Notes}
		for _, t := range e.Topics {
			event.Topics = append(event.Topics, topicResultOf(t))
		}
		events = append(events, event)
	}
	return events, nil
}
