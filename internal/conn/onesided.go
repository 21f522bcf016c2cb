package conn

import (
	"context"
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/engine"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/mr"
)

// Transfer reads or writes, as op says, and waits. The local regions are the
// caller's again when it returns, unless the error matches engine.ErrInFlight.
func (c *Conn) Transfer(ctx context.Context, op driver.Opcode, remote *mem.Remote, local []mr.LocalMemoryRegion) error {
	r := c.newRequest(op)
	if ctx.Err() == nil && len(local) == 1 && c.postAtOnce(r, remote, (*mem.Local)(&local[0])) {
		c.unlock()
	} else if err := c.gather(ctx, r, remote, local); err != nil {
		return c.refuse(r, err)
	} else if _, err := c.submitTransfer(ctx, r, false); err != nil {
		return err
	}
	_, err := c.await(ctx, r)
	return err
}

// TransferAsync is Transfer that returns once the request is queued.
func (c *Conn) TransferAsync(ctx context.Context, op driver.Opcode, remote *mem.Remote, local []mr.LocalMemoryRegion) *engine.Future {
	r := c.newRequest(op)
	if ctx.Err() == nil && len(local) == 1 && c.postAtOnce(r, remote, (*mem.Local)(&local[0])) {
		defer c.unlock()
		return c.detach(r)
	}
	return c.submitAsync(ctx, r, c.gather(ctx, r, remote, local))
}

// postAtOnce posts a transfer of one piece, if nothing is ahead of it and all is
// well, and returns true with the lock held. Otherwise it changes nothing, and
// the general path queues the transfer or says what is wrong with it.
func (c *Conn) postAtOnce(r *request, remote *mem.Remote, local *mem.Local) bool {
	size, q := local.Len(), &c.sq
	lease, addr, remoteKey, ok := remote.Target(size, rightFor(r.op))
	b, _ := lease.(*borrowed)
	if !ok || b == nil || b.conn != c || size == 0 || size > pieceSize || c.iwarp != nil {
		return false
	}
	hold := r.holds[:1][0]
	key, ok := hold.TryBegin(local, r.op == driver.OpRead, c.device.domain)
	if !ok {
		return false
	}
	flags := q.flagsFor(r.op, size)
	if local.MayFault() {
		if flags = 0; local.CheckMapped() != nil {
			hold.End()
			return false
		}
	}
	c.mu.Lock()
	if c.state != open || b.ended || c.failNext || len(c.pack) > 0 ||
		c.transfers.first != nil || c.awaitingQueue.first != nil || !q.takesTransfer() {
		c.mu.Unlock()
		hold.End()
		return false
	}
	sge, w := &q.sges[0], &q.one[0]
	sge.Addr, sge.Len, sge.Key = local.Addr(), uint32(size), key
	w.Op, w.Flags, w.SGEs, w.RemoteAddr, w.RemoteKey = r.op, flags, q.sges[:1], addr, remoteKey
	c.book(w, r, true).bytes += size
	c.post(c.main.direct, q.one[:])

	// The rest overlaps with the device's work.
	q.bytes += size
	b.users++
	r.stage, r.size, r.holds, r.leases = committed, size, r.holds[:1], append(r.leases, b)
	c.enlist(r)
	return true
}

func rightFor(op driver.Opcode) mem.Access {
	switch op {
	case driver.OpRead:
		return mem.Read
	case driver.OpWrite:
		return mem.Write
	default:
		return mem.Atomic
	}
}

// Batch makes one request of many transfers.
type Batch struct {
	ctx     context.Context
	conn    *Conn
	request *request
	err     error
	count   int
	// extensible says that the last segment belongs to the last hold, and has its slab's key.
	extensible bool
}

// NewBatch returns a batch that the caller must Submit.
func (c *Conn) NewBatch(ctx context.Context, op driver.Opcode) Batch {
	r := c.newRequest(op)
	r.batch = true
	return Batch{ctx: ctx, conn: c, request: r, err: ctx.Err()}
}

// Add checks a transfer. It keeps neither pointer.
func (b *Batch) Add(local *mem.Local, remote *mem.Remote) {
	if b.err != nil {
		blame(remote, b.err)
		return
	}
	c, r := b.conn, b.request
	addr, key, err := c.addRemote(r, remote, local.Len())
	switch {
	case err != nil:
	case b.extensible && local.Len() > 0 && r.holds[len(r.holds)-1].Extend(*local):
		r.addSegment(*local, r.segments[len(r.segments)-1].key, addr, key)
		err = r.check(*local)
	default:
		err = c.addLocal(b.ctx, r, *local, addr, key)
		b.extensible = local.Len() > 0 && len(r.landings) == 0 && r.bounce == nil
	}
	if err != nil {
		b.err = fmt.Errorf("transfer %d of the batch: %w", b.count, err)
		blame(remote, b.err)
	}
	b.count++
}

// Submit queues the whole batch, or none of it.
func (b *Batch) Submit() *engine.Future { return b.conn.submitAsync(b.ctx, b.request, b.err) }

