//go:build linux && (amd64 || arm64) && !noverbs

package ibv

import (
	"math/bits"
	"syscall"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// chain is the space in which a list of work requests is built.
type chain[WR any] struct {
	caller
	wrs  array[WR]
	sges array[driver.SGE]
	bad  array[uintptr] // where the provider names the request that it refused
}

func (c *chain[WR]) reserve(requests, sges int) error {
	if requests <= len(c.wrs.items) && sges <= len(c.sges.items) {
		return nil
	}
	if err := c.bad.reserve(1); err != nil {
		return err
	}
	if err := c.wrs.reserve(requests); err != nil {
		return err
	}
	return c.sges.reserve(sges)
}

// post hands the first n requests to a provider, and returns how many it took.
func (c *chain[WR]) post(fn, queue uintptr, n int) (int, error) {
	bad := &c.bad.items[0]
	*bad = 0
	r := c.call(fn, queue, c.wrs.address(0), addressOf(bad))
	switch {
	case *bad == 0: // all are queued, even if the doorbell then failed
		return n, status(r)
	case cInt(r) == 0: // siw forgets the error if part of a list fitted
		return c.wrs.indexOf(*bad), syscall.ENOMEM
	}
	return c.wrs.indexOf(*bad), status(r)
}

func (c *chain[WR]) free() {
	c.wrs.free()
	c.sges.free()
	c.bad.free()
}

func (q *qp) PostSend(reqs []driver.SendRequest) (int, error) {
	if len(reqs) == 0 {
		return 0, nil
	}
	total := 2 // the first SGE stays zero, and an empty last request has a place too
	for i := range reqs {
		total += len(reqs[i].SGEs)
	}
	c := &q.sends
	if err := c.reserve(len(reqs), total); err != nil {
		return 0, err
	}
	if q.dci != nil {
		return q.postDC(reqs)
	}
	binds := false
	if rare := fillUsual(c, reqs); rare {
		var err error
		if binds, err = q.fillRest(reqs); err != nil {
			return 0, err
		}
	}
	n, err := c.post(q.dev.c.ops.postSend, q.addr, len(reqs))
	if binds {
		noteBinds(c.wrs.items[:n])
	}
	if err != nil && n < len(reqs) {
		err = q.explainRefusal(err, reqs[n].Op == driver.OpRead)
	}
	return n, err
}

// fillUsual writes all of a plain send, write or read of one SGE, and reports whether there are other
// requests. It calls nothing, so that its variables stay in registers.
func fillUsual(c *chain[cSendWR], reqs []driver.SendRequest) (rare bool) {
	const plain = 1<<driver.OpWrite | 1<<driver.OpSend | 1<<driver.OpRead
	wrs, sges, used := c.wrs.items[:len(reqs)], c.sges.items, 1
	for i := 0; i < len(reqs); i++ {
		r, wr, sge := &reqs[i], &wrs[i], &sges[used]
		wr.wrID, wr.next, wr.sgList, wr.numSge = r.ID, addressOf(wr)+unsafe.Sizeof(*wr), addressOf(sge), int32(len(r.SGEs))
		wr.opcode, wr.sendFlags, wr.immData = int32(r.Op), uint32(r.Flags), 0
		*(*cRDMAWR)(unsafe.Pointer(&wr.wr)) = cRDMAWR{r.RemoteAddr, r.RemoteKey}
		if used += len(r.SGEs); len(r.SGEs) == 1 && plain>>(r.Op&31)&uint32(1) != 0 && r.To == nil {
			*sge = r.SGEs[0]
		} else {
			rare = true
		}
	}
	wrs[len(wrs)-1].next = 0
	return rare
}

// fillRest follows fillUsual, and reports whether any request is a bind.
func (q *qp) fillRest(reqs []driver.SendRequest) (binds bool, err error) {
	c := &q.sends
	for i, sges := 0, c.sges.items[1:]; i < len(reqs); i++ {
		r, wr := &reqs[i], &c.wrs.items[i]
		switch n := copy(sges, r.SGEs); {
		case n == 0: // irdma and erdma use the first SGE even of an empty list
			wr.sgList = c.sges.address(0)
		case n > 1 && r.Flags&driver.Inline != 0 && q.dev.habits.InlinesOneSGE:
			if err := q.joined.reserve(len(reqs) * q.capacity.Inline); err != nil {
				return false, err
			}
			sges[0], wr.numSge = q.joinInline(i, r.SGEs), 1
		}
		fillRare(wr, r)
		binds, sges = binds || r.Op == driver.OpBind, sges[len(r.SGEs):]
	}
	return binds, nil
}

// joinInline copies the parts of a list's i-th request into one. The length is
// theirs even if they do not fit, so that the provider refuses it.
func (q *qp) joinInline(i int, parts []driver.SGE) (whole driver.SGE) {
	size := q.capacity.Inline
	room := q.joined.items[i*size:][:size]
	whole.Addr = uint64(q.joined.address(i * size))
	for _, part := range parts {
		room = room[copy(room, unsafe.Slice(at[byte](uintptr(part.Addr)), part.Len)):]
		whole.Len += part.Len
	}
	return whole
}

// fillRare sets what a plain send, write or read on a connection does not have.
func fillRare(wr *cSendWR, r *driver.SendRequest) {
	switch r.Op {
	case driver.OpSendImm, driver.OpWriteImm:
		wr.immData = bits.ReverseBytes32(r.Imm)
	case driver.OpInvalidate, driver.OpSendInvalidate:
		wr.immData = r.RemoteKey
	case driver.OpCompareAndSwap, driver.OpFetchAdd:
		wr.wr = cAtomicWR{remoteAddr: r.RemoteAddr, compareAdd: r.CompareAdd, swap: r.Swap, rkey: r.RemoteKey}
	case driver.OpBind:
		wr.bindMw = cBindWR{rkey: r.RemoteKey, addr: r.Bind.Addr, length: r.Bind.Len, access: uint32(r.Bind.Access)}
		if w, ok := r.Bind.Window.(*window); ok {
			wr.bindMw.mw = addressOf(w.c)
		}
		if m, ok := r.Bind.MR.(region); ok {
			wr.bindMw.mr = addressOf(m.c)
		}
	case driver.OpWrite, driver.OpSend, driver.OpRead:
	}
	if r.To != nil {
		*(*cUDWR)(unsafe.Pointer(&wr.wr)) = cUDWR{handleOf(r.To), r.To.QPN, r.To.QKey}
	}
}

func handleOf(to *driver.Destination) uintptr {
	if h, ok := to.AH.(*addressHandle); ok {
		return h.addr
	}
	return 0
}

// noteBinds stores each window's new key. The library does not, yet it names
// the window by that key in the next bind.
func noteBinds(posted []cSendWR) {
	for i := range posted {
		if wr := &posted[i]; driver.Opcode(wr.opcode) == driver.OpBind {
			at[cMW](wr.bindMw.mw).rkey = wr.bindMw.rkey
		}
	}
}

// postReceives serves both a QP and an SRQ.
func (d *device) postReceives(c *chain[cRecvWR], fn, queue uintptr, reqs []driver.RecvRequest) (int, error) {
	if len(reqs) == 0 {
		return 0, nil
	}
	total := 0
	for i := range reqs {
		total += max(len(reqs[i].SGEs), 1)
	}
	if err := c.reserve(len(reqs), total); err != nil {
		return 0, err
	}
	used := 0
	for i := range reqs {
		n := len(reqs[i].SGEs)
		copy(c.sges.items[used:], reqs[i].SGEs)
		if n == 0 { // irdma uses the first SGE even so, and siw refuses an empty list
			c.sges.items[used], n = driver.SGE{}, int(cBool(d.iWARP()))
		}
		c.wrs.items[i] = cRecvWR{wrID: reqs[i].ID, next: c.wrs.address(i + 1), sgList: c.sges.address(used), numSge: int32(n)}
		used += max(n, 1)
	}
	c.wrs.items[len(reqs)-1].next = 0
	return c.post(fn, queue, len(reqs))
}
