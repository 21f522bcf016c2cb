package tcp

import (
	"io"
	"net"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/rail"
	"github.com/verbena-rdma/verbena/internal/rail/software"
)

const (
	// pollBudget bounds the bytes that one call moves each way.
	pollBudget = 1 << 20
	// unsentLimit is what the kernel may hold beyond what is in flight, and so what a frame waits for there.
	unsentLimit = 128 << 10
	// quietBelow is the input that wakes nobody while a socket that Go's netpoller also watches is hot.
	quietBelow = 32 << 10
)

type bareConn interface {
	net.Conn
	syscall.Conn
}

// socket is a rail over a descriptor of its own, with no goroutine.
type socket struct {
	framer
	fd     int
	shared *shared // nil if nobody else has the socket

	registered bool
	watching   uint32      // the events that epoll will report once
	due        atomic.Bool // a poll has output to write

	// These belong to whoever polls, and change with the mutex.
	unread bool // the input or a payload is not finished
	kept   bool // the owner has left frames
	large  bool // the last read was too much for the small buffer

	writer
}

// shared is a socket that its first owner may yet close. That cannot be waited for without
// waking at every packet, so it is looked for before each write and at each Heard.
type shared struct {
	conn  bareConn
	raw   syscall.RawConn
	isTCP bool
	quiet bool
}

func newSocket(p *Path, c bareConn) (rail.Rail, error) {
	fd, err := software.Dup(c)
	if err != nil {
		return nil, software.Explain(err)
	}
	s := &socket{fd: fd}
	s.init()
	s.lendRun = s.lend
	s.timer = time.AfterFunc(time.Hour, func() { s.flush(false) })
	s.timer.Stop()
	p.caps.Keeps = true
	if err := s.Open(p.hubs, s, p.caps, software.SystemCallFee); err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	tcp, isTCP := c.(*net.TCPConn)
	if isTCP {
		_ = tcp.SetNoDelay(true) // if the socket is broken, the first read says so
		s.limitUnsent(unsentLimit)
	}
	if p.exclusive {
		_ = c.Close() // the copy keeps the socket open
	} else {
		raw, _ := c.SyscallConn() // it did not fail for Dup
		s.shared = &shared{conn: c, raw: raw, isTCP: isTCP}
	}
	return s, nil
}

func (s *socket) checkShared() {
	if s.shared != nil && s.Err == nil {
		if err := s.shared.raw.Control(func(uintptr) {}); err != nil {
			s.FailOutput(err)
		}
	}
}

// Heard implements rail.Rail.
func (s *socket) Heard() (bytes uint64, midway bool) {
	s.checkShared()
	return s.framer.Heard()
}

func wouldBlock(errno syscall.Errno) bool { return errno == unix.EAGAIN || errno == unix.EINTR }

func (s *socket) Poll(events uint32) int {
	if events != 0 {
		s.watching = 0
	}
	n, errno := 0, unix.EAGAIN
	var pooled *buffer
	into := s.smallIn[:]
	if !s.unread { // so that a spinner leaves the mutex to senders
		if s.large {
			pooled, _ = buffers.Get().(*buffer)
			into = pooled[:]
		}
		if n, errno = software.Exchange(unix.SYS_RECVFROM, s.fd, into); n == 0 && pooled != nil {
			buffers.Put(pooled)
		}
		if wouldBlock(errno) && !s.due.Load() {
			return 0
		}
	}
	s.Mu.Lock()
	before, more := s.Arrived, s.unread
	if !wouldBlock(errno) {
		if n > 0 {
			s.in.bytes, s.in.pooled = into[:0], pooled
		}
		more = s.took(n, errno, 0, len(into))
	}
	news := s.receive(more, before+pollBudget)
	news += int(s.Arrived-before) + s.write()
	s.Mu.Unlock()
	return news
}

// receive acts on the input, and reads on while there may be more. It returns 1 if the owner was told of frames.
func (s *socket) receive(more bool, stop uint64) (news int) {
	if s.kept {
		news = 1
	}
	for told := s.Arrived; ; {
		if s.kept = s.parse(); s.kept || !more || s.Deaf || s.Arrived >= stop {
			if !s.kept && (news > 0 || s.Arrived > stop-pollBudget || s.Deaf) { // a second Turn would take what the first has left
				s.Turn()
			}
			break
		}
		if s.Arrived-told >= software.Piece { // answers and senders need not wait for the whole budget
			told = s.Arrived
			s.Turn()
			s.write()
		}
		more = s.read()
	}
	if s.Deaf {
		s.in.from, s.kept = len(s.in.bytes), false
	}
	if len(s.in.rest()) == 0 {
		s.in.compact()
	}
	s.unread = len(s.in.bytes) > 0 || len(s.Awaited()) > 0
	return news
}

