package soft

import (
	"fmt"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/soft/packet"
)

// request is a posted send request. A bind keeps its length in operand, its
// rights in swap and its region's key in imm.
type request struct {
	id                  uint64
	addr, operand, swap uint64
	key, imm            uint32
	length, psn         uint32
	firstSGE            uint64
	stashedAt           uint64
	until               uint64 // its memory is in use until the link's freed count is here
	window              *window
	to                  *addressHandle
	route               uint64
	dest                uint32
	sges                uint8
	op                  driver.Opcode
	flags               driver.SendFlags
	status              driver.Status // an error that was found locally
	stashed, done       bool
	skipped             bool // see Skipped
}

// operations gives each opcode's packet, which local ones lack, and its completion.
var operations = [...]struct {
	kind packet.Kind
	did  driver.CompletionOp
}{
	driver.OpWrite:          {packet.Write, driver.DidWrite},
	driver.OpWriteImm:       {packet.WriteImm, driver.DidWrite},
	driver.OpSend:           {packet.Send, driver.DidSend},
	driver.OpSendImm:        {packet.SendImm, driver.DidSend},
	driver.OpRead:           {packet.Read, driver.DidRead},
	driver.OpCompareAndSwap: {packet.CompareAndSwap, driver.DidCompareAndSwap},
	driver.OpFetchAdd:       {packet.FetchAdd, driver.DidFetchAdd},
	driver.OpInvalidate:     {0, driver.DidInvalidate},
	driver.OpBind:           {0, driver.DidBind},
	driver.OpSendInvalidate: {packet.SendInvalidate, driver.DidSend},
}

func (r *request) kind() packet.Kind { return operations[r.op].kind }

func (r *request) local() bool { return r.kind() == 0 }

var (
	errSendQueueFull = fmt.Errorf("the send queue is full; signal a request and poll its completion: %w", syscall.ENOMEM)
	errNotSending    = invalid("the queue pair is not ready to send")
	errNotReceiving  = invalid("the queue pair is in the reset state")
	errNoRecvQueue   = invalid("the queue pair has no receive queue of its own")
	errOpcode        = invalid("this type of queue pair does not have that operation")
	errInline        = invalid("only sends and writes within the queue pair's inline size can be inline")
	errAtomicLength  = invalid("an atomic needs 8 bytes of local memory")
	errBinding       = invalid("a bind needs a window and a region of this device")
	errDestination   = invalid("the request needs a destination with an address handle of this protection domain")
)

func (q *queuePair) PostRecv(reqs []driver.RecvRequest) (int, error) {
	defer guardOf(q.lock()).Unlock()
	if q.srq != nil || q.kind == driver.DCInitiator {
		return 0, errNoRecvQueue
	}
	if q.attr.State == driver.StateReset {
		return 0, errNotReceiving
	}
	n, err := q.rq.post(reqs)
	if q.attr.State == driver.StateError {
		q.flushReceives()
	}
	return n, err
}

func (q *queuePair) PostSend(reqs []driver.SendRequest) (n int, err error) {
	l := q.lock()
	if l == nil || len(reqs) != 1 || !q.sendExpress(l, &reqs[0]) {
		defer unlock(l)
		return q.postQueued(l, reqs)
	}
	if l.hot && !l.ring.Bell {
		l.mu.Unlock() // it has left nothing to flush
	} else {
		l.unlock()
	}
	return 1, nil
}

func (q *queuePair) postQueued(l *Link, reqs []driver.SendRequest) (n int, err error) {
	if q.attr.State < driver.StateRTS || q.kind == driver.DCTarget {
		return 0, errNotSending
	}
	first := q.sq.Tail()
	for ; n < len(reqs); n++ {
		if err = q.enqueue(&reqs[n]); err != nil {
			break
		}
	}
	if l != nil && l.failNext && q.sq.Tail() > first {
		l.failNext = false
		q.sq.Numbered(first).status = driver.LocalQPError
	}
	switch {
	case q.attr.State >= driver.StateSQError:
		q.flushSends(driver.Flushed)
	case l != nil && l.eager != nil:
		// What goes straight into the ring needs no copy of its own.
		q.progress()
		l.eager.fill()
		q.stashInline(max(first, q.next))
	default:
		q.stashInline(first)
		q.progress()
	}
	return n, err
}

