package soft

import (
	"encoding/binary"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/guard"
)

const grhSize = 40

// respond carries out a request that came from the port with that GID, and makes m its answer.
func respond(m *message, from driver.GID) {
	q := fabric.queuePairs.objects[m.Dest]
	if q == nil || !q.hears(m, from) {
		m.verdict = verdict{Status: unheard}
		return
	}
	if m.verdict = (verdict{q.serve(m, from), q.attr.MinRNRTimer}); m.Status == driver.Success {
		q.attr.RecvPSN = nextPSN(m.PSN)
	}
}

func (q *queuePair) hears(m *message, from driver.GID) bool {
	switch a := &q.attr; {
	case a.State < driver.StateRTR || a.State == driver.StateError:
		return false
	case m.Type == driver.DCInitiator:
		return q.kind == driver.DCTarget
	case m.Type != q.kind:
		return false
	case m.Type == driver.UD:
		return m.Route == uint64(a.QKey)
	default:
		return from == a.Path.GID && m.Source == a.DestQPN && (m.Type == driver.UC || m.PSN == a.RecvPSN)
	}
}

// serve returns the requester's status.
func (q *queuePair) serve(m *message, from driver.GID) driver.Status {
	switch op := operations[m.Op]; {
	case q.kind == driver.DCTarget && m.Route != q.dcKey:
		return q.refuse(driver.RemoteAccessError)
	case q.attr.Access&op.need != op.need,
		m.fetches() && q.kind == driver.RC && max(m.Reads, 1) > q.attr.MaxReadsServed,
		m.atomic() && m.Addr%8 != 0:
		return q.refuse(driver.RemoteInvalidRequest)
	case op.receives && q.rq.receives.Len() == 0:
		return notReady
	case op.need != 0 && !q.access(m, op.need):
		return q.refuse(driver.RemoteAccessError)
	case op.receives:
		return q.receive(m, from)
	}
	return driver.Success
}

// refuse turns down a request that should not have been made. That breaks an RC queue pair, and the other types carry on.
func (q *queuePair) refuse(status driver.Status) driver.Status {
	if q.kind != driver.RC {
		return status
	}
	if status == driver.RemoteAccessError {
		q.raise(driver.EventQPAccessError)
	} else {
		q.raise(driver.EventQPRequestError)
	}
	q.fail(driver.Flushed)
	return status
}

// access carries out a write, a read or an atomic, if its key allows that and its memory is still there.
func (q *queuePair) access(m *message, need driver.Access) (ok bool) {
	switch g, memory := q.reach(m.Key, m.Addr, uint64(m.Length), need); {
	case g == nil && m.Length > 0: // an empty request needs no key
		return false
	case m.atomic():
		var old uint64
		old, ok = guard.ApplyAtomic(memory, m.Op == driver.OpFetchAdd, [2]uint64{m.Operand, m.Swap})
		binary.NativeEndian.PutUint64(m.makeRoom(), old)
	case m.fetches():
		_, ok = dma(m.makeRoom(), memory)
	default:
		_, ok = dma(memory, m.data)
	}
	return ok
}

// receive completes the oldest receive with m, and returns the requester's status.
func (q *queuePair) receive(m *message, from driver.GID) driver.Status {
	var room [maxSGE]driver.SGE
	id, sges := q.rq.take(room[:0])
	c := driver.Completion{ID: id, QPN: q.number, SourceQPN: m.Source, Op: driver.DidRecv, Bytes: m.Length}
	var grh []byte
	if q.kind == driver.UD {
		grh, c.Bytes, c.Flags = appendRouteHeader(make([]byte, 0, grhSize), m, from), grhSize+m.Length, driver.WithGRH
	}
	switch {
	case m.Op == driver.OpWriteImm: // its bytes went elsewhere
		c.Op, c.Flags, c.Imm = driver.DidRecvWriteImm, driver.WithImm, m.Imm
	case uint64(c.Bytes) > lengthOf(sges):
		return q.failReceive(id, driver.LocalLengthError, driver.RemoteInvalidRequest)
	case !q.transfer(sges, 0, grh, driver.LocalWrite) || !q.transfer(sges, uint32(len(grh)), m.data, driver.LocalWrite):
		return q.failReceive(id, driver.LocalProtectionError, driver.RemoteOperationError)
	case m.Op == driver.OpSendImm:
		c.Flags, c.Imm = c.Flags|driver.WithImm, m.Imm
	case m.Op == driver.OpSendInvalidate:
		if !q.invalidate(m.Key) {
			return q.failReceive(id, driver.LocalAccessError, driver.RemoteAccessError)
		}
		c.Flags, c.Imm = driver.WithInvalidate, m.Key
	}
	if !q.recvCQ.add(&c, &q.rq.slots, 1, m.Flags&driver.Solicited != 0) {
		q.overran()
	}
	return driver.Success
}

// appendRouteHeader adds the global route header that precedes a datagram.
func appendRouteHeader(b []byte, m *message, from driver.GID) []byte {
	const version, nextHeader, hopLimit = 6 << 4, 0x1b, 64
	to := portGID()
	b = append(b, version, 0, 0, 0, byte(m.Length>>8), byte(m.Length), nextHeader, hopLimit)
	return append(append(b, from[:]...), to[:]...)
}

// failReceive ends a receive that could not take its message, and returns the requester's status.
func (q *queuePair) failReceive(id uint64, own, requesters driver.Status) driver.Status {
	q.abandonReceive(id, own)
	if q.kind != driver.DCTarget {
		q.fail(driver.Flushed)
	}
	return requesters
}

func (q *queuePair) abandonReceive(id uint64, status driver.Status) {
	q.recvCQ.add(&driver.Completion{ID: id, QPN: q.number, Status: status}, &q.rq.slots, 1, false)
}

// flushReceives leaves those of a shared queue alone.
func (q *queuePair) flushReceives() {
	var room [maxSGE]driver.SGE
	for q.rq.shared == nil && q.rq.receives.Len() > 0 {
		id, _ := q.rq.take(room[:0])
		q.abandonReceive(id, driver.Flushed)
	}
}
