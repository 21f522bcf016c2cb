package pollers

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/engine"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/rdma"
)

const atomicSize = 8

// request is one call. It holds the call's memory from before its first work
// request is posted until the last has completed.
type request struct {
	work     rdma.SendRequest // its next piece, but for the SGEs; unused by a receive
	to       rdma.Destination
	size     int
	segments []segment
	next     int // the first segment that has not been posted whole
	holds    []*mem.Use
	landings []*rdma.MR

	posted int            // work requests not yet completed
	future *engine.Future // nil once resolved
	result engine.Detail
	err    error
}

// segment is registered bytes, of any length but zero.
type segment struct {
	addr uint64
	len  int
	key  uint32
}

var requests = sync.Pool{New: func() any { return new(request) }}

func newRequest() *request {
	r, _ := requests.Get().(*request)
	return r
}

// Abandon implements engine.Request.
func (r *request) Abandon() {
	for _, u := range r.holds {
		u.Abandon()
	}
}

// letGo ends the request's holds, once the device has finished with its memory.
func (r *request) letGo() {
	for _, m := range r.landings {
		if err := m.Close(); err != nil {
			// The peer may still have a key to the memory, so it stays held.
			r.err, r.holds = errors.Join(r.err, err), nil
		}
	}
	for _, u := range r.holds {
		u.End()
	}
}

func (r *request) recycle() {
	clear(r.landings)
	*r = request{segments: r.segments[:0], holds: r.holds[:0], landings: r.landings[:0]}
	requests.Put(r)
}

// refuse ends a request of which nothing was posted.
func (r *request) refuse(err error) *Future {
	r.letGo()
	r.recycle()
	return (*Future)(engine.Resolved(0, err))
}

func (r *request) isAtomic() bool {
	return r.work.Op == rdma.OpCompareAndSwap || r.work.Op == rdma.OpFetchAdd
}

// send checks, holds and posts a request for the send queue.
func (c *core) send(ctx context.Context, req *Request, local []mr.LocalMemoryRegion) *Future {
	r := newRequest()
	if c == nil {
		return r.refuse(errZero)
	}
	remote := mem.Remote(req.Remote)
	r.to = req.To
	r.work = rdma.SendRequest{
		Op: req.Op, Flags: req.Flags | rdma.Signaled, Imm: req.Imm, To: &r.to,
		RemoteAddr: remote.Addr(), RemoteKey: remote.Key(), CompareAdd: req.CompareAdd, Swap: req.Swap,
	}
	isRead := req.Op == rdma.OpRead
	err := c.gather(ctx, r, local, isRead, isRead && c.iwarp)
	if err == nil {
		err = c.checkSend(r, remote)
	}
	if err != nil {
		return r.refuse(err)
	}
	return c.submit(ctx, &c.sends, r)
}

func (c *core) checkSend(r *request, remote mem.Remote) (err error) {
	op := r.work.Op
	switch op {
	case rdma.OpSend, rdma.OpSendImm:
	case rdma.OpWrite, rdma.OpWriteImm:
		err = checkRemote(remote, r.size, mem.Write)
	case rdma.OpRead:
		return checkRemote(remote, r.size, mem.Read)
	case rdma.OpCompareAndSwap, rdma.OpFetchAdd:
		if len(r.holds) > 0 {
			return fmt.Errorf("pollers: %v takes no local region; the word's old value is the result's Prev: %w", op, syscall.EINVAL)
		}
		r.size = atomicSize
		return checkRemote(remote, atomicSize, mem.Atomic)
	default:
		return fmt.Errorf("pollers: a queue posts sends, writes, reads and atomics, not %v: %w", op, errors.ErrUnsupported)
	}
	switch {
	case err != nil || op == rdma.OpWrite && r.work.Flags&rdma.Inline == 0:
		return err
	case r.size > c.maxMessage:
		return fmt.Errorf("pollers: %d bytes is more than the device's largest message of %d; split it, or use Write: %w",
			r.size, c.maxMessage, syscall.EMSGSIZE)
	}
	return c.sends.checkWidth(r, "SendSGE")
}

func checkRemote(remote mem.Remote, n int, need mem.Access) error {
	if remote.Lease() != nil {
		return fmt.Errorf("%w: this remote region belongs to a runtime's connection; a queue takes one from mr.NewRemote", mr.ErrBadToken)
	}
	return remote.Check(n, need)
}

// receive checks, holds and posts a receive.
func (c *core) receive(ctx context.Context, local []mr.LocalMemoryRegion) *Future {
	r := newRequest()
	switch {
	case c == nil:
		return r.refuse(errZero)
	case len(c.receives.slots) == 0:
		return r.refuse(fmt.Errorf("pollers: a DC queue only initiates; receive on a DCT: %w", errors.ErrUnsupported))
	}
	err := c.gather(ctx, r, local, true, false)
	if err == nil {
		err = c.receives.checkWidth(r, "RecvSGE")
	}
	if err != nil {
		return r.refuse(err)
	}
	return c.submit(ctx, &c.receives, r)
}

// gather holds and registers a request's regions. An iWARP read is answered by a
// write, so with land set each region gets a key that opens only its own bytes.
func (c *core) gather(ctx context.Context, r *request, regions []mr.LocalMemoryRegion, writes, land bool) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	for _, region := range regions {
		local := mem.Local(region)
		u, err := c.hold(ctx, r, local, writes)
		if err != nil {
			return err
		}
		if local.Len() == 0 {
			continue
		}
		if local.MayFault() {
			r.work.Flags &^= rdma.Inline // the provider would copy it in C, where a fault is fatal
			if err := local.CheckMapped(); err != nil {
				return err
			}
		}
		s := segment{addr: local.Addr(), len: local.Len()}
		if land {
			s.key, err = c.land(r, u)
		} else {
			s.key, err = u.Key(c.domain.Domain)
		}
		if err != nil {
			return c.refusalOr(err)
		}
		r.segments = append(r.segments, s)
		r.size += s.len
	}
	return nil
}

func (c *core) land(r *request, u *mem.Use) (key uint32, err error) {
	m, err := c.domain.Register(u.Bytes(), rdma.LocalWrite|rdma.RemoteWrite|rdma.RelaxedOrdering)
	if err == nil {
		r.landings = append(r.landings, m)
	}
	return m.LocalKey(), err
}

// hold first waits for any abandoned request that it would conflict with.
func (c *core) hold(ctx context.Context, r *request, region mem.Local, writes bool) (*mem.Use, error) {
	n := len(r.holds)
	if n == cap(r.holds) || r.holds[:n+1][n] == nil {
		r.holds = append(r.holds, new(mem.Use))[:n]
	}
	for u := r.holds[:n+1][n]; ; {
		err := u.Begin(region, writes)
		if err == nil {
			r.holds = r.holds[:n+1]
		}
		if !errors.Is(err, mem.ErrConflict) {
			return u, err
		}
		if err := c.refusalOr(region.AwaitAbandoned(ctx, c.stopped, writes)); err != nil {
			return nil, err
		}
	}
}

// take appends the request's next bytes to sges, up to width entries and limit bytes.
func (r *request) take(sges []rdma.SGE, width, limit int) (_ []rdma.SGE, bytes int) {
	for ; r.next < len(r.segments) && width > 0 && bytes < limit; width-- {
		s := &r.segments[r.next]
		n := min(s.len, limit-bytes)
		sges = append(sges, rdma.SGE{Addr: s.addr, Len: uint32(n), Key: s.key})
		bytes += n
		s.addr += uint64(n)
		if s.len -= n; s.len == 0 {
			r.next++
		}
	}
	return sges, bytes
}
