//go:build race

package soft

// move copies to or from registered memory unseen by the race detector, as a
// card does: a one-sided read may race with its owner's writes by design.
//
//go:norace
//go:noinline
func move(dst, src []byte) int {
	const block = 32
	n := min(len(dst), len(src))
	i := 0
	for ; i+block <= n; i += block {
		*(*[block]byte)(dst[i:]) = *(*[block]byte)(src[i:])
	}
	for ; i < n; i++ {
		dst[i] = src[i]
	}
	return n
}
