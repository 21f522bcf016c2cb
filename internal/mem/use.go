package mem

import (
	"errors"

	"github.com/verbena-rdma/verbena/internal/fifo"
	"github.com/verbena-rdma/verbena/rdma"
)

var (
	errActive      = errors.New("mr: Begin on a Use that has not ended")
	errOtherDomain = errors.New("mr: a Use has a key in another protection domain")
)

// Revoker is told that the memory under a lease has been freed.
type Revoker interface {
	// Freed is called by Free, once, with none of this package's locks held. It
	// must not block. It may end the lease's Use, and may race with its End.
	Freed()
}

// Use is the hold of one request or one lease on some bytes: they are not
// recycled before End. The zero value is inactive. A Use may be reused, but not
// moved while it is active, and its owner calls one method at a time.
type Use struct {
	region Local // zero while inactive
	pin    *pin  // covers held; nil until a key is asked for
	tenant bool  // the block's tenancy keeps the pin, and u does not count in it
	mapped bool  // since Map
	extension

	// These are written under the block's lock.
	entry
	node      fifo.Link[Use]
	held      extent
	only      *runs // if set, the parts of held that others must wait for
	revoker   Revoker
	ended     chan struct{} // made by a waiter
	writes    bool
	abandoned bool
}

// Begin holds r for a request, which writes to it or only reads it. After an
// error nothing is held.
func (u *Use) Begin(r Local, writes bool) error { return u.BeginIn(&r, writes, nil) }

// BeginIn is Begin that, if r is registered in d already, also spares Key its work. d may be nil.
func (u *Use) BeginIn(r *Local, writes bool, d *Domain) error {
	if err := u.admit(r, writes); err != nil {
		return err
	}
	b := r.b
	if b.abandoned > 0 && b.conflict(r.extent(), writes) != nil {
		b.mu.Unlock()
		return ErrConflict
	}
	u.unopposed, u.keyless = b.abandoned == 0, d == nil
	if u.link(&b.requests, r, writes); d != nil && r.n > 0 {
		u.pin = b.enter(d, u.held)
		u.tenant = u.pin != nil
	}
	b.mu.Unlock()
	return nil
}

// BeginLease holds r for a lease, and has Free tell onFree. Until it is abandoned,
// a lease does not conflict with requests, and Settle waits for it only after Free.
func (u *Use) BeginLease(r Local, writes bool, onFree Revoker) error {
	if err := u.admit(&r, writes); err != nil {
		return err
	}
	u.revoker = onFree
	u.link(&r.b.leases, &r, writes)
	r.b.mu.Unlock()
	return nil
}

// admit takes the block's lock, unless it gives an error.
func (u *Use) admit(r *Local, writes bool) error {
	if u.region.b != nil {
		return errActive
	}
	if err := r.lock(); err != nil {
		return err
	}
	if writes && r.b.readOnly() {
		r.b.mu.Unlock()
		return errReadOnly
	}
	return nil
}

func (u *Use) link(l *fifo.List[Use], r *Local, writes bool) {
	u.region, u.held, u.writes = *r, r.extent(), writes
	l.PushFront(&u.node, u)
	r.b.holders++
}

// Abandon records that a caller has stopped waiting for the end of u's request or
// lease, so that new requests on its bytes, and Settle, wait for it. It does
// nothing if u is inactive.
func (u *Use) Abandon() {
	b := u.region.b
	if b == nil || u.abandoned {
		return
	}
	b.mu.Lock()
	u.abandoned = true
	b.abandoned++
	if u.unindex(); u.node.In() == &b.requests {
		u.node.Leave()
	}
	if u.writes {
		b.abandonedWriters.add(u)
	} else {
		b.abandonedReaders.add(u)
	}
	b.mu.Unlock()
}

// End lets go of the bytes, and recycles a freed allocation that has no other
// holder. It never waits or calls back, and does nothing if u is inactive.
func (u *Use) End() {
	b := u.region.b
	if b == nil {
		return
	}
	if u.mapped {
		u.unmap()
	}
	b.mu.Lock()
	if u.tenant {
		b.tenancy.leave()
	} else if u.pin != nil {
		u.pin.release()
	}
	u.pin, u.tenant = nil, false
	u.node.Leave()
	u.unindex()
	if u.abandoned {
		u.abandoned = false
		b.abandoned--
	}
	if u.ended != nil {
		close(u.ended)
		u.ended = nil
	}
	b.holders--
	if b.holders == 0 && b.gen.Load() != u.region.gen {
		b.retire(u.region.gen)
	}
	if u.region, u.only, u.revoker = (Local{}), nil, nil; u.more != nil {
		u.more.runs = u.more.runs[:0]
	}
	b.mu.Unlock()
}

// Bytes is what Begin was given. It is valid until End, even after Free.
func (u *Use) Bytes() []byte { return u.region.bytes() }

// ReadOnly reports whether the memory is mapped read-only. Its MR then has no
// rights, so no window can be bound to it.
func (u *Use) ReadOnly() bool { return u.region.b != nil && u.region.b.readOnly() }

// MR is a registration in d that covers the bytes, made on first use. It belongs
// to d and is valid until End. It is nil if there are no bytes. It is for a lease,
// which may last, so where locked memory is scarce it pins no more than it must.
// If u writes, it is strictly ordered, and u can then have no Key.
func (u *Use) MR(d *Domain) (*rdma.MR, error) {
	if u.writes && d.ordered != nil {
		d = d.ordered
	}
	if err := u.findPin(d, true); err != nil || u.pin == nil {
		return nil, err
	}
	if u.pin.mapped {
		return u.pin.mr, u.Map()
	}
	return u.pin.mr, nil
}

// Key is the local key of a registration as MR's, or 0 if there are no bytes. The
// error matches ErrNoMemory if the locked-memory limit has no room, and EFAULT if
// the kernel will not pin such memory. One hold has its keys in one Domain.
func (u *Use) Key(d *Domain) (lkey uint32, err error) {
	if p := u.pin; p != nil && p.domain == d && !p.mapped && !d.closed.Load() {
		return p.key, nil
	}
	if err := u.findPin(d, false); err != nil || u.pin == nil {
		return 0, err
	}
	if u.pin.mapped {
		err = u.Map()
	}
	return u.pin.key, err
}

func (u *Use) findPin(d *Domain, lasting bool) (err error) {
	switch {
	case u.region.b == nil:
		return ErrFreed
	case d.closed.Load():
		return errDomainClosed
	case u.pin != nil && u.pin.domain != d:
		return errOtherDomain
	case u.pin != nil || u.held.start == u.held.end:
		return nil
	}
	s := u.region.b.segment
	if u.pin = s.acquire(d, u.held); u.pin == nil {
		u.pin, err = s.pin(d, u.held, lasting)
	}
	return err
}
