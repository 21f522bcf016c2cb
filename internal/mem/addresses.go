package mem

import (
	"math/bits"
	"sync"

	"github.com/verbena-rdma/verbena/internal/nofork"
)

// addresses keeps the mappings of released slabs for every allocator of the
// process. None is ever unmapped, so a stale []byte cannot fault.
var addresses addressPool

// addressPool holds mappings by size. Sizes are powers of two, which makes them
// easy to reuse, and costs only addresses.
type addressPool struct {
	mu   sync.Mutex
	free [64][][]byte
}

func orderOf(n int) int { return bits.Len(uint(max(n, minGrowth) - 1)) }

// take gives a zeroed mapping, of which the first n bytes will be used.
func (p *addressPool) take(n int, huge bool) (mapping []byte, err error) {
	if mapping = p.pop(orderOf(n)); mapping != nil {
		discard(mapping) // a stale slice may have written to it
	} else if mapping, err = reserve(1 << orderOf(n)); err == nil {
		nofork.Enclose(address(mapping), len(mapping)) // for good, as it is never unmapped
	} else {
		return nil, err
	}
	if !huge {
		n = 0
	}
	adviseHugePages(mapping, n)
	return mapping, nil
}

func (p *addressPool) pop(order int) (mapping []byte) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if free := p.free[order]; len(free) > 0 {
		mapping, p.free[order] = free[len(free)-1], free[:len(free)-1]
	}
	return mapping
}

func (p *addressPool) put(mapping []byte) {
	p.mu.Lock()
	defer p.mu.Unlock()
	order := orderOf(len(mapping))
	p.free[order] = append(p.free[order], mapping)
}

// discard makes a mapping read as zero.
func discard(mapping []byte) {
	if !returnToSystem(mapping) {
		clear(mapping)
	}
}
