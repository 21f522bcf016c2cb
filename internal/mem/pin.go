package mem

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/fifo"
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
	mapped  bool // a dma-buf that the device reaches through its mapping
	scarce  bool // it counts against a limit

	retired atomic.Bool
	used    atomic.Bool // since that was last cleared

	_      [64]byte     // keeps the rest, which changes, off the lines that every request reads
	users  atomic.Int32 // Uses and tenants; not counted where nothing is pinned
	mu     sync.Mutex
	blocks fifo.List[block] // whose tenancy this is

	inSegment, inDomain, inEvictable fifo.Link[pin] // until it is closed
}

// pinList is pins in the order in which they were added.
type pinList struct {
	mu   sync.Mutex
	pins fifo.List[pin]
	len  int
}

func (q *pinList) add(k *fifo.Link[pin], p *pin) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.pins.Push(k, p)
	q.len++
}

func (q *pinList) remove(k *fifo.Link[pin]) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if k.Leave() {
		q.len--
	}
}

func (q *pinList) snapshot() []*pin {
	q.mu.Lock()
	defer q.mu.Unlock()
	return slices.Collect(q.pins.All)
}

// acquire keeps p open until release, unless it has been retired. It counts
// before it looks and retire does the reverse, so one sees the other.
func (p *pin) acquire() bool {
	if !p.domain.locks {
		return true
	}
	p.users.Add(1)
	if p.retired.Load() {
		p.release()
		return false
	}
	p.markUsed()
	return true
}

func (p *pin) markUsed() {
	if !p.used.Load() {
		p.used.Store(true)
	}
}

// release does not wait for the device.
func (p *pin) release() {
	if p.domain.locks && p.users.Add(-1) == 0 && p.retired.Load() {
		go func() { _ = p.close() }() // the segment keeps the error
	}
}

// idle reports whether no Use has p. It takes blocks' locks.
func (p *pin) idle() bool {
	p.endTenancies()
	return p.users.Load() == 0
}

// endTenancies ends those that no Use needs.
func (p *pin) endTenancies() {
	p.mu.Lock()
	blocks := slices.Collect(p.blocks.All)
	p.mu.Unlock()
	for _, b := range blocks {
		b.mu.Lock()
		if t := &b.tenancy; t.pin == p && t.uses == 0 {
			t.end()
		}
		b.mu.Unlock()
	}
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

// tenancy is a block's standing use of the pin that it used last. Its requests are
// counted here, under the block's lock, and so write nothing that other blocks share.
// It outlasts an allocation, and then serves the next if the pin covers that too.
type tenancy struct {
	pin  *pin
	uses int
	node fifo.Link[block]
}

// enter gives a pin in d that covers e, for the caller to leave; or nil. It gives
// one only if the tenancy is of that pin, or free to move to it.
func (b *block) enter(d *Domain, e extent) *pin {
	t := &b.tenancy
	p := t.pin
	if p == nil || p.domain != d || e.start < p.start || e.end > p.end || p.retired.Load() {
		if t.uses > 0 {
			return nil
		}
		if p = b.segment.acquire(d, e); p == nil {
			return nil
		}
		t.move(b, p)
	}
	p.markUsed()
	t.uses++
	return p
}

func (t *tenancy) leave() {
	if t.uses--; t.uses == 0 && t.pin.retired.Load() {
		t.end()
	}
}

// move takes over the caller's use of p.
func (t *tenancy) move(b *block, p *pin) {
	if t.pin != nil {
		t.end()
	}
	t.pin = p
	p.mu.Lock()
	p.blocks.PushFront(&t.node, b)
	p.mu.Unlock()
}

func (t *tenancy) end() {
	p := t.pin
	t.pin = nil
	p.mu.Lock()
	t.node.Leave()
	p.mu.Unlock()
	p.release()
}
