package soft

import (
	"net"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/guard"
	"github.com/verbena-rdma/verbena/internal/soft/packet"
)

const (
	// socketLendMin is the shortest payload that goes between the socket and registered memory uncopied.
	socketLendMin = 8 << 10
	maxLentSpans  = 15
	maxPieces     = 2*maxLentSpans + 1
	// maxLentBytes is what one write may take from registered memory.
	maxLentBytes = packet.MaxPayload
	// pollBudget bounds the bytes that one call moves each way on one link.
	pollBudget = 1 << 20
	inputSize  = 32 << 10
	// lookahead is what is read beyond a large payload: enough for the next header.
	lookahead = 512
)

// spill holds what a full socket did not take of a batch with lent bytes, so
// that no packet is ever left half written with its memory revoked.
type spill [bufferSize + maxLentBytes]byte

var spills = sync.Pool{New: func() any { return new(spill) }}

// socket carries a link over a TCP socket of its own, with no goroutine.
type socket struct {
	link *Link
	fd   int

	// These are set during a system call that is made without the lock and may use registered memory.
	sending, receiving atomic.Bool

	registered bool
	watching   uint32 // the events that epoll will report once
	writing    bool
	stuck      bool // rest is not empty
	writeErr   syscall.Errno

	// These belong to whoever is writing.
	batches uint64
	lent    []lentSpan
	rest    []byte // taken but not yet written, in one of:
	buffer  *buffer
	spill   *spill

	afterWrite func() // lets a test close the link while a writer is without the lock
}

// lentSpan goes after that many bytes of the batch.
type lentSpan struct {
	span
	after int
}

func attachSocket(c *net.TCPConn) (*Link, error) {
	_ = c.SetNoDelay(true) // if the socket is broken, the first read says so
	fd, err := takeOver(c)
	if err != nil {
		return nil, err
	}
	return newAttached(func(l *Link) carrier {
		s := &socket{link: l, fd: fd}
		l.fee, l.out.lender, l.out.lendMin = systemCallFee, s, socketLendMin
		return s
	}), nil
}

func (s *socket) lendable() uint32 {
	if room := maxLentBytes - s.link.out.lent; room >= socketLendMin && len(s.lent) < maxLentSpans {
		return uint32(room)
	}
	return 0
}

func (s *socket) lend(h *packet.Header, src span, _ *queuePair) uint64 {
	b := &s.link.out
	b.bytes = h.Append(b.bytes)
	b.lent += len(src.bytes)
	b.pinned = true
	s.lent = append(s.lent, lentSpan{src, len(b.bytes)})
	return s.batches
}

func (s *socket) backlog() bool { return s.stuck }

func (s *socket) hasOutput() bool {
	return s.writeErr == 0 && (s.link.hasPackets() || s.stuck && !s.link.halted.Load())
}

func (s *socket) flush() (total int) {
	if s.writing {
		return 0
	}
	l := s.link
	s.writing = true
	for total < pollBudget && s.hasOutput() {
		if !s.stuck {
			s.batches++
			s.buffer = l.gatherCopy()
			s.rest, l.out.bytes = l.out.bytes, nil
		}
		s.sending.Store(true)
		l.mu.Unlock()
		n, errno := s.write()
		if s.sending.Store(false); s.afterWrite != nil {
			s.afterWrite()
		}
		l.mu.Lock()
		if errno == unix.EFAULT {
			// A header may have gone out, and no other bytes may stand in for its payload.
			l.faulted(LocalFault)
			l.fail(guard.ErrFault)
		}
		l.gathered()
		total += n
		// A link that broke meanwhile may be closed, and its descriptor someone else's.
		if errno != 0 && !wouldBlock(errno) && l.err == nil {
			// The reader breaks the link, once it has delivered what arrived.
			s.writeErr = errno
			_ = unix.Shutdown(s.fd, unix.SHUT_RDWR) // fails if it is down already
		}
		if s.stuck = len(s.rest) > 0; s.stuck {
			break
		}
	}
	s.writing = false
	if s.hasOutput() {
		l.watchIfCold()
	}
	return total
}

// write makes one system call. Afterwards, no registered memory is in use.
func (s *socket) write() (n int, errno syscall.Errno) {
	driver.CrossWire()
	if len(s.lent) > 0 {
		n, errno = s.writeLent()
	} else if len(s.rest) > 0 {
		n, errno = exchange(unix.SYS_SENDTO, s.fd, s.rest)
		s.rest = s.rest[n:]
	}
	if s.buffer != nil && (len(s.rest) == 0 || s.spill != nil) {
		buffers.Put(s.buffer)
		s.buffer = nil
	}
	if len(s.rest) == 0 {
		if s.spill != nil {
			spills.Put(s.spill)
		}
		s.rest, s.spill = nil, nil
	}
	return n, errno
}

