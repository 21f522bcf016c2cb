package mem

import (
	"errors"
	"fmt"
	"net"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/dmabuf"
	"github.com/verbena-rdma/verbena/rdma"
)

var errDomainClosed = fmt.Errorf("mr: protection domain is closed: %w", net.ErrClosed)

var lastDomainID atomic.Uint64

// Domain is a protection domain and the registrations made in it on first use.
type Domain struct {
	pd     *rdma.PD
	id     uint64
	access rdma.Access // of writable memory; never a remote right
	locks  bool        // its registrations pin pages, which soft0's do not
	limit  func() int  // on the locked memory of the process
	closed atomic.Bool

	// ordered, if it is set, holds the parents of windows that a peer may write through.
	ordered *Domain
	copier  copier
	pins    pinList
}

// NewDomain registers memory in pd, which stays the caller's.
//
// Memory that a peer can write keeps strict PCIe order: its Write succeeds with no
// completion at this end, and a later one to the same bytes must not pass it. All
// else is relaxed, since it is looked at only after a completion, which passes nothing.
// Nothing says that a window is strict over a relaxed parent, so such parents are
// registrations of their own; or, if pages pinned twice would count against a limit,
// all stay strict. None of this was run on a card.
func NewDomain(pd *rdma.PD) *Domain {
	if pd.Device().Info().Software {
		return strictDomain(pd, false, noLockLimit)
	}
	return lockingDomain(pd, lockLimit)
}

func lockingDomain(pd *rdma.PD, limit func() int) *Domain {
	d := strictDomain(pd, true, limit)
	switch {
	case d.access&rdma.WindowBind == 0:
		d.access |= rdma.RelaxedOrdering
	case limit() == unlimited:
		d.access |= rdma.RelaxedOrdering
		d.ordered = strictDomain(pd, true, limit)
	}
	return d
}

func strictDomain(pd *rdma.PD, locks bool, limit func() int) *Domain {
	d := &Domain{pd: pd, id: lastDomainID.Add(1), access: rdma.LocalWrite, locks: locks, limit: limit}
	if pd.Device().Attr().SafeWindows {
		d.access |= rdma.WindowBind
	}
	return d
}

// StrictForLimit reports whether the locked-memory limit keeps even the memory of transfers strict.
func (d *Domain) StrictForLimit() bool { return d.locks && d.access&rdma.RelaxedOrdering == 0 }

// Register makes a registration that the caller closes, before buf is freed.
// Like Use.MR, it unpins what is idle if that is the only way.
func (d *Domain) Register(buf []byte, a rdma.Access) (*rdma.MR, error) {
	return d.register(buf, a, 0, d.limit())
}

// RegisterLease is Register for what may last, and so must leave transfers some room.
func (d *Domain) RegisterLease(buf []byte, a rdma.Access) (*rdma.MR, error) {
	limit := d.limit()
	return d.register(buf, a, limit/lastShare, limit)
}

func (d *Domain) register(buf []byte, a rdma.Access, keep, limit int) (*rdma.MR, error) {
	if d.closed.Load() {
		return nil, errDomainClosed
	}
	if a&(rdma.RemoteWrite|rdma.RemoteAtomic|rdma.WindowBind) == 0 {
		a |= rdma.RelaxedOrdering
	}
	if dmabuf.Holding(buf) != nil { // which a card does not count against the limit
		return d.pd.Register(buf, a)
	}
	start := uint64(address(buf))
	n := extent{start, start + uint64(len(buf))}.pinnedSize()
	return withRoomToPin(n, keep, limit, func() (*rdma.MR, error) { return d.pd.Register(buf, a) })
}

// Close deregisters all that was registered on first use, from any allocator.
// The requests that use it must have ended.
func (d *Domain) Close() error {
	d.closed.Store(true)
	errs := []error{d.copier.close()}
	for _, p := range d.pins.snapshot() {
		errs = append(errs, p.close())
	}
	if d.ordered != nil {
		errs = append(errs, d.ordered.Close())
	}
	return errors.Join(errs...)
}
