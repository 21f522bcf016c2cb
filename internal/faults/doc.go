// Package faults has only tests. They use the public API to show that the
// promises of docs/safety.md hold when requests are cancelled, memory is freed
// early, and peers, links and networks fail.
package faults
