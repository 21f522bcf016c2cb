package soft

import (
	"sync"

	"github.com/verbena-rdma/verbena/internal/soft/packet"
)

// bufferSize is the size of the pooled buffers that links read and write through.
const bufferSize = 64 << 10

type buffer [bufferSize]byte

var buffers = sync.Pool{New: func() any { return new(buffer) }}

func takeFrom[T any](p *sync.Pool) *T {
	v, _ := p.Get().(*T)
	return v
}

// Heartbeats take nothing from a pool. An empty one allocates, and in a starved
// process that can wait for seconds behind the garbage collector.
const (
	tinyPayloads = 32 // the bytes of a tick's frames
	tinyRequests = 2
	tinyBatch    = tinyRequests*(packet.MaxSize+tinyPayloads) + minRoom
)

// gatherCopy fills l.out, and returns the pooled buffer that holds it, if any.
func (l *Link) gatherCopy() *buffer {
	if l.hasLittle() {
		l.gather(l.tiny[:])
		return nil
	}
	buf := takeFrom[buffer](&buffers)
	l.gather(buf[:])
	return buf
}

func (l *Link) hasLittle() bool {
	if len(l.ready) != 1 || l.ready[0] == nil {
		return false
	}
	q := l.ready[0]
	for i := q.next; i < q.sq.Tail(); i++ {
		if i == q.next+tinyRequests || q.sq.Numbered(i).length > tinyPayloads {
			return false
		}
	}
	return true
}

// stash holds the inline bytes of queued requests, oldest first. It has no
// pooled memory while it is empty.
type stash struct {
	bytes      *[]byte
	base, head uint64 // the positions of bytes[0] and of the oldest live byte

	own  []byte // of tiny
	tiny [tinyPayloads]byte
}

var stashes = sync.Pool{New: func() any { return new([]byte) }}

// add makes room for n bytes and returns their position.
func (s *stash) add(n int) uint64 {
	if s.bytes == nil {
		s.own, s.bytes = s.tiny[:0], &s.own
	}
	if s.bytes == &s.own && len(s.own)+n > cap(s.own) {
		s.bytes = takeFrom[[]byte](&stashes)
		*s.bytes = append(*s.bytes, s.own...)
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
		if *s.bytes = (*s.bytes)[:0]; s.bytes != &s.own {
			stashes.Put(s.bytes)
		}
		*s = stash{}
	}
}
