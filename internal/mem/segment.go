package mem

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/rdma"
)

// segment is memory that is registered as a whole: a slab, or a caller's buffer.
type segment struct {
	data     []byte
	readOnly bool
	owner    *Allocator // of a slab

	unused         atomic.Bool // no allocation lies in it
	everRegistered atomic.Bool

	mu   sync.Mutex                     // held across calls into devices
	regs atomic.Pointer[[]registration] // replaced under mu, never changed in place
	err  error                          // of deregistrations that failed
}

type registration struct {
	domain *Domain
	mr     *rdma.MR
	key    uint32
}

func (s *segment) registrations() []registration {
	if regs := s.regs.Load(); regs != nil {
		return *regs
	}
	return nil
}

func (s *segment) publish(regs []registration) {
	s.regs.Store(&regs)
	pinned.update(s, len(regs) > 0)
}

func (s *segment) lookup(d *Domain) *registration {
	regs := s.registrations()
	for i := range regs {
		if regs[i].domain == d {
			return &regs[i]
		}
	}
	return nil
}

func (s *segment) register(d *Domain) (registration, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if reg := s.lookup(d); reg != nil {
		return *reg, nil
	}
	regs := s.registrations()
	// Joining first means that a Close of d either finds s, or is seen here.
	pinned.update(s, true)
	defer func() { s.publish(regs) }()
	if d.closed.Load() {
		return registration{}, errDomainClosed
	}
	access := d.access
	if s.readOnly {
		access = 0 // the kernel pins for writing even for WindowBind
	}
	m, err := d.pd.Register(s.data, access)
	if err != nil {
		return registration{}, err
	}
	s.everRegistered.Store(true)
	reg := registration{domain: d, mr: m, key: m.LocalKey()}
	regs = append(slices.Clip(regs), reg)
	return reg, nil
}

// deregister closes the registration in d, if there is one.
func (s *segment) deregister(d *Domain) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	reg := s.lookup(d)
	if reg == nil {
		return nil
	}
	err := reg.mr.Close()
	s.err = errors.Join(s.err, err)
	s.publish(slices.DeleteFunc(slices.Clone(s.registrations()), func(r registration) bool { return r.domain == d }))
	return err
}

// deregisterUnused closes every registration, unless the segment is in use. It
// reports every deregistration of the segment that has ever failed.
func (s *segment) deregisterUnused() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	// An allocation clears unused before it looks for a key. So with the keys
	// hidden first, it is either seen here or waits in register.
	regs := s.registrations()
	s.regs.Store(nil)
	if !s.unused.Load() {
		s.publish(regs)
		return s.err
	}
	for _, reg := range regs {
		s.err = errors.Join(s.err, reg.mr.Close())
	}
	s.publish(nil)
	return s.err
}
