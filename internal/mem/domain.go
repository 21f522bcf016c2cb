package mem

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"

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

	mu   sync.Mutex
	pins map[*pin]struct{}
}

// NewDomain registers memory in pd, which stays the caller's.
func NewDomain(pd *rdma.PD) *Domain {
	d := &Domain{pd: pd, id: lastDomainID.Add(1), access: rdma.LocalWrite, limit: noLockLimit, pins: map[*pin]struct{}{}}
	if pd.Device().Attr().SafeWindows {
		d.access |= rdma.WindowBind
	}
	if !pd.Device().Info().Software {
		d.locks, d.limit = true, lockLimit
	}
	return d
}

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
	start := uint64(address(buf))
	n := extent{start, start + uint64(len(buf))}.pinnedSize()
	return withRoomToPin(n, keep, limit, func() (*rdma.MR, error) { return d.pd.Register(buf, a) })
}

// add reports false if Close would miss p.
func (d *Domain) add(p *pin) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.pins[p] = struct{}{}
	return !d.closed.Load()
}

func (d *Domain) remove(p *pin) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.pins, p)
}

func (d *Domain) snapshot() []*pin {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Collect(maps.Keys(d.pins))
}

// Close deregisters all that was registered on first use, from any allocator.
// The requests that use it must have ended.
func (d *Domain) Close() error {
	d.closed.Store(true)
	var errs []error
	for _, p := range d.snapshot() {
		errs = append(errs, p.close())
	}
	return errors.Join(errs...)
}
