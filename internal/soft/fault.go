package soft

import (
	"runtime/debug"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/guard"
	"github.com/verbena-rdma/verbena/internal/soft/packet"
)

// A card pins what is registered. This device does not, so registered memory can
// go away under it. It then fails the request as though the key were wrong.
//
// On an attached link, a read or an atomic that finds the peer's memory gone
// fails alone. A write cannot: a message that announces it may be on its way.

// These statuses end such a read or atomic. Its queue pair carries on.
const (
	Skipped driver.Status = 0x80 + iota
	SkippedUnsignaled
)

// Fault says at which end of a link registered memory had gone.
type Fault uint8

// The faults.
const (
	NoFault Fault = iota
	LocalFault
	PeerFault
)

// Fault returns the link's first fault, which has failed a queue pair.
func (l *Link) Fault() Fault {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.fault
}

// faulted records a fault. l may be nil.
func (l *Link) faulted(f Fault) {
	if l != nil && l.attached && l.fault == NoFault {
		l.fault = f
	}
}

// accessCode is the code that refuses an access, which tells the peer of a fault.
func (l *Link) accessCode() packet.Code {
	if l.fault == LocalFault {
		return packet.MemoryGone
	}
	return packet.AccessRefused
}

// Trust says that the open region with that key is memory that cannot go away,
// which spares each copy the few nanoseconds of a guard.
func Trust(key uint32) {
	if g := grants.find(key >> 8); g != nil && !g.trusted.Load() {
		g.trusted.Store(true)
	}
}

// dma copies to or from g's memory. It reports false after a fault.
func (g *grant) dma(dst, src []byte) (n int, ok bool) {
	if g.trusted.Load() {
		return move(dst, src), true
	}
	return guardedMove(dst, src)
}

func guardedMove(dst, src []byte) (n int, ok bool) {
	defer guard.Catch(debug.SetPanicOnFault(true))
	return move(dst, src), true
}

// canLend reports whether s is still there. Once a packet's header has gone out,
// it would be too late to refuse it in good order.
func (s span) canLend() bool { return s.grant.trusted.Load() || guard.Reaches(s.bytes) }

// fetchSkipped ends the read or atomic that h answers, and nothing else.
func (q *queuePair) fetchSkipped(l *Link, h *packet.Header) {
	if !l.attached {
		l.breach("a Gone on the fabric")
	} else if to := q.fetchInto(l, h); to != nil {
		to.owner, q.sq.Numbered(q.unanswered).skipped = nil, true
		q.fetchEnded()
	}
}

// reportSkipped reports whether the completion queue had room.
func (q *queuePair) reportSkipped(r *request) bool {
	c := driver.Completion{ID: r.id, QPN: q.number, Status: SkippedUnsignaled}
	if r.flags&driver.Signaled != 0 {
		c.Status = Skipped
	}
	return q.report(&c)
}
