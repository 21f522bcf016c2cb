package rpc

import (
	"math/bits"
	"reflect"
	"sync"

	"github.com/verbena-rdma/verbena/internal/mem"
)

// buffer is on the Go heap, so that calls go on when the runtime's MaxMemory is
// used up. None is larger than a message, and a connection has a bounded number.
type buffer struct {
	bytes []byte
	class int
}

const (
	smallestBuffer = 128
	bufferClasses  = 12 // the largest has rpcwire.MaxMessage bytes
)

var bufferPools [bufferClasses]sync.Pool

func bufferClass(n int) int { return bits.Len(uint(max(n-1, 0) / smallestBuffer)) }

// newBuffer returns an empty buffer with room for n bytes.
func newBuffer(n int) *buffer {
	class := bufferClass(n)
	if b, ok := bufferPools[class].Get().(*buffer); ok {
		return b
	}
	return &buffer{make([]byte, 0, smallestBuffer<<class), class}
}

func (b *buffer) free() {
	if b != nil {
		b.bytes = b.bytes[:0]
		bufferPools[b.class].Put(b)
	}
}

// store is some bytes, in a buffer or in the runtime's memory.
type store struct {
	bytes  []byte
	buffer *buffer
	region mem.Local
}

func inBuffer(n int) store {
	b := newBuffer(n)
	return store{bytes: b.bytes[:n], buffer: b}
}

func inRegion(r mem.Local) store { return store{bytes: r.Bytes(), region: r} }

// counted is how much of MaxMemory s takes.
func (s *store) counted() int { return s.region.Len() }

// contains reports whether data, which is not empty, lies in s.
func (s *store) contains(data []byte) bool {
	if cap(s.bytes) == 0 {
		return false
	}
	return address(data)-address(s.bytes[:1]) < uintptr(cap(s.bytes))
}

func address(b []byte) uintptr { return reflect.ValueOf(&b[0]).Pointer() }

func (s *store) free() {
	if s.buffer.free(); s.region != (mem.Local{}) {
		_ = s.region.Free()
	}
	*s = store{}
}
