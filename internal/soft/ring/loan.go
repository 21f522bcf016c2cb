package ring

import (
	"runtime"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/soft/packet"
)

// Loans is how many loans an end may have open.
const Loans = 8

// MaxLoan is the size of the largest loan, which is the payload of one packet.
const MaxLoan = packet.MaxPayload

// Loan is a word that settles whether the peer copied some private memory
// before its owner took it back. Its methods are safe for concurrent use.
type Loan struct {
	word   *atomic.Uint64
	serial uint64
}

// The word is the serial number above one of these.
const (
	recalled = iota
	open
	copying
	copied
	declined // the peer cannot read it, and waits for it in the tray
)

// recallPatience bounds the wait for a copy in progress, whose process may have stopped.
const recallPatience = 20 * time.Millisecond

func (l Loan) in(state uint64) uint64 { return l.serial<<3 | state }

// Lend opens a loan. The one Loans before it must have ended.
func (e *End) Lend(serial uint64) Loan {
	l := Loan{&e.own.loans[serial%Loans], serial}
	l.word.Store(l.in(open))
	return l
}

// Outcome reports whether the loan has ended, and if so whether the peer has the bytes.
func (l Loan) Outcome() (ended, taken bool) {
	word := l.word.Load()
	return word != l.in(open) && word != l.in(copying) && word != l.in(declined), word == l.in(copied)
}

// Recall ends the loan. Unless the peer has finished its copy, it will discard it.
func (l Loan) Recall() {
	var start time.Time
	for !l.word.CompareAndSwap(l.in(open), l.in(recalled)) && !l.word.CompareAndSwap(l.in(declined), l.in(recalled)) {
		if ended, _ := l.Outcome(); ended {
			return
		}
		if start.IsZero() {
			start = time.Now()
		} else if time.Since(start) > recallPatience {
			if !l.word.CompareAndSwap(l.in(copying), l.in(recalled)) {
				l.word.CompareAndSwap(l.in(declined), l.in(recalled))
			}
			return
		}
		runtime.Gosched()
	}
}

// Borrow starts to copy a loan of the peer's, unless it has been recalled.
func (e *End) Borrow(serial uint64) (Loan, bool) {
	l := Loan{&e.peer.loans[serial%Loans], serial}
	return l, l.word.CompareAndSwap(l.in(open), l.in(copying))
}

// Return ends a copy, and reports whether the loan was good throughout.
func (e *End) Return(l Loan) bool {
	ok := l.word.CompareAndSwap(l.in(copying), l.in(copied))
	e.alert(wantsRoom)
	return ok
}

// Decline ends a copy that failed, and asks for the bytes in the tray, unless
// the loan has been recalled. It takes back AcceptLoans first, so a peer that
// hands a loan over makes no other, and the word keeps its outcome.
func (e *End) Decline(l Loan) {
	e.own.borrows.Store(0)
	l.word.CompareAndSwap(l.in(copying), l.in(declined))
	e.alert(wantsRoom)
}

// Declined reports whether the peer waits for HandOver.
func (l Loan) Declined() bool { return l.word.Load() == l.in(declined) }

// OutTray is where the bytes of a declined loan go.
func (e *End) OutTray() []byte { return e.outTray[:] }

// HandOver ends a declined loan whose bytes are in OutTray.
func (l Loan) HandOver() { l.word.CompareAndSwap(l.in(declined), l.in(copied)) }

// Nudge wakes a peer that waits for the end of a loan that it declined.
func (e *End) Nudge() { e.alert(wantsInput) }

// InTray has the bytes of the loan that was handed over, until the next Decline.
func (e *End) InTray() []byte { return e.inTray[:] }

// SetProof says where this process keeps a value by which its memory can be recognised.
func (e *End) SetProof(addr, value uint64) {
	e.own.proofAddr.Store(addr)
	e.own.proof.Store(value)
}

// PeerProof is what the peer gave SetProof, once a record of its has arrived.
func (e *End) PeerProof() (addr, value uint64) { return e.peer.proofAddr.Load(), e.peer.proof.Load() }

// AcceptLoans says that this end can read the peer's memory.
func (e *End) AcceptLoans() { e.own.borrows.Store(1) }

// PeerAcceptsLoans reports whether the peer has called AcceptLoans, and not yet Decline.
func (e *End) PeerAcceptsLoans() bool { return e.peer.borrows.Load() != 0 }
