package pollers

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"net/netip"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/engine"
	"github.com/verbena-rdma/verbena/rdma"
)

// Complete implements engine.Handler.
func (c *core) Complete(cs []driver.Completion) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for i := range cs {
		c.complete(&cs[i])
	}
	c.advance()
}

func (c *core) complete(wc *driver.Completion) {
	l, slot := &c.sends, uint32(wc.ID)&^receiveBit
	if wc.ID&receiveBit != 0 {
		l = &c.receives
	}
	r := l.vacate(slot)
	switch {
	case r == nil:
		return
	case wc.Status != driver.Success:
		r.err = cmp.Or(r.err, c.noteFailure(wc))
	case l == &c.receives && c.overflows[wc.QPN]:
		r.err = errAfter(wc.QPN, rdma.LocalLengthError)
	case l == &c.receives:
		c.received(r, wc, slot)
	case r.isAtomic():
		r.result.Prev = binary.NativeEndian.Uint64(l.cell(slot))
	}
	if r.posted == 0 && r != l.partial {
		r.finish()
	}
}

// noteFailure returns a failed request's error, and stops a queue whose pair is dead.
func (c *core) noteFailure(wc *driver.Completion) error {
	err := engine.Failure(wc)
	if c.closed {
		return fmt.Errorf("%w: %w", c.refusal, err)
	}
	if c.qp != nil {
		c.watch()
		if wc.Status == driver.Flushed {
			c.fail(err)
		} else if c.service == rdma.RC || c.service == rdma.DC {
			c.fail(errAfter(c.qp.Number(), rdma.Status(wc.Status)))
		}
	}
	return err
}

func errAfter(qpn uint32, earlier rdma.Status) error {
	return fmt.Errorf("%w, since an earlier request ended in %v", &rdma.CompletionError{Status: rdma.Flushed, QPN: qpn}, earlier)
}

func (c *core) received(r *request, wc *driver.Completion, slot uint32) {
	result := &r.result
	result.Bytes, result.Written = int(wc.Bytes), wc.Op == driver.DidRecvWriteImm
	if wc.Flags&driver.WithImm != 0 {
		result.Imm, result.HasImm = wc.Imm, true
	}
	if c.qp == nil && c.service != rdma.DC {
		result.QPN = wc.QPN
	}
	if c.service == rdma.UD {
		result.Bytes -= rdma.GRHSize
		result.From = rdma.Endpoint{QPN: wc.SourceQPN, LID: wc.SourceLID}
		if wc.Flags&driver.WithGRH != 0 {
			result.From.GID = sourceGID(c.receives.cell(slot)[:rdma.GRHSize])
			result.From.NeedsGRH = true // on InfiniBand, an answer goes as the datagram came
		}
	}
	if result.Bytes > r.size && !result.Written {
		r.err = c.overflowed(wc.QPN)
	}
}

// overflowed does what the device would have, had the padding not taken a message's excess.
func (c *core) overflowed(qpn uint32) error {
	if c.service == rdma.RC {
		if c.overflows == nil {
			c.overflows = map[uint32]bool{}
		}
		c.overflows[qpn] = true
		go c.poller.failPair(c, qpn) // too slow for a goroutine that is polling
	}
	return c.noteFailure(&driver.Completion{Status: driver.LocalLengthError, QPN: qpn})
}

// sourceGID reads a routing header. It is an IPv6 header, except on RoCE v2 over
// IPv4, where that header fills the second half and the first is undefined.
func sourceGID(grh []byte) rdma.GID {
	const v4Start, v6Version = 0x45, 6
	if v4 := grh[rdma.GRHSize/2:]; v4[0] == v4Start && (grh[0]>>4 != v6Version || checksumHolds(v4)) {
		return netip.AddrFrom4([4]byte(v4[12:])).As16()
	}
	return rdma.GID(grh[8:])
}

func checksumHolds(header []byte) bool {
	sum := 0
	for i := 0; i < len(header); i += 2 {
		sum += int(binary.BigEndian.Uint16(header[i:]))
	}
	return sum%0xffff == 0
}

// finish ends a request whose memory the device no longer uses.
func (r *request) finish() {
	r.letGo()
	r.resolve(r.err)
	r.recycle()
}

func (r *request) resolve(err error) {
	switch {
	case r.future == nil:
	case err != nil:
		r.future.Resolve(0, err)
	default:
		if r.result != (engine.Detail{Bytes: r.result.Bytes}) {
			r.future.SetDetail(r.result)
		}
		r.future.Resolve(r.result.Bytes, nil)
	}
	r.future = nil
}
