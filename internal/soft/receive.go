package soft

import (
	"fmt"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/soft/packet"
)

// parser follows a link's input, which may arrive cut at any byte.
type parser struct {
	greeted bool
	staged  int
	stage   [packet.MaxSize]byte // the start of a header
	header  packet.Header
	left    uint32   // bytes of the payload still to come
	to      *landing // where they go; nil drops them
	paused  bool     // they were lent, and the sender has yet to hand them over
}

// landing is where the rest of a message goes.
type landing struct {
	owner *Link // that it arrives on; nil once it has ended or been abandoned
	q     *queuePair
	in    *inbound // nil for the answer to a read
	next  driver.SGE
	rest  []driver.SGE
	left  uint32
	need  driver.Access
}

// pin returns the next run of the landing's memory, at most n bytes long.
func (to *landing) pin(n uint32) (span, bool) {
	for to.next.Len == 0 {
		to.next, to.rest = to.rest[0], to.rest[1:]
	}
	s, ok := to.q.pin(to.next, to.need)
	s.bytes = s.bytes[:min(len(s.bytes), int(n))]
	return s, ok
}

func (to *landing) advance(n uint32) {
	to.next = skip(to.next, n)
	to.left -= n
}

func (l *Link) breach(what string) {
	l.fail(fmt.Errorf("the peer broke the link's protocol: %w: %s", packet.ErrMalformed, what))
}

// parse acts on bytes from the peer, and returns those that follow a pause.
func (l *Link) parse(b []byte) (rest []byte) {
	for len(b) > 0 && l.err == nil {
		switch {
		case l.rx.left > 0:
			if l.rx.paused {
				return b
			}
			b = b[l.parsePayload(b):]
		case l.rx.greeted:
			b = b[l.parseHeader(b):]
		default:
			b = b[l.parseGreeting(b):]
		}
	}
	return nil
}

// parsePayload returns how much of b it used.
func (l *Link) parsePayload(b []byte) int {
	n := min(len(b), int(l.rx.left))
	if dst, ok := l.destination(); ok {
		n, ok = dst.grant.dma(dst.bytes, b)
		if dst.release(); !ok {
			l.faulted(LocalFault)
			l.rx.to.fault()
		}
	}
	l.landed(uint32(n))
	return n
}

func (l *Link) parseGreeting(b []byte) int {
	p := &l.rx
	n := copy(p.stage[p.staged:packet.GreetingSize], b)
	if p.staged += n; p.staged == packet.GreetingSize {
		p.staged, p.greeted = 0, true
		gid, err := packet.DecodeGreeting([packet.GreetingSize]byte(p.stage[:]))
		switch {
		case err != nil:
			l.fail(err)
		case l.gid != driver.GID{}:
		case gid == portGID():
			l.breach("it claims to be this process")
		default:
			l.gid = gid
		}
	}
	return n
}

// parseHeader returns how much of b it used.
func (l *Link) parseHeader(b []byte) int {
	p := &l.rx
	had := p.staged
	if had == 0 {
		if n := l.receiveExpress(b); n > 0 {
			return n
		}
	}
	if had > 0 || len(b) < packet.BaseSize {
		b = p.stage[:had+copy(p.stage[had:], b)]
	}
	size, err := p.header.Decode(b)
	if err != nil {
		l.fail(fmt.Errorf("the peer broke the link's protocol: %w", err))
		return 0
	}
	if size > len(b) {
		p.staged = copy(p.stage[:], b)
		return p.staged - had
	}
	p.staged = 0
	l.begin(&p.header)
	return size - had
}

// begin acts on a header.
func (l *Link) begin(h *packet.Header) {
	p, q := &l.rx, l.find(h.Dest)
	p.left, p.to = h.Len, nil
	if h.Kind < packet.Ack {
		p.to = l.request(q, h)
	} else if q != nil {
		p.to = q.answer(l, h)
	} else if h.Dest == 0 {
		l.beats.Add(1)
	}
	switch {
	case l.err != nil:
	case p.to != nil && h.Len > p.to.left:
		l.breach("more bytes than the message has")
	case h.Flags&packet.Lent != 0 && l.eager == nil:
		l.breach("a loan on a link that shares no memory")
	case h.Flags&packet.Lent != 0:
		l.eager.borrow(h)
	case h.Len == 0:
		l.landed(0)
	}
}

// find returns the queue pair with that number, if this link may reach it.
func (l *Link) find(number uint32) *queuePair {
	if l.attached {
		for _, q := range l.queuePairs {
			if q.number == number {
				return q
			}
		}
	} else if q := fabric.queuePairs.find(number); q != nil && q.number == number && q.link.Load() == nil {
		return q
	}
	return nil
}

// landing returns where the current payload goes, or nil if it is dropped.
func (l *Link) landing() *landing {
	if to := l.rx.to; to != nil && to.owner != l {
		l.rx.to = nil
		if to.in != nil {
			// If this was its last packet, the requester would otherwise wait for good.
			l.nak(&l.rx.header, packet.Unreachable)
		}
	}
	return l.rx.to
}

// destination pins the memory for the next bytes of the payload. If it reports
// false, they are to be dropped.
func (l *Link) destination() (span, bool) {
	to := l.landing()
	if to == nil {
		return span{}, false
	}
	dst, ok := to.pin(l.rx.left)
	if !ok {
		to.fault()
	}
	return dst, ok
}

// fault ends a message whose keys do not open its memory, or whose memory has gone.
func (to *landing) fault() {
	switch {
	case to.in == nil:
		to.q.fail(driver.LocalProtectionError)
	case to.need == driver.RemoteWrite:
		to.in.refuse(to.owner.accessCode())
	default:
		to.in.failReceive(driver.LocalProtectionError, packet.OperationFailed)
	}
}

// landed accounts for n bytes of the payload, which were placed or dropped.
func (l *Link) landed(n uint32) {
	l.rx.left -= n
	to := l.landing()
	if to == nil {
		return
	}
	to.advance(n)
	if l.rx.left == 0 {
		l.rx.to = nil
	}
	if to.left > 0 {
		return
	}
	if to.in != nil {
		to.in.finish()
	} else {
		to.owner = nil
		to.q.fetchEnded()
	}
}
