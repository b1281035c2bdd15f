// Package interop tests kmirror against Apache Kafka and outside clients. Its tests have the build tag interop,
// need Java, Maven and kcat, and are run by make interop.
package interop
