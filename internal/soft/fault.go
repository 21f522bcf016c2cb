package soft

import (
	"runtime/debug"

	"github.com/verbena-rdma/verbena/internal/guard"
	"github.com/verbena-rdma/verbena/internal/soft/packet"
)

// A card pins what is registered. This device does not, so registered memory can
// go away under it. It then fails the request as though the key were wrong.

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

// dma copies to or from registered memory. It reports false after a fault.
func dma(dst, src []byte) (n int, ok bool) {
	defer guard.Catch(debug.SetPanicOnFault(true))
	return move(dst, src), true
}

// canLend reports whether b is still there, and records a fault if not. Once a
// packet's header has gone out, it would be too late to refuse it in good order.
func (l *Link) canLend(b []byte) bool {
	ok := guard.Reaches(b)
	if !ok {
		l.faulted(LocalFault)
	}
	return ok
}
