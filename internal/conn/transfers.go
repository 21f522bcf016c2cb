package conn

import "github.com/verbena-rdma/verbena/internal/driver"

// maxInlineWrite is the size up to which copying beats the device's own fetch.
const maxInlineWrite = 256

// chain is a list of work requests that are posted with one call. They are
// filled in field by field, which is much quicker than copying whole ones.
type chain struct {
	requests [maxQuietEntries]driver.SendRequest
	sges     [maxQuietEntries + maxSGE]driver.SGE
}

// postTransfers posts queued reads, writes and atomics, a piece at a time.
func (c *Conn) postTransfers() {
	q := &c.sq
	if q.chain == nil {
		q.chain = new(chain)
	}
	n, sges := 0, q.chain.sges[:]
	for r := c.transfers.first; r != nil && c.state < ending; r = c.transfers.first {
		if r.size == 0 {
			c.finish(r, nil)
			continue
		}
		if !q.takesTransfer() {
			break
		}
		var bytes int
		w, bounced := &q.chain.requests[n], r.bouncesNext()
		if !bounced {
			bytes = c.nextPiece(r, w, sges)
		} else if bytes = c.placeBounced(r); bytes > 0 {
			c.nextBounced(r, w, sges, bytes)
		} else if c.transfers.first == r {
			break
		} else {
			continue
		}
		n++
		sges = sges[len(w.SGEs):]
		r.stage = committed
		last := r.cursor.segment == len(r.segments) && !r.proofDue
		if last {
			c.transfers.remove(r)
		}
		// Large pieces are signalled so that the bytes in flight come down again,
		// and reads on iWARP because later completions may overtake them. A request
		// that is copied waits for room, and may stop after any piece.
		e := c.book(w, r, last || bytes >= pieceSize/maxQuietEntries || r.bounce != nil || c.iwarp != nil && w.Op == driver.OpRead)
		e.bytes, e.bounced = e.bytes+bytes, bounced
		q.bytes += bytes
		if n == len(q.chain.requests) || len(sges) < maxSGE {
			c.post(c.main.direct, q.chain.requests[:n])
			n, sges = 0, q.chain.sges[:]
		}
	}
	if n > 0 {
		c.post(c.main.direct, q.chain.requests[:n])
	}
}

// nextPiece fills in r's next work request, and returns its size.
func (c *Conn) nextPiece(r *request, w *driver.SendRequest, sges []driver.SGE) (bytes int) {
	at := &r.cursor
	if at.segment == len(r.segments) {
		// On iWARP a write completes when TCP has it. A read after it proves that it landed.
		r.proofDue = false
		sges[0] = c.iwarp.proofSGE()
		*w = driver.SendRequest{Op: driver.OpRead, SGEs: sges[:1], RemoteAddr: c.iwarp.peerAddr, RemoteKey: c.iwarp.peerKey}
		return 0
	}
	s := &r.segments[at.segment]
	w.Op, w.RemoteAddr, w.RemoteKey = r.op, s.remoteAddr+uint64(at.offset), s.remoteKey
	if r.op == driver.OpCompareAndSwap || r.op == driver.OpFetchAdd {
		s.addr, s.key = c.ring.addr+uint64(wordOffset(c.sq.tail%sendEntries)), c.ring.key
		w.CompareAdd, w.Swap = r.operands[0], r.operands[1]
	}
	count := 1
	if s.len <= pieceSize && (r.batch || len(r.segments) == 1) { // the usual case: all of one segment
		sges[0].Addr, sges[0].Len, sges[0].Key, bytes = s.addr, uint32(s.len), s.key, s.len
		at.segment++
	} else {
		count, bytes = r.piece(at, sges[:c.widthFor(r)], pieceSize)
	}
	w.SGEs = sges[:count]
	if w.Flags = 0; !r.mayFault {
		w.Flags = c.sq.flagsFor(r.op, bytes)
	}
	return bytes
}

func (q *sendQueue) takesTransfer() bool {
	return q.used < q.depth-leftByTransfers && q.bytes < maxBytesInFlight
}

// flagsFor is for memory that cannot fault, since the provider copies inline bytes in C.
func (q *sendQueue) flagsFor(op driver.Opcode, bytes int) driver.SendFlags {
	if op == driver.OpWrite && bytes <= min(q.inline, maxInlineWrite) {
		return driver.Inline
	}
	return 0
}

// widthFor returns how many of r's segments one work request may gather.
func (c *Conn) widthFor(r *request) int {
	switch {
	case r.batch || r.bounce != nil:
		return 1
	case r.op == driver.OpRead:
		return c.sq.maxReadSGE
	}
	return c.sq.maxSGE
}
