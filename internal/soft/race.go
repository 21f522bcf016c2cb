//go:build race

package soft

import "sync/atomic"

var wire atomic.Uint64

// crossWire is called before bytes leave and after they arrive. It shows the
// race detector the order that raw system calls and shared memory give.
func crossWire() { wire.Add(1) }

// dma copies to or from registered memory unseen by the race detector, as a
// card does: a one-sided read may race with its owner's writes by design.
//
//go:norace
//go:noinline
func dma(dst, src []byte) int {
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
