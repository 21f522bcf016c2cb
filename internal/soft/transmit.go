package soft

import (
	"encoding/binary"
	"slices"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/soft/packet"
)

// batch is the packets that a carrier is about to send.
type batch struct {
	bytes  []byte // its capacity is the room
	lent   int    // bytes that go by reference
	pinned bool   // the carrier holds pins for those

	lender  lender // nil if everything is copied
	lendMin uint32 // the shortest run of bytes worth lending
}

// lender is a carrier that can send bytes without copying them.
type lender interface {
	// lendable is how many bytes the next packet may lend.
	lendable() uint32
	// lend adds a packet whose payload is s, and releases s in time. The bytes
	// are in use until the link's freed count reaches the result.
	lend(h *packet.Header, s span, q *queuePair) uint64
}

// minRoom is enough for any header and some payload.
const minRoom = packet.MaxSize + 64

func (b *batch) size() int { return len(b.bytes) + b.lent }

func (b *batch) full() bool { return cap(b.bytes)-len(b.bytes) < minRoom }

func (b *batch) payloadRoom() uint32 { return uint32(cap(b.bytes) - len(b.bytes) - packet.MaxSize) }

func (b *batch) lends(n uint32) bool { return b.lender != nil && n >= b.lendMin }

// add appends a header, and returns the room for its payload.
func (b *batch) add(h *packet.Header) []byte {
	b.bytes = h.Append(b.bytes)
	at := len(b.bytes)
	b.bytes = b.bytes[:at+int(h.Len)]
	return b.bytes[at:]
}

// schedule gives q a turn; nil stands for the link's responses.
func (l *Link) schedule(q *queuePair) {
	l.ready = append(l.ready, q)
	if !l.attached {
		fabric.schedule(l)
	}
}

// gather fills l.out, in room, with a chunk from each sender in turn. The
// carrier calls gathered once the batch is on its way.
func (l *Link) gather(room []byte) {
	b := &l.out
	b.bytes, b.lent, b.pinned = room[:0], 0, false
	if !l.greeted {
		l.greeted = true
		var from driver.GID
		if !l.attached {
			from = portGID()
		}
		b.bytes = packet.AppendGreeting(b.bytes, from)
	}
	for stalled := 0; stalled < len(l.ready) && !b.full(); {
		q, before := l.ready[0], b.size()
		l.ready = slices.Delete(l.ready, 0, 1)
		if !l.turn(q, before+packet.MaxPayload) {
			continue
		}
		if b.size() == before {
			stalled++
		}
		if q != nil && q.sent > 0 && !q.service.Connected() {
			// The peer assembles one UD or DC message at a time.
			l.ready = slices.Insert(l.ready, 0, q)
		} else {
			l.ready = append(l.ready, q)
		}
	}
}

// turn lets q send until the batch has that size, and reports whether it has more.
func (l *Link) turn(q *queuePair, size int) bool {
	if q == nil {
		for l.responses.Len() > 0 && l.out.size() < size && !l.out.full() && l.emitResponse() {
		}
		l.responding = l.responses.Len() > 0
		return l.responding
	}
	l.touched = append(l.touched, q)
	for l.out.size() < size && !l.out.full() {
		r := q.advance(!l.out.pinned)
		switch {
		case q.probe:
			q.probe = false
			l.out.add(&packet.Header{Kind: packet.Probe, Attempt: q.attempt, Dest: q.attr.DestQPN, Source: q.number})
		case r == nil || !l.attached && q.linkFor(r) != l:
			q.queuedOn = nil
			return false
		case r.local() || !q.emit(l, r):
			return true
		}
	}
	return true
}

// gathered completes the requests that the last batch has finished.
func (l *Link) gathered() {
	for i, q := range l.touched {
		l.touched[i] = nil
		q.progress()
	}
	l.touched = l.touched[:0]
}

// source returns the rest of the SGE that holds byte off of r, and its index.
func (q *queuePair) source(r *request, off uint32) (driver.SGE, uint64) {
	for i := r.firstSGE; ; i++ {
		s := *q.sges.Numbered(i)
		if off < s.Len {
			return skip(s, off), i
		}
		off -= s.Len
	}
}

func skip(s driver.SGE, n uint32) driver.SGE {
	return driver.SGE{Addr: s.Addr + uint64(n), Len: s.Len - n, Key: s.Key}
}

// copyOut fills dst with r's bytes from off on, if their keys allow it and they are still there.
func (q *queuePair) copyOut(r *request, dst []byte, off uint32) bool {
	if r.stashed {
		copy(dst, q.stash.from(r.stashedAt)[off:])
		return true
	}
	for len(dst) > 0 {
		s, _ := q.source(r, off)
		src, ok := q.pin(s, localRead)
		if !ok {
			return false
		}
		n, ok := src.grant.dma(dst, src.bytes)
		if src.release(); !ok {
			q.link.Load().faulted(LocalFault)
			return false
		}
		dst, off = dst[n:], off+uint32(n)
	}
	return true
}

// nextChunk returns the size of r's next payload, and whether it is to be lent.
func (q *queuePair) nextChunk(b *batch, r *request) (n uint32, lent bool) {
	if r.kind().Fetches() {
		return 0, false
	}
	left := r.length - q.sent
	if !b.lends(left) {
		return min(left, b.payloadRoom()), false
	}
	s, i := q.source(r, q.sent)
	if b.lends(s.Len) {
		return min(s.Len, b.lender.lendable()), true
	}
	for n = s.Len; n < left && !b.lends(q.sges.Numbered(i+1).Len); i++ {
		n += q.sges.Numbered(i + 1).Len
	}
	return min(n, b.payloadRoom()), false
}

