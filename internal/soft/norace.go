//go:build !race

package soft

// move copies to or from registered memory.
func move(dst, src []byte) int { return copy(dst, src) }