func lengthOf(sges []driver.SGE) (n uint64) {
	for i := range sges {
		n += uint64(sges[i].Len)
	}
	return n
}

func (q *queuePair) check(s *driver.SendRequest, length uint64) error {
	if int(s.Op) >= len(operations) {
		return errOpcode
	}
	kind := operations[s.Op].kind
	switch {
	case kind == 0 && !q.service.Connected(), kind != 0 && !q.service.Carries(kind):
		return errOpcode
	case len(s.SGEs) > q.capacity.SendSGE:
		return errTooManySGEs
	case s.Flags&driver.Inline != 0 && (kind == 0 || kind.Fetches() || length > uint64(q.capacity.Inline)):
		return errInline
	case kind.Atomic() && length != 8:
		return errAtomicLength
	}
	return nil
}

func (q *queuePair) enqueue(s *driver.SendRequest) error {
	length := lengthOf(s.SGEs)
	if err := q.check(s, length); err != nil {
		return err
	}
	var (
		w      *window
		parent *region
		to     *addressHandle
	)
	if s.Op == driver.OpBind {
		if s.Bind != nil {
			w, _ = s.Bind.Window.(*window)
			parent, _ = s.Bind.MR.(*region)
		}
		if w == nil || parent == nil {
			return errBinding
		}
	}
	if !q.service.Connected() {
		if s.To != nil {
			to, _ = s.To.AH.(*addressHandle)
		}
		if to == nil || to.domain != q.domain {
			return errDestination
		}
	}
	if !q.sendSlots.take() {
		return errSendQueueFull
	}
	r := q.sq.Add()
	q.describe(r, s, length)
	if w != nil {
		r.window, r.imm = w, parent.key()
		r.addr, r.operand, r.swap = s.Bind.Addr, s.Bind.Len, uint64(s.Bind.Access)
		w.posted.Store(r.key)
	}
	if to != nil {
		r.to, r.dest, r.route = to, s.To.QPN&packet.NumberMask, q.routeKey(s.To)
	}
	return nil
}

func (q *queuePair) describe(r *request, s *driver.SendRequest, length uint64) {
	r.id, r.op, r.flags, r.length = s.ID, s.Op, s.Flags, uint32(length)
	r.addr, r.key, r.imm, r.operand, r.swap = s.RemoteAddr, s.RemoteKey, s.Imm, s.CompareAdd, s.Swap
	r.dest, r.firstSGE = q.attr.DestQPN, q.sges.Tail()
	for _, sge := range s.SGEs {
		if sge.Len > 0 {
			*q.sges.Add() = sge
			r.sges++
		}
	}
	// A local request shares the number of the one before it.
	if !r.local() {
		q.attr.SendPSN = nextPSN(q.attr.SendPSN)
	}
	r.psn = previousPSN(q.attr.SendPSN)
	if length > packet.MaxMessage || q.service == packet.UD && length > portMTU {
		r.status = driver.LocalLengthError
	}
	if r.kind().Fetches() && q.attr.MaxReadsIssued == 0 {
		r.status = driver.LocalQPError
	}
}

func (q *queuePair) routeKey(to *driver.Destination) uint64 {
	const useOwnQKey = 1 << 31
	switch {
	case q.service == packet.DC:
		return to.DCKey
	case to.QKey&useOwnQKey != 0:
		return uint64(q.attr.QKey)
	default:
		return uint64(to.QKey)
	}
}

// stashInline copies the bytes of the inline requests from index i on.
func (q *queuePair) stashInline(i uint64) {
	for ; i < q.sq.Tail(); i++ {
		r := q.sq.Numbered(i)
		if r.flags&driver.Inline == 0 || r.length == 0 {
			continue
		}
		r.stashedAt = q.stash.add(int(r.length))
		if !q.copyOut(r, q.stash.from(r.stashedAt), 0) {
			r.status = driver.LocalProtectionError
		}
		r.stashed = true
	}
}
