// Package text shortens long lists for errors and logs.
package text

import (
	"errors"
	"fmt"
	"strings"
)

// Most is how many items Some lists.
const Most = 10

// Some lists the first few of items.
func Some(items []string) string { return First(Most, items) }

// First lists up to n of items.
func First(n int, items []string) string {
	if len(items) > n {
		return strings.Join(items[:n], ", ") + ", ..."
	}
	return strings.Join(items, ", ")
}

// Failures makes one error of the errors of several named things, in the order of names. It is nil if none has failed.
func Failures(names []string, errs map[string]error) error {
	var failures []string
	for _, name := range names {
		if err := errs[name]; err != nil {
			failures = append(failures, fmt.Sprintf("%s: %v", name, err))
		}
	}
	if len(failures) == 0 {
		return nil
	}
	return errors.New(Some(failures))
}
