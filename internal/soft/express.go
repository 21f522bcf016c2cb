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

// canExpress reports whether sends may go straight into l's shared memory.
func (q *queuePair) canExpress(l *Link) bool {
	return l != nil && l.eager != nil && q.sq.len() == 0 && q.attr.State == driver.StateRTS &&
		q.service == packet.RC && l.greeted && !l.failNext && !l.halted.Load()
}

// sendExpress carries out a leading run of reqs as one record, and returns its length.
func (q *queuePair) sendExpress(l *Link, reqs []driver.SendRequest) int {
	room := l.eager.room()
	used, n := 0, 0
	for ; n < len(reqs); n++ {
		size := q.encodeExpress(room[used:], &reqs[n])
		if size == 0 {
			break
		}
		used += size
	}
	if n == 0 {
		return 0
	}
	l.eager.publish(used)
	q.via = l
	for i := range n {
		q.unreported++
		if s := &reqs[i]; s.Flags&driver.Signaled != 0 &&
			!q.report(&driver.Completion{ID: s.ID, QPN: q.number, Op: driver.DidSend, Bytes: uint32(lengthOf(s.SGEs))}) {
			q.overran()
		}
	}
	return n
}

// encodeExpress builds s's packet in room, and returns its size or 0.
func (q *queuePair) encodeExpress(room []byte, s *driver.SendRequest) int {
	length := lengthOf(s.SGEs)
	if s.Op != driver.OpSend || s.Flags&driver.Solicited != 0 || len(s.SGEs) > q.capacity.SendSGE ||
		length > maxExpress || packet.BaseSize+int(length) > len(room) ||
		s.Flags&driver.Inline != 0 && int(length) > q.capacity.Inline {
		return 0
	}
	size := packet.BaseSize
	for _, sge := range s.SGEs {
		src, ok := q.pin(sge, localRead)
		if !ok {
			return 0
		}
		size += dma(room[size:], src.bytes)
		src.release()
	}
	if !q.sendSlots.take() {
		return 0
	}
	packet.PutPlain(room, packet.Plain{Dest: q.attr.DestQPN, Source: q.number, PSN: q.attr.SendPSN, Len: uint32(length)}, q.attempt)
	q.attr.SendPSN = nextPSN(q.attr.SendPSN)
	return size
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
		q.in.owner != nil || q.in.claimed || q.notReady || q.rq.receives.len() == 0 {
		return 0
	}
	r := q.rq.receives.front()
	if r.sges != 1 || q.rq.sges.front().Len < p.Len {
		return 0
	}
	dst, ok := q.pin(*q.rq.sges.front(), driver.LocalWrite)
	if !ok {
		return 0
	}
	size := packet.BaseSize + dma(dst.bytes, b[packet.BaseSize:][:p.Len])
	dst.release()
	var queued driver.Completion
	c := l.handOver(q.recvCQ)
	if c == nil {
		c = &queued
	}
	*c = driver.Completion{}
	c.ID, c.QPN, c.SourceQPN, c.Op, c.Bytes = r.id, q.number, p.Source, driver.DidRecv, p.Len
	q.rq.sges.pop()
	q.rq.receives.pop()
	q.attr.RecvPSN = nextPSN(p.PSN)
	if c != &queued {
		q.recvSlots.freed.Add(1)
	} else if !q.recvCQ.add(c, q.recvSlots, 1, false) {
		q.overran()
	}
	return size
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
