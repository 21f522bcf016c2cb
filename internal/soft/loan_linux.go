package soft

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/verbena-rdma/verbena/internal/driver"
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
type credit struct {
	loans [ring.Loans]loan
	lent  uint64 // the last serial number; those up to the link's freed count have ended

	pid              int
	probed, borrows  bool
	proofAddr, proof uint64
	borrowed         int // bytes, since receive last counted
}

type loan struct {
	ring.Loan
	grant   *grant
	q       *queuePair
	life    uint32
	request bool // and not the answer to a read
}

func (n *loan) recall() { n.Recall() }

func (s *shared) lendable() uint32 {
	if s.lent-s.link.freed.Load() == ring.Loans {
		return 0
	}
	return packet.MaxPayload
}

func (s *shared) lend(h *packet.Header, src span, q *queuePair) uint64 {
	s.lent++
	n, g := &s.loans[s.lent%ring.Loans], src.grant
	*n = loan{s.ring.Lend(s.lent), g, q, q.life.Load(), h.Kind != packet.Data}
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
}

// collect completes the requests whose loans have ended.
func (s *shared) collect() {
	for s.loanEnded() {
		n := s.oldestLoan()
		q, current := n.q, n.request && n.q.life.Load() == n.life
		if _, taken := n.Outcome(); current && !taken {
			q.fail(driver.LocalProtectionError) // its region was closed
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

var errReplaced = errors.New("its process has been replaced")

// probe finds out whether this process may read the peer's memory.
func (s *shared) probe() {
	s.probed = true
	s.proofAddr, s.proof = s.ring.PeerProof()
	if s.borrows = s.pid > 0 && s.pull(nil, 0, 0) == nil; s.borrows {
		s.ring.AcceptLoans()
	}
}

// pull fills dst from the n bytes at addr in the peer.
func (s *shared) pull(dst []span, addr uint64, n uint32) error {
	var seen [8]byte
	if err := readProcess(s.pid, &seen, s.proofAddr, dst, addr, n); err != nil {
		return err
	}
	if binary.NativeEndian.Uint64(seen[:]) != s.proof {
		return errReplaced
	}
	return nil
}

func (s *shared) borrow(h *packet.Header) {
	l := s.link
	if !s.borrows {
		l.breach("a loan that was not invited")
		return
	}
	l.rx.left = 0
	s.borrowed += int(h.Len)
	to := l.landing()
	n, good := s.ring.Borrow(h.Loan)
	if to == nil || !good {
		s.ring.Return(n)
		if to != nil {
			to.recalled()
		}
		return
	}
	var storage [maxSGE]span
	dst, pinned := to.pinAll(storage[:0], h.Len)
	var err error
	if pinned {
		err = s.pull(dst, h.From, h.Len)
	}
	if err == nil {
		good = s.ring.Return(n)
	} else {
		ended, _ := n.Outcome()
		good = !ended
	}
	for _, d := range dst {
		if pinned && (!good || err != nil) {
			clear(d.bytes) // these may be anybody's bytes
		}
		d.release()
	}
	switch {
	case !pinned:
		to.fault()
	case !good:
		to.recalled()
	case err != nil:
		l.fail(fmt.Errorf("reading the peer's memory: %w", err))
	default:
		l.landed(0)
	}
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
