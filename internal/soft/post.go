package soft

import (
	"fmt"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// request is a posted send request.
type request struct {
	header
	id     uint64
	to     driver.GID
	status driver.Status // an error that was found as it was posted

	sges   [maxSGE]driver.SGE // the rest are empty
	inline [maxInline]byte

	bind      driver.Binding
	regionKey uint32 // of bind.MR, which may be closed before the request's turn
}

var (
	errSendQueueFull = fmt.Errorf("the send queue is full; signal a request and poll its completion: %w", syscall.ENOMEM)
	errNotSending    = invalid("the queue pair is not ready to send")
	errOpcode        = invalid("this type of queue pair does not have that operation")
	errInline        = invalid("only sends and writes within the queue pair's inline size can be inline")
	errAtomicLength  = invalid("an atomic needs 8 bytes of local memory")
)

func (q *queuePair) PostSend(reqs []driver.SendRequest) (n int, err error) {
	fabric.mu.Lock()
	defer fabric.mu.Unlock()
	if q.attr.State < driver.StateRTS || q.kind == driver.DCTarget {
		return 0, errNotSending
	}
	reads := 0 // that a card would send together
	for ; n < len(reqs); n++ {
		if err = q.admit(&reqs[n]); err != nil {
			break
		}
		r := q.enqueue(&reqs[n])
		if r.Flags&driver.Fence != 0 {
			reads = 0
		}
		if r.fetches() {
			reads++
			r.Reads = uint8(min(reads, int(q.attr.MaxReadsIssued)))
		}
	}
	if q.attr.State >= driver.StateSQError {
		q.flushSends(driver.Flushed)
	}
	q.progress()
	return n, err
}

func lengthOf(sges []driver.SGE) (n uint64) {
	for i := range sges {
		n += uint64(sges[i].Len)
	}
	return n
}

// admit checks a request, and takes a slot for it.
func (q *queuePair) admit(s *driver.SendRequest) error {
	switch h, length := (header{Type: q.kind, Op: s.Op}), lengthOf(s.SGEs); {
	case !h.offered():
		return errOpcode
	case len(s.SGEs) > q.capacity.SendSGE:
		return errTooManySGEs
	case s.Flags&driver.Inline != 0 && (h.local() || h.fetches() || length > uint64(q.capacity.Inline)):
		return errInline
	case h.atomic() && length != 8:
		return errAtomicLength
	case !q.sendSlots.take():
		return errSendQueueFull
	}
	return nil
}

func (q *queuePair) enqueue(s *driver.SendRequest) *request {
	r, length := q.sq.Add(), lengthOf(s.SGEs)
	r.header = header{
		Serial: q.sq.Tail(), Type: q.kind, Op: s.Op, Flags: s.Flags, Length: uint32(length),
		Dest: q.attr.DestQPN, Source: q.number, PSN: q.attr.SendPSN,
		Addr: s.RemoteAddr, Key: s.RemoteKey, Imm: s.Imm, Operand: s.CompareAdd, Swap: s.Swap,
	}
	r.id, r.to = s.ID, q.attr.Path.GID
	copy(r.sges[:], s.SGEs)
	if to := s.To; !q.connected() {
		r.to, r.Dest, r.Route = to.AH.(*addressHandle).gid, to.QPN, q.routeKey(to)
	}
	if s.Op == driver.OpBind {
		r.bind, r.regionKey = *s.Bind, s.Bind.MR.LocalKey()
		s.Bind.Window.(*window).posted.Store(r.Key)
	}
	if !r.local() {
		q.attr.SendPSN = nextPSN(r.PSN)
	}
	switch {
	case length > maxMessage || q.kind == driver.UD && length > portMTU:
		r.status = driver.LocalLengthError
	case r.fetches() && q.attr.MaxReadsIssued == 0:
		r.status = driver.LocalQPError
	case r.Flags&driver.Inline != 0 && !q.transfer(s.SGEs, 0, r.inline[:length], localRead):
		r.status = driver.LocalProtectionError
	}
	return r
}

func (q *queuePair) routeKey(to *driver.Destination) uint64 {
	const useOwnQKey = 1 << 31
	switch {
	case q.kind == driver.DCInitiator:
		return to.DCKey
	case to.QKey&useOwnQKey != 0:
		return uint64(q.attr.QKey)
	default:
		return uint64(to.QKey)
	}
}
