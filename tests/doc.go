// Package tests holds the tests that span packages or need real processes. Those that need more than Go are in interop.
package tests
