// Package tcp is the rail over a socket: frames and packets in one stream of bytes. A bare
// TCP or Unix socket is polled, and moves bulk data without a copy. Any other connection, such as
// TLS, gets a reader and a writer goroutine. docs/wire-link.md gives the format.
package tcp

import (
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/rail/software"
)

const (
	headerSize = software.HeaderSize
	maxFrame   = software.Piece
	// fullAt is the queued output beyond which no more is taken.
	fullAt = 64 << 10
	// closePatience is how long Close waits for room for what is queued.
	closePatience = 250 * time.Millisecond
)

// A rail has a small buffer each way, which serves heartbeats without allocating: in a starved process
// that can wait for seconds. It takes a large one only while there are bytes in it.
type buffer [fullAt + maxFrame + 4<<10]byte

var buffers = sync.Pool{New: func() any { return new(buffer) }}

// queue is bytes[from:], in small or in a pooled buffer.
type queue struct {
	bytes  []byte
	from   int
	small  []byte
	pooled *buffer
}

func (q *queue) rest() []byte { return q.bytes[q.from:] }

// enlarge moves to a pooled buffer, and keeps every offset.
func (q *queue) enlarge() {
	if q.pooled == nil {
		q.pooled, _ = buffers.Get().(*buffer)
		q.bytes = append(q.pooled[:0], q.bytes...)
	}
}

// compact moves the rest to the front, and gives up the pooled buffer if that is nothing.
func (q *queue) compact() {
	if q.from == len(q.bytes) {
		if q.pooled != nil {
			buffers.Put(q.pooled)
		}
		q.bytes, q.pooled = q.small, nil
	} else if q.from > 0 {
		q.bytes = q.bytes[:copy(q.bytes, q.rest())]
	}
	q.from = 0
}

// framer is what both kinds of rail share: the bytes that wait in each direction.
type framer struct {
	software.Link
	in, out queue
	peeked  int  // the size of the frame at hand
	bulky   bool // the last packet had a payload that is worth reading into its place
	refused bool // the owner or the link found no room, and awaits a Turn

	smallOut [512]byte
	smallIn  [4 << 10]byte
}

var errLongFrame = errors.New("it sent a frame that is too long")

func (f *framer) init() {
	f.in.small, f.out.small = f.smallIn[:0], f.smallOut[:0]
	f.in.compact()
	f.out.compact()
}

// hasRoom reports whether more output may be queued.
func (f *framer) hasRoom() bool {
	ok := len(f.out.bytes) < fullAt && f.Err == nil
	f.refused = f.refused || !ok
	return ok
}

// reserve makes room for n more bytes of output.
func (f *framer) reserve(n int) {
	if len(f.out.bytes)+n > cap(f.out.bytes) {
		f.out.enlarge()
	}
}

func frameHeader(head uint64, body []byte) software.Header {
	return software.Header{Kind: software.Frame, Len: len(body), Word: head}
}

// Send implements rail.Rail.
func (f *framer) Send(head uint64, body []byte) bool {
	if !f.hasRoom() {
		return false
	}
	if len(body) > 0 { // a heartbeat is in no hurry
		f.Pace()
	}
	f.reserve(headerSize + len(body))
	f.out.bytes = append(frameHeader(head, body).Append(f.out.bytes), body...)
	return true
}

// sayWhy queues the last packet.
func (f *framer) sayWhy(why software.Reason) {
	if why != software.Closed {
		f.reserve(headerSize)
		f.out.bytes = software.Header{Kind: software.End, Key: uint32(why)}.Append(f.out.bytes)
	}
}

// Peek implements rail.Rail.
func (f *framer) Peek() (head uint64, body []byte, ok bool) {
	b := f.in.rest()
	if len(b) < headerSize || f.Deaf || len(f.Awaited()) > 0 {
		return 0, nil, false
	}
	h := software.ParseHeader(b)
	if f.peeked = headerSize + h.Len; h.Kind != software.Frame || h.Len > maxFrame || len(b) < f.peeked {
		return 0, nil, false
	}
	return h.Word, b[headerSize:f.peeked], true
}

// Consume implements rail.Rail.
func (f *framer) Consume() { f.in.from += f.peeked }

// Heard implements rail.Rail.
func (f *framer) Heard() (bytes uint64, midway bool) {
	bytes, midway = f.Link.Heard()
	if b := f.in.rest(); len(b) > 0 && len(f.Awaited()) == 0 && software.Kind(b[0]) == software.Frame {
		_, _, whole := f.Peek()
		midway = midway || !whole
	}
	return bytes, midway
}

// arrived adds the n bytes that were read to the end of the input.
func (f *framer) arrived(n int) {
	driver.CrossWire()
	f.in.bytes = f.in.bytes[:len(f.in.bytes)+n]
	f.Arrived += uint64(n)
}

// parse acts on the input, and reports whether the owner has left frames in it. If not, a Turn must follow.
func (f *framer) parse() (kept bool) {
	for !f.Deaf {
		f.in.from = len(f.in.bytes) - len(f.Fill(f.in.rest()))
		if !f.Settle() || len(f.in.rest()) < headerSize {
			break
		}
		h := software.ParseHeader(f.in.rest())
		f.bulky = h.Kind != software.Frame && h.Payload() >= directSize
		switch {
		case h.Kind != software.Frame:
			f.in.from += headerSize
			f.Accept(h)
		case h.Len > maxFrame:
			f.Breach(errLongFrame)
		case len(f.in.rest()) < headerSize+h.Len:
			return false
		default:
			f.Turn()
			if _, _, kept = f.Peek(); kept {
				return true
			}
		}
	}
	return false
}

// directSize is the shortest payload or frame for which a system call of its own beats a copy.
const directSize = 16 << 10

// space returns where to read more, once parse has left no frames.
func (f *framer) space(large bool) []byte {
	if f.in.compact(); large || len(f.in.bytes) >= headerSize {
		f.in.enlarge()
	}
	end := cap(f.in.bytes)
	if b := f.in.bytes; len(b) >= headerSize && len(f.Awaited()) == 0 {
		// Part of another long frame would have to be moved to the front.
		if h := software.ParseHeader(b); h.Kind == software.Frame && h.Len >= fullAt {
			end = min(end, max(headerSize+h.Len, len(b))+headerSize)
		}
	}
	return f.in.bytes[len(f.in.bytes):end]
}

func (f *framer) readFailed(err error) {
	if errors.Is(err, io.EOF) {
		f.Ended(software.Closed)
	} else {
		f.Fail(fmt.Errorf("reading the link: %w", err))
	}
}