// emit adds r's next packet to the batch, and reports false if it must wait for room.
func (q *queuePair) emit(l *Link, r *request) bool {
	b := &l.out
	n, lent := q.nextChunk(b, r)
	if lent && n == 0 {
		return false
	}
	h := &l.header
	q.describePacket(h, l, r, n)
	q.via = l
	if lent {
		s, _ := q.source(r, q.sent)
		src, ok := q.pin(s, localRead)
		if ok {
			src.bytes = src.bytes[:n]
			if ok = src.canLend(); !ok {
				l.faulted(LocalFault)
				src.release()
			}
		}
		if !ok {
			r.status = driver.LocalProtectionError
			return true
		}
		r.until = b.lender.lend(h, src, q)
	} else if mark := len(b.bytes); !q.copyOut(r, b.add(h), q.sent) {
		b.bytes, r.status = b.bytes[:mark], driver.LocalProtectionError
		return true
	}
	if q.sent += n; q.sent == r.length || r.kind().Fetches() {
		q.transmitted(l, r)
	}
	return true
}

func (q *queuePair) describePacket(h *packet.Header, l *Link, r *request, n uint32) {
	*h = packet.Header{}
	h.Kind, h.Service, h.Attempt = packet.More, q.service, q.attempt
	h.Dest, h.Source, h.PSN, h.Len = r.dest, q.number, r.psn, n
	if q.sent > 0 {
		return
	}
	h.Kind, h.Route = r.kind(), r.route
	if h.Kind != packet.Send || n < r.length {
		h.Flags |= packet.Extended
		h.Addr, h.Total, h.Key, h.Imm, h.Operand, h.Swap = r.addr, r.length, r.key, r.imm, r.operand, r.swap
	}
	if r.flags&driver.Solicited != 0 {
		h.Flags |= packet.Solicited
	}
	if q.wantsAck(l, r) {
		h.Flags |= packet.AckWanted
	}
}

func (r *request) writes() bool { return operations[r.op].did == driver.DidWrite }

// wantsAck holds for every reliable request on the fabric. On an attached
// link it holds only if a completion is waiting for a write to land.
func (q *queuePair) wantsAck(l *Link, r *request) bool {
	return q.service.Reliable() && (!l.attached || r.flags&driver.Signaled != 0 && (r.writes() || q.unconfirmed))
}

// transmitted moves on from r, whose last packet is in the batch.
func (q *queuePair) transmitted(l *Link, r *request) {
	q.next, q.sent = q.next+1, 0
	switch {
	case !q.service.Reliable():
		r.done = true
	case r.kind().Fetches():
		q.fetching++
		q.unconfirmed = false
	default:
		r.done = l.attached && !r.writes()
		q.unconfirmed = !q.wantsAck(l, r) && (q.unconfirmed || r.writes())
	}
}

// emitResponse adds a packet of the oldest response, and reports false if it must wait.
func (l *Link) emitResponse() bool {
	b, r, h := &l.out, l.responses.At(0), &l.header
	*h = packet.Header{
		Kind: r.kind, Code: r.code, Service: r.service, Attempt: r.attempt,
		Dest: r.dest, Source: r.source, PSN: r.psn,
	}
	alive := r.kind == packet.Data && r.q.life.Load() == r.life
	switch {
	case r.atomic:
		h.Len = 8
		binary.LittleEndian.PutUint64(b.add(h), r.value)
	case r.kind != packet.Data || r.read.Len == 0:
		b.add(h)
	case !alive:
		r.kind, r.code = packet.Nak, packet.Unreachable
		return true
	default:
		if ok := l.emitReadData(r); !ok || r.read.Len > 0 {
			return ok
		}
	}
	if alive {
		r.q.serving--
	}
	l.responses.Drop()
	return true
}

func (l *Link) emitReadData(r *response) bool {
	b, h := &l.out, &l.header
	lent := b.lends(r.read.Len)
	if h.Len = min(r.read.Len, b.payloadRoom()); lent {
		h.Len = min(r.read.Len, b.lender.lendable())
	}
	if h.Len == 0 {
		return false
	}
	switch src, ok := r.q.pin(r.read, driver.RemoteRead); {
	case ok && l.addData(src, r.q, lent):
		r.read = skip(r.read, h.Len)
	case ok && l.attached:
		r.kind = packet.Gone
		r.q.serving--
	case b.pinned:
		return false // failing may wait, so it is left to the next batch
	default:
		r.kind, r.code = packet.Nak, packet.AccessRefused
		r.q.refusedAccess(r.code)
	}
	return true
}

// addData adds l.header with the start of src, which it releases in time. It
// adds nothing, and reports false, if the memory has gone.
func (l *Link) addData(src span, q *queuePair, lent bool) (ok bool) {
	b, h := &l.out, &l.header
	src.bytes = src.bytes[:h.Len]
	if lent && src.canLend() {
		b.lender.lend(h, src, q)
		return true
	}
	if mark := len(b.bytes); !lent {
		if _, ok = src.grant.dma(b.add(h), src.bytes); !ok {
			b.bytes = b.bytes[:mark]
		}
	}
	src.release()
	return ok
}
