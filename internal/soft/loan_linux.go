package soft

import (
	"crypto/rand"
	"encoding/binary"
	"slices"
	"sync"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/guard"
	"github.com/verbena-rdma/verbena/internal/soft/packet"
	"github.com/verbena-rdma/verbena/internal/soft/ring"
)

// sharedLendMin is the shortest payload for which the peer's system call beats two copies.
const sharedLendMin = 32 << 10

// proof is a random value in this process's private memory. The peer reads it
// with every loan, and so notices if the process id has come to mean another program.
var proof = sync.OnceValue(func() *[8]byte {
	p := new([8]byte)
	_, _ = rand.Read(p[:]) // never fails
	return p
})

// credit is the part of a shared-memory carrier that moves bulk data with one
// copy: the sender lends its memory, and the receiver reads it.
//
// The right to do that can be lost at any time. The receiver then declines the
// loans that are open, one by one, and reads no further until the sender has
// handed each over through shared memory. No more are made.
type credit struct {
	loans [ring.Loans]loan
	lent  uint64 // the last serial number; those up to the link's freed count have ended

	pid              int
	probed           bool
	invited, borrows bool // this end has ever accepted loans; it still reads them
	proofAddr, proof uint64
	borrowed         int // bytes, since receive last counted

	// While the parser is paused: the loan that was declined, and the rest of its record.
	awaited  ring.Loan
	unparsed []byte
}

type loan struct {
	ring.Loan
	span    // not pinned; its bytes are nil once settle has recalled it
	q       *queuePair
	life    uint32
	request bool // and not the answer to a read
}

func (n *loan) recall() { n.Recall() }

func (s *shared) lendable() uint32 {
	if s.lent-s.link.freed.Load() == ring.Loans {
		return 0
	}
	return ring.MaxLoan
}

func (s *shared) lend(h *packet.Header, src span, q *queuePair) uint64 {
	s.lent++
	n, g := &s.loans[s.lent%ring.Loans], src.grant
	*n = loan{s.ring.Lend(s.lent), src, q, q.life.Load(), h.Kind != packet.Data}
	g.mu.Lock()
	g.loans = append(g.loans, n)
	g.mu.Unlock()
	src.release()

	h.Flags, h.From, h.Loan = h.Flags|packet.Lent, addressOf(src.bytes), s.lent
	b := &s.link.out
	b.bytes, b.lent = h.Append(b.bytes), b.lent+len(src.bytes)
	return s.lent
}

// oldestLoan returns nil if none is open.
func (s *shared) oldestLoan() *loan {
	if freed := s.link.freed.Load(); freed < s.lent {
		return &s.loans[(freed+1)%ring.Loans]
	}
	return nil
}

func (s *shared) loanEnded() (ended bool) {
	if n := s.oldestLoan(); n != nil {
		ended, _ = n.Outcome()
	}
	return ended
}

func (s *shared) loanDeclined() bool {
	n := s.oldestLoan()
	return n != nil && n.Declined()
}

// handOver ends a declined loan, with its bytes if they are still lent.
func (s *shared) handOver(n *loan) {
	g := n.grant
	g.mu.Lock() // a revocation waits for it
	defer g.mu.Unlock()
	if n.bytes != nil && slices.Contains(g.loans, recaller(n)) {
		if _, ok := g.dma(s.ring.OutTray(), n.bytes); ok {
			driver.CrossWire()
			n.HandOver()
			return
		}
		s.link.faulted(LocalFault)
	}
	n.Recall()
}

// forget drops the oldest loan, which has ended.
func (s *shared) forget(n *loan) {
	g := n.grant
	g.mu.Lock()
	if i := slices.Index(g.loans, recaller(n)); i >= 0 {
		g.loans = slices.Delete(g.loans, i, i+1)
	}
	g.mu.Unlock()
	*n = loan{}
	s.link.freed.Add(1)
	if !s.ring.PeerAcceptsLoans() {
		s.ring.Nudge()
	}
}

// collect completes the requests whose loans have ended.
func (s *shared) collect() {
	for n := s.oldestLoan(); n != nil; n = s.oldestLoan() {
		if n.Declined() {
			s.handOver(n)
		}
		ended, taken := n.Outcome()
		if !ended {
			return
		}
		q, current := n.q, n.request && n.q.life.Load() == n.life
		if current && !taken {
			q.fail(driver.LocalProtectionError) // its region was closed, or its memory has gone
			continue
		}
		if s.forget(n); current {
			q.retire()
		}
	}
}

