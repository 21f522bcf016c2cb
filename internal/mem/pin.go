package mem

import (
	containers "container/list"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/rdma"
)

// pin is one registration of all or part of a segment. It stays for later Uses
// until it is retired, and then closes with the last of its own.
type pin struct {
	extent
	domain  *Domain
	segment *segment
	mr      *rdma.MR
	key     uint32

	retired atomic.Bool
	used    atomic.Bool // since that was last cleared
	closed  bool        // under the segment's lock

	place *containers.Element // among the evictable

	// Processors that use different allocations should not share a counter's line.
	users [1 << stripeBits]struct {
		_ [60]byte
		n atomic.Int32
	}
}

const stripeBits = 3

// stripe picks one of a pin's counters.
type stripe uint8

func stripeOf(addr uint64) stripe { return stripe(addr * 0x9e3779b97f4a7c15 >> (64 - stripeBits)) }

// acquire keeps p open until release, unless it has been retired. It counts
// before it looks and retire does the reverse, so one sees the other.
func (p *pin) acquire(s stripe) bool {
	p.users[s].n.Add(1)
	if p.retired.Load() {
		p.release(s)
		return false
	}
	if !p.used.Load() {
		p.used.Store(true)
	}
	return true
}

// release does not wait for the device.
func (p *pin) release(s stripe) {
	p.users[s].n.Add(-1)
	if p.retired.Load() && p.idle() {
		go p.close()
	}
}

func (p *pin) idle() bool {
	for i := range p.users {
		if p.users[i].n.Load() != 0 {
			return false
		}
	}
	return true
}

// retire turns away new Uses, and closes p if it has none.
func (p *pin) retire() {
	s := p.segment
	s.mu.Lock()
	defer s.mu.Unlock()
	s.retire(p)
}

func (p *pin) close() error {
	s := p.segment
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.close(p)
}
