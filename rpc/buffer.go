package rpc

import (
	"math/bits"
	"sync"
)

// Buffers are on the Go heap, so calls go on when the runtime's MaxMemory is used up.
type buffer struct {
	bytes []byte
	class int
}

const (
	smallestBuffer = 128
	bufferClasses  = 20 // the largest that is pooled has 64 MiB
)

var bufferPools [bufferClasses]sync.Pool

func bufferClass(n int) int { return bits.Len(uint(max(n-1, 0) / smallestBuffer)) }

// newBuffer returns an empty buffer with room for n bytes.
func newBuffer(n int) *buffer {
	class := bufferClass(n)
	if class < bufferClasses {
		if b, ok := bufferPools[class].Get().(*buffer); ok {
			return b
		}
		n = smallestBuffer << class
	}
	return &buffer{make([]byte, 0, n), class}
}

func (b *buffer) free() {
	if b != nil && b.class < bufferClasses {
		b.bytes = b.bytes[:0]
		bufferPools[b.class].Put(b)
	}
}
