package conn

import (
	"context"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/engine"
	"github.com/verbena-rdma/verbena/internal/lease"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/rail"
	"github.com/verbena-rdma/verbena/mr"
)

// Transfer reads or writes, as kind says, and waits. The local regions are the
// caller's again when it returns, unless the error matches engine.ErrInFlight.
func (c *Conn) Transfer(ctx context.Context, kind rail.Kind, remote *mem.Remote, local []mr.LocalMemoryRegion) error {
	r := c.requests.make(kind)
	_, err := r.submit(ctx, r.gather(ctx, remote, local), false)
	if err == nil {
		_, err = r.await(ctx)
	}
	return err
}

// TransferAsync is Transfer that returns once the request is queued.
func (c *Conn) TransferAsync(ctx context.Context, kind rail.Kind, remote *mem.Remote, local []mr.LocalMemoryRegion) *engine.Future {
	r := c.requests.make(kind)
	return asFuture(r.submit(ctx, r.gather(ctx, remote, local), true))
}

func asFuture(f *engine.Future, err error) *engine.Future {
	if err != nil {
		return engine.Resolved(0, err)
	}
	return f
}

// Atomic runs an atomic on a remote word, and returns what it held before.
func (c *Conn) Atomic(ctx context.Context, kind rail.Kind, word *mem.Remote, operands [2]uint64) (uint64, error) {
	const size = 8
	r, err := c.requests.make(kind), ctx.Err()
	if err == nil && !c.caps.Atomics {
		err = lease.ErrNoAtomics(c.caps.Device)
	}
	var target rail.Segment
	if err == nil {
		target.Addr, target.Key, err = r.addRemote(word, size)
	}
	lease.Blame(word, err)
	r.op.Operands, r.op.Size, r.op.Segments = operands, size, append(r.op.Segments, target)
	if _, err := r.submit(ctx, err, false); err != nil {
		return 0, err
	}
	return r.await(ctx)
}

// Batch makes one request of many transfers.
type Batch struct {
	ctx     context.Context
	request *request
	last    *mem.Use
	lease   *lease.Borrowed // of the last transfer, if that passed and its memory cannot go
	err     error
	count   int
}

// NewBatch returns a batch that the caller must Submit.
func (c *Conn) NewBatch(ctx context.Context, kind rail.Kind) Batch {
	return Batch{ctx: ctx, request: c.requests.make(kind), err: ctx.Err()}
}

// Add checks a transfer. It keeps neither pointer.
func (b *Batch) Add(local *mem.Local, remote *mem.Remote) {
	r := b.request
	loan, addr, key, ok := remote.Target(local.Len(), rightFor[r.op.Kind])
	if known, _ := loan.(*lease.Borrowed); ok && known != nil && known == b.lease && b.last.Extend(local) {
		r.putSegment(local, b.last, addr, key)
	} else {
		b.addOther(local, remote)
	}
	b.count++
}

// addOther is Add for a transfer that needs more than the lease and the hold of the one before it.
func (b *Batch) addOther(local *mem.Local, remote *mem.Remote) {
	if b.lease = nil; b.err != nil {
		lease.Blame(remote, b.err)
		return
	}
	r := b.request
	addr, key, err := r.addRemote(remote, local.Len())
	if err == nil && (b.last == nil || !b.last.Extend(local)) {
		b.seal()
		b.last, err = r.hold(b.ctx, local, r.op.Kind == rail.Read)
	}
	if err == nil {
		err = r.addSegment(local, b.last, addr, key)
	}
	if err != nil {
		b.err = fmt.Errorf("transfer %d of the batch: %w", b.count, err)
		lease.Blame(remote, b.err)
	} else if !local.MayFault() {
		b.lease = r.leases[len(r.leases)-1]
	}
}

// Submit queues the whole batch, or none of it.
func (b *Batch) Submit() *engine.Future {
	b.seal()
	return asFuture(b.request.submit(b.ctx, b.err, true))
}

func (b *Batch) seal() {
	if b.last != nil {
		b.last.Seal()
	}
}

// gather checks and holds the memory of a transfer.
func (r *request) gather(ctx context.Context, remote *mem.Remote, local []mr.LocalMemoryRegion) error {
	var addr uint64
	var key uint32
	err, total := ctx.Err(), 0
	for i := range local {
		total += (*mem.Local)(&local[i]).Len()
	}
	if err == nil {
		addr, key, err = r.addRemote(remote, total)
	}
	for i := 0; i < len(local) && err == nil; i++ {
		var u *mem.Use
		region := (*mem.Local)(&local[i])
		if u, err = r.hold(ctx, region, r.op.Kind == rail.Read); err == nil {
			err = r.addSegment(region, u, addr+uint64(r.op.Size), key)
		}
	}
	if err != nil {
		lease.Blame(remote, err)
	}
	return err
}

var (
	rightFor     = [...]mem.Access{rail.Write: mem.Write, rail.Read: mem.Read, rail.CompareAndSwap: mem.Atomic, rail.FetchAdd: mem.Atomic}
	errOtherConn = fmt.Errorf("%w: this remote region was not borrowed on this connection; use the connection whose Borrow returned it", mem.ErrBadToken)
)

// addRemote checks that r may do its work on the first n bytes of remote.
func (r *request) addRemote(remote *mem.Remote, n int) (addr uint64, key uint32, err error) {
	need := rightFor[r.op.Kind]
	loan, addr, key, ok := remote.Target(n, need)
	if !ok {
		return 0, 0, remote.Check(n, need)
	}
	b, ok := loan.(*lease.Borrowed)
	if !ok || !b.IsOf(&r.conn.borrower) {
		return 0, 0, errOtherConn
	}
	if n := len(r.leases); n == 0 || r.leases[n-1] != b {
		r.leases = append(r.leases, b)
		b.Announce()
	}
	return addr, key, nil
}

// submit queues r, unless its checks gave err or one of its leases has ended. After an error, r is gone.
func (r *request) submit(ctx context.Context, err error, async bool) (*engine.Future, error) {
	c := r.conn
	if err == nil && r.op.Size > 0 {
		err = c.base.Prepare(&r.op)
	}
	if err != nil {
		return nil, r.refuse(err)
	}
	c.mu.Lock()
	if err = c.life.refusal; err == nil {
		err = lease.Enter(r.leases)
	}
	if err == nil && async && c.transfers.isFull() {
		err = c.transfers.admit(ctx, r)
	}
	if err != nil {
		c.pump() // its place in the queue may be another's now
		c.unlock()
		return nil, r.refuse(err)
	}
	r.watch.start(&c.env.Hooks)
	outcome := rail.Full
	if r.op.Size == 0 {
		outcome = rail.Finished
	} else if c.transfers.isClear() {
		outcome = c.line.post(&r.op) // the rest overlaps with the device's work
	}
	f := c.requests.enlist(r, async)
	if outcome != rail.Full {
		r.notePost(outcome)
	}
	if outcome < rail.Posted {
		c.transfers.add(r)
	}
	c.pump()
	c.unlock()
	return f, nil
}

// notePost follows a Post that took some of r. It may finish r.
func (r *request) notePost(outcome rail.Outcome) {
	if r.stage = committed; outcome == rail.Finished {
		r.finish(r.op.Err)
	} else if outcome == rail.Posted && r.op.Kind == rail.Write && r.op.Err == nil {
		for _, b := range r.leases {
			b.WritePosted()
		}
	}
}