// read makes one system call, and reports whether more may be waiting. A large payload goes straight to its place.
func (s *socket) read() bool {
	if to := s.Awaited(); s.bulky && len(to) > 0 && !s.Deaf {
		var storage [2*software.MaxParts + 1]unix.Iovec
		vector, size := storage[:0], 0
		for _, run := range to[:min(len(to), len(storage)-1)] {
			vector, size = append(vector, software.Iovec(run)), size+len(run)
		}
		var after []byte
		if len(vector) == len(to) {
			after = s.space(false)[:lookahead]
		}
		n, errno := software.ExchangeVector(unix.SYS_RECVMSG, s.fd, append(vector, software.Iovec(after)))
		if errno != unix.EFAULT { // or else the bytes are still in the socket, and copying them fails the op
			return s.took(n, errno, min(n, size), size+len(after))
		}
		s.bulky = false
	}
	into := s.space(s.large || len(s.Awaited()) > 0)
	n, errno := software.Exchange(unix.SYS_RECVFROM, s.fd, into)
	return s.took(n, errno, 0, len(into))
}

// lookahead is what is read beyond a large payload: enough for the next header.
const lookahead = 256

// took notes a read of n bytes out of asked, of which the first went to their place.
func (s *socket) took(n int, errno syscall.Errno, placed, asked int) (more bool) {
	switch {
	case wouldBlock(errno):
	case errno != 0:
		s.readFailed(errno)
	case n == 0:
		s.readFailed(io.EOF)
	default:
		s.arrived(n - placed)
		s.Landed(placed)
		s.Arrived += uint64(placed)
		s.large = placed == 0 && len(s.in.bytes) >= len(s.smallIn)
		s.streak /= 4
	}
	return n == asked
}

func (s *socket) Watch() bool {
	s.hush(false)
	events := uint32(unix.EPOLLIN | unix.EPOLLONESHOT)
	if s.stuck {
		events |= unix.EPOLLOUT
	}
	if events&^s.watching != 0 {
		s.Notify(s.fd, events, s.registered)
		s.registered, s.watching = true, events
	}
	return s.kept || s.due.Load() && !s.stuck
}

func (s *socket) Unwatch() { s.hush(true) }

// hush keeps small input from waking the thread in Go's netpoller, which costs more than the input does.
func (s *socket) hush(quiet bool) {
	if sh := s.shared; sh != nil && sh.isTCP && sh.quiet != quiet {
		least := 1
		if sh.quiet = quiet; quiet {
			least = quietBelow
		}
		_ = unix.SetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_RCVLOWAT, least) // any value is valid
	}
}

// Close implements rail.Rail.
func (s *socket) Close() {
	s.Leave(s.fd)
	s.Mu.Lock()
	// The owner may leave frames once, and a peer that goes on sending is not waited for.
	for stop, idle := s.Arrived+64*pollBudget, 0; idle < 2 && s.Arrived < stop && !s.Paused() && !s.Deaf; idle++ {
		before, left := s.Arrived, len(s.in.rest())
		if s.receive(true, before+pollBudget); s.Arrived != before || len(s.in.rest()) != left {
			idle = -1
		}
	}
	s.limitUnsent(0)
	for start := time.Now(); s.writing || s.queued() && s.Err == nil && time.Since(start) < closePatience; {
		if s.write() == 0 {
			s.Mu.Unlock()
			time.Sleep(closePatience / 250)
			s.Mu.Lock()
		}
	}
	s.Finish()
	s.in.from = len(s.in.bytes)
	// Closing with unread input resets the connection, which discards what the kernel has yet to send.
	for range 8 * pollBudget / software.Piece {
		if n, _ := software.Exchange(unix.SYS_RECVFROM, s.fd, s.space(true)); n == 0 {
			break
		}
	}
	s.in.compact()
	s.Mu.Unlock()
	if _ = unix.Close(s.fd); s.shared != nil {
		_ = s.shared.conn.Close() // its first owner may have
	}
}
