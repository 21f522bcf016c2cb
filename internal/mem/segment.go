package mem

import (
	"errors"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/fifo"
	"github.com/verbena-rdma/verbena/rdma"
)

// segment is memory of which a device registers all or parts: a slab, or a caller's buffer.
type segment struct {
	data     []byte
	readOnly bool
	slab     *slab // nil for a buffer
	device   *deviceMemory

	everRegistered atomic.Bool
	unpinnable     atomic.Pointer[error] // why the kernel will not pin this buffer

	mu        sync.Mutex     // held across calls into devices
	inService pinSet         // changes under mu
	open      fifo.List[pin] // those, and the retired ones that are still in use
	err       error          // of deregistrations that failed
}

func (s *segment) extent() extent {
	start := uint64(address(s.data))
	return extent{start, start + uint64(len(s.data))}
}

func (s *segment) runOf(e extent) run {
	start := uint64(address(s.data))
	return run{int(e.start - start), int(e.end - start)}
}

// acquire gives a pin in d that covers e, for the caller to release; or nil.
func (s *segment) acquire(d *Domain, e extent) *pin {
	if p := s.inService.last(d, e.start); p != nil && e.end <= p.end && p.acquire() {
		return p
	}
	return nil
}

// pin is acquire that registers e if need be, and with it as much as is cheap.
func (s *segment) pin(d *Domain, e extent, lasting bool) (*pin, error) {
	if s.device != nil {
		return s.pinDMABuf(d, e)
	}
	if !d.locks {
		return s.register(d, e, 0)
	}
	if err := s.unpinnable.Load(); err != nil {
		return nil, *err
	}
	limit := d.limit()
	keep, unit := limit/lastShare, pieceUnder(limit)
	own := s.slab != nil && s.slab.owner.config.Sparse
	if own {
		keep = 0
	}
	switch {
	case lasting && (limit < plentiful || len(s.data) > limit-limit/wholeShare): // or scattered pages would pin all of a pool
		unit = systemPage
	case limit == unlimited || !own && s.fitsWhole(d, limit):
		unit = unlimited
	}
	try := func(unit int) (*pin, error) {
		return withRoomToPin(s.widen(e, unit).pinnedSize(), keep, limit, func() (*pin, error) { return s.register(d, e, unit) })
	}
	p, err := try(unit)
	if errors.Is(err, ErrNoMemory) && s.widen(e, unit) != s.widen(e, systemPage) {
		return try(systemPage)
	}
	return p, err
}

// fitsWhole reports whether s can take the place of its pieces, and displace
// nothing else. Pieces that overlap count twice, and each costs a system call.
func (s *segment) fitsWhole(d *Domain, limit int) bool {
	room := limit - limit/wholeShare - len(s.data)
	if room < 0 {
		return false
	}
	for _, p := range s.inService.all() {
		if p.domain == d && p.idle() {
			room += p.pinnedSize()
		}
	}
	return pinnedByProcess() <= room
}

// widen rounds e outwards to a power of two, within s.
func (s *segment) widen(e extent, unit int) extent {
	all, mask := s.extent(), uint64(unit-1)
	if unit >= len(s.data) {
		return all
	}
	base := all.start &^ uint64(systemPage-1)
	return extent{max(base+(e.start-base)&^mask, all.start), min(base+(e.end-base+mask)&^mask, all.end)}
}

// pinnedSize is what e counts against the locked-memory limit.
func (e extent) pinnedSize() int {
	mask := uint64(systemPage - 1)
	return int((e.end+mask)&^mask - e.start&^mask)
}

func (s *segment) register(d *Domain, e extent, unit int) (*pin, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if p := s.acquire(d, e); p != nil {
		return p, nil
	}
	if d.closed.Load() {
		return nil, errDomainClosed
	}
	access := d.access
	if s.readOnly {
		access &= rdma.RelaxedOrdering // the kernel pins for writing even for WindowBind
	}
	if s.device != nil {
		access &^= rdma.WindowBind
	}
	p := &pin{extent: s.choose(d, e, unit), domain: d, segment: s, scarce: d.limit() != unlimited}
	r := s.runOf(p.extent)
	m, err := d.pd.Register(s.data[r.from:r.to], access)
	if err != nil {
		s.unpinPages(p)
		if s.slab == nil && errors.Is(err, syscall.EFAULT) {
			refusal := err
			s.unpinnable.Store(&refusal)
		}
		return nil, err
	}
	s.everRegistered.Store(true)
	p.mr, p.key, p.mapped = m, m.LocalKey(), m.Mapped()
	p.acquire()
	if d.locks && (s.device == nil || p.mapped) {
		evictable.add(&p.inEvictable, p)
	}
	s.open.Push(&p.inSegment, p)
	if d.pins.add(&p.inDomain, p); d.closed.Load() { // Close may have missed it
		return nil, errors.Join(errDomainClosed, s.close(p))
	}
	for _, covered := range s.inService.add(p) {
		s.retire(covered)
	}
	return p, nil
}

// choose gives the bytes to register for e.
func (s *segment) choose(d *Domain, e extent, unit int) extent {
	switch {
	case !d.locks:
		return s.extent()
	case s.slab == nil:
		return s.widen(e, unit)
	}
	r, start := s.slab.owner.heap.pinPages(s.slab, s.runOf(e), unit), s.extent().start
	return extent{start + uint64(r.from), start + uint64(r.to)}
}

func (s *segment) unpinPages(p *pin) {
	if sl := s.slab; sl != nil && p.domain.locks {
		sl.owner.heap.unpinPages(sl, s.runOf(p.extent))
		sl.owner.scheduleSweep()
	}
}

// retire takes p out of service. The caller holds the lock, as for close.
func (s *segment) retire(p *pin) {
	if !p.retired.Swap(true) {
		s.inService.remove(p)
	}
	if p.idle() {
		_ = s.close(p) // deregister reports it
	}
}

// close deregisters p. If the device will not let go, its pages are never returned.
func (s *segment) close(p *pin) error {
	if !p.inSegment.Leave() {
		return nil
	}
	p.retired.Store(true)
	s.inService.remove(p)
	err := p.mr.Close()
	if s.err = errors.Join(s.err, err); err == nil {
		s.unpinPages(p)
	}
	evictable.remove(&p.inEvictable)
	p.domain.pins.remove(&p.inDomain)
	return err
}

// closeRetired does not leave it to the goroutines that their last Uses started.
func (s *segment) closeRetired() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for p := range s.open.All {
		if p.retired.Load() {
			s.retire(p)
		}
	}
}

// deregisterUnused closes every registration of a segment that nothing holds. It
// reports every deregistration of the segment that has ever failed.
func (s *segment) deregisterUnused() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for p := range s.open.All {
		_ = s.close(p)
	}
	return s.err
}
