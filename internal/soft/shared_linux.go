package soft

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/soft/ring"
)

// shared carries a link through shared memory. A Unix socket is its doorbell,
// and tells when the peer is gone.
type shared struct {
	link   *Link
	ring   *ring.End // its input is read under the driving lock, and consumed under the link's too
	memory []byte
	fd     int

	registered bool
	gone       bool // written under both locks
	credit
}

// attachShared takes over the mapping and the socket.
func attachShared(memory []byte, creator bool, fd, pid int) *Link {
	return newAttached(func(l *Link) carrier {
		s := &shared{link: l, ring: ring.New(memory, creator), memory: memory, fd: fd}
		s.pid, l.ring, l.fee, l.out.lendMin = pid, s.ring, 1, sharedLendMin
		s.ring.SetProof(addressOf(proof()[:]), wordAt(proof()[:]).Load())
		return s
	})
}

func (s *shared) fill() (total int) {
	l := s.link
	s.collect()
	for total < pollBudget && l.hasPackets() {
		room := s.ring.Room()
		if room == nil {
			break
		}
		if l.out.lender = nil; s.ring.PeerAcceptsLoans() {
			l.out.lender = s
		}
		l.gather(room)
		n := len(l.out.bytes)
		if n > 0 {
			driver.CrossWire()
			s.ring.Publish(n)
		}
		if l.out.lender == nil && n >= sharedLendMin/2 && s.probed {
			s.ring.Widen() // bulk data has no other way
		}
		total += l.out.size()
		ready := len(l.ready)
		if l.gathered(); n == 0 && len(l.ready) <= ready {
			break
		}
	}
	return total
}

func (s *shared) flush() int {
	freed := s.link.freed.Load()
	n := s.fill() + int(s.link.freed.Load()-freed)
	if s.ring.Bell {
		// If this fails, the bell is ringing already, or the peer is gone and epoll will say so.
		s.ring.Bell = false
		_, _ = exchange(unix.SYS_SENDTO, s.fd, []byte{0})
	}
	if s.waiting() {
		s.link.watchIfCold()
	}
	return n
}

// waiting reports whether output depends on the peer's progress.
func (s *shared) waiting() bool { return s.link.hasPackets() || s.lent > s.link.freed.Load() }

func (s *shared) backlog() bool { return s.ring.Bell || s.waiting() }

func (s *shared) receive(*channel) (total int) {
	if !s.ring.Readable() && !s.gone {
		return 0
	}
	l := s.link
	l.mu.Lock()
	for total < pollBudget && l.err == nil {
		record, err := s.ring.Peek()
		if err != nil {
			l.fail(fmt.Errorf("the peer broke the link's protocol: %w", err))
		}
		if record == nil {
			if s.gone {
				l.fail(errPeerClosed)
			}
			break
		}
		if !s.probed {
			s.probe()
		}
		driver.CrossWire()
		if l.rx.paused {
			s.resume()
		} else if rest := l.parse(record); l.rx.paused {
			s.unparsed = rest
		}
		total += s.borrowed
		if s.borrowed = 0; l.rx.paused {
			break
		}
		s.ring.Consume(record)
		total += len(record)
	}
	l.received.Add(uint64(total))
	if len(l.ready) > 0 {
		s.fill()
	}
	l.publish()
	l.mu.Unlock()
	return total
}

func (s *shared) fired(hungUp bool) {
	var rings [256]byte
	_, _ = exchange(unix.SYS_RECVFROM, s.fd, rings[:]) // only the wake-up matters
	if hungUp {
		s.link.mu.Lock()
		s.gone = true
		s.link.mu.Unlock()
	}
}

func (s *shared) watch() {
	l := s.link
	c := l.channel.Load()
	if !s.registered {
		s.registered = true
		if err := c.epoll.control(unix.EPOLL_CTL_ADD, s.fd, unix.EPOLLIN|unix.EPOLLRDHUP|unix.EPOLLET, l.id); err != nil {
			l.fail(err)
			return
		}
	}
	s.ring.Sleep(s.waiting())
	if s.gone || s.hasInput() || s.loanEnded() || s.loanDeclined() || l.hasPackets() && s.lendable() > 0 && s.ring.Room() != nil {
		c.list(l)
		c.events.wake()
	}
}

func (s *shared) unwatch() { s.ring.Wake() }

func (s *shared) shut() {
	if s.registered {
		_ = s.link.channel.Load().epoll.control(unix.EPOLL_CTL_DEL, s.fd, 0, 0) // fails only if adding did
	}
	s.settle(nil)
	_ = unix.Shutdown(s.fd, unix.SHUT_RDWR) // fails if it is down already
}

func (s *shared) close() error {
	return errors.Join(os.NewSyscallError("munmap", unix.Munmap(s.memory)), closeFD(s.fd))
}