// Atomic runs op on a remote word, and returns what it held before.
func (c *Conn) Atomic(ctx context.Context, op driver.Opcode, word *mem.Remote, compareAdd, swap uint64) (uint64, error) {
	r := c.newRequest(op)
	err := ctx.Err()
	if err == nil && !c.device.hasAtomics() {
		err = c.errNoAtomics()
	}
	target := segment{len: 8}
	if err == nil {
		target.remoteAddr, target.remoteKey, err = c.addRemote(r, word, target.len)
	}
	if err != nil {
		blame(word, err)
		return 0, c.refuse(r, err)
	}
	r.operands, r.size, r.segments = [2]uint64{compareAdd, swap}, target.len, append(r.segments, target)
	if _, err := c.submitTransfer(ctx, r, false); err != nil {
		return 0, err
	}
	return c.await(ctx, r)
}

func (c *Conn) errNoAtomics() error {
	return fmt.Errorf("verbena: %s has no atomics that are known to work; use messages, or another transport: %w", c.device.info.Name, errors.ErrUnsupported)
}

func (c *Conn) gather(ctx context.Context, r *request, remote *mem.Remote, local []mr.LocalMemoryRegion) error {
	if err := ctx.Err(); err != nil {
		blame(remote, err)
		return err
	}
	total := 0
	for _, region := range local {
		total += region.Len()
	}
	addr, key, err := c.addRemote(r, remote, total)
	for i := 0; i < len(local) && err == nil; i++ {
		err = c.addLocal(ctx, r, mem.Local(local[i]), addr+uint64(r.size), key)
	}
	if err != nil {
		blame(remote, err)
	}
	return err
}

var errOtherConn = fmt.Errorf("%w: this remote region was not borrowed on this connection; use the connection whose Borrow returned it", mem.ErrBadToken)

// addRemote checks that r may do its work on the first n bytes of remote.
func (c *Conn) addRemote(r *request, remote *mem.Remote, n int) (addr uint64, key uint32, err error) {
	need := rightFor(r.op)
	lease, addr, key, ok := remote.Target(n, need)
	if !ok {
		return 0, 0, remote.Check(n, need)
	}
	b, ok := lease.(*borrowed)
	if !ok || b.conn != c {
		return 0, 0, errOtherConn
	}
	if n := len(r.leases); n == 0 || r.leases[n-1] != b {
		r.leases = append(r.leases, b)
	}
	return addr, key, nil
}

// addLocal holds a region, and registers it or else has it copied.
func (c *Conn) addLocal(ctx context.Context, r *request, local mem.Local, remoteAddr uint64, remoteKey uint32) error {
	u, err := c.hold(ctx, r, local, r.op == driver.OpRead)
	if err != nil || local.Len() == 0 {
		return err
	}
	if r.bounce == nil {
		if key, err := c.keyFor(r, u); err == nil {
			if !local.MayFault() {
				c.trust(key)
			}
			r.addSegment(local, key, remoteAddr, remoteKey)
			return nil
		}
	}
	return c.addBounced(r, local, u.Bytes(), remoteAddr, remoteKey)
}

func (c *Conn) keyFor(r *request, u *mem.Use) (uint32, error) {
	if r.op != driver.OpRead || c.iwarp == nil {
		return u.Key(c.device.domain)
	}
	landing, err := c.device.registerLanding(u.Bytes())
	if err != nil {
		return 0, err
	}
	r.landings = append(r.landings, landing)
	return landing.LocalKey(), nil
}

func (r *request) addSegment(local mem.Local, key uint32, remoteAddr uint64, remoteKey uint32) {
	r.segments = append(r.segments, segment{})
	s := &r.segments[len(r.segments)-1]
	s.addr, s.remoteAddr, s.len, s.key, s.remoteKey = local.Addr(), remoteAddr, local.Len(), key, remoteKey
	r.size += local.Len()
}

func (c *Conn) submitAsync(ctx context.Context, r *request, err error) *engine.Future {
	if err != nil {
		return engine.Resolved(0, c.refuse(r, err))
	}
	f, err := c.submitTransfer(ctx, r, true)
	if err != nil {
		return engine.Resolved(0, err)
	}
	return f
}

// submitTransfer queues r if its leases still stand. After an error, r is gone.
func (c *Conn) submitTransfer(ctx context.Context, r *request, async bool) (f *engine.Future, err error) {
	c.mu.Lock()
	if async {
		err = c.admitTransfer(ctx, r)
	}
	if err == nil {
		err = c.refusal
	}
	if err == nil {
		err = c.use(r.leases)
	}
	if err != nil {
		c.pump() // its place in the queue may be another's now
		c.unlock()
		return nil, c.refuse(r, err)
	}
	r.proofDue = r.op == driver.OpWrite && c.iwarp != nil && r.size > 0
	f = c.enqueue(r, &c.transfers, async)
	c.unlock()
	return f, nil
}
