// Package monitoring tests the alert rules, the dashboard and the status page with real Prometheus and
// Chromium, and the throttle's settings with Apache Kafka's own tool. Its tests need the build tag interop.
package monitoring
