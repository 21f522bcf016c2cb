//go:build !race

package soft

// crossWire matters only to the race detector.
func crossWire() {}

// dma copies to or from registered memory.
func dma(dst, src []byte) int { return copy(dst, src) }