// settle recalls q's loans, or all of them if q is nil.
func (s *shared) settle(q *queuePair) {
	for serial := s.link.freed.Load() + 1; serial <= s.lent; serial++ {
		if n := &s.loans[serial%ring.Loans]; q == nil || n.q == q {
			n.Recall()
			n.bytes = nil
		}
	}
	// What the peer did take has succeeded.
	for n := s.oldestLoan(); n != nil; n = s.oldestLoan() {
		if _, taken := n.Outcome(); q != nil && (!taken || n.q != q) {
			return
		}
		s.forget(n)
	}
}

// probe finds out whether this process may read the peer's memory.
func (s *shared) probe() {
	s.probed = true
	s.proofAddr, s.proof = s.ring.PeerProof()
	if s.pid > 0 {
		_, s.borrows = s.pull(nil, 0, 0)
	}
	if s.invited = s.borrows; s.invited {
		s.ring.AcceptLoans()
	}
}

// pull fills dst from the n bytes at addr in the peer. It reports whether it
// wrote to dst at all, and whether dst now has those bytes.
func (s *shared) pull(dst []span, addr uint64, n uint32) (wrote, ok bool) {
	var seen [8]byte
	got := readProcess(s.pid, &seen, s.proofAddr, dst, addr, n)
	return got > len(seen), got == len(seen)+int(n) && binary.NativeEndian.Uint64(seen[:]) == s.proof
}

func (s *shared) borrow(h *packet.Header) {
	l := s.link
	if !s.invited {
		l.breach("a loan that was not invited")
		return
	}
	to := l.landing()
	n, good := s.ring.Borrow(h.Loan)
	if to != nil && good && (!s.borrows || !s.take(to, n, h)) {
		s.borrows, s.awaited, l.rx.paused = false, n, true
		s.ring.Decline(n)
		return
	}
	s.borrowed += int(h.Len)
	if to == nil || !good {
		l.rx.left = 0
		s.ring.Return(n)
		if to != nil {
			to.recalled()
		}
	}
}

// take reads a loan into its place. If the kernel will not, it reports false
// and leaves the message as it was.
func (s *shared) take(to *landing, n ring.Loan, h *packet.Header) bool {
	var storage [maxSGE]span
	after := *to
	dst, pinned := after.pinAll(storage[:0], h.Len)
	var wrote, read bool
	if pinned {
		wrote, read = s.pull(dst, h.From, h.Len)
	}
	good := (read || !pinned) && s.ring.Return(n)
	for _, d := range dst {
		if wrote && !good {
			guard.Clear(d.bytes) // these may be anybody's bytes
		}
		d.release()
	}
	if pinned && !read {
		return false
	}
	s.link.rx.left = 0
	switch {
	case !pinned:
		to.fault()
	case !good:
		to.recalled()
	default:
		*to = after
		s.link.landed(0)
	}
	return true
}

// hasInput reports whether receive would get further.
func (s *shared) hasInput() bool {
	if !s.link.rx.paused {
		return s.ring.Readable()
	}
	ended, _ := s.awaited.Outcome()
	return ended
}

// resume goes on with the record that holds a declined loan, if that has ended.
func (s *shared) resume() {
	l := s.link
	ended, taken := s.awaited.Outcome()
	if !ended {
		if s.gone {
			l.fail(errPeerClosed)
		}
		return
	}
	driver.CrossWire()
	l.rx.paused = false
	if s.borrowed += int(l.rx.left); taken {
		l.parse(s.ring.InTray()[:l.rx.left])
	} else {
		if to := l.landing(); to != nil {
			to.recalled()
		}
		l.rx.left = 0
	}
	s.unparsed = l.parse(s.unparsed)
}

// pinAll pins and skips the landing's next n bytes.
func (to *landing) pinAll(spans []span, n uint32) ([]span, bool) {
	for n > 0 {
		s, ok := to.pin(n)
		if !ok {
			return spans, false
		}
		to.advance(uint32(len(s.bytes)))
		spans, n = append(spans, s), n-uint32(len(s.bytes))
	}
	return spans, true
}

// recalled ends a message whose sender took its memory back.
func (to *landing) recalled() {
	if to.in == nil {
		to.q.fail(driver.RemoteAccessError)
	} else {
		to.in.failReceive(driver.RemoteAborted, packet.OperationFailed)
	}
}
