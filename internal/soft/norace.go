//go:build !race

package soft

// dma copies to or from registered memory.
func dma(dst, src []byte) int { return copy(dst, src) }