// writeLent gives EFAULT if some of the lent memory has gone.
func (s *socket) writeLent() (int, syscall.Errno) {
	var storage [maxPieces][]byte
	pieces, at := storage[:0], 0
	for _, p := range s.lent {
		pieces, at = append(pieces, s.rest[at:p.after], p.bytes), p.after
	}
	pieces = append(pieces, s.rest[at:])
	n, errno := exchangeVector(unix.SYS_SENDMSG, s.fd, pieces)
	if errno == unix.EFAULT {
		errno = 0 // the copy tells whether it is so still
	}

	s.rest = nil
	written := n
	for _, p := range pieces {
		if written < len(p) {
			if s.spill == nil {
				s.spill = takeFrom[spill](&spills)
			}
			copied, ok := guardedMove(s.spill[len(s.rest):], p[written:])
			if !ok {
				s.rest, errno = nil, unix.EFAULT
				break
			}
			s.rest = s.spill[:len(s.rest)+copied]
		}
		written = max(written-len(p), 0)
	}
	for _, p := range s.lent {
		p.release()
	}
	clear(s.lent)
	s.lent = s.lent[:0]
	if errno != unix.EFAULT { // or the requests would succeed
		s.link.freed.Store(s.batches)
	}
	return n, errno
}

func (s *socket) receive(c *channel) (total int) {
	if c.input == nil {
		c.input = make([]byte, inputSize)
	}
	for more := true; more && total < pollBudget; {
		var n int
		if s.link.rx.left >= socketLendMin {
			n, more = s.readPayload(c.input)
		} else {
			n, more = s.read(c.input)
		}
		total += n
	}
	return total
}

// read acts on one buffer of input, and reports whether more may be waiting.
func (s *socket) read(buf []byte) (int, bool) {
	n, errno := exchange(unix.SYS_RECVFROM, s.fd, buf)
	if wouldBlock(errno) {
		return 0, false
	}
	s.link.mu.Lock()
	return n, s.took(n, errno, 0, buf) && n == len(buf)
}

// readPayload is read, with the rest of a large payload going straight to its place.
func (s *socket) readPayload(buf []byte) (int, bool) {
	l := s.link
	l.mu.Lock()
	dst, ok := l.destination()
	s.receiving.Store(ok)
	l.publish()
	l.mu.Unlock()
	if !ok {
		return s.read(buf)
	}
	if len(dst.bytes) >= socketLendMin {
		buf = buf[:lookahead]
	}
	n, errno := exchangeVector(unix.SYS_RECVMSG, s.fd, [][]byte{dst.bytes, buf})
	dst.release()
	s.receiving.Store(false)
	if errno == unix.EFAULT {
		return s.read(buf) // the bytes are still in the socket, and copying them fails the request
	}
	if wouldBlock(errno) {
		return 0, false
	}
	l.mu.Lock()
	return n, s.took(n, errno, min(n, len(dst.bytes)), buf) && n == len(dst.bytes)+len(buf)
}

// took acts on a read of n bytes, of which the first are placed and the others
// in buf. It unlocks the link, and reports whether that still works.
func (s *socket) took(n int, errno syscall.Errno, placed int, buf []byte) bool {
	l := s.link
	driver.CrossWire()
	l.received.Add(uint64(n))
	if placed > 0 {
		l.landed(uint32(placed))
	}
	l.parse(buf[:n-placed])
	switch {
	case errno != 0:
		l.fail(readError(errno))
	case n == 0:
		l.fail(errPeerClosed)
	}
	ok := l.err == nil
	l.publish()
	l.mu.Unlock()
	return ok
}

func (s *socket) fired(bool) {
	s.link.mu.Lock()
	s.watching = 0
	s.link.mu.Unlock()
}

func (s *socket) watch() {
	events := uint32(unix.EPOLLIN | unix.EPOLLONESHOT)
	if !s.writing && s.hasOutput() {
		events |= unix.EPOLLOUT
	}
	if events&^s.watching == 0 {
		return
	}
	op := unix.EPOLL_CTL_MOD
	if !s.registered {
		op = unix.EPOLL_CTL_ADD
	}
	s.registered, s.watching = true, events
	if err := s.link.channel.Load().epoll.control(op, s.fd, events, s.link.id); err != nil {
		s.link.fail(err)
	}
}

func (s *socket) settle(*queuePair) {
	for s.sending.Load() || s.receiving.Load() {
		runtime.Gosched()
	}
}

func (s *socket) shut() {
	if s.registered {
		_ = s.link.channel.Load().epoll.control(unix.EPOLL_CTL_DEL, s.fd, 0, 0) // fails only if adding did
	}
	s.settle(nil)
	_ = unix.Shutdown(s.fd, unix.SHUT_WR) // fails if it is down already
}

func (s *socket) close() error {
	// Closing with unread input resets the connection, which discards what the kernel has yet to send.
	buf := takeFrom[buffer](&buffers)
	defer buffers.Put(buf)
	for range 8 * pollBudget / bufferSize {
		if n, _ := exchange(unix.SYS_RECVFROM, s.fd, buf[:]); n == 0 {
			break
		}
	}
	return closeFD(s.fd)
}
