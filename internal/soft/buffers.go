package soft

import "sync"

// bufferSize is the size of the pooled buffers that links read and write through.
const bufferSize = 64 << 10

type buffer [bufferSize]byte

var buffers = sync.Pool{New: func() any { return new(buffer) }}

func takeFrom[T any](p *sync.Pool) *T {
	v, _ := p.Get().(*T)
	return v
}

// stash holds the inline bytes of queued requests, oldest first. It has no
// memory while it is empty.
type stash struct {
	bytes      *[]byte
	base, head uint64 // the positions of bytes[0] and of the oldest live byte
}

var stashes = sync.Pool{New: func() any { return new([]byte) }}

// add makes room for n bytes and returns their position.
func (s *stash) add(n int) uint64 {
	if s.bytes == nil {
		s.bytes = takeFrom[[]byte](&stashes)
	}
	b := *s.bytes
	if dead := int(s.head - s.base); dead > len(b)/2 {
		b, s.base = b[:copy(b, b[dead:])], s.head
	}
	at := len(b)
	if at+n > cap(b) {
		b = append(make([]byte, 0, 2*(at+n)), b...)
	}
	*s.bytes = b[:at+n]
	return s.base + uint64(at)
}

func (s *stash) from(position uint64) []byte { return (*s.bytes)[position-s.base:] }

// drop forgets the n oldest bytes.
func (s *stash) drop(n int) {
	s.head += uint64(n)
	if len(s.from(s.head)) == 0 {
		*s.bytes = (*s.bytes)[:0]
		stashes.Put(s.bytes)
		*s = stash{}
	}
}
