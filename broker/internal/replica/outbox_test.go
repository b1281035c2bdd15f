package replica

import (
	"context"
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kmirror/kmirror/broker/metadata"
)

func TestOutboxSendsAChangeUntilItIsDecided(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		o := outbox{due: make(chan struct{}, 1)}
		began := time.Now()
		var sent []time.Duration
		var answers []error
		go o.run(t.Context(), func(_ context.Context, changes ...metadata.Change) []error {
			outcome := metadata.ErrUndecided
			if len(changes) > 0 {
				sent = append(sent, time.Since(began))
			}
			if len(sent) > 2 {
				outcome = metadata.ErrConflict
			}
			return slices.Repeat([]error{outcome}, len(changes))
		})
		o.send(metadata.Change{}, func(err error) { answers = append(answers, err) })
		time.Sleep(time.Hour)
		synctest.Wait()
		if !slices.Equal(sent, []time.Duration{0, resendPause, 2 * resendPause}) || len(answers) != 1 ||
			!errors.Is(answers[0], metadata.ErrConflict) {
			t.Errorf("sent at %v and answered %v; want three tries, and only the refusal", sent, answers)
		}
	})
}
