//go:build !race

package driver

// CrossWire matters only to the race detector.
func CrossWire() {}
