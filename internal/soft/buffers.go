package soft

import "sync"

// fifo is a queue that grows on demand. An element keeps its index, which
// counts from the first one ever pushed; pointers last until the next push.
type fifo[T any] struct {
	ring       []T
	head, tail uint64
}

func (f *fifo[T]) len() int { return int(f.tail - f.head) }

func (f *fifo[T]) at(i uint64) *T { return &f.ring[i&uint64(len(f.ring)-1)] }

func (f *fifo[T]) front() *T { return f.at(f.head) }

// push adds a zero element.
func (f *fifo[T]) push() *T {
	if f.len() == len(f.ring) {
		f.grow()
	}
	f.tail++
	return f.at(f.tail - 1)
}

func (f *fifo[T]) grow() {
	old := *f
	f.ring = make([]T, max(4, 2*len(old.ring)))
	for i := f.head; i < f.tail; i++ {
		*f.at(i) = *old.at(i)
	}
}

func (f *fifo[T]) pop() {
	var zero T
	*f.front() = zero
	f.head++
}

// remove drops the elements that match, and renumbers the rest.
func (f *fifo[T]) remove(match func(*T) bool) {
	for range f.len() {
		keep, v := !match(f.front()), *f.front()
		f.pop()
		if keep {
			*f.push() = v
		}
	}
}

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
