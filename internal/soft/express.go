package soft

import (
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/soft/packet"
)

// A short send on an RC queue pair with nothing else under way is what latency
// is judged by, and needs no queue and no state between packets. The two
// functions here handle it when all is well. Otherwise they change nothing, and
// the general path deals with it.

// maxExpress is the longest message that skips the send queue.
const maxExpress = 4 << 10

// sendExpress puts s straight into l's shared memory, and reports whether it did.
func (q *queuePair) sendExpress(l *Link, s *driver.SendRequest) bool {
	if l.ring == nil || q.sq.Len() > 0 || q.attr.State != driver.StateRTS || q.service != packet.RC ||
		!l.greeted || l.failNext || l.halted.Load() || q.sendSlots.full() ||
		s.Op != driver.OpSend || s.Flags&driver.Solicited != 0 || len(s.SGEs) != 1 || q.capacity.SendSGE == 0 {
		return false
	}
	sge := &s.SGEs[0]
	if sge.Len > maxExpress || s.Flags&driver.Inline != 0 && int(sge.Len) > q.capacity.Inline {
		return false
	}
	size := packet.BaseSize + int(sge.Len)
	room := l.ring.RoomFor(size)
	if room == nil {
		return false
	}
	src, ok := q.pin(*sge, localRead)
	if !ok {
		return false
	}
	packet.PutPlain(room, packet.Plain{Dest: q.attr.DestQPN, Source: q.number, PSN: q.attr.SendPSN, Len: sge.Len}, q.attempt)
	if _, ok = src.grant.dma(room[packet.BaseSize:], src.bytes); !ok {
		src.release()
		return false
	}
	driver.CrossWire()
	l.ring.Commit(size)
	src.release()
	q.attr.SendPSN, q.via = nextPSN(q.attr.SendPSN), l
	q.sendSlots.posted++
	q.unreported++
	if s.Flags&driver.Signaled != 0 && !q.report(&driver.Completion{ID: s.ID, QPN: q.number, Op: driver.DidSend, Bytes: sge.Len}) {
		q.overran()
	}
	return true
}

// receiveExpress delivers the packet at the start of b, and returns its size or 0.
func (l *Link) receiveExpress(b []byte) int {
	p, ok := packet.DecodePlain(b)
	if !ok {
		return 0
	}
	q := l.find(p.Dest)
	if q == nil || !l.attached || q.service != packet.RC || q.attr.State != driver.StateRTS ||
		p.Source != q.attr.DestQPN || p.PSN != q.attr.RecvPSN ||
		q.in.owner != nil || q.in.claimed || q.notReady || q.rq.receives.Len() == 0 {
		return 0
	}
	r := q.rq.receives.At(0)
	if r.sges != 1 {
		return 0
	}
	sge := q.rq.sges.At(0)
	if sge.Len < p.Len {
		return 0
	}
	dst, ok := q.pin(*sge, driver.LocalWrite)
	if !ok {
		return 0
	}
	n, ok := dst.grant.dma(dst.bytes, b[packet.BaseSize:][:p.Len])
	if dst.release(); !ok {
		return 0
	}
	var queued driver.Completion
	c := l.handOver(q.recvCQ)
	if c == nil {
		c = &queued
	}
	*c = driver.Completion{}
	c.ID, c.QPN, c.SourceQPN, c.Op, c.Bytes = r.id, q.number, p.Source, driver.DidRecv, p.Len
	q.rq.sges.Drop()
	q.rq.receives.Drop()
	q.attr.RecvPSN = nextPSN(p.PSN)
	if c != &queued {
		q.recvSlots.posted-- // polled already; it is no SRQ's, so the link's lock guards it
	} else if !q.recvCQ.add(c, q.recvSlots, 1, false) {
		q.overran()
	}
	return packet.BaseSize + n
}

// handOver returns the next free entry of the Poll that is reading the link,
// if a completion for cq may go straight there.
func (l *Link) handOver(cq *completionQueue) *driver.Completion {
	c := cq.channel
	if l.polled == nil || c.polling != cq || len(c.into) == 0 || cq.ready.Load() || c.armed.Load() != 0 {
		return nil
	}
	entry := &c.into[0]
	c.into = c.into[1:]
	return entry
}
