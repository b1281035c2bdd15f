package gather

import "golang.org/x/sync/errgroup"

// maxAtOnce bounds the goroutines of one Each.
const maxAtOnce = 1024

// Each calls do for every item, and returns when all calls have. It makes many at a time, so that those which go through a Group
// share requests.
func Each[T any](items []T, do func(T)) {
	var group errgroup.Group
	group.SetLimit(maxAtOnce)
	for _, item := range items {
		group.Go(func() error {
			do(item)
			return nil
		})
	}
	_ = group.Wait() // No call fails.
}
